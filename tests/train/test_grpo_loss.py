"""GRPO's loss and gradients against references that share no code with it."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import jaxmem
from jaxmem.config import GRPOConfig, TrainConfig
from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.train import step
from jaxmem.train.grpo import GRPOTrainer
from jaxmem.types import Episode, Rollouts, Segment
from tests import toy
from tests.trl_reference import compute_trl_loss

GRPO_SETTINGS = {
    "kl": 0.3,
    "temperature": 0.8,
    "clip_high": 0.28,
    "importance_cap": 1.3,
    "prompts": 3,
    "epochs": 2,
}
MAX_TOKENS = 20


@pytest.fixture(scope="module")
def models(tmp_path_factory, one_device):
    """Map each of the reference, old and new policies to (model, float64 transformers model, directory)."""
    base = toy.save_decoder(tmp_path_factory.mktemp("base"), "llama")
    base_model, policies = jaxmem.load_model(base, mesh=one_device), {}
    for name, scale in {"reference": 1.0, "old": 1.15, "new": 1.4}.items():
        model = replace(base_model, params=base_model.params | {"norm": scale * base_model.params["norm"]})
        directory = tmp_path_factory.mktemp(name)
        export_model(model, load_tokenizer(base), base, directory)
        policies[name] = (model, toy.load_reference_model(directory).double(), directory)
    return policies


def compute_logprobs(reference, segment):
    tokens, targets = torch.tensor(segment.tokens).long(), np.flatnonzero(segment.loss_mask)
    return (reference(tokens[None]).logits[0, targets - 1] / 0.8).log_softmax(-1)[range(len(targets)), tokens[targets]]


def make_groups(old, simple):
    """Build slightly off-policy groups. Unless `simple`, add extra turns, segments and a zero-variance group."""
    rng = np.random.default_rng(0)

    def make_segment(prompt):
        tokens = np.array([*prompt, 9, *rng.integers(3, 600, rng.integers(1, 14))], np.int32)
        mask = (np.arange(len(tokens)) >= len(prompt)) & (simple | (np.arange(len(tokens)) % 5 > 1))
        segment = Segment(tokens, mask | (np.arange(len(tokens)) == len(prompt)))
        return replace(
            segment,
            logprobs=compute_logprobs(old, segment).detach().numpy() + rng.normal(0, 0.3, segment.loss_mask.sum()),
        )

    def make_episode(prompt, zero_variance):
        segments = [
            make_segment(prompt),
            *[make_segment([*prompt[:6], 7, 7]) for _ in range(0 if simple else rng.integers(3))],
        ]
        return Episode(
            tuple(segments),
            {"a": 1.0 if zero_variance else rng.random(), "b": 0.0 if zero_variance else 9 * rng.random()},
        )

    prompts = [rng.integers(3, 600, length).tolist() for length in (9, 31, 12)]
    return [[make_episode(prompt, n == 2 and not simple) for _ in range(4)] for n, prompt in enumerate(prompts)]


def compute_loss_and_grads(models, groups, grpo):
    reference, old, new = (models[name][0] for name in ("reference", "old", "new"))
    trainer = GRPOTrainer(
        reference, lambda *_: Rollouts(groups), grpo, TrainConfig(row_length=64, microbatch_rows=2), MAX_TOKENS
    )
    inputs, (params, frozen) = trainer.prepare_step(0, old), step.partition_params(new, 0)
    grads, metrics = jax.device_get(step.accumulate_gradients(trainer.loss_fn, frozen, params, inputs.updates[0]))
    specs = get_param_specs(new.config, new.mesh)
    named_grads = {
        spec.hf_name.format(n): grads["layers"][key][n] for key, spec in specs["layers"].items() for n in range(3)
    }
    return metrics | inputs.metrics, named_grads | {
        specs["embed"].hf_name: grads["embed"][:600],
        specs["norm"].hf_name: grads["norm"],
    }


def compute_expected_advantages(group, standardize):
    a, b = (np.array([episode.rewards[name] for episode in group]) for name in "ab")
    return sum(w * (r - r.mean()) / (r.std(ddof=1) + 1e-6 if standardize else 1) for w, r in [(1, a), (0.15, b)])


@pytest.mark.parametrize(
    ("normalise", "standardise", "flat_groups", "kl"),
    [("sequence", True, "keep", 0.3), ("token", True, "drop", 0.3), ("constant", False, "keep", 0.0)],
)
def test_loss_and_gradients_match_float64_formula(models, normalise, standardise, flat_groups, kl):
    reference, old, new = (models[name][1] for name in ("reference", "old", "new"))
    groups, losses = make_groups(old, simple=False), []
    for group in groups[: 2 if flat_groups == "drop" else 3]:
        for episode, advantage in zip(group, compute_expected_advantages(group, standardise), strict=True):
            new_logprobs, old_logprobs, ref_logprobs = (
                torch.cat([compute_logprobs(model, segment) for segment in episode.segments])
                for model in (new, old, reference)
            )
            rollout_logprobs = torch.tensor(np.concatenate([segment.logprobs for segment in episode.segments]))
            ratio, ref_log_ratio = (new_logprobs - old_logprobs.detach()).exp(), ref_logprobs.detach() - new_logprobs
            objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
            losses.append(
                kl * (ref_log_ratio.exp() - ref_log_ratio - 1)
                - (old_logprobs.detach() - rollout_logprobs).exp().clamp(max=1.3) * objective
            )
    loss = {
        "sequence": torch.stack([token_losses.mean() for token_losses in losses]).mean(),
        "token": torch.cat(losses).mean(),
        "constant": torch.cat(losses).sum() / (len(losses) * MAX_TOKENS),
    }[normalise]
    new.zero_grad()
    loss.backward()

    overrides = {"normalise": normalise, "standardise": standardise, "flat_groups": flat_groups, "kl": kl}
    metrics, grads = compute_loss_and_grads(
        models, groups, GRPOConfig(**GRPO_SETTINGS | overrides, channels={"a": 1, "b": 0.15})
    )
    assert 0.05 < metrics["clip_share"] < 0.9
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    toy.assert_trees_close(grads, {name: weight.grad.numpy() for name, weight in new.named_parameters()}, 1e-5)


@pytest.mark.parametrize(("normalise", "name"), [("sequence", "grpo"), ("token", "dapo"), ("constant", "dr_grpo")])
def test_loss_and_gradients_match_trl(models, normalise, name):
    groups = make_groups(models["old"][1], simple=True)
    segments = [episode.segments[0] for group in groups for episode in group]
    loss, expected = compute_trl_loss(
        models["new"][2],
        [segment.tokens[~segment.loss_mask].tolist() for segment in segments],
        [segment.tokens[segment.loss_mask].tolist() for segment in segments],
        np.concatenate([compute_expected_advantages(group, True) for group in groups]),
        old_logprobs=[compute_logprobs(models["old"][1], segment).tolist() for segment in segments],
        sampled_logprobs=[segment.logprobs.tolist() for segment in segments],
        reference_logprobs=[compute_logprobs(models["reference"][1], segment).tolist() for segment in segments],
        loss_type=name,
        beta=0.3,
        epsilon=0.2,
        epsilon_high=0.28,
        temperature=0.8,
        importance_cap=1.3,
        max_completion_length=MAX_TOKENS,
    )
    metrics, grads = compute_loss_and_grads(
        models, groups, GRPOConfig(**GRPO_SETTINGS, normalise=normalise, channels={"a": 1, "b": 0.15})
    )
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    toy.assert_trees_close(grads, expected, 1e-5)


def test_prefix_sharing_saves_tokens_with_equal_gradients(models, monkeypatch):
    groups = make_groups(models["old"][1], simple=True)
    shared, shared_grads = compute_loss_and_grads(models, groups, GRPOConfig(**GRPO_SETTINGS))
    monkeypatch.setattr("jaxmem.train.grpo.get_shared_prefix_length", lambda segments: 0)
    unshared, unshared_grads = compute_loss_and_grads(models, groups, GRPOConfig(**GRPO_SETTINGS))
    assert shared["tokens"] < 0.6 * unshared["tokens"]
    toy.assert_trees_close(shared_grads, unshared_grads, 1e-6)
