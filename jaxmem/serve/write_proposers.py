"""Proposes bank writes for the episodes that agents record. A write may change only an entry relevant to the task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock

import numpy as np
from jaxtyping import Int
from scipy.special import log_expit

from jaxmem.config import Recipe
from jaxmem.genmem.agent import BankWrite, Evolver
from jaxmem.genmem.annotator import LLMAnnotator
from jaxmem.genmem.retriever import GenMemRetriever
from jaxmem.memory.bank import Bank, Entry
from jaxmem.memory.journal import Played
from jaxmem.memory.overlay import Overlay
from jaxmem.memory.schema import codes_to_flat_index, flat_index_to_codes
from jaxmem.retrieval.corpus import get_experience_prompt
from jaxmem.retrieval.insertion import load_codebook
from jaxmem.retrieval.memory import Memory
from jaxmem.runs.directory import RunDirectory
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.collisions import assign_unused_sids
from jaxmem.sid.space import Sid, SidSpace
from jaxmem.text.lexical import count_keywords

MIN_RELEVANCE = 0.5  # The minimum probability that the best hit is the correct entry for the task.
BEAM_WIDTH = 50  # The same as in recall, so that no other shape is compiled.

type Ranking = list[tuple[Entry, float]]


@dataclass
class TeacherWriteProposer:
    """Lets a teacher model choose each operation. A "revise" without a relevant entry becomes an "insert"."""

    annotator: LLMAnnotator
    memory: Memory
    memory_lock: Lock
    run_directory: RunDirectory
    recipe: Recipe
    # The tasks of inserts that are not committed yet, so that one task in one batch gets one entry.
    _pending_tasks: dict[Sid, str] = field(default_factory=dict)

    def __call__(self, episodes: Sequence[Played], banks: Sequence[Overlay]) -> list[BankWrite | None]:
        """Propose a write or None for each episode. All elements of `banks` must be the same overlay."""
        if not episodes:
            return []
        bank = banks[0]
        self._pending_tasks = {
            sid: task for sid, task in self._pending_tasks.items() if bank.text(sid) and not bank.get_base_version(sid)
        }
        pending_sids = {task: sid for sid, task in self._pending_tasks.items()}
        with self.memory_lock:
            queries = [episode.query for episode in episodes]
            rankings = self.memory.search_entries(queries, BEAM_WIDTH, BEAM_WIDTH, "default", 0.0)
            targets = [
                pending_sids.get(episode.task) or self._find_relevant_sid(episode, ranking)
                for episode, ranking in zip(episodes, rankings, strict=True)
            ]
        entry_texts = [bank.text(sid) if sid else "" for sid in targets]
        decisions = self.annotator.choose_operations(episodes, entry_texts)

        writes: list[BankWrite | None] = [None] * len(episodes)
        inserts: dict[str, list[int]] = {}
        for index, (target, (operation, text)) in enumerate(zip(targets, decisions, strict=True)):
            duplicate_sid = next((hit.codes for hit, _ in rankings[index] if hit.text == text), None)
            if target and entry_texts[index] and operation in ("revise", "keep"):
                writes[index] = BankWrite(target, text or entry_texts[index])
            elif duplicate_sid and bank.text(duplicate_sid) == text:
                writes[index] = BankWrite(duplicate_sid, text)
            elif text:
                inserts.setdefault(episodes[index].task, []).append(index)
        first_indices = [indices[0] for indices in inserts.values()]
        sids = self._assign_sids([decisions[i].text for i in first_indices], [rankings[i] for i in first_indices], bank)
        for (task, indices), sid in zip(inserts.items(), sids, strict=False):
            self._pending_tasks[sid] = task
            for index in indices:
                writes[index] = BankWrite(sid, decisions[index].text)
        return writes

    def _find_relevant_sid(self, episode: Played, ranking: Ranking) -> Sid | None:
        """Return the best hit for the episode's query, if the episode read it and it is relevant."""
        if not ranking:
            return None
        entry, score = ranking[0]
        was_read = any(sid == entry.codes for sid, _ in episode.reads)
        # A bank with few dev queries is poorly calibrated, so a shared keyword is required as well.
        keywords = count_keywords([episode.query, entry.text])
        if not (was_read and (keywords[[0]] * keywords[[1]]).nnz and self.annotator.can_rewrite(entry.text)):
            return None
        if not self.memory.is_indexed:  # The score is not calibrated, so the reranker decides.
            reranker = self.memory.reranking_model
            score = log_expit(reranker([(episode.query, entry.text)])[0]) if reranker else -math.inf
        return entry.codes if score >= math.log(MIN_RELEVANCE) else None

    def _assign_sids(self, texts: Sequence[str], rankings: Sequence[Ranking], bank: Overlay) -> list[Sid]:
        """Return an unused SID for each text, or for the first ones if the SID space has too few."""
        if not texts:
            return []
        space, used_indices = bank.space, _get_used_indices(self.memory.bank, bank)
        if not self.memory.is_indexed:  # Only beam search can find the entry, so use a SID near the best hit.
            origins = [ranking[0][0].codes if ranking else flat_index_to_codes(space, 0) for ranking in rankings]
            return find_nearest_unused_sids(space, origins, used_indices)
        if not (texts := texts[: space.num_sids - len(used_indices)]):
            return []
        with self.memory_lock:
            embedder = self.memory.embedding_model
            vectors = embedder(texts, get_experience_prompt(self.recipe, embedder))
            return list(map(tuple, assign_unused_sids(self._run_codebook, vectors, used_indices.tolist()).tolist()))

    @cached_property
    def _run_codebook(self) -> Codebook:
        return load_codebook(self.run_directory, self.memory.bank)


