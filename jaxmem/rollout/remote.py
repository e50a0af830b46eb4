"""A policy served by an OpenAI-compatible server, for use as a teacher, judge or planner."""

import itertools
import json
import logging
import os
import re
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import AnyHttpUrl, ValidationError

from jaxmem.config import Remote
from jaxmem.config.extras import get_install_command
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import ContextOverflowError, Reply, Request
from jaxmem.tokenization.escaping import EntityEscaper
from jaxmem.tokenization.messages import normalize_messages
from jaxmem.tokenization.replies import parse_reply
from jaxmem.tokenization.tool_calls import DEFAULT_FORMAT, parse_arguments
from jaxmem.types import Message, ToolCall

# Servers have no common error code for context overflow, so it is detected from the message.
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|max(imum)?[-_ ]model[-_ ]len|prompt is too long", re.IGNORECASE
)
# OpenAI's reasoning models reject max_tokens. Many other servers silently ignore max_completion_tokens.
_MAX_TOKENS_UNSUPPORTED = re.compile(
    r"(?=.*max_completion_tokens).*(unsupported|not supported)", re.IGNORECASE | re.DOTALL
)
# They also reject any temperature but 1.
_TEMPERATURE_UNSUPPORTED = re.compile(r"unsupported (value|parameter): .{1,2}temperature", re.IGNORECASE)
# Statuses that indicate a wrong url, model or key.
_CONFIGURATION_STATUSES = (401, 403, 404)
# The first is used by DeepSeek, SGLang and llama.cpp, the second by vLLM, Ollama and OpenRouter.
_REASONING_FIELDS = ("reasoning_content", "reasoning")

# A proxy's error can be a whole web page.
_MAX_ERROR_CHARACTERS = 500
# Finish reasons of a normal completion, which vary by server. Any other, such as "abort", leaves a partial reply.
_VALID_FINISH_REASONS = frozenset(
    {None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "length"}
)

# Match the control tokens of Qwen, Llama, DeepSeek, Gemma and Mistral.
_ANGLE_ESCAPER = EntityEscaper("<", "#60", r"[|\uff5c][^\s<>]{1,64}>|/?(?:s|tool_response|(?:start|end)_of_turn)>")
_BRACKET_ESCAPER = EntityEscaper("[", "#91", r"/?(?:INST|TOOL_RESULTS|SYSTEM_PROMPT)\]")


class RemoteError(Exception):
    """The server was unreachable, rejected the request, or returned an invalid response."""


class _EndpointError(RemoteError):
    """The connection failed, or the status is one of `_CONFIGURATION_STATUSES`."""


