"""The record types and exceptions of a bank and its journal."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxmem.errors import InputError
from jaxmem.sid.space import Sid

OPERATIONS = ("insert", "revise", "keep", "delete", "none")
MAX_TEXT_CHARACTERS = 65_536  # Applies to generated texts and to writes through the server.


@dataclass(frozen=True, slots=True)
class Source:
    """An input experience, as originally provided.

    Attributes:
        id: The experience's id, unique in the bank.
        text: Its original text.
        tasks: The identities of the tasks that it came from.
    """

    id: str
    text: str
    tasks: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class NewEntry:
    """An initial entry for `Bank.create`.

    Attributes:
        sid: The entry's codes.
        text: Its text, which must not be blank.
        sources: The experiences that it represents.
    """

    sid: Sid
    text: str
    sources: Sequence[Source] = ()


@dataclass(frozen=True, slots=True)
class Entry:
    """The contents of one SID.

    Attributes:
        sid: The SID string.
        codes: The SID's code at each level.
        text: The entry's text.
        version: The number of writes to this SID, including the initial text.
        sources: The ids of its source experiences, in input order.
    """

    sid: str
    codes: Sid
    text: str
    version: int
    sources: tuple[str, ...]

    @property
    def experience_ids(self) -> tuple[str, ...]:
        """The ids by which a query table can refer to this entry: its source ids, or else its SID."""
        return self.sources or (self.sid,)


@dataclass(frozen=True, slots=True)
class Revision:
    """One write to a SID.

    Attributes:
        version: The version that the write created, starting at 1.
        text: The written text. Empty text is a deletion.
        note: The writer's comment.
        time: The UTC time in ISO 8601, or None for the text that the bank was built with.
    """

    version: int
    text: str
    note: str
    time: str | None


@dataclass(frozen=True, slots=True)
class Played:
    """An episode to record in the journal.

    Attributes:
        stream: The name of the sequence of episodes that it belongs to.
        position: Its index in `stream`, which must be unique there.
        task: The task's identity.
        query: The retrieval query.
        trajectory: The agent's transcript.
        support: The text that the agent received from memory.
        reads: The (SID, version) of each entry that was read.
        score: The task's score. It may depend on a reference answer, so it is only reported and never affects
            writes.
        verdict: The success signal that the environment gave to the agent, if any.
    """

    stream: str
    position: int
    task: str
    query: str
    trajectory: str
    support: str
    reads: Sequence[tuple[Sid, int]]
    score: float | None
    verdict: bool | None


@dataclass(frozen=True, slots=True)
class Recorded:
    """An episode as stored in the journal.

    Attributes:
        id: The episode's id.
        played: The episode as it was passed to `Journal.record`.
        operation: "insert", "revise", "keep", "delete" or "none".
        address: The codes of the SID that it chose to write, or None.
        version: The version that it wrote, or None.
    """

    id: int
    played: Played
    operation: str
    address: Sid | None
    version: int | None


@dataclass(frozen=True, slots=True)
class Outcome:
    """Statistics of the episodes that read one version of an entry.

    Attributes:
        reads: The number of episodes.
        successes: The number whose `verdict` is True.
        failures: The number whose `verdict` is False.
        mean_score: Their mean score, or None if none has a score.
    """

    reads: int
    successes: int
    failures: int
    mean_score: float | None


@dataclass(frozen=True, slots=True)
class Revert:
    """An automatic revert.

    Attributes:
        episode: The id of the episode whose outcome triggered it.
        address: The codes of the reverted SID.
        version: The version that the revert created.
        restored: The version whose text it restored.
    """

    episode: int
    address: Sid
    version: int
    restored: int


class MissingEntryError(InputError, KeyError):
    """The SID is unoccupied, or no entry has the requested source."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes.


class ConflictError(InputError):
    """The SID is no longer at the expected version."""


class StorageError(InputError):
    """The disk is full or failing, or the file is damaged, read-only or locked. Committed writes are intact."""
