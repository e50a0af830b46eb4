"""Embedding and reranking of texts with frozen models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tokenizers import Encoding

from jaxmem.distributed.hosts import gather_array
from jaxmem.distributed.sharding import get_axis_size, shard_host_array
from jaxmem.models import decoder, encoder
from jaxmem.models.decoder import Decoder
from jaxmem.models.encoder import Encoder
from jaxmem.ops.attention import NO_PREFIX_SEGMENT_ID, AttentionLayout
from jaxmem.ops.batching import batch_by_length, get_batch_token_budget, get_warmup_lengths, pack_by_length
from jaxmem.ops.layers import einsum_f32
from jaxmem.tokenization.tokenizer import Tokenizer

POOLING_MODES = ("cls", "mean", "max", "lasttoken")
MIN_PACKED_SEQ_LEN = 128  # Short texts are packed into rows of this length, at which attention is still cheap.
MAX_TEXTS_PER_ROW = 8

EncoderInput = tuple[list[int], list[int]]  # Token ids and token type ids.


@dataclass(frozen=True)
class Embedder:
    """Maps texts to unit vectors, as sentence-transformers does. Texts are truncated to `max_tokens`."""

    model: Encoder | Decoder
    tokenizer: Tokenizer
    pooling: str
    max_tokens: int
    query_prompt: str = ""
    document_prompt: str = ""

    def __call__(self, texts: Sequence[str], prompt: str = "") -> Float[np.ndarray, "text hidden"]:
        encodings = self.tokenizer.encode_inputs([prompt + text for text in texts], self.max_tokens)
        output = np.empty((len(texts), self.model.config.hidden_size), np.float32)
        return _run_batched(output, partial(_embed_batch, pooling=self.pooling), self.model, encodings)

    def warm_up(self) -> None:
        """Compile every batch shape."""
        _compile_all_shapes(partial(_embed_batch, pooling=self.pooling), self.model, self.max_tokens)

    def count_truncated(self, texts: Sequence[str], prompt: str = "") -> int:
        encodings = self.tokenizer.encode_inputs([prompt + text for text in texts], self.max_tokens + 1)
        return sum(len(encoding) > self.max_tokens for encoding in encodings)


@dataclass(frozen=True)
class Reranker:
    """Scores (query, text) pairs with a cross-encoder. A pair over `max_tokens` is truncated on its longer side."""

    model: Encoder
    tokenizer: Tokenizer
    max_tokens: int
    score_cache: dict[tuple[str, str], float] | None = None

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> Float[np.ndarray, " pair"]:
        scores = {} if self.score_cache is None else self.score_cache
        new_pairs = [pair for pair in dict.fromkeys(pairs) if pair not in scores]
        encodings = self.tokenizer.encode_inputs(new_pairs, self.max_tokens)
        logits = _run_batched(np.empty(len(new_pairs), np.float32), _rerank_batch, self.model, encodings)
        scores.update(zip(new_pairs, logits, strict=True))
        return np.array([scores[pair] for pair in pairs], np.float32)

    def warm_up(self) -> None:
        """Compile every batch shape."""
        _compile_all_shapes(_rerank_batch, self.model, self.max_tokens)

    def copy_with_cache(self) -> "Reranker":
        """Return a copy that caches the score of each pair."""
        return replace(self, score_cache={})

    def count_truncated(self, pairs: Sequence[tuple[str, str]]) -> int:
        encodings = self.tokenizer.encode_inputs(pairs, self.max_tokens + 1)
        return sum(len(encoding) > self.max_tokens for encoding in encodings)


def _compile_all_shapes(forward_fn: Callable, model: Encoder | Decoder, max_length: int) -> None:
    token_budget, num_devices = get_batch_token_budget(), get_axis_size(model.mesh, "batch")
    lengths = get_warmup_lengths(max(max_length, MIN_PACKED_SEQ_LEN), token_budget, num_devices)
    for _, batch_size, seq_len in batch_by_length(lengths, token_budget, num_devices):
        batch = shard_host_array(collate_packed_texts([], batch_size, seq_len), model.mesh, "batch")
        jax.block_until_ready(forward_fn(model, *batch))


def _run_batched(
    output: np.ndarray, forward_fn: Callable, model: Encoder | Decoder, encodings: list[Encoding]
) -> np.ndarray:
    inputs = [(encoding.ids, encoding.type_ids) for encoding in encodings]
    rows, pending = pack_by_length([len(ids) for ids, _ in inputs], MIN_PACKED_SEQ_LEN, MAX_TEXTS_PER_ROW), []
    lengths = [sum(len(inputs[index][0]) for index in row) for row in rows]
    token_budget, num_devices = get_batch_token_budget(), get_axis_size(model.mesh, "batch")
    for row_indices, batch_size, seq_len in batch_by_length(lengths, token_budget, num_devices):
        batch_rows = [rows[row_index] for row_index in row_indices]
        batch = collate_packed_texts([[inputs[index] for index in row] for row in batch_rows], batch_size, seq_len)
        pending.append((batch_rows, forward_fn(model, *shard_host_array(batch, model.mesh, "batch"))))
    for batch_rows, result in pending:
        for row, values in zip(batch_rows, gather_array(result), strict=False):
            output[row] = values[: len(row)]
    return output


def collate_packed_texts(
    rows: Sequence[Sequence[EncoderInput]], batch_size: int, seq_len: int
) -> tuple[np.ndarray, np.ndarray, AttentionLayout]:
    """Return token ids, token type ids and the layout. The texts of each row have segment ids 1, 2, ..."""
    tokens, token_types, position_ids, segment_ids = np.zeros((4, batch_size, seq_len), np.int32)
    for row, texts in enumerate(rows):
        start = 0
        for segment_id, (ids, type_ids) in enumerate(texts, 1):
            span = row, slice(start, start := start + len(ids))
            tokens[span], token_types[span] = ids, type_ids
            position_ids[span], segment_ids[span] = np.arange(len(ids)), segment_id
    layout = AttentionLayout(position_ids, segment_ids, np.full_like(segment_ids, NO_PREFIX_SEGMENT_ID))
    return tokens, token_types, layout


@partial(jax.jit, static_argnames="pooling")
def _embed_batch(
    model: Encoder | Decoder, tokens: Array, token_types: Array, layout: AttentionLayout, pooling: str
) -> Array:
    return compute_pooled_embeddings(model, tokens, token_types, layout, pooling, MAX_TEXTS_PER_ROW)


def compute_pooled_embeddings(
    model: Encoder | Decoder, tokens: Array, token_types: Array, layout: AttentionLayout, pooling: str, num_texts: int
) -> Float[Array, "batch text hidden"]:
    """Return a unit vector for each of the segments 1 to `num_texts` of each row."""
    if isinstance(model, Decoder):
        hidden = decoder.forward(model, tokens, layout)
    else:
        hidden = encoder.forward(model, tokens, token_types, layout)
    text_mask = layout.segment_ids[:, None] == 1 + jnp.arange(num_texts)[:, None]
    position_ids = layout.position_ids[:, None]
    if pooling == "max":
        pooled = jnp.where(text_mask[..., None], hidden[:, None], -1e9).max(2)
    else:
        is_last = position_ids == text_mask.sum(2, keepdims=True) - 1
        pooling_masks = {"cls": position_ids == 0, "mean": text_mask, "lasttoken": is_last}
        # A sum suffices for the mean, because the result is normalized.
        pooled = einsum_f32("bnt,btw->bnw", (text_mask & pooling_masks[pooling]).astype(hidden.dtype), hidden)
    return pooled * jax.lax.rsqrt(jnp.square(pooled).sum(-1, keepdims=True) + 1e-24)


@jax.jit
def _rerank_batch(model: Encoder, tokens: Array, token_types: Array, layout: AttentionLayout) -> Array:
    first_positions = (layout.segment_ids[:, None] == 1 + jnp.arange(MAX_TEXTS_PER_ROW)[:, None]).argmax(2)
    return encoder.compute_relevance_logits(model, encoder.forward(model, tokens, token_types, layout, first_positions))
