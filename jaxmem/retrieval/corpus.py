"""Reading, validating and splitting the experiences and queries of a retrieval recipe."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from jaxmem.config import Recipe
from jaxmem.errors import InputError
from jaxmem.genmem.task_instance import TaskInstance, validate_no_overlap
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import SERVING_STREAM, Journal
from jaxmem.models.text_encoders import Embedder
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.hashing import hash_value
from jaxmem.text.datasets import (
    Experience,
    Query,
    hold_out,
    normalize_cell,
    normalize_identity,
    read_experiences,
    read_queries,
    remove_split_overlap,
)

DEFAULT_EMBEDDING_INSTRUCTION = (
    "Instruct: Represent this experience by its reusable procedure, its preconditions and how it recovers "
    "from failure, not by incidental names\nQuery:"
)


@dataclass(frozen=True)
class Corpus:
    experiences: list[Experience]
    train: list[Query] = field(default_factory=list)
    dev: list[Query] = field(default_factory=list)
    test: list[Query] = field(default_factory=list)
    leaked_count: int = 0  # Queries dropped from one split because they also occur in another.

    # Experiences added after the bank was built, and their training queries. The lists above exclude both.
    added: list[Experience] = field(default_factory=list)
    added_train: list[Query] = field(default_factory=list)

    @cached_property
    def unique_text_count(self) -> int:
        return len({experience.text for experience in self.experiences})

    @property
    def row_counts(self) -> dict[str, int]:
        names = ["experiences", "train", "dev", "test"] + (["added", "added_train"] if self.added else [])
        return {name: len(getattr(self, name)) for name in names} | {"dropped_as_held_out": self.leaked_count}


@dataclass(frozen=True)
class BankProvenance:
    """The experiences that a run's bank was built from, and those added since."""

    built_ids: set[str]
    matches_build_inputs: Callable[[list[Experience]], bool]
    original_added_texts: dict[str, str]  # The text of each added experience at insertion, by id.
    added_experiences: list[Experience]  # With their current texts. An entry created by `put` has its SID as id.

    @classmethod
    def from_bank(cls, bank: Bank, matches_build_inputs: Callable[[list[Experience]], bool]) -> "BankProvenance":
        original_added_texts = bank.get_added_sources()
        built_ids = bank.get_source_sids().keys() - original_added_texts.keys()
        added = []
        for entry in bank.entries() if bank.edited else ():
            if not built_ids.issuperset(entry.experience_ids):
                tasks = {source.id: tuple(source.tasks) for source in bank.sources(entry.sid)}
                added += [
                    Experience(experience_id, entry.text, source_tasks=tasks.get(experience_id, ()))
                    for experience_id in entry.experience_ids
                ]
        return cls(built_ids, matches_build_inputs, original_added_texts, added)

    def partition_experiences(self, table: list[Experience], path: str) -> tuple[list[Experience], list[Experience]]:
        """Split `table` into (built, added). If a built row has changed, all rows go to a new build."""
        built = [experience for experience in table if experience.id in self.built_ids]
        if not self.matches_build_inputs(built):
            table_ids = {experience.id for experience in table}
            return table, [experience for experience in self.added_experiences if experience.id not in table_ids]
        added = {experience.id: experience for experience in self.added_experiences}
        for row in (experience for experience in table if experience.id not in self.built_ids):
            if row.id not in self.original_added_texts:
                added[row.id] = row
                continue
            current = added.get(row.id)  # None if the entry was deleted.
            if row.text not in (self.original_added_texts[row.id], current and current.text):
                raise InputError(f"{path}: {row.id!r} was added with another text; use `bank put` to edit it")
            if current:
                added[row.id] = replace(row, text=current.text)
        return built, [added[experience_id] for experience_id in sorted(added)]


def get_experience_prompt(recipe: Recipe, embedder: Embedder) -> str:
    """Return the prompt for embedding experiences. Only instruction-tuned embedders get the default instruction."""
    if recipe.embedder.instruction is not None:
        return recipe.embedder.instruction
    return DEFAULT_EMBEDDING_INSTRUCTION if embedder.query_prompt.startswith("Instruct:") else embedder.document_prompt


