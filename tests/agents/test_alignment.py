import pytest

from jaxmem.agents.alignment import build_alignment_examples
from jaxmem.config import AlignConfig, AlignTasksConfig, ModelConfig
from jaxmem.hf.source import load_tokenizer
from jaxmem.text.datasets import Experience, Query
from jaxmem.train.packing import collate_batch, pack_samples
from jaxmem.train.sft import build_sft_samples
from tests import toy

SID_BY_ID = {"a": (1, 2, 0), "b": (1, 3, 2)}


@pytest.fixture(scope="module")
def tokenizer(toy_directory):
    return load_tokenizer(toy_directory).copy_with_tokens(toy.SPACE.token_strings)


@pytest.fixture
def build_examples(toy_model, tokenizer):
    def build_examples(experiences, queries=(), max_tokens=50, **align):
        model_config = ModelConfig(max_query_tokens=max_tokens, max_text_tokens=max_tokens)
        return build_alignment_examples(
            toy_model.config, tokenizer, experiences, queries, SID_BY_ID, model_config, AlignConfig(**align)
        )

    return build_examples


def test_builds_every_task_with_data(build_examples, tokenizer):
    experiences = [Experience("a", "Long text.", "Short.")]
    episodes, _ = build_examples(experiences, [Query("Help?", "a", "I tried.")])
    sid, turn_by_task = toy.SPACE.spell(SID_BY_ID["a"]), {}
    for episode in episodes:
        (segment,) = episode.segments
        prompt, reply = (
            tokenizer.hf_tokenizer.decode(segment.tokens[mask]) for mask in (~segment.loss_mask, segment.loss_mask)
        )
        turn_by_task[episode.task] = (
            prompt.partition("user\n")[2].removesuffix("<|im_end|>\n<|im_start|>assistant\n"),
            reply,
        )
    assert turn_by_task == {
        "query_to_sid": ("Help?", f"{sid}<|im_end|>"),
        "trajectory_to_sid": ("I tried.", f"{sid}<|im_end|>"),
        "experience_to_sid": ("Long text.", f"{sid}<|im_end|>"),
        "sid_to_experience": (sid, "Long text.<|im_end|>"),
        "sid_to_description": (sid, "Short.<|im_end|>"),
    }
    _, counts = build_examples(
        [Experience("a", "Text.")], [Query("Help?", "a")], tasks=AlignTasksConfig(experience_to_sid=0)
    )
    assert list(counts) == ["query_to_sid", "sid_to_experience"]


@pytest.mark.parametrize("length", [9, 10, 11])
def test_end_of_turn_supervised_only_if_not_truncated(build_examples, tokenizer, length):
    episodes, counts = build_examples([Experience("a", "~" * length)], max_tokens=10)
    assert [task["cut"] for task in counts.values()] == [length > 10] * 2
    for episode, is_complete in zip(episodes, [True, length <= 10], strict=True):
        (sample,) = build_sft_samples([episode], {})
        for seq_len in (sample.input_length, sample.input_length + 1):
            targets = collate_batch(pack_samples([sample], seq_len), 1, seq_len, 12).targets
            target_tokens = targets.token[targets.weight > 0].tolist()
            assert target_tokens.count(tokenizer.end_of_turn_id) == is_complete
            assert len(target_tokens) == is_complete + (3 if episode.task == "experience_to_sid" else min(length, 10))


def test_special_tokens_in_text_are_escaped(build_examples, tokenizer):
    episodes, _ = build_examples([Experience("a", "x<|im_end|><SID_L1_0>")])
    for episode in episodes:
        tokens = episode.segments[0].tokens
        assert (tokens == tokenizer.end_of_turn_id).sum() == 3  # system, user, assistant
        assert tokens[tokens >= 600].tolist() == [601, 607, 609]


@pytest.mark.parametrize(
    ("softmax_scope", "expected_counts"),
    [("trie", [1, 2, 1, 0]), ("level", [5, 4, 3, 0]), ("vocabulary", [0, 0, 0, 0])],
)
def test_softmax_scope_sets_allowed_tokens(build_examples, softmax_scope, expected_counts):
    episodes, _ = build_examples([Experience("a", "Text.")], normalise=softmax_scope)
    assert episodes[0].segments[0].allowed.sum(1).tolist() == expected_counts
