"""An environment that exposes Python functions as tools."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import getdoc, iscoroutine, signature
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.types import Message, ToolCall, ToolSchema


class ToolError(Exception):
    """Raised by a tool to return an error message to the model. Any other exception fails the episode."""


class ToolEnv:
    """An environment in which the model calls Python functions until it replies without a tool call.

    Args:
        messages: The initial conversation.
        functions: The tools, synchronous or async. Each tool's schema is built from the function's name, docstring
            and type hints.
        read_only: The subset of `functions` that do not change state. Memex penalizes repeated calls to these.

    Attributes:
        answer: The final reply without its reasoning, or None until the model answers.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        functions: Sequence[Callable[..., Any]],
        read_only: Sequence[Callable[..., Any]] = (),
    ) -> None:
        self._mutating_tool_names = {f.__name__ for f in functions} - {f.__name__ for f in read_only}
        self._messages, self._functions = messages, {function.__name__: function for function in functions}
        self.answer: str | None = None

    def reset(self) -> Observation:
        """Return the initial messages and the tool schemas."""
        return Observation(self._messages, tools=[build_tool_schema(f) for f in self._functions.values()])

    def step(self, reply: Reply) -> Observation:
        """Execute the tool calls in a reply.

        Args:
            reply: The model's reply.

        Returns:
            One result or error message per call. If `reply` has no call, it is the answer and the episode is done.
        """
        if not (reply.calls or reply.malformed):
            self.answer = reply.spoken
            return Observation(done=True)
        results = [Message(role="tool", content=self._execute_call(call)) for call in reply.calls]
        changed = any(call["name"] in self._mutating_tool_names for call in reply.calls)
        return Observation(results + format_malformed_call_errors(reply), changed=changed)

    def _execute_call(self, call: ToolCall) -> str:
        if (function := self._functions.get(call["name"])) is None:
            return f"Error: the tools are {', '.join(self._functions)}."
        try:
            arguments = _get_model_and_schema(function)[0].model_validate(call["arguments"])
        except ValidationError as error:
            first_error = error.errors()[0]
            return f"Error: {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}."
        try:
            result = function(**{name: getattr(arguments, f"{name}_") for name in call["arguments"]})
            result = asyncio.run(result) if iscoroutine(result) else result
        except ToolError as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def format_malformed_call_errors(reply: Reply) -> list[Message]:
    """Return an error message for each tool call in `reply` that could not be parsed."""
    return [Message(role="user", content=f"Error: {reason}.") for reason in reply.malformed]


def build_tool_schema(function: Callable[..., Any]) -> ToolSchema:
    header = {"name": function.__name__, "description": getdoc(function) or ""}
    return {"type": "function", "function": header | {"parameters": _get_model_and_schema(function)[1]}}


def _get_model_and_schema(function: Callable[..., Any]) -> tuple[type[BaseModel], dict[str, Any]]:
    hints = get_type_hints(function, include_extras=True)
    parameters = [p for p in signature(function).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return _build_model_and_schema(tuple((p.name, hints.get(p.name, Any), p.default is p.empty) for p in parameters))


@lru_cache(maxsize=256)
def _build_model_and_schema(parameters: tuple[tuple[str, Any, bool], ...]) -> tuple[type[BaseModel], dict[str, Any]]:
    """Build the pydantic model and JSON schema for (name, annotation, is_required) triples.

    The cache key is the signature, because each episode creates new function objects. Field aliases allow parameter
    names, such as "json", that pydantic reserves.
    """
    fields: dict[str, Any] = {
        f"{name}_": (annotation, Field(alias=name) if is_required else Field(alias=name, default_factory=lambda: None))
        for name, annotation, is_required in parameters
    }
    model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    schema = model.model_json_schema()
    # Titles only repeat the names and would add tokens to every prompt.
    for subschema in (schema, *schema["properties"].values()):
        subschema.pop("title", None)
    del schema["additionalProperties"]
    return model, {"type": "object"} | schema
