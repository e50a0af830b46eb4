"""GRPO on a mixture of experts."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.config import GRPOConfig, Sampling, TrainConfig
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.train import grpo_loss, step
from jaxmem.train.grpo import GRPOTrainer
from jaxmem.train.logprobs import compute_token_logprobs
from jaxmem.train.loop import train_model
from jaxmem.types import Episode, Rollouts, Text
from tests.models.test_moe import make_named_mesh

TRAIN_CONFIG = TrainConfig(row_length=128, microbatch_rows=2)


def sample_rollouts(step_index, model, max_tokens=8):
    prompts = [Prompt([5, 6, 7 + n // 8], [Text(max_tokens)], 32 * step_index + n) for n in range(32)]
    segments = [reply.segment for reply in Sampler(model, Sampling(), group=8).sample(prompts)]
    episodes = [
        Episode((segment,), {"low": float(np.mean(segment.tokens[segment.loss_mask] < 300))}) for segment in segments
    ]
    return Rollouts([episodes[start : start + 8] for start in range(0, 32, 8)])


@pytest.mark.slow
def test_grpo_trains_experts_and_router_on_expert_mesh(moe_directory):
    model, history = jaxmem.load_model(moe_directory, mesh=make_named_mesh("mixed")), []
    trainer = GRPOTrainer(model, sample_rollouts, GRPOConfig(steps=24, learning_rate=1e-2, kl=0), TRAIN_CONFIG, 8)
    trained = train_model(model, trainer, TRAIN_CONFIG, on_metrics=lambda _, metrics: history.append(metrics))
    assert max(metrics["ratio_error"] for metrics in history) < 1e-4
    assert history[-1]["reward/low"] > history[0]["reward/low"] + 0.25
    for name in ("router", "up"):
        assert (trained.params["layers"][name] != model.params["layers"][name]).any(axis=-1).mean() > 0.9


def test_routing_mismatch_is_measured_and_corrected(moe_directory, one_device, monkeypatch):
    """When router logits nearly tie, rounding makes the sampler and the trainer select different experts."""
    model = replace(jaxmem.load_model(moe_directory, mesh=one_device), dtype="bfloat16")
    grpo, layers = GRPOConfig(kl=0, importance_cap=1.1), model.params["layers"]
    recorded_logprobs = []

    def record_logprobs(*arguments):
        """Record from within the trainer's program, since another program would break the ties differently."""
        scores = compute_token_logprobs(*arguments)
        jax.debug.callback(recorded_logprobs.append, jax.lax.stop_gradient(scores.logprob), ordered=True)
        return scores

    monkeypatch.setattr(grpo_loss, "compute_token_logprobs", record_logprobs)

    def compute_metrics(model):
        trainer = GRPOTrainer(
            model, lambda *arguments: sample_rollouts(*arguments, max_tokens=40), grpo, TRAIN_CONFIG, 40
        )
        (batches,) = trainer.prepare_step(0, model).updates
        params, frozen = step.partition_params(model, 0)
        return batches, step.accumulate_gradients(trainer.loss_fn, frozen, params, batches)[1]

    tied_router = layers["router"][:, :1] + 2e-7 * layers["router"]
    tied_model = replace(model, params=model.params | {"layers": layers | {"router": tied_router}})
    batches, metrics = compute_metrics(tied_model)
    assert metrics["ratio_error"] > 5 * compute_metrics(model)[1]["ratio_error"]

    loss, uncorrected_loss, ratios = 0, 0, []
    jax.effects_barrier()
    for inputs, logprob in zip(batches, recorded_logprobs[: len(batches)], strict=True):
        targets = jax.device_get(inputs.batch.targets)
        ratio = np.exp(np.asarray(logprob, np.float64) - targets.rollout_logprobs)
        loss -= (targets.weight * targets.advantage * np.minimum(ratio, 1.1)).sum()
        uncorrected_loss -= (targets.weight * targets.advantage).sum()
        ratios += list(ratio[targets.weight > 0])
    assert max(ratios) > 1.1
    assert metrics["ratio_error"] == pytest.approx(np.abs(np.array(ratios) - 1).mean(), rel=1e-2)
    assert abs(metrics["loss"] - loss) < 0.01 * abs(uncorrected_loss - loss)
