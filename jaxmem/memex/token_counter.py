"""Token counting with a model's chat template, or estimated from byte length if there is none."""

import json
from collections.abc import Iterable, Iterator, Sequence

from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.tool_calls import DEFAULT_FORMAT
from jaxmem.types import Message, ToolSchema

BYTES_PER_TOKEN = 4
DEFAULT_MESSAGE_OVERHEAD = 4  # Tokens that a chat template adds around each message.


class TokenCounter:
    def __init__(self, chat: Chat | None = None) -> None:
        self._chat, self.message_overhead = chat, DEFAULT_MESSAGE_OVERHEAD
        if chat:
            question, answer = (Message(role=role, content="?") for role in ("user", "assistant"))
            turn_tokens = self.count_prompt_tokens([question, answer, question]) - self.count_prompt_tokens([question])
            self.message_overhead = turn_tokens // 2 - self.count_tokens("?")

    def count_tokens(self, text: str) -> int:
        if self._chat:
            return len(self._chat.tokenizer.encode([_replace_surrogates(text)])[0])
        return -(-len(_replace_surrogates(text).encode()) // BYTES_PER_TOKEN)

    def count_message_tokens(self, message: Message) -> int:
        # A local model's context has its reply verbatim, including calls that could not be parsed.
        return self.message_overhead + self.count_tokens(message.get("verbatim") or format_message(message))

    def count_prompt_tokens(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> int:
        if self._chat:
            rendered = _replace_surrogates(self._chat.render_messages(messages, tools))
            return len(self._chat.tokenizer.encode_escaped([rendered])[0])
        tool_tokens = sum(self.count_tokens(json.dumps(tool)) for tool in tools)
        return sum(map(self.count_message_tokens, messages)) + tool_tokens

    def truncate_text(self, text: str, max_tokens: int) -> str:
        """Return the longest prefix of `text` that fits in `max_tokens`."""
        if self._chat:
            return text[: len(self._chat.tokenizer.truncate_texts([_replace_surrogates(text)], max_tokens)[0])]
        max_bytes = max_tokens * BYTES_PER_TOKEN
        return text[: len(_replace_surrogates(text[:max_bytes]).encode()[:max_bytes].decode(errors="ignore"))]

    def paginate_texts(self, texts: Iterable[str], max_tokens: int) -> Iterator[str]:
        """Join `texts` with newlines into pages of `max_tokens`. Only a text longer than a page is split."""
        page, remaining_tokens = list[str](), max_tokens
        for text in texts:
            token_count = self.count_tokens(text) + 1
            if page and token_count > remaining_tokens:
                yield "\n".join(page)
                page, remaining_tokens = [], max_tokens
            if token_count > max_tokens:
                yield from self._split_text(text, max_tokens)
            else:
                page.append(text)
                remaining_tokens -= token_count
        if page:
            yield "\n".join(page)

    def _split_text(self, text: str, max_tokens: int) -> Iterator[str]:
        start = 0
        while start < len(text):
            # Tokenize a window of 16 characters per token, which few tokens exceed, to keep the time linear.
            end = start + max(len(self.truncate_text(text[start : start + 16 * max_tokens], max_tokens)), 1)
            yield text[start:end]
            start = end


def format_message(message: Message) -> str:
    calls = (json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls", []))
    texts = [message.get("reasoning_content"), message["content"]]
    return "\n".join(filter(None, [*texts, *(call.join(DEFAULT_FORMAT.delimiter_tags) for call in calls)]))


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON allows but tokenizers reject. The length is unchanged."""
    return text.encode(errors="replace").decode()
