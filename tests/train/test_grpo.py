from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxmem.agents.retriever import SidRetrievalEnv, SidRetrievalTask, compute_prefix_match
from jaxmem.config import GRPOConfig, Rollout, Sampling, TrainConfig
from jaxmem.envs.tasks import RowTask
from jaxmem.errors import InputError
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.lora import add_adapters
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.rollout.grpo_rollouts import GRPORolloutFn
from jaxmem.rollout.local import LocalPolicy
from jaxmem.rollout.loop import roll_out
from jaxmem.sid.trie import Trie
from jaxmem.tokenization.chat import Chat
from jaxmem.train import step
from jaxmem.train.batch_shape import select_batch_shape
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.grpo import GRPOTrainer, build_scored_groups
from jaxmem.train.loop import train_model
from jaxmem.train.packing import WeightedSample
from jaxmem.types import Address, Episode, Rollouts, Segment, Text
from jaxmem.utils.selection import select_from_epochs
from tests import toy

TASK = SidRetrievalTask(["disk", "lock", "port", "cache"], [(0, 1, 2), (3, 0, 0), (3, 2, 1), (4, 3, 1)])
TRAIN_CONFIG = TrainConfig(row_length=128, microbatch_rows=2)


class MixedTemplateEnv(SidRetrievalEnv):
    def reset(self):
        return replace(super().reset(), form=[Text(4), "(", Address(), ")", Text(3)])


# With 2 prompts and groups of 8, the tests that sample from this task share their compiled programs.
MIXED_TASK = RowTask([{}] * 2, lambda row: MixedTemplateEnv("disk"), lambda row, messages: len(messages[-1]["content"]))


def make_trie():
    return Trie.from_flat_indices(toy.SPACE.levels, np.arange(60)[np.arange(60) % 7 != 3])


@pytest.fixture(scope="module")
def chat(toy_directory):
    return Chat(load_tokenizer(toy_directory).copy_with_tokens(toy.SPACE.token_strings))


def make_rollout_fn(chat, grpo, task=TASK):
    return GRPORolloutFn(task, chat, grpo, Rollout(), 0, make_trie(), stop_token_ids=())


def run_grpo(model, rollout_fn, grpo):
    history = []
    trainer = GRPOTrainer(model, rollout_fn, grpo, TRAIN_CONFIG, 8)
    return train_model(model, trainer, TRAIN_CONFIG, on_metrics=lambda _, metrics: history.append(metrics)), history


def test_prefix_match_counts_only_leading_levels():
    sids = [(1, 2, 3, 4), (1, 2, 0, 4), (0, 2, 3, 4)]
    assert [compute_prefix_match(sid, (1, 2, 3, 4)) for sid in sids] == [1, 0.5, 0]


