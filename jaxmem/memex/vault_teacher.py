"""Scripted teachers for the vault environment, in every memory mode. They read only their context."""

import random
import re

from jaxmem.memex.memory_modes import STATUS_TEMPLATE, SUMMARY_HEADER, WARNING_FRACTION
from jaxmem.memex.memory_tools import COMPRESS_TOOL_NAME, READ_TOOL_NAME, SEARCH_TOOL_NAME
from jaxmem.rollout.protocols import Request
from jaxmem.types import ToolCall

_RECORD_PATTERN = re.compile(r"\[(\w+)\] ([^;\[\n]+);")
_DOOR_PATTERN = re.compile(r"A door asks for (.*)\.")
_STATUS_PATTERN = re.compile(STATUS_TEMPLATE.strip("[]").format(working=r"(\d+)", threshold=r"(\d+)"))
# Multiples of the threshold between which the probability that `late` compresses rises from 0 to 1.
LATE_COMPRESSION_RANGE = (0.5, 2.5)


def punctual(request: Request) -> str | list[ToolCall]:
    """Act in the vault, and compress as soon as the context warning appears.

    Args:
        request: The conversation and the available tools.

    Returns:
        A text action or a memory tool call.
    """
    return _choose_action(request, WARNING_FRACTION)


def late(request: Request) -> str | list[ToolCall]:
    """Act in the vault, and compress with a probability that grows with the context size.

    This demonstrates every tool call but not when to compress, which is left for RL to learn.

    Args:
        request: The conversation, the available tools and the random seed.

    Returns:
        A text action or a memory tool call.
    """
    return _choose_action(request, random.Random(request.seed).uniform(*LATE_COMPRESSION_RANGE))


def _choose_action(request: Request, compression_fraction: float) -> str | list[ToolCall]:
    tool_names = {tool["function"]["name"] for tool in request.tools}
    observations = [message for message in request.messages[1:] if message["role"] != "assistant"]
    room_index = max(index for index, message in enumerate(observations) if message["role"] == "user")
    if door := _DOOR_PATTERN.search(observations[room_index]["content"]):
        key_by_name = dict(_RECORD_PATTERN.findall("\n".join(message["content"] for message in observations)))
        required_names = re.findall(r"\w+", door[1])
        calls = [call for message in request.messages for call in message.get("tool_calls", [])]
        read_arguments = [call["arguments"] for call in calls if call["name"] != COMPRESS_TOOL_NAME]
        queried_names = re.findall(r"\w+", str(read_arguments))
        missing_names = [name for name in required_names if name not in key_by_name and name not in queried_names]
        if missing_names and READ_TOOL_NAME in tool_names:
            return [ToolCall(name=READ_TOOL_NAME, arguments={"db_index": missing_names[0]})]
        if missing_names and SEARCH_TOOL_NAME in tool_names:
            return [ToolCall(name=SEARCH_TOOL_NAME, arguments={"query": " ".join(missing_names)})]
        return " ".join(["open", *(f"{key_by_name[name]};" for name in required_names if name in key_by_name)])

    status = _STATUS_PATTERN.search(observations[-1]["content"])
    follows_memory_call = observations[-1]["content"].startswith(SUMMARY_HEADER) or observations[-1]["role"] == "tool"
    if not status or follows_memory_call or int(status[1]) <= compression_fraction * int(status[2]):
        return "next"
    records = _RECORD_PATTERN.findall("\n".join(m["content"] for m in observations if m["role"] == "user"))
    arguments: dict[str, object] = {"summary": "Walk on."}
    if READ_TOOL_NAME in tool_names:
        arguments["db_blocks"] = [
            {"db_index": name, "start_anchor": f"[{name}", "mid_anchor": "]", "end_anchor": ";"} for name, _ in records
        ]
    elif SEARCH_TOOL_NAME not in tool_names and records:
        arguments["summary"] = " ".join(f"[{name}] {key};" for name, key in records)
    return [ToolCall(name=COMPRESS_TOOL_NAME, arguments=arguments)]
