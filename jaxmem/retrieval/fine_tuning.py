"""Contrastive fine-tuning of an embedder with hard negatives, following SkillRouter's bi-encoder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from jaxmem.distributed.preemption import raise_if_preempted
from jaxmem.distributed.sharding import get_axis_size, round_up, shard_host_array
from jaxmem.models.decoder import Decoder
from jaxmem.models.encoder import Encoder
from jaxmem.models.param_specs import Params
from jaxmem.models.text_encoders import Embedder, collate_packed_texts, compute_pooled_embeddings
from jaxmem.ops.attention import MASK_VALUE, AttentionLayout
from jaxmem.ops.batching import Bin, add_first_fit
from jaxmem.utils.progress import track_progress

ROW_LENGTH, ROWS_PER_BATCH, MAX_TEXTS_PER_ROW = 128, 24, 12
NUM_HARD_NEGATIVES = 3  # Mined for the anchor query of each group.
MAX_QUERIES_PER_ENTRY = 4  # Per group.
NUM_EPOCHS, LEARNING_RATE, LOGIT_SCALE = 3, 1e-4, 20.0

TokenizedExample = tuple[list[int], int, bool]  # (token ids, entry index, is_query)
PackedRow = Bin[TokenizedExample]


def fine_tune_embedder(
    embedder: Embedder,
    texts: Sequence[str],
    queries: Sequence[str],
    labels: Int[np.ndarray, " query"],
    nearest_entries: Int[np.ndarray, "query top"],
    max_steps: int,
    seed: int,
) -> Embedder:
    """Train `embedder` to match each query with `texts[label]`.

    `nearest_entries` are the untrained embedder's top results, of which the incorrect ones are hard negatives. A
    batch holds each entry with several of its queries, so a document is encoded once for all of them and is an
    in-batch negative for all other queries.
    """
    model, rng = embedder.model, np.random.default_rng(seed)
    num_rows = round_up(ROWS_PER_BATCH, get_axis_size(model.mesh, "batch"))
    batches, query_count = [], 0
    for batch in _generate_batches(_generate_groups(embedder, texts, queries, labels, nearest_entries, rng), num_rows):
        batches.append(batch)
        query_count += sum(is_query for row in batch for *_, is_query in row.items)
        if len(batches) == max_steps or query_count >= NUM_EPOCHS * len(queries):
            break

    trainable_params = jax.tree.map(lambda x: x.astype(jnp.float32, copy=True), model.params["layers"])
    optimizer_state = jax.jit(optax.scale_by_adam().init)(trainable_params)
    with track_progress("tune bi-encoder", len(batches)) as update_progress:
        for step, batch in enumerate(batches):
            raise_if_preempted()
            # Linear warmup over the first 10% of the steps, times linear decay.
            learning_rate = LEARNING_RATE * min((step + 1) / (0.1 * len(batches) + 1), 1) * (1 - step / len(batches))
            arrays = shard_host_array(_collate_batch(batch), model.mesh, "batch")
            trainable_params, optimizer_state = jax.block_until_ready(
                _train_step(model, trainable_params, optimizer_state, learning_rate, *arrays, embedder.pooling)
            )
            update_progress(step + 1)
    return replace(embedder, model=replace(model, params=model.params | {"layers": trainable_params}))


def _generate_groups(
    embedder: Embedder,
    texts: Sequence[str],
    queries: Sequence[str],
    labels: np.ndarray,
    nearest_entries: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[list[TokenizedExample]]:
    """Yield an infinite stream of (document, *queries) groups: an anchor query's entry, then its hard negatives."""
    queries_by_entry = defaultdict(list)
    for query_index, label in enumerate(labels.tolist()):
        queries_by_entry[label].append(query_index)
    max_tokens = min(ROW_LENGTH, embedder.max_tokens)
    while True:
        for anchor_index in rng.permutation(len(queries)):
            label = int(labels[anchor_index])
            hard_negatives = [entry for entry in nearest_entries[anchor_index].tolist() if entry != label]
            for entry in (label, *hard_negatives[:NUM_HARD_NEGATIVES]):
                query_indices = rng.permutation(queries_by_entry[entry]).tolist()
                query_indices.sort(key=lambda index: index != anchor_index)  # Put the anchor query first.
                group_texts = [embedder.document_prompt + texts[entry]]
                group_texts += [embedder.query_prompt + queries[i] for i in query_indices[:MAX_QUERIES_PER_ENTRY]]
                inputs = embedder.tokenizer.encode_inputs(group_texts, max_tokens)
                yield [(encoding.ids, entry, index > 0) for index, encoding in enumerate(inputs)]


