"""Scripted policies, and a wrapper that tokenizes a teacher's replies to turn them into demonstrations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from jaxmem.config import Rollout
from jaxmem.rollout.protocols import ContextOverflowError, Policy, Reply, Request, capture_exception
from jaxmem.rollout.token_cache import ConversationTokenCache
from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.replies import parse_reply, remove_reasoning
from jaxmem.tokenization.tool_calls import DEFAULT_FORMAT
from jaxmem.types import Message, Segment, ToolCall


@dataclass(frozen=True)
class ScriptedPolicy:
    """A policy that calls a Python function instead of a model, for use as a teacher or a test double.

    Args:
        script: Takes a `Request` and returns the reply's text or a list of tool calls.
    """

    script: Callable[[Request], str | list[ToolCall]]

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        """Call `script` for each request, and return its reply or its exception by conversation id."""
        return {key: capture_exception(self._build_reply, request) for key, request in requests.items()}

    def release_conversation(self, conversation_id: int) -> None:
        """Do nothing: this policy keeps no state per conversation."""

    def _build_reply(self, request: Request) -> Reply:
        output = self.script(request)
        if isinstance(output, str):
            return Reply(*parse_reply(output, DEFAULT_FORMAT if request.tools else None))
        calls = [ToolCall(name=call["name"], arguments=call["arguments"]) for call in output]
        return Reply(Message(role="assistant", content="", tool_calls=calls))


class TokenizingPolicy:
    """Adds the token ids of the student's chat template to a teacher's replies. There are no log-probabilities."""

    def __init__(self, teacher: Policy, student: Chat, settings: Rollout = Rollout()) -> None:
        self._teacher, self.chat, self._max_context = teacher, student, settings.max_context
        self._token_cache = ConversationTokenCache(student, settings.append_only)

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        replies = dict(self._teacher.generate_replies(requests))
        for key, reply in replies.items():
            if isinstance(reply, Reply):
                replies[key] = capture_exception(self._add_segment, key, requests[key], reply)
        return replies

    def release_conversation(self, conversation_id: int) -> None:
        self._token_cache.release_conversation(conversation_id)
        self._teacher.release_conversation(conversation_id)

    def _add_segment(self, conversation_id: int, request: Request, reply: Reply) -> Reply:
        messages = [*request.messages, reply.message]
        if self.chat.suppresses_reasoning:
            messages = [remove_reasoning(message) for message in messages]
        prompt_text = self.chat.render_messages(messages[:-1], request.tools)
        prompt = self._token_cache.encode_prompt(conversation_id, request, prompt_text)
        text = self.chat.render_reply(prompt_text, messages, request.tools, reply.truncated)
        tokens = self.chat.encode_continuation(text)
        if len(prompt) + len(tokens) > self._max_context:
            raise ContextOverflowError(f"the turn exceeds rollout.max_context = {self._max_context}")
        self._token_cache.append_reply(conversation_id, reply.message, text, tokens)
        return replace(reply, segment=Segment.from_turn(prompt, tokens))
