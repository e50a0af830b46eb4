"""Schemas of the memory tools and validation of their arguments. The descriptions are part of the prompt."""

import re
from collections.abc import Mapping
from typing import Any

from jaxmem.envs.tools import ToolError
from jaxmem.memex.anchors import ANCHOR_FIELDS, extract_span
from jaxmem.memex.archive import ArchiveBlock
from jaxmem.types import ToolSchema

COMPRESS_TOOL_NAME = "CompressExperience"
READ_TOOL_NAME = "ReadExperience"
SEARCH_TOOL_NAME = "SearchExperience"
EXTRACT_PLACEHOLDER = "{{EXTRACT}}"
MAX_DESCRIPTION_CHARACTERS = 120

_BLOCK_NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]{1,64}")


class MalformedCallError(ToolError):
    """A tool call with a missing or invalid argument. It counts toward the format penalty."""


def _make_string_schema(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _make_object_schema(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _make_tool_schema(name: str, description: str, **properties: Any) -> ToolSchema:
    """Build a tool schema in which only the first property is required."""
    parameters = _make_object_schema(list(properties)[:1], **properties)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_SUMMARY_SCHEMA = _make_string_schema("Where you stand and what to do next, with any question that is still open.")
_BLOCK_SCHEMA = _make_object_schema(
    ["db_index"],
    db_index=_make_string_schema("A name: 1 to 64 letters, digits, _ or -."),
    description=_make_string_schema("A few words for the index."),
    db_content=_make_string_schema(
        f"Text that you write. With anchors, their span takes the place of {EXTRACT_PLACEHOLDER} or follows."
    ),
    start_anchor=_make_string_schema("The first words of a span of the conversation, to be stored exactly."),
    mid_anchor=_make_string_schema("Some words from further on in that span."),
    end_anchor=_make_string_schema("The last words of that span."),
)
SUMMARIZE_TOOL = _make_tool_schema(
    COMPRESS_TOOL_NAME, "Replace everything after the task with a summary.", summary=_SUMMARY_SCHEMA
)
COMPRESS_TOOL = _make_tool_schema(
    COMPRESS_TOOL_NAME,
    "Store blocks under names, and replace everything after the task with a summary and their index.",
    summary=_SUMMARY_SCHEMA,
    db_blocks={"type": "array", "items": _BLOCK_SCHEMA, "description": "Each has content, three anchors, or both."},
)
READ_TOOL = _make_tool_schema(READ_TOOL_NAME, "Show a stored block exactly.", db_index=_make_string_schema("Its name."))
SEARCH_TOOL = _make_tool_schema(
    SEARCH_TOOL_NAME, "Find earlier messages by their words.", query=_make_string_schema("Words that they contain.")
)


def get_text_argument(arguments: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := arguments.get(key), str):
        raise MalformedCallError(f"{key} must be given, as text")
    return value


def resolve_blocks(arguments: Mapping[str, Any], conversation: str) -> list[ArchiveBlock]:
    """Parse "db_blocks" and extract their spans from `conversation`. Raise ToolError at the first invalid block."""
    if not isinstance(raw_blocks := arguments.get("db_blocks"), list | None):
        raise MalformedCallError("db_blocks must be a list")
    blocks = []
    for number, fields in enumerate(raw_blocks or [], 1):
        try:
            blocks.append(_parse_block(fields, conversation))
        except ToolError as error:
            raise type(error)(f"block {number}: {error}") from None
    return blocks


def _parse_block(fields: object, conversation: str) -> ArchiveBlock:
    if not isinstance(fields, Mapping):
        raise MalformedCallError("it must be an object")
    # With schema-constrained decoding, a model fills unused fields with null or "".
    keys = [key for key in _BLOCK_SCHEMA["properties"] if fields.get(key) not in (None, "")]
    values = {key: get_text_argument(fields, key) for key in keys}
    if not _BLOCK_NAME_PATTERN.fullmatch(name := get_text_argument(values, "db_index")):
        raise MalformedCallError("db_index must be 1 to 64 letters, digits, _ or -")
    text = values.get("db_content", "")
    if not text or values.keys() & set(ANCHOR_FIELDS):
        if not values.keys() >= set(ANCHOR_FIELDS):
            raise MalformedCallError(f"it needs db_content, or all of {', '.join(ANCHOR_FIELDS)}")
        span = extract_span(conversation, [values[key] for key in ANCHOR_FIELDS])
        # Replace only the first placeholder, so that a short call cannot store many copies of a long span.
        if EXTRACT_PLACEHOLDER in text:
            text = text.replace(EXTRACT_PLACEHOLDER, span, 1)
        else:
            text = f"{text}\n{span}" if text else span
    return ArchiveBlock(name, text, " ".join(values.get("description", "").split())[:MAX_DESCRIPTION_CHARACTERS])