def _generate_batches(groups: Iterator[list[TokenizedExample]], num_rows: int) -> Iterator[list[PackedRow]]:
    """Pack `groups` by first fit. A group stays in one batch, and a batch holds each example once."""
    empty_rows = rows = [PackedRow(ROW_LENGTH, MAX_TEXTS_PER_ROW) for _ in range(num_rows)]
    for group_count, group in enumerate(groups, 1):
        # Also yield periodically, because a small bank may never fill a batch.
        if group_count % (num_rows * MAX_TEXTS_PER_ROW) == 0 or (new_rows := _pack_group(rows, group)) is None:
            yield rows
            new_rows = _pack_group(empty_rows, group)
        assert new_rows is not None
        rows = new_rows


def _pack_group(rows: list[PackedRow], group: list[TokenizedExample]) -> list[PackedRow] | None:
    """Return a copy of `rows` with `group` added, or None if it does not fit."""
    rows = [replace(row, items=list(row.items)) for row in rows]
    packed = {(tuple(token_ids), entry) for row in rows for token_ids, entry, _ in row.items}
    for example in group:
        token_ids, entry, _ = example
        if (tuple(token_ids), entry) not in packed and add_first_fit(rows, example, len(token_ids)) is None:
            return None
    return rows


def _collate_batch(rows: list[PackedRow]) -> tuple[np.ndarray, AttentionLayout, np.ndarray, np.ndarray]:
    inputs = [[(ids, [0] * len(ids)) for ids, *_ in row.items] for row in rows]
    tokens, _, layout = collate_packed_texts(inputs, len(rows), ROW_LENGTH)
    entry_indices = np.full((len(rows), MAX_TEXTS_PER_ROW), -1, np.int32)
    is_query = np.zeros(entry_indices.shape, bool)
    for row_index, row in enumerate(rows):
        for index, example in enumerate(row.items):
            _, entry_indices[row_index, index], is_query[row_index, index] = example
    return tokens, layout, entry_indices, is_query


@partial(jax.jit, static_argnames="pooling", donate_argnames=("trainable_params", "optimizer_state"))
def _train_step(
    model: Encoder | Decoder,
    trainable_params: Params,
    optimizer_state: optax.OptState,
    learning_rate: float,
    tokens: Array,
    layout: AttentionLayout,
    entry_indices: Array,
    is_query: Array,
    pooling: str,
) -> tuple[Params, optax.OptState]:
    entry_indices, is_query = entry_indices.ravel(), is_query.ravel()
    is_document = ~is_query & (entry_indices >= 0)

    def compute_loss(layers: Params) -> Array:
        tuned_model = replace(model, params=model.params | {"layers": layers})
        type_ids = jnp.zeros_like(tokens)
        vectors = compute_pooled_embeddings(tuned_model, tokens, type_ids, layout, pooling, MAX_TEXTS_PER_ROW)
        vectors = vectors.reshape(len(entry_indices), -1)
        logprobs = jax.nn.log_softmax(jnp.where(is_document, LOGIT_SCALE * vectors @ vectors.T, MASK_VALUE))
        is_positive = is_query[:, None] & is_document & (entry_indices[:, None] == entry_indices)
        return -logprobs.sum(where=is_positive) / jnp.maximum(is_query.sum(), 1)

    updates, optimizer_state = optax.scale_by_adam().update(jax.grad(compute_loss)(trainable_params), optimizer_state)
    return optax.tree.add_scale(trainable_params, -learning_rate, updates), optimizer_state
