"""Compare the local GPU's numerics with the CPU's in float32.

    python -m benchmarks.parity MODEL

Each output line has an error and its limit; the exit status is 1 if any error exceeds its limit. Without a GPU,
the CPU is compared with itself and cuDNN is emulated, which only checks that the script runs.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks import models
from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.distributed.sharding import make_mesh
from jaxmem.hf.load import load_model
from jaxmem.hf.source import resolve_model_directory
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.param_specs import init_random_params
from jaxmem.ops.attention_backends import KernelConfig
from jaxmem.train import step
from jaxmem.train.loop import train_model
from jaxmem.train.packing import WeightedSample, make_microbatches, pack_samples
from jaxmem.train.sft import SFTTrainer, compute_cross_entropy
from jaxmem.types import Segment

CPU_MESH, DEVICE_MESH = (make_mesh(devices=jax.devices(name)[:1]) for name in ("cpu", None))
KERNEL_CONFIG = KernelConfig(target_platform="gpu", emulated=models.DEVICE == "cpu")
ROW_LENGTH = 1280  # Longer than one chunk of the cuDNN attention backend.
LOSS_CURVE_SHAPE = {"num_layers": 2, "vocab_size": 2048}  # Small enough for 50 CPU steps to take seconds.


def compute_errors(model_directory: Path) -> Iterator[tuple[str, float, float]]:
    reference_model = load_model(model_directory, mesh=CPU_MESH)
    float32_model = replace(load_model(model_directory, mesh=DEVICE_MESH), kernel_config=KERNEL_CONFIG)
    bfloat16_model = replace(float32_model, dtype="bfloat16")
    head_dim = reference_model.config.head_dim
    assert KERNEL_CONFIG.select_attention_backend(DEVICE_MESH, "bfloat16", ROW_LENGTH, head_dim) == "cudnn"
    samples = _generate_samples(np.random.default_rng(0), 6, ROW_LENGTH // 7)
    tokens = samples[0].segment.tokens[None]
    expected_logits = np.asarray(reference_model.logits(tokens))
    expected_grads = _compute_gradients(reference_model, samples)
    yield "logits, float32", np.abs(np.asarray(float32_model.logits(tokens)) - expected_logits).max(), 1e-4
    grads = _compute_gradients(float32_model, samples)
    yield "gradients, float32", _compute_relative_error(grads, expected_grads), 1e-3

    torch_model = models.load_torch_model(model_directory, "bfloat16")
    for sample in samples:
        ids, mask = (
            torch.tensor(x[None], device=models.DEVICE) for x in (sample.segment.tokens, sample.segment.loss_mask)
        )
        (torch_model(ids.long(), labels=ids.long().where(mask, -100)).loss / len(samples)).backward()
    torch_grads = {name: x.grad.float().cpu().numpy() for name, x in torch_model.named_parameters()}
    torch_logits = torch_model(torch.tensor(tokens, device=models.DEVICE).long()).logits.detach().float().cpu()
    jaxmem_error, torch_error = (
        _compute_relative_error({"": np.asarray(x)}, {"": expected_logits})
        for x in (bfloat16_model.logits(tokens), torch_logits)
    )
    yield "logits, bfloat16", jaxmem_error, 2 * torch_error
    jaxmem_error = _compute_relative_error(_compute_gradients(bfloat16_model, samples), expected_grads)
    yield "gradients, bfloat16", jaxmem_error, 2 * _compute_relative_error(torch_grads, expected_grads)

    config = replace(reference_model.config, **LOSS_CURVE_SHAPE)
    expected = _compute_loss_curve(config, Decoder({}, config, CPU_MESH))
    actual = _compute_loss_curve(config, bfloat16_model)
    assert expected[-1] < 0.9 * expected[0], f"The reference loss barely decreased: {expected[0]} to {expected[-1]}."
    yield "50-step loss curve, bfloat16", np.abs(actual / expected - 1).max(), 0.01


def _generate_samples(rng: np.random.Generator, count: int, length: int) -> list[WeightedSample]:
    """Generate equal-length replies to a shared prompt, from a small vocabulary so that the loss decreases."""
    prompt = rng.integers(0, 256, 64).tolist()
    return [WeightedSample(Segment.from_turn(prompt, x), 1, 64) for x in rng.integers(0, 256, (count, length)).tolist()]


def _compute_gradients(model: Decoder, samples: list[WeightedSample]) -> dict[str, np.ndarray]:
    """Return the gradients of one packed row, keyed by Hugging Face name."""
    params, frozen = step.partition_params(model, 0, copy=False)
    grads = step.accumulate_gradients(
        compute_cross_entropy, frozen, params, make_microbatches(pack_samples(samples, ROW_LENGTH), 1, ROW_LENGTH, 0)
    )[0]
    param_specs = get_param_specs(model.config, model.mesh)
    return {
        name: grad[index][: spec.shape[0]]
        for spec, grad in zip(*map(jax.tree.leaves, (param_specs, jax.device_get(grads))), strict=True)
        for index, name in spec.hf_tensor_names.items()
    }


def _compute_relative_error(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    squared_error = sum(np.square(actual[name] - x).sum(dtype=np.float64) for name, x in expected.items())
    return np.sqrt(squared_error / sum(np.square(x).sum(dtype=np.float64) for x in expected.values()))


def _compute_loss_curve(config: DecoderConfig, template_model: Decoder) -> np.ndarray:
    mesh = template_model.mesh
    model = replace(template_model, config=config, params=init_random_params(get_param_specs(config, mesh), mesh))
    train_config, losses = TrainConfig(row_length=256, microbatch_rows=1), []
    samples = _generate_samples(np.random.default_rng(1), 200, 48)
    trainer = SFTTrainer(
        model, samples, OptimizerConfig(learning_rate=5e-4), train_config, num_epochs=1, rows_per_step=1, seed=0
    )
    train_model(model, trainer, train_config, on_metrics=lambda _, metrics: losses.append(metrics["loss"]))
    assert len(losses) == 50
    return np.array(losses)


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    passed = True
    for name, error, limit in compute_errors(resolve_model_directory(sys.argv[1])):
        passed &= bool(error <= limit)
        print(
            json.dumps({"name": name, "device": models.DEVICE, "error": float(error), "limit": float(limit)}),
            flush=True,
        )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