@dataclass(frozen=True)
class EvolverWriteProposer:
    """Lets the trained evolver change an entry only if the retriever uses it in its guidance for the task.

    Otherwise the evolver is prompted again, with the nearest unused SID.
    """

    evolver: Evolver
    retriever: GenMemRetriever
    bank: Bank

    def __call__(self, episodes: Sequence[Played], banks: Sequence[Overlay]) -> list[BankWrite | None]:
        """Propose a write or None for each episode. All elements of `banks` must be the same overlay."""
        writes = self.evolver.propose_writes([episode.trajectory for episode in episodes], banks)
        changed_sids = {
            index: write.sid
            for index, write in enumerate(writes)
            if write and banks[index].text(write.sid) not in ("", write.text)
        }
        if not changed_sids:
            return writes
        bank, queries = banks[0], [episodes[index].query for index in changed_sids]
        supports = self.retriever.retrieve_supports(queries, [bank] * len(queries))
        rejected_sids = {
            index: sid
            for (index, sid), support in zip(changed_sids.items(), supports, strict=True)
            if sid not in support.source_sids
        }
        if not rejected_sids:
            return writes
        proposed_indices = [codes_to_flat_index(bank.space, write.sid) for write in writes if write]
        used_indices = np.union1d(_get_used_indices(self.bank, bank), proposed_indices)
        sids = find_nearest_unused_sids(bank.space, list(rejected_sids.values()), used_indices)
        trajectories = [episodes[index].trajectory for index in rejected_sids][: len(sids)]
        inserts = iter(self.evolver.propose_writes(trajectories, [bank] * len(sids), sids))
        return [next(inserts, None) if index in rejected_sids else write for index, write in enumerate(writes)]


def find_nearest_unused_sids(
    space: SidSpace, origins: Sequence[Sid], used_indices: Int[np.ndarray, " index"]
) -> list[Sid]:
    """Return, per origin, an unused SID with the longest shared prefix. Stops when the space is full.

    `used_indices` contains row-major indices in ascending order.
    """
    sids = []
    for origin in origins[: space.num_sids - len(used_indices)]:
        for depth in reversed(range(len(space.levels))):
            subtree_size = math.prod(space.levels[depth:])
            start = codes_to_flat_index(space, origin) // subtree_size * subtree_size
            first, end = np.searchsorted(used_indices, [start, start + subtree_size])
            if end - first < subtree_size:
                break
        offset = int(np.count_nonzero(used_indices[first:end] == start + np.arange(end - first)))
        used_indices = np.insert(used_indices, first + offset, start + offset)
        sids.append(flat_index_to_codes(space, start + offset))
    return sids


def _get_used_indices(bank: Bank, overlay: Overlay) -> Int[np.ndarray, " index"]:
    return np.union1d(np.array(bank.get_used_flat_indices(), np.int64), overlay.addresses())
