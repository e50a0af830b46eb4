"""Conversion of messages in the OpenAI and transformers formats to `Message`."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from jaxmem.tokenization.tool_calls import parse_arguments
from jaxmem.types import Message, ToolCall

_INVALID_MESSAGES = 'a conversation takes a list of messages, each with text as "role" and "content"'


def normalize_messages(messages: Sequence[Any]) -> list[Message]:
    """Flatten tool calls, convert content to a string, and sort tool results into the order of their calls.

    Raise TypeError for an invalid message.
    """
    normalized: list[Message] = []
    call_indices: dict[str | None, int] = {}
    if not isinstance(messages, Sequence) or not all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in messages
    ):
        raise TypeError(_INVALID_MESSAGES)
    for role, group in groupby(messages, lambda message: message["role"]):
        consecutive = list(group)
        if role == "tool":
            consecutive.sort(key=lambda result: call_indices.get(result.get("tool_call_id"), 0))
        normalized += map(_normalize_message, consecutive)
        calls = consecutive[-1].get("tool_calls") or ()
        call_indices = {call["id"]: index for index, call in enumerate(calls) if call.get("id")}
    return normalized


def _normalize_message(message: Mapping[str, Any]) -> Message:
    result: Any = {key: value for key, value in message.items() if value is not None}
    if calls := result.pop("tool_calls", None):
        result = {"content": ""} | result | {"tool_calls": [_normalize_call(call) for call in calls]}
    content = result.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        result["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise TypeError(f"{_INVALID_MESSAGES}; got content of type {type(content).__name__}")
    return result


def _normalize_call(call: Any) -> ToolCall:
    function = (call.get("function") or call) if isinstance(call, Mapping) else {}
    name, arguments = function.get("name"), parse_arguments(function.get("arguments"))
    if not isinstance(name, str) or arguments is None:
        raise TypeError(f'a tool call must have a "name" and a JSON object as "arguments": {call!r:.200}')
    return ToolCall(name=name, arguments=arguments)
