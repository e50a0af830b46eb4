"""A policy that samples from a model on the local devices and records exact token ids and log-probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxmem.config import Rollout, Sampling
from jaxmem.generate.sampler import Completion, Prompt, Sampler
from jaxmem.models.decoder import Decoder
from jaxmem.models.sid_tokens import set_text_vocab_size
from jaxmem.rollout.protocols import ContextOverflowError, Reply, Request, ResponseTemplate, capture_exception
from jaxmem.rollout.token_cache import ConversationTokenCache
from jaxmem.sid.trie import Trie
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Address, Text

# The `group` to use for distinct problems, whose prompts still share the system prompt and the tools.
DEFAULT_PREFIX_GROUP_SIZE = 4


class LocalPolicy:
    """A policy that samples from `model`. Each reply carries its token ids and sampling log-probabilities.

    Args:
        model: The model to sample from.
        chat: The model's tokenizer and chat template.
        sampling: Temperature, top-k and top-p.
        settings: Limits on reply tokens, context length and sequence slots.
        group: The typical number of conversations that share a prompt prefix, which is computed once.
        trie: The valid SIDs. Required if a response template contains an `Address`.
        stop_token_ids: Tokens that end a reply. Defaults to the end-of-turn and end-of-text tokens.
    """

    def __init__(
        self,
        model: Decoder,
        chat: Chat,
        sampling: Sampling = Sampling(),
        settings: Rollout = Rollout(),
        *,
        group: int = 1,
        trie: Trie | None = None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> None:
        tokenizer = chat.tokenizer
        self._stop_token_ids = sorted(tokenizer.stop_token_ids if stop_token_ids is None else stop_token_ids)
        self.chat, self._settings = chat, settings
        self._token_cache = ConversationTokenCache(chat, settings.append_only)
        self._sampler = Sampler(
            set_text_vocab_size(model, tokenizer.vocab_size),
            sampling,
            self._stop_token_ids,
            group=group,
            max_num_seqs=settings.lanes,
            trie=trie,
        )
        self._pending_prompts: dict[int, Prompt] = {}

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        """Sample until at least one reply is complete.

        Args:
            requests: Pending requests by conversation id. Pass unanswered ones again in the next call.

        Returns:
            The completed replies, or the exceptions of the requests that cannot be sampled, by conversation id.
        """
        errors: dict[int, Exception] = {}
        for conversation_id, request in requests.items():
            if conversation_id not in self._pending_prompts:
                prompt = capture_exception(self._build_prompt, conversation_id, request)
                if isinstance(prompt, Exception):
                    errors[conversation_id] = prompt
                else:
                    self._pending_prompts[conversation_id] = prompt
        if errors:
            return errors
        completions = self._sampler.generate_completions(self._pending_prompts)
        return {key: self._build_reply(key, requests[key], completion) for key, completion in completions.items()}

    def release_conversation(self, conversation_id: int) -> None:
        """Free the conversation's sequence slot and cached token ids."""
        self._pending_prompts.pop(conversation_id, None)
        self._token_cache.release_conversation(conversation_id)
        self._sampler.release_conversation(conversation_id)

    def _build_prompt(self, conversation_id: int, request: Request) -> Prompt:
        settings, tokens = self._settings, self._token_cache.encode_prompt(conversation_id, request)
        remaining_tokens = settings.max_context - len(tokens)
        template = self._encode_template(request.form) or [Text(max(min(settings.max_tokens, remaining_tokens), 1))]
        prompt = Prompt(tokens, template, request.seed)
        if sum(limit for _, _, limit in self._sampler.compile_program(prompt)) > remaining_tokens:
            raise ContextOverflowError(
                f"the reply to a prompt of {len(tokens):,} tokens would exceed "
                f"rollout.max_context = {settings.max_context}"
            )
        return prompt

    def _encode_template(self, template: ResponseTemplate) -> list[Text | Address | int]:
        parts: list[Text | Address | int] = []
        for part in template:
            if isinstance(part, str):
                parts += self.chat.encode_continuation(part)
            elif isinstance(part, Text) and isinstance(part.until, str):
                if len(until_tokens := self.chat.encode_continuation(part.until)) != 1:
                    raise ValueError(f"Text.until must be one token, but {part.until!r} is {len(until_tokens)} tokens")
                parts.append(replace(part, until=until_tokens[0]))
            else:
                parts.append(part)
        return parts

    def _build_reply(self, conversation_id: int, request: Request, completion: Completion) -> Reply:
        decode = self.chat.tokenizer.decode_escaped
        tokens = completion.segment.tokens[len(self._pending_prompts.pop(conversation_id).tokens) :].tolist()
        has_stop_token = tokens[-1] in self._stop_token_ids
        text = decode(tokens[: len(tokens) - has_stop_token])
        message, malformed = self.chat.parse_reply(text, bool(request.tools))
        self._token_cache.append_reply(conversation_id, message, text + decode(tokens[-1:] * has_stop_token), tokens)
        return Reply(message, malformed, completion.truncated, completion.addresses, completion.segment)
