"""Exact blockwise inner-product search over dense or sparse vectors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array, vstack

BLOCK_SIZE = 4096
INVALID_INDEX = -1  # Pads index arrays, and marks failed lookups.

type Matrix = np.ndarray | csr_array


@dataclass(frozen=True)
class VectorTable:
    """One vector per SID, sorted by flat index. Searches skip the rows in `stale_mask`."""

    flat_indices: Int[np.ndarray, " row"]
    vectors: Matrix
    stale_mask: Bool[np.ndarray, " row"] | None = None

    def update_stale_mask(self, flat_indices: Int[np.ndarray, " sid"], is_stale: Bool[np.ndarray, " sid"]) -> Self:
        """Return a copy with the stale flags of `flat_indices` set to `is_stale`. SIDs without a row are ignored."""
        stale_mask = np.zeros(len(self.flat_indices), bool) if self.stale_mask is None else self.stale_mask.copy()
        rows = find_indices(self.flat_indices, flat_indices)
        stale_mask[rows[rows != INVALID_INDEX]] = is_stale[rows != INVALID_INDEX]
        return replace(self, stale_mask=stale_mask)

    def find_rows(self, flat_indices: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        """Return the row of each flat index, or INVALID_INDEX if it is missing or stale."""
        rows = find_indices(self.flat_indices, flat_indices)
        if self.stale_mask is None:
            return rows
        return np.where(np.append(self.stale_mask, True)[rows], INVALID_INDEX, rows)

    def iter_score_blocks(self, queries: Matrix) -> Iterator[Float[np.ndarray, "query row"]]:
        columns = queries.T if isinstance(queries, np.ndarray) else queries.T.tocsr()
        for start in range(0, len(self.flat_indices), BLOCK_SIZE):
            span = slice(start, start + BLOCK_SIZE)
            scores = self.vectors[span] @ columns
            scores = (scores if isinstance(scores, np.ndarray) else scores.toarray()).T
            yield scores if self.stale_mask is None else np.where(self.stale_mask[span], -np.inf, scores)


def merge_tables(tables: Sequence[VectorTable]) -> VectorTable:
    """Merge the non-stale rows of `tables` into one table."""
    index_parts, parts = [], []
    for table in tables:
        valid = np.arange(len(table.flat_indices)) if table.stale_mask is None else np.flatnonzero(~table.stale_mask)
        index_parts.append(table.flat_indices[valid])
        parts.append(table.vectors[valid])
    flat_indices = np.concatenate(index_parts)
    rows = np.vstack(parts) if isinstance(parts[0], np.ndarray) else vstack(parts, format="csr")
    order = np.argsort(flat_indices)
    return VectorTable(flat_indices[order], rows[order])


def find_indices(
    sorted_values: Int[np.ndarray, " row"], values: Int[np.ndarray, "*batch"]
) -> Int[np.ndarray, "*batch"]:
    """Return the index of each of `values` in `sorted_values`, or INVALID_INDEX if it is missing."""
    if not len(sorted_values):
        return np.full_like(values, INVALID_INDEX)
    rows = np.minimum(np.searchsorted(sorted_values, values), len(sorted_values) - 1)
    return np.where(sorted_values[rows] == values, rows, INVALID_INDEX)


def search_tables(
    tables: Sequence[VectorTable], queries: Matrix, top_k: int, starts: Int[np.ndarray, " query"] | None = None
) -> Int[np.ndarray, "query top"]:
    """Return the flat indices of the `top_k` highest-scoring rows for each query.

    With `starts`, the rows of `queries` from one start to the next form one query, scored by their maximum.
    """
    blocks = (block for table in tables for block in table.iter_score_blocks(queries))
    query_count = queries.shape[0] if starts is None else len(starts)
    if starts is not None and query_count < queries.shape[0]:
        blocks = (np.maximum.reduceat(block, starts) for block in blocks)
    scores, columns = select_top_k(blocks, query_count, top_k)
    flat_indices = np.concatenate([table.flat_indices for table in tables])
    return np.where(scores > -np.inf, flat_indices[columns], INVALID_INDEX)


def compute_candidate_scores(
    tables: Sequence[VectorTable], queries: Matrix, flat_indices: Int[np.ndarray, "query selected"]
) -> Float[np.ndarray, "query selected"]:
    """Return each query's inner product with its candidates, or 0 for a candidate that no table has."""
    scores = np.zeros(flat_indices.shape, np.float32)
    for table in tables:
        candidate_rows = table.find_rows(flat_indices)
        for query, rows, query_scores in zip(_iter_dense_vectors(queries), candidate_rows, scores, strict=True):
            query_scores[rows != INVALID_INDEX] = table.vectors[rows[rows != INVALID_INDEX]] @ query
    return scores


def _iter_dense_vectors(queries: Matrix) -> Iterator[Float[np.ndarray, " dim"]]:
    """Yield each row as a dense vector. Sparse rows reuse one buffer, so the cost is that of their nonzeros."""
    if isinstance(queries, np.ndarray):
        yield from queries
        return
    buffer = np.zeros(queries.shape[1], np.float32)
    for span in starmap(slice, pairwise(queries.indptr)):
        buffer[queries.indices[span]] = queries.data[span]
        yield buffer
        buffer[queries.indices[span]] = 0


def select_top_k(
    blocks: Iterable[Float[np.ndarray, "query column"]], query_count: int, top_k: int
) -> tuple[Float[np.ndarray, "query top"], Int[np.ndarray, "query top"]]:
    """Return the top scores and their columns over horizontally concatenated blocks. Ties go to the lower column."""
    scores, columns, column_offset = np.zeros((query_count, 0), np.float32), np.zeros((query_count, 0), np.int64), 0
    for block in blocks:
        if scores.shape[1] < top_k:
            order = np.argsort(-block, axis=1, kind="stable")[:, :top_k]
            block_scores = np.take_along_axis(block, order, 1)
        else:
            block_scores, order = _select_above_threshold(block, scores[:, -1:])
        scores, columns = np.hstack([scores, block_scores]), np.hstack([columns, column_offset + order])
        indices = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
        scores, columns = np.take_along_axis(scores, indices, 1), np.take_along_axis(columns, indices, 1)
        column_offset += block.shape[1]
    return scores, columns


def _select_above_threshold(block: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores above each row's threshold and their columns, padded. Few remain after the first blocks."""
    row, column = np.nonzero(block > threshold)
    output_column = np.arange(len(row)) - np.searchsorted(row, row)
    scores = np.full((len(block), output_column.max(initial=-1) + 1), -np.inf, block.dtype)
    columns = np.zeros(scores.shape, np.int64)
    scores[row, output_column], columns[row, output_column] = block[row, column], column
    return scores, columns
