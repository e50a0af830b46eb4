"""Teacher forcing: fills response templates with given values, tokenized as a sampler would produce them."""

from collections.abc import Iterator, Mapping, Sequence

from jaxmem.config import Rollout
from jaxmem.rollout.protocols import ContextOverflowError, Reply, Request, ResponseTemplate, capture_exception
from jaxmem.rollout.token_cache import ConversationTokenCache
from jaxmem.sid.space import Sid, SidSpace
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Segment, Text

TemplateValue = str | Sid  # A string for a `Text` part of a response template, or a SID for an `Address` part.


def encode_template(
    chat: Chat, space: SidSpace, template: ResponseTemplate, values: Iterator[TemplateValue]
) -> list[int]:
    """Tokenize `template` filled with `values`. `Text.until` must be a token id or None.

    Each part is tokenized separately, because the sampler generates it separately.
    """
    tokens: list[int] = []
    for part in template:
        if isinstance(part, str):
            tokens += chat.encode_continuation(part)
        elif isinstance(value := next(values), str):
            assert isinstance(part, Text) and not isinstance(part.until, str)
            tokens += chat.encode_continuation(chat.tokenizer.escape_control_tokens(value))
            tokens.append(chat.tokenizer.end_of_turn_id if part.until is None else part.until)
        else:
            tokens += chat.encode_continuation(space.spell(value))
    return tokens


class TeacherForcedPolicy:
    """A policy that replies with `values[conversation_id]`, in order. The loss covers the entire reply."""

    def __init__(
        self, values: Sequence[Sequence[TemplateValue]], chat: Chat, space: SidSpace, rollout_config: Rollout
    ) -> None:
        self._remaining_values = list(map(list, values))
        self._chat, self._space = chat, space
        self._token_cache = ConversationTokenCache(chat, rollout_config.append_only)
        self._max_context = rollout_config.max_context

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        return {key: capture_exception(self._build_reply, key, request) for key, request in requests.items()}

    def release_conversation(self, conversation_id: int) -> None:
        self._token_cache.release_conversation(conversation_id)

    def _build_reply(self, conversation_id: int, request: Request) -> Reply:
        chat, remaining_values = self._chat, self._remaining_values[conversation_id]
        free_parts = [part for part in request.form if not isinstance(part, str)]
        values = [remaining_values.pop(0) for _ in free_parts]
        for part, value in zip(free_parts, values, strict=True):
            if isinstance(part, Text):
                token_count = len(chat.encode_continuation(chat.tokenizer.escape_control_tokens(str(value))))
                if token_count >= part.max_tokens:
                    raise ValueError(f"the text must be below max_tokens = {part.max_tokens}, got {token_count} tokens")
        prompt = self._token_cache.encode_prompt(conversation_id, request)
        tokens = encode_template(chat, self._space, request.form, iter(values))
        if len(prompt) + len(tokens) > self._max_context:
            raise ContextOverflowError(f"the turn exceeds rollout.max_context = {self._max_context}")
        text = chat.tokenizer.decode_escaped(tokens)
        message, _ = chat.parse_reply(text.removesuffix(chat.end_of_turn))
        self._token_cache.append_reply(conversation_id, message, text, tokens)
        sids = tuple(value for value in values if not isinstance(value, str))
        return Reply(message, addresses=sids, segment=Segment.from_turn(prompt, tokens))
