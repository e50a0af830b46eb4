"""The fused backends on CPU: splash in interpret mode, and cuDNN's query chunks with XLA's attention."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem.ops import cudnn_attention, splash_attention
from jaxmem.ops.attention import (
    NO_PREFIX_SEGMENT_ID,
    PADDING_SEGMENT_ID,
    AttentionLayout,
    compute_attention,
    make_attention_mask,
    make_causal_layout,
)
from jaxmem.ops.attention_backends import KernelConfig, compute_self_attention
from jaxmem.train.packing import pack_samples
from tests import toy
from tests.train.test_step import ROW_LENGTH, compute_sft_gradients, make_samples


def make_random_layout(rng, seq_len):
    """Return segments of very different lengths, some with an earlier segment as their prefix, then padding."""
    position_ids, segment_ids, prefix_segment_ids = (
        np.zeros(seq_len, np.int32),
        np.full(seq_len, PADDING_SEGMENT_ID),
        np.full(seq_len, NO_PREFIX_SEGMENT_ID),
    )
    start, prefix_lengths = 0, {}
    while (end := start + int(rng.choice([1, 7, seq_len // 10, seq_len // 3]))) < seq_len:
        prefix_id = int(rng.choice([NO_PREFIX_SEGMENT_ID, *prefix_lengths]))
        position_ids[start:end] = prefix_lengths.get(prefix_id, 0) + np.arange(end - start)
        segment_ids[start:end], prefix_segment_ids[start:end] = start + 1, prefix_id
        if prefix_id == NO_PREFIX_SEGMENT_ID:
            prefix_lengths[start + 1] = end - start
        start = end
    return AttentionLayout(position_ids, segment_ids.astype(np.int32), prefix_segment_ids.astype(np.int32))


@pytest.mark.parametrize("target", ["tpu", "gpu"])
def test_fused_backend_matches_plain_forward_and_backward(one_device, monkeypatch, target):
    monkeypatch.setattr(cudnn_attention, "MIN_QUERY_CHUNK_SIZE", 192)
    rng, seq_len = np.random.default_rng(0), 500
    q, cotangent = rng.normal(size=(2, 2, seq_len, 4, 16)).astype(np.float32)
    k, v = rng.normal(size=(2, 2, 2, seq_len, 16)).astype(np.float32)
    kernel_config = KernelConfig(target_platform=target, emulated=True)

    def make_value_and_vjp(attention_fn):
        @jax.jit
        def compute_value_and_vjp(k, layout):
            token_mask = (layout.segment_ids != PADDING_SEGMENT_ID)[..., None, None]
            output, vjp_fn = jax.vjp(lambda *qkv: attention_fn(*qkv, layout) * token_mask, q, k, v)
            return output, vjp_fn(cotangent)

        return compute_value_and_vjp

    fused = make_value_and_vjp(lambda *inputs: compute_self_attention(*inputs, kernel_config, one_device))
    plain = make_value_and_vjp(lambda *inputs: compute_attention(*inputs, inputs[-1]))
    for _ in range(4):
        layout = jax.tree.map(lambda *rows: np.stack(rows), *(make_random_layout(rng, seq_len) for _ in range(2)))
        toy.assert_trees_close(fused(k, layout), plain(k, layout), 2e-5)

    # Editing a segment that is not a prefix leaves all other outputs bit-identical.
    edited = layout.segment_ids == layout.segment_ids.max(1, keepdims=True)
    changed = fused(k + edited[:, None, :, None], layout)[0] != fused(k, layout)[0]
    assert changed.any() and not np.asarray(changed)[~edited].any()


def test_splash_skips_only_fully_masked_blocks():
    rng, skipped = np.random.default_rng(0), 0
    for _ in range(20):
        row = make_random_layout(rng, 256)
        start = np.maximum.accumulate(np.where(np.diff(row.segment_ids, prepend=-1), np.arange(256), 0))
        segment_blocks, prefix_blocks = np.hsplit(np.asarray(splash_attention._compute_block_mask(row, start, 16)), 2)
        rows = jax.tree.map(lambda x: x[None], row)
        mask = np.asarray(make_attention_mask(rows, rows))[0] & (row.segment_ids != PADDING_SEGMENT_ID)
        same_segment = row.segment_ids[:, None] == row.segment_ids
        for block_mask, pairs in ((segment_blocks, mask & same_segment), (prefix_blocks, mask & ~same_segment)):
            assert (block_mask >= pairs.reshape(16, 16, 16, 16).any((1, 3))).all()
        skipped += 1 - (segment_blocks.sum() + prefix_blocks.sum()) / (16 * 17)
    assert skipped / 20 > 0.5


@pytest.mark.parametrize(("target", "remat"), [("tpu", "attention"), ("gpu", False)])
def test_packed_fused_gradients_match_unpacked_plain_gradients(toy_directory, toy_model, target, remat):
    """The mesh's tensor axis is larger than the number of KV heads."""
    samples = make_samples(toy_model)
    unpacked = [pack_samples([replace(sample, prefix_length=0)], ROW_LENGTH)[0] for sample in samples]
    model = toy.load_sid_model(toy_directory, jaxmem.make_mesh(1, 2, 4, jax.devices("cpu")))
    model = replace(model, kernel_config=KernelConfig(target_platform=target, emulated=True), remat=remat)
    toy.assert_trees_close(
        compute_sft_gradients(model, pack_samples(samples, ROW_LENGTH), 8),
        compute_sft_gradients(toy_model, unpacked, 8),
        1e-5,
    )


@pytest.mark.parametrize("target", ["tpu", "gpu", "cpu"])
def test_memory_is_subquadratic_at_32k_tokens(one_device, target):
    seq_len, kernel_config = 32_000, KernelConfig(target_platform=target, emulated=True)
    q, k = jnp.zeros((1, seq_len, 1, 8)), jnp.zeros((1, 1, seq_len, 8))
    backward = jax.grad(
        lambda q, k, layout: compute_self_attention(q, k, k, layout, kernel_config, one_device).sum(), (0, 1)
    )
    traced = jax.jit(backward).trace(q, k, make_causal_layout(jnp.array([seq_len]), seq_len))
    # Each array, and the peak memory, is far smaller than one float32 [seq_len, seq_len] matrix.
    assert max(toy.list_array_sizes(traced.lower().as_text())) < seq_len * seq_len / 8
    if target != "gpu":  # The emulation of cuDNN materializes logits that cuDNN does not.
        assert traced.lower().compile().memory_analysis().temp_size_in_bytes < seq_len * seq_len


def test_backend_selection_follows_platform_dtype_and_environment(one_device, monkeypatch):
    def select_backend(target, dtype="bfloat16", seq_len=4096):
        return KernelConfig(target_platform=target).select_attention_backend(one_device, dtype, seq_len, 128)

    assert [select_backend(target) for target in ("tpu", "gpu", "cpu")] == ["splash", "cudnn", "plain"]
    assert {
        select_backend("tpu", "float32"),
        select_backend("gpu", seq_len=32),
        select_backend("tpu", seq_len=2**16 + 1),
    } == {"plain"}
    monkeypatch.setenv("JAXMEM_ATTENTION", "plain")
    assert select_backend("tpu") == "plain"
    monkeypatch.setenv("JAXMEM_ATTENTION", "flash")
    with pytest.raises(jaxmem.InputError, match="JAXMEM_ATTENTION"):
        KernelConfig()
