import jax
import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxmem.config import Sampling
from jaxmem.generate.token_sampling import sample_token

LOGITS = np.where(np.arange(384) % 5 == 0, -np.inf, np.random.default_rng(0).normal(0, 2.5, 384)).astype("f4")
NUM_SAMPLES = 20_000
# Unlike in most tests, execution outweighs compilation here, so LLVM's optimizations are enabled.
sample_batch = jax.jit(
    jax.vmap(sample_token, (None, 0, None)),
    static_argnums=2,
    compiler_options={"xla_backend_optimization_level": 2},
)


def sample_tokens(sampling):
    keys = jax.random.split(jax.random.key(0), NUM_SAMPLES)
    return jax.device_get(sample_batch(LOGITS, keys, sampling))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [
        (1.0, 0, 1.0),
        (0.6, 0, 1.0),
        (1.0, 7, 1.0),
        (1.3, 0, 0.6),
        (1.5, 20, 0.8),
        (1.0, 0, 1e-6),
        (1.0, 999, 1.0),
    ],
)
def test_distribution_matches_transformers(temperature, top_k, top_p):
    scaled_logits = scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(LOGITS)[None])
    for warper in [TopKLogitsWarper(top_k or len(LOGITS)), TopPLogitsWarper(top_p)]:
        scores = warper(None, scores)
    expected = scores[0].softmax(0).numpy()

    tokens, logprobs = sample_tokens(Sampling(temperature=temperature, top_k=top_k, top_p=top_p))
    frequencies = np.bincount(tokens, minlength=len(LOGITS)) / NUM_SAMPLES
    assert not frequencies[expected == 0].any()
    assert (np.abs(frequencies - expected) <= 4.5 * np.sqrt(expected / NUM_SAMPLES) + 2 / NUM_SAMPLES).all()
    np.testing.assert_allclose(logprobs, scaled_logits[0].log_softmax(0)[tokens.tolist()], atol=1e-5)


def test_zero_temperature_is_greedy():
    assert set(sample_tokens(Sampling(temperature=0))[0].tolist()) == {LOGITS.argmax()}
