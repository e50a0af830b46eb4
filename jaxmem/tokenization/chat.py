"""Rendering of conversations and tools with a model's chat template, and parsing of its replies.

Rendered text is escaped text: see `Tokenizer.escape_control_tokens`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from os.path import commonprefix
from typing import Any

from jaxmem.errors import InputError
from jaxmem.tokenization.messages import normalize_messages
from jaxmem.tokenization.replies import (
    parse_reply,
    remove_reasoning,
    scan_reply,
    split_message,
    split_reasoning,
    strip_think_tags,
)
from jaxmem.tokenization.tokenizer import Tokenizer, unescape_control_tokens
from jaxmem.tokenization.tool_calls import DEFAULT_FORMAT, THINK_CLOSE, THINK_OPEN, CallFormat, detect_call_format
from jaxmem.types import Message, ToolSchema

TOOL_RESPONSE_TAGS = ("<tool_response>", "</tool_response>")
FALLBACK_TOOL_PROMPT = """Tools:
{tools}
To use one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>"""

# The open or empty reasoning block that ends some generation prompts.
_REASONING_PREFILL = re.compile(rf"{THINK_OPEN}\s*(?:{THINK_CLOSE}\s*)?\Z")


class Chat:
    """A model's chat format: renders conversations with tools, and parses replies and their tool calls.

    Args:
        tokenizer: The model's tokenizer, from `load_tokenizer`.
        thinking: The chat template's `enable_thinking` option.
        prefill_reasoning: If False, prompts omit the <think> that some templates end them with, so that a response
            template can write its own.

    Raises:
        InputError: If the tokenizer has no chat template, or the template fails.
    """

    def __init__(self, tokenizer: Tokenizer, thinking: bool = False, *, prefill_reasoning: bool = True) -> None:
        self.tokenizer, self._thinking = tokenizer, thinking
        self.end_of_turn = tokenizer.decode_escaped([tokenizer.end_of_turn_id])
        call_format = self._probe_call_format()
        self.has_native_tool_calls, self._call_format = call_format is not None, call_format or DEFAULT_FORMAT
        prefill, self._has_reasoning_field = self._probe_reasoning()
        self.suppresses_reasoning = THINK_CLOSE in prefill
        opening = "" if self.suppresses_reasoning else prefill
        self._reasoning_opening, self._omitted_suffix = (opening, "") if prefill_reasoning else ("", opening)
        tags = {*self._call_format.delimiter_tags, *TOOL_RESPONSE_TAGS} - {"", *tokenizer.control_tokens.values()}
        self._plain_tags = re.compile("|".join(map(re.escape, sorted(tags))) or "(?!)")
        # Every turn renders the whole conversation again, so cache the work on tools and earlier turns.
        self._escape_tools = lru_cache(64)(lambda tools_json: self._escape_value(json.loads(tools_json)))
        self._parse_verbatim = lru_cache(4096)(
            lambda text: [self.parse_reply(text, with_calls)[0] for with_calls in (False, True)]
        )
        self._split_verbatim = lru_cache(4096)(lambda text: split_reasoning(text, self._call_format))

    def render_messages(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), *, add_generation_prompt: bool = True
    ) -> str:
        """Render `messages` as escaped text. `add_generation_prompt` appends the start of an assistant turn."""
        messages = normalize_messages(messages)
        escape_tool_tags = bool(tools) or any(message["role"] == "tool" for message in messages)
        turns = [self._escape_message(message, escape_tool_tags) for message in messages]
        escaped_tools = self._escape_tools(json.dumps(list(tools), default=dict))
        options: dict[str, Any] = {"add_generation_prompt": add_generation_prompt, "enable_thinking": self._thinking}
        if self.has_native_tool_calls:
            text = self.tokenizer.apply_chat_template(turns, tools=escaped_tools or None, **options)
        else:
            text = self.tokenizer.apply_chat_template(_inline_tools(turns, escaped_tools), **options)
        return text.removesuffix(self._omitted_suffix)

    def render_reply(
        self, prompt: str, messages: Sequence[Message], tools: Sequence[ToolSchema], is_truncated: bool
    ) -> str:
        """Return the text that follows `prompt` when the model generates the last of `messages`.

        A truncated reply has no end-of-turn token, and no </think> if it ended during reasoning.
        """
        *history, reply = messages
        reasoning, answer = split_message(reply)
        is_only_reasoning = bool(reasoning) and not (answer.strip() or reply.get("tool_calls"))
        text = ""
        if self._reasoning_opening and not self._has_reasoning_field:
            # Such templates, like QwQ's, remove the reasoning from every turn that they render.
            text = self.tokenizer.escape_control_tokens(reasoning.strip("\n")) + f"\n{THINK_CLOSE}\n\n"
            prompt, reply = prompt.removesuffix(self._reasoning_opening), remove_reasoning(reply)
        conversation = self.render_messages([*history, reply], tools, add_generation_prompt=False)
        if not conversation.startswith(prompt):
            raise ValueError("the chat template's rendering of a reply does not start with its generation prompt")
        turn, end_of_turn, _ = conversation.removeprefix(prompt).partition(self.end_of_turn)
        text += turn
        if not is_truncated:
            return text + end_of_turn
        return text.partition(THINK_CLOSE)[0].rstrip("\n") if is_only_reasoning else text

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that continues a conversation, without the prefix space that some tokenizers add."""
        return self.tokenizer.encode_escaped([self.end_of_turn + text])[0][1:]

    def parse_reply(self, reply_text: str, parse_tool_calls: bool = False) -> tuple[Message, tuple[str, ...]]:
        """Parse a reply into a message and, with `parse_tool_calls`, an error for each invalid call."""
        if not reply_text.lstrip().startswith(THINK_OPEN):
            reply_text = self._reasoning_opening + reply_text
        message, errors = parse_reply(reply_text, self._call_format if parse_tool_calls else None, may_be_open=False)
        return message | {"verbatim": reply_text}, errors

    def _escape_message(self, message: Message, escape_tool_tags: bool) -> dict[str, Any]:
        def escape_text(text: str) -> str:
            if escape_tool_tags:
                # A tool tag that is not a control token can be neutralized only by changing its characters.
                text = unescape_control_tokens(text)
                text = self._plain_tags.sub(lambda tag: f"&#{ord(tag[0][0])};{tag[0][1:]}", text)
            return self.tokenizer.escape_control_tokens(text)

        role, content = message["role"], message["content"]
        escaped: dict[str, Any] = {"role": role}
        if "verbatim" in message and message in self._parse_verbatim(message["verbatim"]):  # It is unedited.
            if not self._has_reasoning_field:
                return escaped | {"content": message["verbatim"]}
            # Given only content, the template would also split it at a </think> in a call's arguments.
            reasoning, answer = self._split_verbatim(message["verbatim"])
            return escaped | _build_reasoning_fields(message["verbatim"], reasoning, answer)
        if role == "assistant" and self._has_reasoning_field:
            escaped |= _build_reasoning_fields(escape_text(content), *map(escape_text, split_message(message)))
        elif role == "assistant" and not message.get("reasoning_content"):
            escaped["content"] = "".join(
                THINK_OPEN * span.text.startswith(THINK_OPEN)
                + escape_text(strip_think_tags(span.text))
                + THINK_CLOSE * span.text.endswith(THINK_CLOSE)
                if span.kind == "reasoning"
                else escape_text(span.text)
                for span in scan_reply(content)
            )
        else:
            escaped["content"] = escape_text(content)
        escaped["content"] = message.get("sids", "") + escaped["content"]
        if calls := message.get("tool_calls"):
            escaped["tool_calls"] = [{"type": "function", "function": self._escape_value(call)} for call in calls]
        return escaped

    def _escape_value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escape_value(key): self._escape_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_value(item) for item in value]
        return self.tokenizer.escape_control_tokens(value) if isinstance(value, str) else value

    def _probe_reasoning(self) -> tuple[str, bool]:
        """Return the generation prompt's reasoning prefill, and whether `reasoning_content` is rendered."""
        turns = [{"role": "user", "content": "?"}]
        prompt = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=self._thinking)
        turns.append({"role": "assistant", "content": "!", "reasoning_content": "PROBE"})
        prefill = _REASONING_PREFILL.search(prompt)
        return prefill[0] if prefill else "", "PROBE" in self.tokenizer.apply_chat_template(turns, enable_thinking=True)

    def _probe_call_format(self) -> CallFormat | None:
        """Detect the tool call format by rendering a call. Return None if the template has no JSON format."""
        schema = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
        tools = [{"type": "function", "function": {"name": "PROBE", "description": "?", "parameters": schema}}]
        call = {"type": "function", "function": {"name": "PROBE", "arguments": {"x": 1}}}
        turns: list[dict[str, Any]] = [{"role": "user", "content": "?"}]
        with suppress(InputError):
            prompt = self.tokenizer.apply_chat_template(turns, tools=tools, add_generation_prompt=True)
            turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
            conversation = self.tokenizer.apply_chat_template(turns, tools=tools)
            prompt_length = len(commonprefix([_REASONING_PREFILL.sub("", prompt), conversation]))  # noqa: RUF071
            turn = conversation[prompt_length:].partition(self.end_of_turn)[0]
            if "PROBE" in prompt:
                return detect_call_format(split_reasoning(turn).answer)
        return None


