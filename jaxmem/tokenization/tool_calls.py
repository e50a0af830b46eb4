"""Tool call formats: one `CallFormat` class per model family."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json

from jaxmem.tokenization.tokenizer import unescape_control_tokens
from jaxmem.types import ToolCall

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_DECODER = json.JSONDecoder()
_WHITESPACE = re.compile(r"\s*")
_BUILTIN_CALL = re.compile(r"(\w+)\.call(\(.*\))\s*\Z", re.DOTALL)


class CallResult(NamedTuple):
    """If `call` is None and `error` is empty, the span is ordinary text."""

    end: int  # index after the span
    call: ToolCall | None = None
    error: str = ""


class CallFormat(Protocol):
    @property
    def delimiter_tags(self) -> tuple[str, ...]:
        """Delimiters that must be escaped in message content."""

    @property
    def start_pattern(self) -> str:
        """Regular expression for the start of a call. It must consume at least one character."""

    def read_call(self, text: str, match: re.Match[str]) -> CallResult:
        """Parse the call that starts at `match`, a match of `start_pattern` in `text`."""


@dataclass(frozen=True)
class TaggedJsonFormat:
    """A JSON object between two tags: Qwen2.5, Qwen3 and Hermes."""

    start_tag: str = "<tool_call>"
    end_tag: str = "</tool_call>"
    arguments_key: str = "arguments"

    @property
    def delimiter_tags(self) -> tuple[str, ...]:
        return self.start_tag, self.end_tag

    @property
    def start_pattern(self) -> str:
        return re.escape(self.start_tag)

    def read_call(self, text: str, match: re.Match[str]) -> CallResult:
        start = _skip_whitespace(text, match.end())
        try:
            value, end = _decode_json_at(text, start)
        except ValueError:
            return CallResult(self._find_invalid_end(text, start), error="the call is not valid JSON")
        end = _skip_whitespace(text, end)
        if not text.startswith(self.end_tag, end):
            error = f"the call is not closed by {self.end_tag}"
            return CallResult(self._find_invalid_end(text, end), error=error)
        return _validate_call(value, self.arguments_key, end + len(self.end_tag))

    def _find_invalid_end(self, text: str, start: int) -> int:
        """An invalid call ends at its closing tag, or before the next call."""
        stops = [re.escape(self.end_tag) or r"\Z", f"(?={self.start_pattern})"]
        if not text.startswith("{", start):  # The opening tag may be a mention inside reasoning.
            stops.append(f"(?={THINK_CLOSE})")
        stop = re.compile("|".join(stops)).search(text, start)
        return stop.end() if stop else len(text)


@dataclass(frozen=True)
class LlamaFormat:
    """Llama 3.1 to 3.3: JSON objects, optionally after <|python_tag|>, or <function=NAME>JSON</function>.

    After <|python_tag|>, a call may also have the syntax of the built-in tools, NAME.call(KEY=LITERAL).
    """

    arguments_key: str = "parameters"
    delimiter_tags = ()
    start_pattern = (
        r"<\|python_tag\|>(?!\s*<function=)|(?:<\|python_tag\|>\s*)?<function=(?P<name>[^<>\s]+)>"
        r"""|(?:(?m:^)|(?<=[}>]))[ \t;,]*(?P<brace>\{)(?=\s*["']?(?:name|type|parameters|arguments)\b)"""
    )

    def read_call(self, text: str, match: re.Match[str]) -> CallResult:
        start = match.start("brace") if match["brace"] else _skip_whitespace(text, match.end())
        if not match["name"] and (builtin_call := _BUILTIN_CALL.match(text, start)):
            return _parse_builtin_call(builtin_call)
        try:
            value, end = _decode_json_at(text, start)
        except ValueError:
            return CallResult(len(text), error="the call is not valid JSON")
        if match["name"]:
            value, end = {"name": match["name"], "arguments": value}, _skip_whitespace(text, end)
            if not text.startswith("</function>", end):
                return CallResult(end, error="the call is not closed by </function>")
            end += len("</function>")
        key = "arguments" if isinstance(value, dict) and "arguments" in value else self.arguments_key
        if match["brace"] and key not in value and value.keys() - {"name", "type", "function"}:
            return CallResult(end)  # An answer in JSON, such as {"name": "Ada", "age": 36}.
        return _validate_call(value, key, end)


DEFAULT_FORMAT = TaggedJsonFormat()


def detect_call_format(rendered_call: str) -> CallFormat | None:
    """Return the format of a template's rendering of PROBE(x=1), or None if it is unsupported."""
    match = re.fullmatch(r'(.*)\{"name": ?"PROBE", ?"(\w+)": ?\{"x": ?1\}\}(.*)', rendered_call, re.DOTALL)
    if not match:
        return None
    opening = match[1].strip().removeprefix("<|python_tag|>")
    return TaggedJsonFormat(opening, match[3].strip(), match[2]) if opening else LlamaFormat(match[2])


def parse_json(text: str) -> Any:
    """Raise ValueError for values that cannot be serialized again: NaN, lone surrogates, deep nesting."""
    value = from_json(text.encode(), allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 is parsed as infinity.
    return value


def parse_arguments(arguments: Any) -> dict[str, Any] | None:
    """Accept an object or its JSON string. Null and "" mean no arguments. Return None if invalid."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parse_json(arguments.strip() or "null")
    return {} if arguments is None else arguments if isinstance(arguments, dict) else None


def _parse_builtin_call(match: re.Match[str]) -> CallResult:
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        match ast.parse(f"call{unescape_control_tokens(match[2])}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords) if all(keyword.arg for keyword in keywords):
                arguments = json.dumps({keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords})
                return CallResult(match.end(), ToolCall(name=match[1], arguments=parse_json(arguments)))
    return CallResult(match.end(), error="the call must have only keyword arguments with literal values")


def _validate_call(value: Any, arguments_key: str, end: int) -> CallResult:
    if isinstance(value, dict) and isinstance(value.get("name"), str) and arguments_key in value:
        arguments = parse_arguments(value[arguments_key])
        if arguments is not None:
            return CallResult(end, ToolCall(name=value["name"], arguments=arguments))
    return CallResult(end, error=f'the call needs a "name" and an object of "{arguments_key}"')


def _decode_json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at index `start` and its end index. Tags inside its strings are data."""
    try:
        end = _DECODER.raw_decode(text, start)[1]
    except RecursionError as error:
        raise ValueError("the JSON value is nested too deeply") from error
    return parse_json(unescape_control_tokens(text[start:end])), end


def _skip_whitespace(text: str, start: int) -> int:
    match = _WHITESPACE.match(text, start)
    assert match is not None
    return match.end()
