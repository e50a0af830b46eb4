"""Task rows as GenMem reads them, and checks that evaluation tasks are held out from the bank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from jaxmem.envs.tasks import TaskRow
from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal
from jaxmem.text.datasets import normalize_cell, normalize_identity


@dataclass(frozen=True)
class TaskInstance:
    row: TaskRow
    query: str
    identity: str  # Equal for rows that are the same task.
    family: str  # Equal for rows that share one experience.
    kind: str = ""
    answer: str = ""  # The reference answer. Only training rewards may read it.

    @classmethod
    def from_row(cls, row: TaskRow, prompt_column: str) -> "TaskInstance":
        def get_column(name: str) -> str:
            return "" if row.get(name) is None else str(row[name]).strip()

        query = row[prompt_column]
        identity = normalize_identity(get_column("identity") or query)
        return cls(row, query, identity, get_column("family") or identity, get_column("kind"), get_column("answer"))

    @property
    def experience_id(self) -> str:
        """The id of the experience that the cold start distills for this task's family."""
        return f"task:{self.family}"


def validate_no_overlap(
    held_out: Sequence[TaskInstance], source_identities: Iterable[str], held_out_name: str, source_name: str
) -> None:
    """Raise InputError if a held-out task is in `source_identities`. The two names label the error message."""
    normalized_identities = set(map(normalize_cell, source_identities))
    if overlapping := [instance for instance in held_out if normalize_cell(instance.identity) in normalized_identities]:
        raise InputError(
            f"{len(overlapping):,} of the tasks in {held_out_name} are also source tasks of {source_name}, "
            f"such as {overlapping[0].query!r}. "
            'Their scores would not be held out: remove them, or set data.overlap to "drop" or "allow"'
        )


def filter_overlapping_sources[T](
    held_out: Sequence[TaskInstance],
    items: list[T],
    source_tasks: Sequence[Sequence[str]],
    overlap: str,
    held_out_name: str,
    source_name: str,
) -> list[T]:
    """Return the `items` that may enter a bank under `data.overlap`, given the source task identities of each."""
    if overlap == "refuse":
        validate_no_overlap(held_out, chain.from_iterable(source_tasks), held_out_name, source_name)
    excluded = {normalize_cell(instance.identity) for instance in held_out if overlap == "drop"}
    pairs = zip(items, source_tasks, strict=True)
    return [item for item, identities in pairs if excluded.isdisjoint(map(normalize_cell, identities))]


def filter_held_out_instances(bank: Bank, instances: Sequence[TaskInstance], overlap: str) -> list[TaskInstance]:
    """Return the tasks on which `bank` may be evaluated under `data.overlap`."""
    source_identities = set() if overlap == "allow" else set(map(normalize_cell, Journal(bank).tasks()))
    if overlap == "refuse":
        validate_no_overlap(instances, source_identities, "the evaluation set", f"entries in {bank.path}")
    held_out = [instance for instance in instances if normalize_cell(instance.identity) not in source_identities]
    if instances and not held_out:
        raise InputError(
            f"all {len(instances):,} evaluation tasks are source tasks of entries in {bank.path}; "
            'data.overlap = "drop" removed them all'
        )
    return held_out
