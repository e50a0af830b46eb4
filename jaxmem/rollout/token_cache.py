"""Caches the token ids of active conversations, so that sampled text is never re-tokenized."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from jaxmem.rollout.protocols import Request
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Message, ToolSchema


class _CachedConversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    text: str  # The prompts and replies so far, with control tokens in untrusted text escaped.
    tokens: list[int]


class ConversationTokenCache:
    """Renders the full conversation each turn, and tokenizes only the text that extends the previous turn's.

    If the previous text is not a prefix, because the template dropped earlier reasoning or the environment replaced the
    context, everything is tokenized again and the turn starts a new segment. With `append_only`, only the environment
    can cause that.
    """

    def __init__(self, chat: Chat, append_only: bool) -> None:
        self._chat, self._append_only = chat, append_only
        self._conversations: dict[int, _CachedConversation] = {}
        # The episodes of a group have identical prompts.
        self._encode_cached = lru_cache(16)(lambda text: chat.tokenizer.encode_escaped([text])[0])

    def encode_prompt(self, conversation_id: int, request: Request, rendered: str = "") -> list[int]:
        """Return the prompt's token ids. `rendered` is the rendered request, if the caller already has it."""
        text = rendered or self._chat.render_messages(request.messages, request.tools)
        cached = self._conversations.get(conversation_id)
        if cached and self._append_only and _extends_conversation(request, cached):
            # A template may rewrite earlier turns, but it keeps their end-of-turn markers, so split on those.
            end_of_turn = self._chat.end_of_turn
            previous_turns = cached.text.removesuffix(end_of_turn) + end_of_turn
            text = previous_turns + text.split(end_of_turn, previous_turns.count(end_of_turn))[-1]
        if cached and text.startswith(cached.text):
            tokens = cached.tokens + self._chat.encode_continuation(text.removeprefix(cached.text))
        else:
            tokens = self._encode_cached(text)
        self._conversations[conversation_id] = _CachedConversation(request.messages, request.tools, text, tokens)
        return tokens

    def append_reply(self, conversation_id: int, message: Message, text: str, tokens: Sequence[int]) -> None:
        cached = self._conversations[conversation_id]
        messages, tokens = [*cached.messages, message], [*cached.tokens, *tokens]
        self._conversations[conversation_id] = _CachedConversation(messages, cached.tools, cached.text + text, tokens)

    def release_conversation(self, conversation_id: int) -> None:
        self._conversations.pop(conversation_id, None)


def _extends_conversation(request: Request, cached: _CachedConversation) -> bool:
    return list(request.messages[: len(cached.messages)]) == cached.messages and request.tools == cached.tools