def read_input_experiences(recipe: Recipe, table: str | Path = "") -> list[Experience]:
    columns = recipe.data.columns
    path = table or recipe.data.experiences
    experiences = read_experiences(
        path, id_column=columns.id, text_column=columns.text, description_column=columns.description
    )
    return [replace(row, source_tasks=tuple(map(normalize_identity, row.source_tasks))) for row in experiences]


def read_corpus(recipe: Recipe, provenance: BankProvenance | None = None) -> Corpus:
    data, columns = recipe.data, recipe.data.columns
    if not data.experiences:
        raise InputError("data.experiences is not set; add --set data.experiences=FILE")
    experiences = read_input_experiences(recipe)
    if "align" not in recipe.stages:
        return Corpus(experiences)

    added = list[Experience]()
    if provenance:
        experiences, added = provenance.partition_experiences(experiences, data.experiences)
    built_ids = {experience.id for experience in experiences}
    known_ids = built_ids | {experience.id for experience in added}
    if provenance:
        known_ids.update(provenance.original_added_texts)
    read_split = partial(
        read_queries, query_column=columns.query, id_column=columns.experience_id, trajectory_column=columns.trajectory
    )
    train, dev, test = (read_split(path, known_ids) if path else [] for path in (data.train, data.dev, data.test))
    if not data.dev:
        # Split separately, so that queries for added entries do not change the split of the other queries.
        built_queries, added_queries = _partition_queries(train, built_ids)
        train, dev = hold_out(built_queries, data.dev_share, recipe.seed)
        added_train, added_dev = hold_out(added_queries, data.dev_share, recipe.seed)
        train, dev = train + added_train, dev + added_dev
    if data.overlap != "allow":
        source_tasks = {normalize_cell(task) for experience in experiences + added for task in experience.source_tasks}
        if data.overlap == "refuse":
            instances = [TaskInstance.from_row({"q": query.query}, "q") for query in test]
            validate_no_overlap(instances, source_tasks, data.test, data.experiences)
        test = [query for query in test if normalize_cell(query.normalized_text) not in source_tasks]
    # Training cannot be undone, so drop an added entry's held-out query if the model was trained on its text.
    trained_texts = {query.normalized_text for query in train if query.experience_id in built_ids}
    held_out_count = len(dev + test)
    dev, test = (
        [query for query in split if query.experience_id in built_ids or query.normalized_text not in trained_texts]
        for split in (dev, test)
    )
    dropped_count = held_out_count - len(dev + test)
    train, dev, leaked_count = remove_split_overlap(train, dev, test, lambda row: normalize_cell(row.normalized_text))
    if data.train and not train:
        raise InputError(f"{data.train}: every query is also in data.dev or data.test, which must be held out")
    train, added_train = _partition_queries(train, built_ids)
    return Corpus(experiences, train, dev, test, leaked_count + dropped_count, added, added_train)


def read_run_corpus(recipe: Recipe, run_directory: RunDirectory, allow_rebuild: bool = False) -> Corpus:
    """Read a retrieval run's corpus, separating the experiences that were added after its bank was built.

    With `allow_rebuild`, a bank that has been neither edited nor served is ignored, because it can be built again.
    """
    provenance = None
    has_bank = run_directory.get_stage_results("bank") is not None and run_directory.bank_path.exists()
    if "export" in recipe.stages and has_bank:
        build_hash = run_directory.read_manifest()["bank"]["inputs"].get("data.experiences")
        with Bank.open(run_directory.bank_path) as bank:
            if not allow_rebuild or bank.edited or Journal(bank).cursor(SERVING_STREAM):
                provenance = BankProvenance.from_bank(bank, lambda experiences: hash_value(experiences) == build_hash)
    return read_corpus(recipe, provenance)


def _partition_queries(queries: list[Query], built_ids: set[str]) -> tuple[list[Query], list[Query]]:
    """Split `queries` into those for built experiences and those for added experiences."""
    built_queries = [query for query in queries if query.experience_id in built_ids]
    return built_queries, [query for query in queries if query.experience_id not in built_ids]
