import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem.ops.attention import make_attention_mask
from jaxmem.train.packing import WeightedSample, collate_batch, get_shared_prefix_length, pack_samples
from jaxmem.types import Segment

token_lists = st.lists(st.integers(1, 3), min_size=1, max_size=7)
group_lists = st.lists(st.tuples(token_lists, st.lists(token_lists, min_size=1, max_size=5)), min_size=1, max_size=6)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(group_lists, st.integers(13, 40), st.booleans())
def test_each_target_is_packed_once_with_its_context(groups, row_length, share_prefix):
    samples, expected = [], []
    for prompt, replies in groups:
        segments = [Segment.from_turn(prompt, reply) for reply in replies]
        samples += [
            WeightedSample(segment, 1.0, get_shared_prefix_length(segments) * share_prefix) for segment in segments
        ]
        expected += [prompt + reply[: i + 1] for reply in replies for i in range(len(reply))]

    rows = pack_samples(samples, row_length)
    batch = collate_batch(rows, len(rows), row_length, 0)
    attention_mask = make_attention_mask(batch.layout, batch.layout)
    actual = []
    for row, slot in zip(*np.nonzero(batch.targets.weight), strict=True):
        context = np.flatnonzero(attention_mask[row, batch.targets.hidden_index[row, slot]])
        assert batch.layout.position_ids[row, context].tolist() == list(range(len(context)))
        actual.append([*batch.tokens[row, context].tolist(), batch.targets.token[row, slot]])
    assert sorted(actual) == sorted(expected)


def test_duplicate_replies_and_prefixes_are_stored_once():
    segments = [Segment.from_turn([1, 2, 3], [7, 8, 9 + n % 2, 4, 5]) for n in range(4)]
    (row,) = pack_samples(
        [WeightedSample(segment, 1.0, get_shared_prefix_length(segments)) for segment in segments], 32
    )
    assert (row.num_tokens, row.num_targets) == (5 + 2 * 2, 4 * 5)


def test_group_prompt_is_stored_once():
    segments = [Segment.from_turn(list(range(1, 41)), [50 + n, 60, 61, 62]) for n in range(8)]
    (row,) = pack_samples(
        [WeightedSample(segment, 1.0, get_shared_prefix_length(segments)) for segment in segments], 64
    )
    assert row.num_tokens == 40 + 8 * 3