def _build_reasoning_fields(content: str, reasoning: str, answer: str) -> dict[str, str]:
    """Build the template's fields. Newlines after a reasoning block inside `content` are only separators."""
    return {"reasoning_content": reasoning, "content": answer if answer == content else answer.lstrip("\n")}


def _inline_tools(turns: list[dict[str, Any]], tools: list[Any]) -> list[dict[str, Any]]:
    """Rewrite tools, calls and results as system, assistant and user text, for templates without tool support."""

    dump_json = partial(json.dumps, ensure_ascii=False)
    plain_turns = []
    for role, role_turns in groupby(turns, lambda turn: turn["role"]):
        if role == "tool":
            results = "\n".join(turn["content"].join(TOOL_RESPONSE_TAGS) for turn in role_turns)
            plain_turns.append({"role": "user", "content": results})
            continue
        for turn in role_turns:
            functions = (call["function"] for call in turn.get("tool_calls", []))
            calls = [dump_json(function).join(DEFAULT_FORMAT.delimiter_tags) for function in functions]
            fields = {key: value for key, value in turn.items() if key != "tool_calls"}
            plain_turns.append(fields | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
    if tools:
        schemas = "\n".join(dump_json(tool.get("function", tool)) for tool in tools)
        tool_prompt = FALLBACK_TOOL_PROMPT.format(tools=schemas)
        system_prompts = [plain_turns.pop(0)["content"]] if plain_turns and plain_turns[0]["role"] == "system" else []
        plain_turns.insert(0, {"role": "system", "content": "\n\n".join([*system_prompts, tool_prompt])})
    return plain_turns
