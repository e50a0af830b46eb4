from dataclasses import dataclass, field

import numpy as np
import pytest

import jaxmem
from jaxmem.config import Rollout, Sampling
from jaxmem.envs import records
from jaxmem.envs.tasks import RowTask
from jaxmem.generate import sampler
from jaxmem.hf.source import load_tokenizer
from jaxmem.ops import batching
from jaxmem.rollout.local import LocalPolicy
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Observation
from jaxmem.rollout.teachers import ScriptedPolicy, TokenizingPolicy
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Address, Text
from tests import snippets, toy
from tests.tokenization.real_tokenizers import QWEN_NAMES, get_real_tokenizer


@dataclass
class ThreeTurnEnv:
    form: tuple = ()
    role: str = "user"
    replace: bool = False
    replies: list = field(default_factory=list)

    def reset(self):
        return Observation([{"role": "user", "content": "Begin."}], form=self.form)

    def step(self, reply):
        self.replies.append(reply)
        messages = [{"role": self.role, "content": f"Result {len(self.replies)}."}]
        return Observation(messages, len(self.replies) == 3, self.replace, form=self.form)

    def score(self):
        return 1


def run_episode(model, chat, env, **settings):
    settings = Rollout(**{"max_tokens": 12} | settings)
    policy = LocalPolicy(model, chat, Sampling(), settings)
    return roll_out(policy, RowTask([{}], lambda row: env), [0], settings).episodes[0]


def get_target_tokens(segments):
    return [token for segment in segments for token in segment.tokens[segment.loss_mask].tolist()]


def assert_trained_as_sampled(model, chat, env, episode):
    assert get_target_tokens(episode.segments) == get_target_tokens(reply.segment for reply in env.replies)
    for segment in episode.segments:
        expected = toy.compute_reference_logprobs(model, segment, vocab_size=chat.tokenizer.vocab_size)
        np.testing.assert_allclose(segment.logprobs, expected, atol=1e-4)


@pytest.fixture(autouse=True)
def merge_small_shapes(monkeypatch):
    """`ThreeTurnEnv` fits 128 cache slots and 64 tokens per turn. Each smaller shape would be compiled too."""
    monkeypatch.setattr(batching, "MIN_BUCKET_LENGTH", 64)
    monkeypatch.setattr(sampler, "MIN_CACHE_CAPACITY", 128)


@pytest.fixture(scope="module")
def chat(toy_directory):
    return Chat(load_tokenizer(toy_directory).copy_with_tokens(toy.SPACE.token_strings))


@pytest.fixture(scope="module")
def qwen3(request, tmp_path_factory, public_data, one_device):
    """A random model, and the real Qwen3 template with thinking enabled."""
    directory = toy.save_qwen(tmp_path_factory.mktemp("qwen3"), public_data, "Qwen3-0.6B")
    tokenizer = get_real_tokenizer(request, "Qwen3-0.6B").jaxmem_tokenizer
    return jaxmem.load_model(directory, mesh=one_device), Chat(tokenizer, thinking=True)


def test_sampled_tokens_are_never_retokenized(toy_model, chat):
    episode = run_episode(toy_model, chat, env := ThreeTurnEnv())
    (segment,) = episode.segments
    for reply in env.replies:
        assert chat.tokenizer.encode_escaped([reply.message["verbatim"]])[0] != get_target_tokens([reply.segment])
    assert chat.tokenizer.decode_escaped(segment.tokens.tolist()) + "<|im_end|>\n" == chat.render_messages(
        episode.messages[:-1], add_generation_prompt=False
    )
    assert segment.loss_mask.sum() == 36
    assert_trained_as_sampled(toy_model, chat, env, episode)


@pytest.mark.parametrize("append_only", [False, True])
def test_replaced_context_starts_new_segment(toy_model, chat, append_only):
    episode = run_episode(toy_model, chat, env := ThreeTurnEnv(replace=True), append_only=append_only)
    assert ["Begin" in chat.tokenizer.decode_escaped(segment.tokens.tolist()) for segment in episode.segments] == [
        1,
        0,
        0,
    ]
    assert_trained_as_sampled(toy_model, chat, env, episode)


@pytest.mark.parametrize(
    ("role", "append_only", "think_counts"),
    [("user", False, [1, 1, 1]), ("tool", False, [3]), ("user", True, [3])],
)
def test_tokens_are_trained_in_their_sampled_context(qwen3, role, append_only, think_counts):
    model, chat = qwen3
    form = ("<think>\nFirst", Text(4, until="</think>"), " hm\n</think>\n\nSo", Text(3), "<|im_end|>")
    episode = run_episode(model, chat, env := ThreeTurnEnv(form, role), append_only=append_only)
    texts = [chat.tokenizer.decode_escaped(segment.tokens.tolist()) for segment in episode.segments]
    assert [text.count("<think>") for text in texts] == think_counts
    assert [texts[-1].count(f"Result {n}") for n in (1, 2, 3)] == [1, 1, 0]
    assert episode.num_targets == 3 * 7
    assert_trained_as_sampled(model, chat, env, episode)


