"""The agent's context: a fixed prefix (system prompt and task), followed by the working context."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmem.memex.token_counter import TokenCounter, format_message
from jaxmem.types import Message


class _Entry(NamedTuple):
    message: Message  # As sent to the policy, including any status lines.
    text: str  # The formatted message without status lines.
    token_count: int
    is_anchor_source: bool


class ContextWindow:
    """Tracks the messages in the context, their token counts, and which of them the policy has received."""

    def __init__(self, prefix: Sequence[Message], token_counter: TokenCounter) -> None:
        self._prefix, self._token_counter = list(prefix), token_counter
        self._entries: list[_Entry] = []
        # The number of entries that the policy has received, or None if its context must be replaced.
        self._sent_count: int | None = None
        self.working_token_count = 0

    @property
    def working_texts(self) -> list[str]:
        """The formatted messages of the working context."""
        return [entry.text for entry in self._entries]

    @property
    def anchor_search_text(self) -> str:
        """The text in which anchors are matched: the task, and the entries marked `is_anchor_source`."""
        task_texts = [format_message(message) for message in self._prefix if message["role"] != "system"]
        return "\n".join([*task_texts, *(entry.text for entry in self._entries if entry.is_anchor_source)])

    def append_message(self, message: Message, *, is_anchor_source: bool = True) -> None:
        """Append `message`. Pass `is_anchor_source=False` if it may quote anchors, as a failed compression does."""
        token_count = self._token_counter.count_message_tokens(message)
        self._entries.append(_Entry(message, format_message(message), token_count, is_anchor_source))
        self.working_token_count += token_count

    def append_reply(self, message: Message, *, is_anchor_source: bool) -> None:
        """Append the policy's own reply, which need not be sent back to it."""
        self.append_message(message, is_anchor_source=is_anchor_source)
        self._sent_count = None if self._sent_count is None else len(self._entries)

    def clear_working_context(self) -> None:
        self._entries, self._sent_count, self.working_token_count = [], None, 0

    def drop_oldest_turns(self, max_tokens: int) -> None:
        """Drop the oldest turns and their results until `max_tokens` is met. The last turn is always kept."""
        turn_starts = [index for index, entry in enumerate(self._entries) if entry.message["role"] == "assistant"]
        start_index = 0
        for turn_start in turn_starts:
            if self.working_token_count <= max_tokens:
                break
            self.working_token_count -= sum(entry.token_count for entry in self._entries[start_index:turn_start])
            start_index = turn_start
        if start_index:
            self._entries, self._sent_count = self._entries[start_index:], None

    def flush_messages(self, status: str) -> tuple[list[Message], bool]:
        """Return the unsent messages, with `status` appended to the last, and whether they replace the context."""
        if status and not self._entries and self._prefix and self._prefix[-1]["role"] == "user":
            self._sent_count = 0  # The prefix is stored without the status, which a compression would make stale.
            return [*self._prefix[:-1], _append_status(self._prefix[-1], status)], True
        if status:
            if len(self._entries) == (self._sent_count or 0) or self._entries[-1].message["role"] == "assistant":
                self.append_message(Message(role="user", content=""))
            last_entry = self._entries.pop()
            message = _append_status(last_entry.message, status)
            token_count = self._token_counter.count_message_tokens(message)
            self._entries.append(last_entry._replace(message=message, token_count=token_count))
            self.working_token_count += token_count - last_entry.token_count
        replaces_context = self._sent_count is None
        messages = [entry.message for entry in self._entries[self._sent_count :]]
        self._sent_count = len(self._entries)
        return (self._prefix + messages if replaces_context else messages), replaces_context


def _append_status(message: Message, status: str) -> Message:
    return message | {"content": "\n".join(filter(None, [message["content"], status]))}