def test_epochs_are_distinct_permutations():
    order = [index for start in range(0, 21, 3) for index in select_from_epochs(range(7), range(start, start + 3), 0)]
    assert sorted(order[:7]) == sorted(order[7:14]) == sorted(order[14:]) == list(range(7))
    assert order[:7] != order[7:14]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        pytest.param({"temperature": 0.6}, marks=pytest.mark.slow),
        {"temperature": 1.7, "top_p": 0.5},
        pytest.param({"top_k": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_initial_ratio_is_one_after_trie_changes(toy_model, chat, sampling):
    grpo = GRPOConfig(prompts=2, **sampling)
    rollout_fn = make_rollout_fn(chat, grpo, MIXED_TASK)

    def sample_then_fill_trie(*arguments):
        rollouts = rollout_fn(*arguments)
        rollout_fn.trie.leaf_counts[:] = 2
        # The masks used for sampling now differ from the trie's.
        assert any((episode.segments[0].allowed.sum(1)[4:7] < toy.SPACE.levels).any() for episode in rollouts.episodes)
        return rollouts

    trainer = GRPOTrainer(toy_model, sample_then_fill_trie, grpo, TRAIN_CONFIG, 8)
    (batches,) = trainer.prepare_step(0, toy_model).updates
    params, frozen = step.partition_params(toy_model, 0)
    for inputs in batches:  # The reference still equals the policy.
        np.testing.assert_allclose(np.exp(inputs.ref_logprobs - inputs.batch.targets.rollout_logprobs), 1, atol=1e-4)
    metrics = step.accumulate_gradients(trainer.loss_fn, frozen, params, batches)[1]
    assert (metrics["ratio_error"] < 1e-5, metrics["kl"] < 1e-9, metrics["clip_share"]) == (True, True, 0)


@pytest.mark.parametrize("scored_count", [0, 1, 2])
def test_groups_with_few_rewards_are_counted_and_safe(toy_model, chat, scored_count):
    grpo = GRPOConfig(prompts=1, steps=2, learning_rate=1e-2, kl=0)
    group = make_rollout_fn(chat, grpo)(0, toy_model).episodes
    zero_variance_group = [replace(episode, rewards={"sid": 1}) for episode in group]  # Yields no update.
    failures = [{"rewards": {"sid": None}}, {"rewards": {}, "error": "crashed"}]
    group = [
        replace(episode, **{"rewards": {"sid": index}} if index < scored_count else failures[index % 2])
        for index, episode in enumerate(group)
    ]
    trained, (_, metrics) = run_grpo(
        toy_model, lambda step, _: Rollouts([group if step else zero_variance_group]), grpo
    )
    assert metrics["unscored"] == 8 - scored_count
    assert not metrics.get("skipped")
    assert np.array_equal(trained.params["norm"], toy_model.params["norm"]) == (scored_count < 2)


def test_missing_reward_excludes_only_its_episode(toy_model, chat):
    scores = [{"a": 1, "b": 0}, {"a": 0, "b": 1}, {"a": 0}, None, *[{"a": 1, "b": 1}] * 12]
    task = RowTask([{}], lambda row: MixedTemplateEnv("disk"), lambda row, messages: scores.pop())
    rollouts = make_rollout_fn(chat, grpo := GRPOConfig(prompts=2), task)(0, toy_model)
    (error,) = filter(None, (episode.error for episode in rollouts.episodes))
    assert "has no 'b'" in error
    assert sum(len(group.episodes) for group in build_scored_groups(rollouts, grpo)) == 14
    assert rollouts.figures()["missing/a"] == 2


@pytest.mark.parametrize(("steps", "failing_step"), [(100, 5), (2, 2)])
def test_unscored_task_raises_with_cause_and_saves_checkpoint(toy_model, chat, tmp_path, steps, failing_step):
    grpo = GRPOConfig(prompts=2, steps=steps)
    broken_task = replace(MIXED_TASK, reward=lambda row, messages: row["answer"])
    trainer = GRPOTrainer(toy_model, make_rollout_fn(chat, grpo, broken_task), grpo, TRAIN_CONFIG, 8)
    with CheckpointManager(tmp_path, toy.SPACE) as checkpoints:
        with pytest.raises(
            InputError, match=rf"No episode received a reward in {failing_step} consecutive.*KeyError: 'answer'"
        ):
            train_model(toy_model, trainer, TRAIN_CONFIG, checkpoints)
        assert checkpoints.latest_step == failing_step - 1


@pytest.mark.parametrize(("truncated_count", "warning_count"), [(0, 0), (1, 0), (2, 1), (4, 1)])
def test_frequent_truncation_is_reported_once(toy_model, capsys, truncated_count, warning_count):
    events = [{"turns": 1, "truncated_replies": int(index < truncated_count)} for index in range(4)]
    rollouts = Rollouts([[Episode((), {"correct": 0.0}, events=counts) for counts in events]])
    trainer = GRPOTrainer(toy_model, lambda step, policy: rollouts, GRPOConfig(kl=0), TRAIN_CONFIG, 8)
    for step_index in range(2):
        trainer.prepare_step(step_index, toy_model)
    expected = f"{truncated_count} of 4 replies in GRPO step 1 were truncated at rollout.max_tokens = 8"
    stderr = capsys.readouterr().err
    assert (stderr.count("warning"), stderr.count(expected)) == (warning_count, warning_count)


def test_episodes_without_logprobs_are_rejected(toy_model, chat):
    rollouts = make_rollout_fn(chat, GRPOConfig(prompts=1))(0, toy_model).episodes
    demonstrations = [replace(episode, segments=(replace(episode.segments[0], logprobs=None),)) for episode in rollouts]
    with pytest.raises(ValueError, match="local policy"):
        run_grpo(toy_model, lambda *_: Rollouts([demonstrations]), GRPOConfig())


def test_repeated_updates_trigger_clipping(toy_model, chat, monkeypatch):
    grpo = GRPOConfig(prompts=2, steps=1, epochs=3, minibatches=2, learning_rate=3e-3)
    updates, update = [], step.apply_gradients
    monkeypatch.setattr(step, "apply_gradients", lambda *arguments: updates.append(1) or update(*arguments))
    _, (metrics,) = run_grpo(toy_model, make_rollout_fn(chat, grpo, MIXED_TASK), grpo)
    assert (len(updates), metrics["clip_share"] > 0.05, metrics["ratio_error"] < 1e-5) == (6, True, True)


def test_lora_reference_shares_base_weights(toy_model, chat):
    grpo = GRPOConfig(prompts=2, steps=3, learning_rate=1e-2)
    lora_model = add_adapters(toy_model, LoRASpec(2, 4.0, ("q", "up")))
    old_buffers = {x.unsafe_buffer_pointer() for x in jax.live_arrays() if len(x.devices()) == 1}
    trainer = GRPOTrainer(lora_model, make_rollout_fn(chat, grpo, MIXED_TASK), grpo, TRAIN_CONFIG, 8)
    new_arrays = [
        x for x in jax.live_arrays() if len(x.devices()) == 1 and x.unsafe_buffer_pointer() not in old_buffers
    ]
    assert sum(x.size for x in new_arrays) < 0.05 * sum(x.size for x in jax.tree.leaves(toy_model.params))

    trained = train_model(lora_model, trainer, TRAIN_CONFIG)
    base_trainer = GRPOTrainer(
        toy_model, lambda index, _: make_rollout_fn(chat, grpo, MIXED_TASK)(index, trained), grpo, TRAIN_CONFIG, 8
    )
    expected = base_trainer.prepare_step(0, toy_model).updates[0][0]
    actual = trainer.prepare_step(0, trained).updates[0][0]
    np.testing.assert_allclose(actual.ref_logprobs, expected.ref_logprobs, atol=1e-5)
    assert np.abs(actual.ref_logprobs - actual.batch.targets.rollout_logprobs).max() > 0.05


@pytest.mark.parametrize(("prompt_length", "reply_length"), [(256, 32), (32, 256), (700, 3), (3000, 10)])
def test_batch_shape_has_little_padding(toy_model, prompt_length, reply_length):
    model = replace(
        toy_model,
        config=replace(toy_model.config, hidden_size=1024, intermediate_size=3072, num_heads=16, head_dim=128),
    )
    segments = [Segment.from_turn([index // 8] * prompt_length, [index] * reply_length) for index in range(16)]
    rows, batch_size, length = select_batch_shape(
        [WeightedSample(segment, 1.0, prompt_length) for segment in segments], model, TrainConfig()
    )
    assert -(-len(rows) // batch_size) * batch_size * length < 1.2 * 2 * (prompt_length + 8 * reply_length)


def test_later_steps_do_not_recompile(toy_model, chat, compiled):
    grpo = GRPOConfig(prompts=2, steps=6, learning_rate=1e-2)
    _, history = run_grpo(toy_model, make_rollout_fn(chat, grpo, MIXED_TASK), grpo)
    assert [metrics["gradient_norm"] > 0 for metrics in history] == [True] * grpo.steps
    assert (compiled.count("decode"), compiled.count("_apply_gradients_jit")) == (1, 1)
    assert compiled.count("compute_gradients") <= 2  # One per batch shape.


@pytest.mark.slow
def test_grpo_learns_sids_from_rewards(toy_model, chat, compiled):
    def evaluate_reward(model):
        policy = LocalPolicy(model, chat, Sampling(temperature=0), trie=make_trie())
        return roll_out(policy, TASK, range(4)).figures()["reward/sid"]

    grpo = GRPOConfig(prompts=8, steps=120, learning_rate=2e-3, kl=0.01, temperature=2.0)
    trained, _ = run_grpo(toy_model, make_rollout_fn(chat, grpo), grpo)
    assert (compiled.count("decode"), compiled.count("_apply_gradients_jit")) == (1, 1)
    assert compiled.count("compute_gradients") <= 4  # One per batch shape.
    assert (evaluate_reward(toy_model) < 0.4, evaluate_reward(trained)) == (True, 1)