class RemotePolicy:
    """A policy that sends chat completion requests to an OpenAI-compatible server.

    It is thread-safe, and `settings.concurrency` limits the requests of all threads together.

    Args:
        settings: The server's URL, the model name, the API key variable and the request parameters.

    Raises:
        InputError: The `openai` package is missing, or `url`, `model` or `api_key_variable` is invalid.
    """

    def __init__(self, settings: Remote) -> None:
        try:
            import openai
        except ImportError as error:
            raise InputError(f"a remote model needs the openai client: {get_install_command('remote')}") from error
        url = _validate_url(settings)
        if not settings.model.strip():
            raise InputError(f"{settings.url}: `model` must name one of the server's models")
        self.settings = settings
        self._api_key = _read_api_key(settings)
        self._parameters: dict[str, Any] = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
        self._has_replied = False
        self._reasoning_field: str | None = None  # Set once the server has returned reasoning.
        self._semaphore = threading.Semaphore(settings.concurrency)
        # The client requires a key, and would otherwise read OPENAI_API_KEY.
        self._client = openai.OpenAI(
            base_url=url, api_key="unused", max_retries=settings.retries, timeout=settings.timeout
        )
        # The client's default headers include OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS, which are
        # meant for another server, so all are omitted. `headers` come last, to override names that differ only in case.
        headers = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": "jaxmem",
            "Authorization": f"Bearer {self._api_key}" if self._api_key else openai.omit,
        }
        omitted_headers = {name: openai.omit for name in self._client.default_headers if name not in headers}
        self._headers: dict[str, Any] = omitted_headers | headers

    def check_connection(self) -> None:
        """Send one short request, to detect a wrong URL, model or key early.

        Raises:
            InputError: The request failed.
        """
        with self._semaphore:
            reply = self._send_request(Request([Message(role="user", content="Say OK.")]))
        if isinstance(reply, Exception):
            raise InputError(str(reply))

    def generate_replies(self, requests: Mapping[int, Request]) -> dict[int, Reply | Exception]:
        """Send all requests concurrently and wait for the replies.

        Args:
            requests: Requests by conversation id.

        Returns:
            The reply or the exception for each conversation id.

        Raises:
            InputError: The server has never replied, and every request failed to connect or got status 401, 403 or 404.
        """
        replies: dict[int, Reply | Exception] = {}

        def store_reply(conversation_id: int) -> None:
            try:
                replies[conversation_id] = self._send_request(requests[conversation_id])
            finally:
                self._semaphore.release()

        # Daemon threads, because Python joins an executor's threads at exit. The calling thread starts them one by one,
        # so Ctrl-C drops the unsent requests and does not wait for those in flight.
        threads = [threading.Thread(target=store_reply, args=[key], daemon=True) for key in requests]
        for thread in threads:
            self._semaphore.acquire()
            thread.start()
        for thread in threads:
            thread.join()
        if replies and not self._has_replied and all(isinstance(reply, _EndpointError) for reply in replies.values()):
            raise InputError(str(next(iter(replies.values()))))
        return {conversation_id: replies[conversation_id] for conversation_id in requests}

    def release_conversation(self, conversation_id: int) -> None:
        """Do nothing: this policy keeps no state per conversation."""

    def _send_request(self, request: Request) -> Reply | Exception:
        if request.form:
            return InputError(self._format_error("only a local model supports a response template (`form`)"))
        try:
            completion = self._create_completion(request)
            self._has_replied = True
            # The client validates nothing: a web page or an error sent with status 200 arrives here.
            if not getattr(completion, "choices", None):
                raise ValueError(f"not a chat completion: {completion}")
            choice = completion.choices[0]
            self._reasoning_field = _find_reasoning_field(choice.message) or self._reasoning_field
            return _parse_choice(choice, has_tools=bool(request.tools))
        except Exception as error:
            # Create a new exception, because the client's references the request and therefore the API key.
            text = _describe_error(error)
            if _is_endpoint_error(error):
                return _EndpointError(self._format_error(text))
            return (ContextOverflowError if _CONTEXT_OVERFLOW.search(text) else RemoteError)(self._format_error(text))

    def _create_completion(self, request: Request) -> Any:
        """Retry without a parameter that the model rejects, and omit it from later requests."""
        parameters = self._parameters.copy()
        tools: dict[str, Any] = {"tools": request.tools} if request.tools else {}
        while True:  # Each retry removes one of two keys.
            try:
                return self._client.chat.completions.create(
                    model=self.settings.model,
                    messages=list(_to_api_messages(request, self._reasoning_field)),
                    seed=request.seed,
                    extra_headers=self._headers,
                    extra_body=self.settings.extra_body,
                    **parameters,
                    **tools,
                )
            except Exception as error:
                if "max_tokens" in parameters and _MAX_TOKENS_UNSUPPORTED.match(_describe_error(error)):
                    parameters["max_completion_tokens"] = parameters.pop("max_tokens")
                elif "temperature" in parameters and _TEMPERATURE_UNSUPPORTED.search(_describe_error(error)):
                    message = f"temperature = {parameters.pop('temperature')} is rejected; using the default"
                    logging.getLogger(__name__).warning(self._format_error(message))
                else:
                    raise
                self._parameters = parameters.copy()

    def _format_error(self, text: str) -> str:
        if self._api_key:  # Servers quote the keys that they reject.
            text = text.replace(self._api_key, "[key]").replace(repr(self._api_key)[1:-1], "[key]")
        line = " ".join(text.split())[:_MAX_ERROR_CHARACTERS]
        return f"{self.settings.model} at {self.settings.url}: {line}"


def _is_endpoint_error(error: Exception) -> bool:
    import openai

    # The exact type excludes its subclass APITimeoutError.
    return type(error) is openai.APIConnectionError or getattr(error, "status_code", 0) in _CONFIGURATION_STATUSES


def _describe_error(error: Any) -> str:
    # The client's message omits most of the response body, and all of a body that is not in OpenAI's format.
    if hasattr(error, "status_code"):
        return f"status {error.status_code}: {error.body}"
    return f"{error} ({error.__cause__})" if error.__cause__ else str(error)


def _validate_url(settings: Remote) -> str:
    # These messages omit the URL, because it may contain a password.
    try:
        url = AnyHttpUrl(settings.url)
    except ValidationError:
        raise InputError(f"remote model {settings.model!r}: `url` must be like http://127.0.0.1:8000/v1") from None
    if url.username or url.password:
        raise InputError(f"remote model {settings.model!r}: `url` must not contain credentials; use `api_key_variable`")
    return str(url)


