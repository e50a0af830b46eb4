import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmem.ops.attention import (
    NO_PREFIX_SEGMENT_ID,
    QUERY_BLOCK_SIZE,
    AttentionLayout,
    compute_attention,
    make_causal_layout,
)


def compute_reference_attention(q, k, v):
    """Compute causal attention in float64 for one sequence of shape [seq_len, head, dim]."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    exp_logits = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])))
    return np.einsum("hqk,khd->qhd", exp_logits / exp_logits.sum(-1, keepdims=True), v)


def run_attention(q, k, v, layout):
    return np.asarray(
        jax.jit(compute_attention)(q[None], k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None], layout, layout)
    )[0]


@pytest.mark.parametrize("unit", [3, QUERY_BLOCK_SIZE // 4], ids=["single-block", "blockwise"])
def test_packed_and_shared_sequences_equal_separate_ones(unit):
    # A prefix, an independent sequence, then two segments that share the prefix.
    prefix, independent, left, right = np.split(np.arange(7 * unit), [2 * unit, 3 * unit, 6 * unit])
    sequences = [independent, np.append(prefix, left), np.append(prefix, right)]
    position_ids, segment_ids, prefix_segment_ids = np.zeros((3, 1, 7 * unit), np.int32)
    for sequence in sequences:
        position_ids[0, sequence] = np.arange(len(sequence))
    for segment_id, part in enumerate((prefix, independent, left, right), 1):
        segment_ids[0, part], prefix_segment_ids[0, part] = segment_id, 1 if segment_id > 2 else NO_PREFIX_SEGMENT_ID
    layout = AttentionLayout(position_ids, segment_ids, prefix_segment_ids)
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(7 * unit, num_heads, 8)).astype(np.float32) for num_heads in (4, 2, 2))

    packed = run_attention(q, k, v, layout)
    for sequence in sequences:
        np.testing.assert_allclose(
            packed[sequence], compute_reference_attention(q[sequence], k[sequence], v[sequence]), atol=1e-5
        )

    k[left] += 1
    v[left] += 1
    changed = (run_attention(q, k, v, layout) != packed).any(axis=(1, 2))
    assert np.flatnonzero(changed).tolist() == left.tolist()


def test_backward_memory_is_subquadratic():
    seq_len = 16 * QUERY_BLOCK_SIZE
    layout = make_causal_layout(jnp.array([seq_len]), seq_len)
    q, k = jnp.zeros((1, seq_len, 1, 8)), jnp.zeros((1, 1, seq_len, 8))
    backward = jax.jit(jax.grad(lambda q, k, layout: compute_attention(q, k, k, layout, layout).sum(), (0, 1)))
    assert backward.lower(q, k, layout).compile().memory_analysis().temp_size_in_bytes < 4 * seq_len * seq_len / 2
