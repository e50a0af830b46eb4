"""`Memory`, the search API of a finished run or an export."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, starmap
from numbers import Integral, Real
from pathlib import Path
from typing import Literal, Self

import numpy as np
from jax.sharding import Mesh

from jaxmem.agents.prompts import encode_text_prompts
from jaxmem.config import MAX_BEAMS, Recipe
from jaxmem.config.loading import load_recipe
from jaxmem.distributed.runtime import enable_compilation_cache
from jaxmem.distributed.sharding import shard_host_array
from jaxmem.errors import InputError
from jaxmem.generate.beam_search import generate_ranked_sids, warmup_beam_search
from jaxmem.hf.configs import SID_METADATA_FILENAME, read_sid_metadata
from jaxmem.hf.load import load_model, load_reranker
from jaxmem.hf.source import load_tokenizer
from jaxmem.memory.bank import Bank, Entry, MissingEntryError
from jaxmem.memory.changes import LogPosition, get_common_revision, get_log_position
from jaxmem.memory.schema import codes_to_flat_index, flat_index_to_codes
from jaxmem.models.text_encoders import Embedder, Reranker
from jaxmem.ops.vector_tables import INVALID_INDEX, find_indices
from jaxmem.retrieval.candidates import add_reranker_scores, collect_candidates
from jaxmem.retrieval.fusion import Candidates, ScoreFusion
from jaxmem.retrieval.index import SearchIndex
from jaxmem.retrieval.insertion import add_experiences, load_run_embedder
from jaxmem.retrieval.lookup_prompts import generate_lookup_prompts
from jaxmem.retrieval.reranking import compute_rerank_logits
from jaxmem.runs.directory import RunDirectory, open_run_or_export
from jaxmem.sid.trie import Trie
from jaxmem.text.datasets import Experience
from jaxmem.text.lexical import count_keywords
from jaxmem.text.tables import SURROGATE_PATTERN
from jaxmem.tokenization.queries import (
    MAX_QUERY_CHARACTERS,
    WINDOW_TOKENS,
    normalize_query,
    split_windows,
    truncate_queries,
)
from jaxmem.types import Message

QUERY_BATCH_SIZE = 256

SearchMode = Literal["default", "generated"]
SidScores = dict[int, float]  # Scores by flat SID index.
Windows = Sequence[Sequence[str]]  # For each query, the substrings that are searched.


@dataclass(frozen=True)
class Hit:
    """One search result.

    Attributes:
        sid: The entry's SID string.
        score: Higher is better. In default mode with an index, the log-probability that this is the correct entry.
            Otherwise the SID's log-probability, plus the logit of any reranker in default mode.
        text: The entry's current text.
        sources: The ids of the experiences that the entry came from.
    """

    sid: str
    score: float
    text: str
    sources: list[str]


class Memory:
    """A bank and the model that generates its SIDs. A search sees every write made before it.

    Create one with `Memory.open`, and use it as a context manager or call `close`.

    Attributes:
        bank: The open `Bank`.
        model: The decoder that generates SIDs.
        tokenizer: The model's tokenizer.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        dtype: str | None = None,
        mesh: Mesh | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        enable_compilation_cache()
        has_model = run_directory.hf_directory.exists()
        if has_model and "bank" not in run_directory.read_manifest() and not run_directory.bank_path.exists():
            raise InputError(f"{run_directory.path} has no bank to search: a task run contains only a model")
        run_directory.validate_exists(run_directory.hf_directory / SID_METADATA_FILENAME)
        run_directory.validate_search_format()
        run_directory.verify_files(run_directory.hf_directory, run_directory.fusion_path, run_directory.bank_path)
        self._sid_metadata = read_sid_metadata(run_directory.hf_directory)
        self._whole_vocabulary = self._sid_metadata.get("whole_vocabulary", False)
        self._run_directory = run_directory
        self._recipe = recipe or load_recipe(run_directory.validate_exists(run_directory.config_path))
        self._search_config = self._recipe.search
        self._dtype = dtype or self._search_config.dtype
        self.bank = Bank.open(run_directory.bank_path)
        self.model = load_model(run_directory.hf_directory, self._dtype, mesh)
        assert self.model.config.sid_space is not None
        self.model.config.sid_space.validate_compatible(self.bank.space, f"the bank {run_directory.bank_path}")
        self.tokenizer = load_tokenizer(run_directory.hf_directory)
        self.fusion = ScoreFusion.load_from_file(run_directory.fusion_path)
        self.is_indexed = run_directory.index_path.exists() or run_directory.get_stage_results("index") is not None
        self._index: SearchIndex | None = None
        self._index_signature: tuple[int, int] | None = None  # The inode and modification time of its file.
        # The occupied flat indices at a log position, and their trie.
        self._trie_cache: tuple[LogPosition, np.ndarray, Trie] | None = None

    @classmethod
    def open(cls, run: str | Path, *, dtype: str | None = None, mesh: Mesh | None = None) -> Self:
        """Open a finished run or an export.

        Args:
            run: The run or export directory.
            dtype: Overrides the recipe's `search.dtype`.
            mesh: The device mesh. By default, all devices.

        Returns:
            The open memory.

        Raises:
            InputError: If `run` has no bank or model, or its files are corrupted or incompatible.
        """
        return cls(open_run_or_export(run), dtype, mesh)

    def close(self) -> None:
        """Close the bank."""
        self.bank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def search(
        self,
        queries: Sequence[str],
        top: int = 5,
        beams: int = 50,
        mode: SearchMode = "default",
        *,
        min_probability: float = 0.0,
    ) -> list[list[Hit]]:
        """Find the best entries for each query.

        Args:
            queries: The query texts.
            top: The maximum number of hits per query.
            beams: The minimum beam width. It is raised to `top` and, in default mode with an index, to the recipe's
                `evaluate.beams`.
            mode: "generated" uses only beam search over SIDs. "default" also uses the run's search index and
                reranker, if it has them.
            min_probability: Omit hits whose probability of being correct is lower. Requires default mode and an
                index.

        Returns:
            One list of hits per query, best first. A list is empty if no hit reaches `min_probability`.

        Raises:
            InputError: If a query is blank or too long, or another argument is out of range.
        """
        return [
            [Hit(entry.sid, score, entry.text, list(entry.sources)) for entry, score in results]
            for results in self.search_entries(queries, top, beams, mode, min_probability)
        ]

    def search_entries(
        self, queries: Sequence[str], top: int, beams: int, mode: SearchMode, min_probability: float
    ) -> list[list[tuple[Entry, float]]]:
        """Search like `search`, but return (entry, score) pairs, which include versions."""
        self.validate_search_arguments(queries, top, beams, mode, min_probability)
        self.bank.database.reconnect_if_changed()
        beams, results = max(beams, top), list[list[tuple[Entry, float]]]()
        if mode == "default" and self.is_indexed:  # Use the beam width that the fusion was fitted with.
            beams = max(beams, self._recipe.evaluate.beams)
        min_score = math.log(min_probability) if min_probability else -math.inf
        for windows in self.batch_windows(queries, mode):
            scores = self.generate_sids(windows, beams)
            if mode == "default" and self.is_indexed:
                scores = self._fuse_scores(windows, scores, beams)
            elif mode == "default":
                scores = self._rerank_beams(windows, scores)
            results += [list(islice(self._iterate_hits(query_scores, min_score), top)) for query_scores in scores]
        return results

    def add(self, texts: Mapping[str, str]) -> list[Entry]:
        """Add new entries atomically.

        Default search finds them immediately. Running the recipe again trains the model to generate their SIDs.

        Args:
            texts: The text of each new experience, by id. Equal texts share one entry.

        Returns:
            The new entries.

        Raises:
            InputError: If an id exists already, an id or text is blank, or the bank was not built by a retrieval
                run.
        """
        if not isinstance(texts, Mapping):
            raise InputError(f"texts must be a dictionary from id to text, got {type(texts).__name__}")
        for experience_id, text in texts.items():
            if not (_is_text(experience_id) and _is_text(text)):
                raise InputError(
                    f"the experience {experience_id!r} needs an id and a text, both non-blank Unicode strings"
                )
        self.bank.database.reconnect_if_changed()
        experiences = list(starmap(Experience, texts.items()))
        return add_experiences(self._run_directory, self.bank, self._recipe, self.embedding_model, experiences)

    def warm_up(self, beams: int = 50) -> None:
        """Load and compile everything that a search needs, including the first search after a write.

        Args:
            beams: The beam width to compile for.
        """
        beam_counts = {beams, max(beams, self._recipe.evaluate.beams)} if self.is_indexed else {beams}
        max_prompt_length = len(self.prompts(["a"])[0]) + self._sid_metadata["max_query_tokens"]
        trie = self._get_trie()
        for num_beams in beam_counts:
            warmup_beam_search(self.model, trie, max_prompt_length, num_beams, whole_vocabulary=self._whole_vocabulary)
        if self.is_indexed:
            self.embedding_model.warm_up()
            count_keywords(["warm"])  # Triggers a lazy import that takes a second.
        if self.reranking_model:
            self.reranking_model.warm_up()
        self.search(["warm"], beams=beams)

    def truncate_queries(self, queries: Sequence[str]) -> list[str]:
        """Truncate each query to `model.max_query_tokens` tokens, as in training."""
        _validate_queries(queries)
        return truncate_queries(self.tokenizer, queries, self._sid_metadata["max_query_tokens"])

    def count_truncated(self, queries: Sequence[str]) -> int:
        pairs = zip(self.truncate_queries(queries), map(normalize_query, queries), strict=True)
        return sum(len(truncated) < len(query) for truncated, query in pairs)

    def batch_windows(self, queries: Sequence[str], mode: SearchMode = "default") -> Iterator[Windows]:
        """Yield the queries' windows, in batches of at most QUERY_BATCH_SIZE windows or of one query.

        The first window is the query's prefix, as in training. If a model would truncate the query, default
        mode adds short windows that cover all of it.
        """
        window_tokens = min(WINDOW_TOKENS, self._sid_metadata["max_query_tokens"])
        embedder = self.embedding_model if mode == "default" and self.is_indexed else None
        if embedder:
            window_tokens = min(window_tokens, embedder.max_tokens // 2)
        batch, window_count = list[list[str]](), 0
        for prefix, query in zip(self.truncate_queries(queries), map(normalize_query, queries), strict=True):
            windows = [prefix]
            if mode == "default" and (
                len(prefix) < len(query) or (embedder and embedder.count_truncated([query], embedder.query_prompt))
            ):
                windows += dict.fromkeys(split_windows(self.tokenizer, query, window_tokens))
            if batch and window_count + len(windows) > QUERY_BATCH_SIZE:
                yield batch
                batch, window_count = [], 0
            batch.append(windows)
            window_count += len(windows)
        if batch:
            yield batch

    def prompts(self, queries: Sequence[str]) -> list[list[int]]:
        """Build the prompts after which the model generates a SID.

        Args:
            queries: The query texts.

        Returns:
            The token ids of each prompt.
        """
        if "lookup" in self._sid_metadata:
            return generate_lookup_prompts(self.model, self.tokenizer, self._sid_metadata, queries)
        if instruction := self._sid_metadata["instruction"]:
            return encode_text_prompts(self.tokenizer, instruction, queries)
        return self.tokenizer.encode_prompts([[Message(role="user", content=query)] for query in queries])

    @cached_property
    def reranking_model(self) -> Reranker | None:
        config = self._search_config
        return load_reranker(config.reranker, self._dtype, config.rerank_max_tokens) if config.reranker else None

    @cached_property
    def embedding_model(self) -> Embedder:
        return load_run_embedder(self._run_directory, self._recipe)

    @property
    def search_index(self) -> SearchIndex:
        """The index, synchronized with the bank's current contents."""
        path = self._run_directory.index_path
        if self._index is None or path.exists():  # Keep using a loaded index if its file was deleted.
            file_stat = self._run_directory.validate_exists(path).stat()
            if (signature := (file_stat.st_ino, file_stat.st_mtime_ns)) != self._index_signature:
                self._index, self._index_signature = SearchIndex.load_from_file(path, self.bank), signature
        assert self._index is not None
        self._index = self._index.sync_with_bank(
            self.bank, lambda texts: self.embedding_model(texts, self.embedding_model.document_prompt)
        )
        return self._index

    def generate_sids(self, windows: Windows, beams: int) -> list[SidScores]:
        """Return each query's `beams` best SIDs, each with its highest score in any window."""
        prompts, trie = self.prompts(list(chain.from_iterable(windows))), self._get_trie()
        rankings = iter(generate_ranked_sids(self.model, trie, prompts, beams, whole_vocabulary=self._whole_vocabulary))
        results = []
        for query_windows in windows:
            scores = SidScores()
            pairs = chain.from_iterable(islice(rankings, len(query_windows)))
            for sid, score in sorted(pairs, key=lambda pair: -pair[1]):
                scores.setdefault(codes_to_flat_index(self.bank.space, sid), score)
            results.append(dict(islice(scores.items(), beams)))
        return results

    def gather_candidates(self, windows: Windows, beam_scores: Sequence[SidScores], beams: int) -> Candidates:
        embed_fn = partial(self.embedding_model, prompt=self.embedding_model.query_prompt)
        candidates, best_windows = collect_candidates(self.search_index, windows, embed_fn, beam_scores, beams)
        if (reranker := self.reranking_model) is None:
            return candidates

        def rerank_pairs(pairs: Sequence[tuple[str, int]]) -> np.ndarray:
            return reranker([(query, self._get_text(flat_index)) for query, flat_index in pairs])

        return add_reranker_scores(candidates, windows, best_windows, rerank_pairs, self._search_config.rerank_depth)

    def _fuse_scores(self, windows: Windows, beam_scores: Sequence[SidScores], beams: int) -> list[SidScores]:
        candidates = self.gather_candidates(windows, beam_scores, beams)
        rows = zip(candidates.flat_indices.tolist(), self.fusion(candidates).tolist(), strict=True)
        return [dict(zip(*row, strict=True)) for row in rows]

    def _rerank_beams(self, windows: Windows, beam_scores: list[SidScores]) -> list[SidScores]:
        """Add reranker logits to the beam scores. GenMem runs and imported runs use this, since they have no index."""
        if not self.reranking_model:
            return beam_scores
        queries, depth = list(chain.from_iterable(windows)), self._search_config.rerank_depth
        texts = []
        for beam, query_windows in zip(beam_scores, windows, strict=True):
            texts += [list(map(self._get_text, beam))] * len(query_windows)
        window_logits = iter(compute_rerank_logits(self.reranking_model, queries, texts, depth))
        logits = [np.max(list(islice(window_logits, len(query_windows))), axis=0) for query_windows in windows]
        return [
            {flat_index: beam[flat_index] + float(logit) for flat_index, logit in zip(beam, row, strict=True)}
            for beam, row in zip(beam_scores, logits, strict=True)
        ]

    def _iterate_hits(self, scores: SidScores, min_score: float) -> Iterator[tuple[Entry, float]]:
        for flat_index, score in sorted(scores.items(), key=lambda pair: -pair[1]):
            if score >= min_score and flat_index != INVALID_INDEX and (entry := self._get_entry(flat_index)):
                yield entry, score

    def _get_entry(self, flat_index: int) -> Entry | None:
        # Another process may have deleted it since the search began.
        with suppress(MissingEntryError):
            return self.bank.get(flat_index_to_codes(self.bank.space, flat_index))
        return None

    def _get_text(self, flat_index: int) -> str:
        return entry.text if (entry := self._get_entry(flat_index)) else ""

    def validate_search_arguments(
        self, queries: Sequence[str], top: int, beams: int, mode: SearchMode, min_probability: float
    ) -> None:
        """Raise the InputError that `search` would raise for these arguments."""
        if isinstance(queries, str):
            raise InputError("queries must be a list of texts, not a single string")
        _validate_queries(queries)
        for number, query in enumerate(queries if mode == "default" else (), 1):
            if len(query) > MAX_QUERY_CHARACTERS:
                raise InputError(f"query {number} has {len(query):,} characters; the limit is {MAX_QUERY_CHARACTERS:,}")
        if mode not in ("default", "generated"):
            raise InputError(f"mode must be 'default' or 'generated', not {mode!r}")
        for name, value in (("top", top), ("beams", beams)):
            if not isinstance(value, Integral) or not 1 <= value <= MAX_BEAMS:
                raise InputError(f"{name} must be an integer from 1 to {MAX_BEAMS}, not {value!r}")
        if not isinstance(min_probability, Real) or not 0 <= min_probability <= 1:
            raise InputError(f"min_probability must be from 0 to 1, not {min_probability!r}")
        if min_probability and not (mode == "default" and self.is_indexed):
            raise InputError(
                "min_probability needs the default mode and a retrieval run with an index; "
                f"got min_probability={min_probability!r}, mode={mode!r}"
            )

    def _get_trie(self) -> Trie:
        position = get_log_position(self.bank)
        if self._trie_cache and self._trie_cache[0] == position:
            return self._trie_cache[2]
        if self._trie_cache is None or (common_revision := get_common_revision(self.bank, self._trie_cache[0])) is None:
            flat_indices = np.array(self.bank.addresses(), np.int64)
        else:
            _, flat_indices, trie = self._trie_cache
            states = np.array(self.bank.get_entry_states(common_revision), np.int64).reshape(-1, 3)
            written_indices, versions, _ = states.T
            was_occupied = find_indices(flat_indices, written_indices) != INVALID_INDEX
            toggled_indices = written_indices[was_occupied != (versions > 0)]
            if not len(toggled_indices):
                self._trie_cache = position, flat_indices, trie
                return trie
            flat_indices = np.setxor1d(flat_indices, toggled_indices, assume_unique=True)
        trie = shard_host_array(Trie.from_flat_indices(self.bank.space.levels, flat_indices), self.model.mesh)
        self._trie_cache = position, flat_indices, trie
        return trie


def _validate_queries(queries: Sequence[str]) -> None:
    for query_number, query in enumerate(queries, 1):
        if not _is_text(query):
            raise InputError(f"query {query_number} is empty or is not Unicode text")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not SURROGATE_PATTERN.search(value)