def _read_api_key(settings: Remote) -> str:
    variable = settings.api_key_variable
    key = os.environ.get(variable, "").strip()
    if variable and not re.fullmatch(r"[ -~]+", key):
        # A value that does not look like a variable name may be the key itself, so it is not printed.
        name = f"${variable}" if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) else "the variable"
        raise InputError(f"{settings.url}: {name} that `api_key_variable` names must hold an API key (one ASCII line)")
    return key


def _escape_text(text: str) -> str:
    """Escape likely control tokens. A server would parse them as such, and cannot be queried for its vocabulary."""
    return _BRACKET_ESCAPER.escape_text(_ANGLE_ESCAPER.escape_text(text))


def _restore_text(text: str) -> str:
    """Invert `_escape_text`, and replace lone surrogates, which could not be sent back as UTF-8."""
    return _ANGLE_ESCAPER.unescape_text(_BRACKET_ESCAPER.unescape_text(text)).encode(errors="replace").decode()


def _to_api_messages(request: Request, reasoning_field: str | None) -> Iterator[Any]:
    # Mistral's templates require nine alphanumeric characters. The ids are stable across turns, for prefix caching.
    call_ids = (f"call{index:05d}" for index in itertools.count())
    unanswered: deque[str] = deque()
    for message in normalize_messages(request.messages):
        api_message: dict[str, Any] = {"role": message["role"], "content": _escape_text(message["content"])}
        if message["role"] == "tool":
            if not unanswered:
                raise ValueError("a tool message has no matching tool call")
            api_message["tool_call_id"] = unanswered.popleft()
        elif message["role"] == "assistant":
            calls = message.get("tool_calls", [])
            unanswered = deque(itertools.islice(call_ids, len(calls)))
            # DeepSeek requires the field on every assistant turn of a tool conversation, even if it is empty.
            if (calls or request.tools) and (reasoning_field or "reasoning_content" in message):
                api_message[reasoning_field or "reasoning_content"] = _escape_text(message.get("reasoning_content", ""))
            for call_id, call in zip(unanswered, calls, strict=True):
                arguments = _escape_text(json.dumps(call["arguments"], ensure_ascii=False))
                function = {"name": call["name"], "arguments": arguments}
                api_call = {"id": call_id, "type": "function", "function": function}
                api_message.setdefault("tool_calls", []).append(api_call)
        yield api_message


def _find_reasoning_field(message: Any) -> str | None:
    fields = [field for field in _REASONING_FIELDS if isinstance(getattr(message, field, None), str)]
    return max(fields, key=lambda field: len(getattr(message, field)), default=None)


def _parse_choice(choice: Any, has_tools: bool) -> Reply:
    if choice.finish_reason not in _VALID_FINISH_REASONS:
        raise ValueError(f"the server interrupted the reply: finish_reason = {choice.finish_reason!r}")
    if choice.message.refusal:
        raise ValueError(f"the model refused: {choice.message.refusal}")
    content = choice.message.content or ""
    if not isinstance(content, str):
        raise ValueError(f"the content is not text: {content}")
    field = _find_reasoning_field(choice.message)
    reasoning = getattr(choice.message, field) if field else ""
    # A server leaves a call in the content if it has no tool parser, or if its parser fails.
    call_format = DEFAULT_FORMAT if has_tools and not choice.message.tool_calls else None
    message, content_errors = parse_reply(_restore_text(content), call_format, may_be_open=not reasoning)
    if reasoning:
        message["reasoning_content"] = _restore_text(reasoning)
    is_truncated, errors = choice.finish_reason == "length", list(content_errors)
    for call in choice.message.tool_calls or ():
        try:
            tool_call = _parse_call(getattr(call, "function", None), is_truncated)
        except ValueError as error:
            errors.append(str(error))
        else:
            message.setdefault("tool_calls", []).append(tool_call)
    if choice.finish_reason == "tool_calls" and not (errors or "tool_calls" in message):
        errors.append("the server could not parse the call")
    return Reply(message, tuple(errors), truncated=is_truncated)


def _parse_call(function: Any, is_truncated: bool) -> ToolCall:
    name, raw_arguments = getattr(function, "name", None), getattr(function, "arguments", None)
    if not isinstance(name, str):
        raise ValueError("the call has no function name")
    # Some servers send an object instead of a JSON string. Serializing it applies the same validation.
    serialized = raw_arguments if isinstance(raw_arguments, str) else json.dumps(raw_arguments)
    arguments = parse_arguments(_restore_text(serialized))
    # In a truncated reply, empty arguments may not have been generated yet.
    if arguments is None or (is_truncated and raw_arguments in (None, "")):
        raise ValueError(f"the arguments of {name} are not a JSON object")
    return ToolCall(name=name, arguments=arguments)
