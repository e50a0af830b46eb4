"""Rotary position embeddings."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class RoPEConfig:
    """RoPE settings, under their Hugging Face names."""

    rope_theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    attention_factor: float | None = None


ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def compute_rope_cos_sin(
    rope: RoPEConfig, head_dim: int, position_ids: Int[Array | np.ndarray, "batch seq_len"]
) -> tuple[Array, Array]:
    """Return the cosines and signed sines for `apply_rope`."""
    frequency = 1 / np.float32(rope.rope_theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    interpolation = _compute_interpolation_weights(rope, frequency)
    frequency = (frequency * (1 - interpolation) + frequency / rope.factor * interpolation).astype(np.float32)
    angle = position_ids[:, :, None, None, None] * frequency
    gain = 1.0
    if rope.rope_type == "yarn":
        gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
    return gain * jnp.cos(angle), gain * jnp.sin(angle) * np.array([[-1], [1]], np.float32)


def apply_rope(x: Float[Array, "batch seq_len head dim"], cos: Array, sin: Array) -> Array:
    # Flipping an axis of size 2 fuses better than splitting and concatenating the halves.
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves * cos + jnp.flip(halves, -2) * sin).reshape(x.shape)


def _compute_interpolation_weights(rope: RoPEConfig, frequency: np.ndarray) -> np.ndarray:
    """Return a weight per frequency, from 0 (unchanged) to 1 (divided by `rope.factor`)."""
    if rope.rope_type == "llama3":
        num_rotations = rope.original_max_position_embeddings * frequency / (2 * math.pi)
        return np.clip((rope.high_freq_factor - num_rotations) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    if rope.rope_type == "yarn":
        num_pairs = len(frequency)

        def find_correction_dim(num_rotations: float) -> float:
            wavelength = rope.original_max_position_embeddings / num_rotations
            return num_pairs * math.log(wavelength / (2 * math.pi)) / math.log(rope.rope_theta)

        low = max(math.floor(find_correction_dim(rope.beta_fast)), 0)
        high = min(math.ceil(find_correction_dim(rope.beta_slow)), 2 * num_pairs - 1)
        return np.clip((np.arange(num_pairs) - low) / max(high - low, 1e-3), 0, 1)
    return np.full_like(frequency, rope.rope_type == "linear")
