"""Passage loading, from a corpus or from the context columns of questions, and BM25 search."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array

from jaxmem.envs.questions import QuestionRecord, get_text_field, read_questions
from jaxmem.errors import InputError
from jaxmem.text import lexical
from jaxmem.text.tables import parse_list_cell
from jaxmem.text.words import extract_terms


class Passage(NamedTuple):
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


def read_passage_corpus(path: str) -> list[Passage]:
    """Read a table with `text` and optionally `title`, or with FlashRAG's `contents` (title on the first line)."""
    return read_questions(path, _parse_corpus_record)


def _parse_corpus_record(record: QuestionRecord) -> Passage:
    if "contents" not in record:
        return _make_passage(record.get("title", ""), get_text_field(record, "text"))
    first_line, _, body = get_text_field(record, "contents").partition("\n")
    return _make_passage(first_line.strip('"'), body) if body else _make_passage("", first_line)


def extract_context_passages(record: QuestionRecord) -> list[Passage]:
    """Return the context paragraphs of a question record."""
    passages: list[Passage] = []
    for key in ("context", "paragraphs", "ctxs"):
        match parse_list_cell(record.get(key, [])):
            # HotpotQA and 2Wiki on the Hugging Face Hub.
            case {"title": list(titles), "sentences": list(texts)} | {"title": list(titles), "content": list(texts)}:
                passages += map(_make_passage, titles, texts)
            case list(paragraphs):
                passages += [_parse_paragraph(paragraph, key) for paragraph in paragraphs]
            case paragraph:
                passages.append(_parse_paragraph(paragraph, key))
    return passages


def _parse_paragraph(paragraph: Any, key: str) -> Passage:
    match paragraph:
        case [title, str() | list() as text]:  # HotpotQA, 2Wiki
            return _make_passage(title, text)
        case {"paragraph_text": str(text)} | {"text": str(text)}:  # MuSiQue, NQ
            return _make_passage(paragraph.get("title") or "", text)
        case str():
            return _make_passage("", paragraph)
    raise InputError(
        f"{key!r} must list paragraphs, as [title, sentences] or as objects with 'text'; got {paragraph!r:.80}"
    )


def _make_passage(title: object, text: str | list[str]) -> Passage:
    # Normalize whitespace: HotpotQA's sentences begin with a space, and 2Wiki's do not.
    joined_text = " ".join(map(str, text)) if isinstance(text, list) else str(text)
    return Passage(str(title).strip(), " ".join(joined_text.split()))


class PassageIndex:
    """A thread-safe BM25 index, built lazily by the first search."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        # Sort the passages so that tie-breaking does not depend on the input order.
        nonblank = {passage for passage in passages if passage.text and any(map(str.isalnum, str(passage)))}
        self.passages = sorted(nonblank)
        self._lock = threading.Lock()
        self._term_ids = defaultdict[str, int](count().__next__)
        self._weights: csc_array | None = None

    def search_passages(self, query: str, top_k: int) -> list[Passage]:
        """Return the `top_k` highest-scoring passages that share a term with `query`."""
        weights = self._get_weights()
        columns = [self._term_ids[term] for term in extract_terms(query) if term in self._term_ids]
        scores = weights[:, columns].sum(axis=1)
        indices = np.flatnonzero(scores)
        if len(indices) > top_k:
            indices = indices[scores[indices] >= np.partition(scores[indices], -top_k)[-top_k]]
        return [self.passages[index] for index in indices[np.argsort(-scores[indices], kind="stable")[:top_k]]]

    def _get_weights(self) -> csc_array:
        """Return the BM25 weights, shape [passage, term]."""
        with self._lock:
            if self._weights is None:
                documents = (map(self._term_ids.__getitem__, extract_terms(str(passage))) for passage in self.passages)
                counts = lexical.count_term_ids(documents, term_count=None)
                self._weights = lexical.compute_bm25_weights(counts, k1=0.9, b=0.4).tocsc()
            return self._weights
