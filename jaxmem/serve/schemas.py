"""Request and response schemas, with their limits. HTTP and MCP publish the descriptions, which models read."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from jaxmem.memory.bank import Entry
from jaxmem.memory.records import MAX_TEXT_CHARACTERS
from jaxmem.serve.backend import MAX_TOP_K

MAX_BODY_BYTES = 2**21


def create_request_model(operation: Callable) -> type[BaseModel]:
    """Create a model of the operation's arguments. It rejects unknown ones, such as a misspelled expected_version."""
    fields: dict[str, Any] = {
        key: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for key, parameter in inspect.signature(operation).parameters.items()
    }
    name = f"{operation.__name__.capitalize()}Request"
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)


def format_validation_error(error: Mapping[str, Any]) -> str:
    """Format a pydantic error as one line that omits the input value."""
    location = ".".join(part for part in error["loc"] if isinstance(part, str)).removeprefix("body.")
    location = location if location != "body" else "the body, which must be JSON and sent as application/json"
    return f"{location}: {error['msg']}".encode(errors="backslashreplace").decode()


def _validate_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


SidField = Annotated[str, Field(max_length=512, description="An address, such as <SID_L1_5><SID_L2_3>.")]
VersionField = Annotated[int, Field(ge=1, lt=2**31)]
QueryField = Annotated[
    str, Field(max_length=16_384, description="The task, in words."), AfterValidator(_validate_not_blank)
]
TrajectoryField = Annotated[
    str,
    Field(
        max_length=262_144,
        description='What happened: observations as they were, and each action on its own line after "> ".',
    ),
    AfterValidator(_validate_not_blank),
]
EntryTextField = Annotated[
    str, Field(max_length=MAX_TEXT_CHARACTERS, description="The entry's whole new text. Empty text deletes it.")
]
GuidanceField = Annotated[str, Field(max_length=262_144, description="What recall gave, for the record.")]
NoteField = Annotated[str, Field(max_length=1024, description="Why, for the history.")]
ExpectedVersionField = Annotated[
    int, Field(ge=0, lt=2**31, description="The version that was last read; 0 for an address that was never used.")
]
TopKField = Annotated[int, Field(ge=1, le=MAX_TOP_K, description="The most hits to return.")]
MinProbabilityField = Annotated[
    float, Field(ge=0, le=1, description="Leave out hits less likely than this to be right.")
]
SuccessField = Annotated[bool | None, Field(description="The environment's own verdict, if it gave one.")]
PageSizeField = Annotated[int, Field(ge=1, le=100, description="The most revisions to return.")]


class EntryReference(BaseModel):
    sid: SidField
    version: VersionField


ReadsField = Annotated[list[EntryReference], Field(max_length=MAX_TOP_K, description="As recall gave them.")]


class EntryResponse(BaseModel):
    """What an address holds. Empty text means that it holds nothing."""

    sid: str
    text: str
    version: int
    sources: list[str]

    @classmethod
    def from_entry(cls, entry: Entry, **extra_fields: object) -> Self:
        return cls(sid=entry.sid, text=entry.text, version=entry.version, sources=list(entry.sources), **extra_fields)


class RecallHit(EntryResponse):
    score: float | None = Field(description="A log-probability. A GenMem retriever ranks, and gives none.")


class RecallResponse(BaseModel):
    guidance: str = Field(description="For the agent's prompt. Empty if nothing applies.")
    reads: list[EntryReference] = Field(description="The entries behind the guidance. Pass them on to record.")
    hits: list[RecallHit]


class RecordResponse(BaseModel):
    episode: int
    operation: Literal["insert", "revise", "keep", "delete", "none"]
    entry: EntryResponse | None = Field(description="The address that the evolver chose, as it is now.")
    reason: str = Field(description="Why the operation is none, if it is.")


class RevisionSummary(BaseModel):
    version: int
    text: str
    note: str
    time: str | None = Field(description="UTC. The text that the bank was built with has none.")
    episode: int | None = Field(description="The episode that wrote it, or whose verdict reverted to it.")
    reads: int
    successes: int
    failures: int


class HistoryResponse(BaseModel):
    sid: str
    version: int = Field(description="The latest.")
    revisions: list[RevisionSummary] = Field(description="Oldest first.")


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"
    evolver: str = Field(description="Who writes when an episode is recorded: trained, teacher or none.")
