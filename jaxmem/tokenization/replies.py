"""The reply parser: separates reasoning, answer and tool calls.

transformers' `parse_response` is not used: it ends a call at a closing tag inside a JSON string, and one
invalid call makes it reject the whole reply.
"""

import re
from typing import Literal, NamedTuple

from jaxmem.tokenization.tokenizer import unescape_control_tokens
from jaxmem.tokenization.tool_calls import DEFAULT_FORMAT, THINK_CLOSE, THINK_OPEN, CallFormat
from jaxmem.types import Message, ToolCall

_MENTION_SUFFIX = re.compile(r"[^\w\n<]")  # a space or punctuation


class Span(NamedTuple):
    kind: Literal["answer", "reasoning", "call"]
    text: str  # including its tags
    call: ToolCall | None = None
    error: str = ""  # why a call is invalid


class ReplyParts(NamedTuple):
    reasoning: str
    answer: str


def scan_reply(text: str, call_format: CallFormat = DEFAULT_FORMAT, *, may_be_open: bool = True) -> list[Span]:
    """Return spans that concatenate to `text`. A call inside reasoning is part of the reasoning.

    With `may_be_open`, the prompt is unknown and may have opened a reasoning block, so a </think> with no
    <think> before it closes one.
    """
    pattern = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}|{call_format.start_pattern}")
    spans: list[Span] = []
    start = position = 0  # `start` is the end of the last span.
    is_open = has_reasoning = False
    while match := pattern.search(text, position):
        position = match.end()
        if match[0] == THINK_OPEN:
            if not is_open and _opens_reasoning(text, start, match, has_reasoning):
                spans.append(Span("answer", text[start : match.start()]))
                start, is_open, has_reasoning = match.start(), True, True
        elif match[0] == THINK_CLOSE:
            if may_be_open and not has_reasoning:
                spans, start, is_open, has_reasoning = [], 0, True, True
            if is_open:
                spans.append(Span("reasoning", text[start:position]))
                start, is_open = position, False
        else:
            end, call, error = call_format.read_call(text, match)
            if not is_open and (call or error):
                spans.append(Span("answer", text[start : match.start()]))
                spans.append(Span("call", text[match.start() : end], call, error))
                start = position = end
            elif not error:
                position = end
    return [*spans, Span("reasoning" if is_open else "answer", text[start:])]


def _opens_reasoning(text: str, span_start: int, tag: re.Match[str], has_reasoning: bool) -> bool:
    """Return False if the <think> at `tag` is only mentioned in a sentence."""
    if not text[span_start : tag.start()].rpartition("\n")[2].strip():
        return True
    is_mention = _MENTION_SUFFIX.match(text, tag.end()) and text.find(THINK_CLOSE, tag.end()) < 0
    return not (has_reasoning or is_mention)


def parse_reply(
    text: str, call_format: CallFormat | None, *, may_be_open: bool = True
) -> tuple[Message, tuple[str, ...]]:
    """Return the message, and an error for each invalid call. Without `call_format`, calls stay text."""
    spans = scan_reply(text, call_format, may_be_open=may_be_open) if call_format else [Span("answer", text)]
    content = unescape_control_tokens("".join(span.text for span in spans if span.kind != "call"))
    message = Message(role="assistant", content=content)
    if calls := [span.call for span in spans if span.call]:
        message |= {"content": content.strip(), "tool_calls": calls}
    return message, tuple(span.error for span in spans if span.error)


def split_reasoning(text: str, call_format: CallFormat = DEFAULT_FORMAT) -> ReplyParts:
    """Return the reasoning in `text` without its tags, closed or not, and the remaining text."""
    spans = scan_reply(text, call_format)
    return ReplyParts(
        "\n".join(strip_think_tags(span.text).strip("\n") for span in spans if span.kind == "reasoning"),
        "".join(span.text for span in spans if span.kind != "reasoning"),
    )


def split_message(message: Message) -> ReplyParts:
    """Like `split_reasoning`. If `reasoning_content` is set, all of `content` is the answer."""
    if reasoning := message.get("reasoning_content"):
        return ReplyParts(reasoning, message["content"])
    return split_reasoning(message["content"])


def get_answer(message: Message) -> str:
    """Extract the final answer from an assistant message.

    Args:
        message: The assistant message.

    Returns:
        Its content without reasoning and without surrounding whitespace.
    """
    return split_message(message).answer.strip()


def remove_reasoning(message: Message) -> Message:
    """Return an assistant message with only its answer and calls. Other roles are unchanged."""
    if message["role"] != "assistant":
        return message
    answer = split_message(message).answer
    if answer == message["content"] and "reasoning_content" not in message:
        return message
    result = Message(role="assistant", content=answer.lstrip("\n"))
    return result | {"tool_calls": message["tool_calls"]} if "tool_calls" in message else result


def strip_think_tags(text: str) -> str:
    return text.removeprefix(THINK_OPEN).removesuffix(THINK_CLOSE)