@pytest.mark.parametrize("name", QWEN_NAMES)
def test_tool_turns_match_template_with_loss_on_calls_only(request, name):
    real_tokenizer = get_real_tokenizer(request, name)
    reference, task = real_tokenizer.reference_tokenizer, RowTask(records.directory_rows("dev"), records.Directory)
    teacher = TokenizingPolicy(ScriptedPolicy(records.guessing_teacher), Chat(real_tokenizer.jaxmem_tokenizer))
    (episode,) = roll_out(teacher, task, [0]).episodes

    tools = task.create_env(0).reset().tools
    expected_tokens = reference.apply_chat_template(list(episode.messages), tools=tools, enable_thinking=False)[
        "input_ids"
    ]
    assert episode.segments[-1].tokens.tolist() == expected_tokens[:-1]  # Without the newline after the last turn.
    first, second = (message["tool_calls"][0]["arguments"]["name"] for message in episode.messages[1:4:2])
    call = '<tool_call>\n{{"name": "find", "arguments": {{"name": "{}"}}}}\n</tool_call><|im_end|>'.format
    assert (
        reference.decode(get_target_tokens(episode.segments))
        == f"{call(first)}{call(second)}{episode.messages[-1]['content']}<|im_end|>"
    )


def test_local_tool_call_runs_and_result_is_masked(toy_model, chat):
    class ForcedCallEnv(records.Directory):
        def reset(self):
            call = f'<tool_call>{{"name":"find","arguments":{{"name":"{self._required_names[0]}"}}}}</tool_call>'
            observation = super().reset()
            return Observation(observation.messages, tools=observation.tools, form=[Text(2), call, "<|im_end|>"])

    episode = run_episode(toy_model, chat, ForcedCallEnv(records.directory_rows("dev")[0]))
    (segment,) = episode.segments
    assert [message["role"] for message in episode.messages] == ["user", "assistant", "tool", "assistant"]
    assert "<tool_response>boss: " in chat.tokenizer.decode_escaped(segment.tokens[~segment.loss_mask].tolist())
    assert episode.num_targets == 2 + 12


def test_context_overflow_ends_or_fails_episode(toy_model, chat):
    episode = run_episode(toy_model, chat, ThreeTurnEnv(), max_context=56)
    assert (episode.events["out_of_context"], episode.rewards) == (1, {"score": 1})
    assert len(episode.segments[0].tokens) <= 56
    assert "rollout.max_context = 5" in run_episode(toy_model, chat, ThreeTurnEnv(), max_context=5).error


@pytest.mark.parametrize(("template", "expected"), [([Address()], "trie"), ([Text(3, until="two words")], "one token")])
def test_invalid_template_fails_episode(toy_model, chat, template, expected):
    assert expected in run_episode(toy_model, chat, ThreeTurnEnv(template)).error


def test_episodes_do_not_depend_on_sequence_slots(toy_directory, one_device, monkeypatch):
    monkeypatch.setattr(sampler, "get_batch_token_budget", lambda: 256)  # At most 2 rows per prefill: fewer shapes.
    model, chat = jaxmem.load_model(toy_directory, mesh=one_device), Chat(load_tokenizer(toy_directory))

    def sample_tokens(**limits):
        settings = Rollout(max_tokens=12, **limits)
        policy = LocalPolicy(model, chat, Sampling(temperature=3), settings, group=2, stop_token_ids=range(2, 60))
        rollouts = roll_out(policy, RowTask([{}], lambda row: ThreeTurnEnv()), [0] * 5, settings, group=2)
        return [get_target_tokens(episode.segments) for episode in rollouts.episodes]

    expected = sample_tokens()
    assert sample_tokens(lanes=4, episodes=6) == expected
    assert max(map(max, expected)) < 600 < model.config.vocab_size  # Padding rows of the embedding are never sampled.


def test_sampling_guide_example_runs(toy_directory):
    page = snippets.DOCS / "guides" / "sampling.md"
    namespace = snippets.run_snippet(page, replacements=[(toy.SMOLLM, str(toy_directory))])
    episodes = namespace["played"].episodes
    assert namespace["reply"].text
    assert [(episode.error, 0 < episode.num_targets <= 12) for episode in episodes] == [(None, True)] * 4
