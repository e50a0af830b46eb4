"""The models and the bank behind the server: batched recall, and batched recording of episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from threading import Lock
from typing import NamedTuple, Protocol, Self

from jaxmem.config import Recipe
from jaxmem.config.loading import SERVING_KEY_PREFIXES, load_run_recipe
from jaxmem.distributed.runtime import configure_process
from jaxmem.errors import InputError
from jaxmem.genmem.agent import BankWrite
from jaxmem.genmem.annotator import LLMAnnotator
from jaxmem.genmem.online_evolution import WriteProposer, record_episodes
from jaxmem.genmem.retriever import GenMemRetriever
from jaxmem.hf.load import load_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.memory.bank import Bank, Entry
from jaxmem.memory.journal import Journal, Played, Recorded
from jaxmem.memory.overlay import Overlay
from jaxmem.memory.schema import codes_to_flat_index
from jaxmem.retrieval.memory import Memory, SearchMode
from jaxmem.runs.directory import RunDirectory, open_run_or_export
from jaxmem.runs.policies import create_policy
from jaxmem.serve.monitor import RunMonitor, RunUnavailableError, get_file_signature
from jaxmem.serve.write_proposers import EvolverWriteProposer, TeacherWriteProposer
from jaxmem.sid.space import Sid
from jaxmem.workflows.genmem.roles import create_evolver, create_retriever

MAX_BATCH_SIZE = 32  # In queries or episodes.
MAX_TOP_K = 50
WARMUP_TEXT = "Nothing yet."  # Replaces the entries of an empty bank during warmup.


class RecallRequest(NamedTuple):
    query: str
    top_k: int = 5
    mode: SearchMode = "default"
    min_probability: float = 0.0


class RecallResult(NamedTuple):
    hits: list[tuple[Entry, float | None]]  # Entries with their scores, best first.
    guidance: str  # Text for the agent's prompt.
    source_entries: list[Entry]  # The entries that the guidance is derived from.


class RetrievalBackend(Protocol):
    def validate_request(self, request: RecallRequest) -> None:
        """Raise InputError for a request that would fail its whole batch."""

    def recall_batch(self, requests: Sequence[RecallRequest]) -> list[RecallResult]: ...

    def warm_up(self) -> None: ...


@dataclass(frozen=True)
class MemoryBackend:
    """A loaded run or export."""

    bank: Bank
    retrieval_backend: RetrievalBackend
    write_proposer: WriteProposer[Played]
    evolver_kind: str  # "trained", "teacher" or "none".
    recipe: Recipe
    monitor: RunMonitor
    reopen_run: Callable[[], "MemoryBackend"]

    @classmethod
    def open(cls, path: str | Path, overrides: Sequence[str] = ()) -> Self:
        """Load the run or export at `path`, with the recipe `overrides` that serving allows."""
        configure_process()
        run_directory = open_run_or_export(path)
        config_path = run_directory.validate_exists(run_directory.config_path)
        recipe = load_run_recipe(config_path, overrides, SERVING_KEY_PREFIXES)
        # Read before loading, so that a file that is replaced during loading is detected.
        signatures = {file: get_file_signature(file) for file in _list_served_files(run_directory)}
        run_directory.verify_files(run_directory.get_model_directory("evolver"))
        load_components = _load_genmem_roles if run_directory.get_model_directory("evolver").exists() else _load_memory
        bank, retrieval_backend, write_proposer, evolver_kind = load_components(run_directory, recipe)
        monitor, reopen_run = RunMonitor(bank, signatures), partial(cls.open, path, overrides)
        return cls(bank, retrieval_backend, write_proposer, evolver_kind, recipe, monitor, reopen_run)

    @property
    def has_local_evolver(self) -> bool:
        """Whether the evolver is a local model, which shares the devices with the retrieval backend."""
        return self.evolver_kind == "trained" or bool(self.recipe.teacher.source)

    def record_batch(self, episodes: Sequence[Played]) -> list[Recorded | Exception]:
        def propose_writes(pending: Sequence[Played], banks: Sequence[Overlay]) -> list[BankWrite | None]:
            writes = self.write_proposer(pending, banks)
            if self.monitor.is_bank_replaced():
                raise RunUnavailableError("the bank was replaced during the request; send it again")
            return writes

        return record_episodes(propose_writes, self.bank, episodes, self.recipe.evolve.harm)

    def warm_up(self) -> None:
        """Compile the shapes that requests use, without writing to the bank."""
        self.retrieval_backend.warm_up()
        if self.evolver_kind == "trained":
            for episodes in _make_warmup_batches(self.bank):
                self.write_proposer(episodes, [Overlay.of(self.bank)] * len(episodes))


type _Components = tuple[Bank, RetrievalBackend, WriteProposer[Played], str]  # The first fields of MemoryBackend.


def _list_served_files(run_directory: RunDirectory) -> list[Path]:
    """List the files to monitor. A model is represented by its config.json, which every export rewrites."""
    paths = [run_directory.bank_path, run_directory.codebook_path, run_directory.index_path, run_directory.fusion_path]
    return paths + [run_directory.get_model_directory(role) / "config.json" for role in ("retriever", "evolver")]


def _load_memory(run_directory: RunDirectory, recipe: Recipe) -> _Components:
    memory, teacher = Memory(run_directory, recipe=recipe), recipe.teacher
    retrieval_backend = _SearchBackend(memory)
    if not teacher.is_configured:
        return memory.bank, retrieval_backend, _propose_no_writes, "none"
    policy = create_policy(recipe, "teacher", memory.model.mesh)
    annotator = LLMAnnotator(policy, recipe.rollout, teacher.max_tokens, recipe.seed)
    write_proposer = TeacherWriteProposer(annotator, memory, retrieval_backend.lock, run_directory, recipe)
    return memory.bank, retrieval_backend, write_proposer, "teacher"


def _load_genmem_roles(run_directory: RunDirectory, recipe: Recipe) -> _Components:
    tokenizer = load_tokenizer(run_directory.validate_exists(run_directory.hf_directory))
    retriever_model, evolver_model = (
        load_model(run_directory.get_model_directory(role), recipe.model.dtype) for role in ("retriever", "evolver")
    )
    bank = Bank.open(run_directory.validate_exists(run_directory.bank_path))
    for model in (retriever_model, evolver_model):
        assert model.config.sid_space is not None
        model.config.sid_space.validate_compatible(bank.space, f"the bank {run_directory.bank_path}")
    retriever = create_retriever(recipe, tokenizer, retriever_model)
    evolver = create_evolver(recipe, tokenizer, evolver_model)
    return bank, _GenMemBackend(retriever, bank), EvolverWriteProposer(evolver, retriever, bank), "trained"


@dataclass(frozen=True)
class _SearchBackend:
    """Retrieves as `jaxmem search` does. The guidance is the concatenated text of the hits."""

    memory: Memory
    lock: Lock = field(default_factory=Lock)  # TeacherWriteProposer also searches, in another thread.

    def validate_request(self, request: RecallRequest) -> None:
        query, top_k, mode, min_probability = request
        self.memory.validate_search_arguments([query], top_k, MAX_TOP_K, mode, min_probability)

    def recall_batch(self, requests: Sequence[RecallRequest]) -> list[RecallResult]:
        indices_by_options, results = defaultdict[tuple[SearchMode, float], list[int]](list), {}
        for index, request in enumerate(requests):
            indices_by_options[request.mode, request.min_probability].append(index)
        for (mode, min_probability), indices in indices_by_options.items():
            queries, top_k = [requests[i].query for i in indices], max(requests[i].top_k for i in indices)
            with self.lock:
                rankings = self.memory.search_entries(queries, top_k, MAX_TOP_K, mode, min_probability)
            for index, ranking in zip(indices, rankings, strict=True):
                hits = ranking[: requests[index].top_k]
                entries = [entry for entry, _ in hits]
                results[index] = RecallResult(list(hits), "\n\n".join(entry.text for entry in entries), entries)
        return [results[index] for index in range(len(requests))]

    def warm_up(self) -> None:
        self.memory.warm_up(MAX_TOP_K)


@dataclass
class _GenMemBackend:
    """Retrieves as GenMem does: the retriever generates SIDs, then rewrites their entries into guidance."""

    retriever: GenMemRetriever
    bank: Bank
    _cached_overlay: tuple[int, Overlay] | None = None  # With the bank revision that it was created at.

    def validate_request(self, request: RecallRequest) -> None:
        if request.min_probability:
            raise InputError(
                f"min_probability={request.min_probability} needs a retrieval run; "
                "a GenMem retriever returns empty guidance when no entry applies"
            )

    def recall_batch(self, requests: Sequence[RecallRequest]) -> list[RecallResult]:
        overlay, queries = self._get_overlay(), [request.query for request in requests]
        rankings, supports = self.retriever.retrieve_with_rankings(queries, [overlay] * len(requests))

        def get_entry(sid: Sid) -> Entry:
            flat_index = codes_to_flat_index(overlay.space, sid)
            return self.bank.get_entry_at_version(flat_index, overlay.get_base_version(sid))

        return [
            RecallResult(
                [(get_entry(sid), None) for sid in ranking[: request.top_k]],
                support.text,
                list(map(get_entry, support.source_sids)),
            )
            for request, ranking, support in zip(requests, rankings, supports, strict=True)
        ]

    def warm_up(self) -> None:
        overlay = self._get_overlay()
        if not len(overlay):  # With an empty bank, beam search and rewriting would not be compiled.
            overlay = overlay.with_text([0] * len(overlay.space.levels), WARMUP_TEXT)
        for episodes in _make_warmup_batches(self.bank):
            self.retriever.retrieve_supports([episode.query for episode in episodes], [overlay] * len(episodes))
        if self.retriever.reranker:
            self.retriever.reranker.warm_up()

    def _get_overlay(self) -> Overlay:
        """Return an overlay of the bank. It is reused until the next write, since it caches the occupied SIDs."""
        revision = self.bank.revision
        if self._cached_overlay is None or self._cached_overlay[0] != revision:
            self._cached_overlay = revision, Overlay.of(self.bank)
        return self._cached_overlay[1]


def _propose_no_writes(episodes: Sequence[Played], banks: Sequence[Overlay]) -> list[BankWrite | None]:
    return [None] * len(episodes)


def _make_warmup_batches(bank: Bank) -> list[list[Played]]:
    """Create batches of the longest and the shortest recent episodes, in every power-of-two size.

    The sampler's shapes depend on its KV cache, which only grows, so the two batches that grow it most come first.
    """
    texts = [entry.text for entry in islice(bank.entries(), MAX_BATCH_SIZE)] or [WARMUP_TEXT]
    recent_episodes = [record.played for record in Journal(bank).get_latest_episodes(3 * MAX_BATCH_SIZE)]
    episodes = recent_episodes or [Played("", 0, "", text, text, "", (), None, None) for text in texts]
    episodes.sort(key=lambda episode: len(episode.trajectory))
    sizes = [MAX_BATCH_SIZE >> shift for shift in range(MAX_BATCH_SIZE.bit_length())]
    batches = [list(islice(cycle(order), size)) for order in (episodes[::-1], episodes) for size in sizes]
    return [batches[0], episodes[-1:], *batches]
