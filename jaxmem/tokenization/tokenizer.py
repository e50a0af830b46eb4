"""A tokenizer wrapper that prevents user text from being encoded as control tokens."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError

from jaxmem.errors import InputError
from jaxmem.types import Message

# A Unicode noncharacter. Inserted into a control token's string, it prevents the token from matching. The normalizer
# runs after that matching and removes it, so the string is encoded as plain text.
_ESCAPE_MARKER = "\ufdd0"

# Bounds the cost of tokenizing a huge text that will be truncated. Few tokens exceed 16 characters.
_MAX_CHARACTERS_PER_TOKEN = 64

# Some templates print the current date, which would make later prompts differ from those in training. This macro
# overrides the date inside the template, so it also applies to exports. The date is Llama 3's default.
_FIXED_DATE = "{%- macro strftime_now(format) -%}26 Jul 2024{%- endmacro -%}"


class Tokenizer:
    """A transformers tokenizer and its chat template. `eos_token_ids` come from the generation config."""

    def __init__(self, hf_tokenizer: Any, eos_token_ids: Sequence[int] = ()) -> None:
        self.hf_tokenizer, self.eos_token_ids = hf_tokenizer, eos_token_ids
        template = hf_tokenizer.chat_template
        if isinstance(template, str) and "strftime_now" in template and not template.startswith(_FIXED_DATE):
            hf_tokenizer.chat_template = _FIXED_DATE + template
        spec = json.loads(hf_tokenizer.backend_tokenizer.to_str())
        control_tokens = [token for token in spec["added_tokens"] if _is_control_token(token, str(template or ""))]
        for token in control_tokens:
            token["normalized"] = False
        remove_marker = {"type": "Replace", "pattern": {"String": _ESCAPE_MARKER}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove_marker, *filter(None, [spec["normalizer"]])]}
        # Only an explicit setting counts: the generic class's default differs between transformers 4 and 5.
        if "token_type_ids" not in hf_tokenizer.init_kwargs.get("model_input_names", ["token_type_ids"]):
            spec["post_processor"] = _clear_type_ids(spec["post_processor"])
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
        token_strings = [token["content"] for token in control_tokens if len(token["content"]) > 1]
        self._control_pattern = re.compile(
            "|".join(f"{re.escape(string[0])}(?={re.escape(string[1:])})" for string in token_strings) or "(?!)"
        )
        self.control_tokens: dict[int, str] = {token["id"]: token["content"] for token in control_tokens}
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode plain text, without adding or recognizing control tokens."""
        return self.encode_escaped([self.escape_control_tokens(text) for text in texts])

    def encode_inputs(self, inputs: Sequence[str | tuple[str, str]], max_tokens: int) -> list[tokenizers.Encoding]:
        """Encode texts or text pairs for an encoder, adding special tokens such as [CLS] and truncating."""
        side, max_characters = self.hf_tokenizer.truncation_side, max_tokens * _MAX_CHARACTERS_PER_TOKEN

        def prepare_text(text: str) -> str:
            return self.escape_control_tokens(text[-max_characters:] if side == "left" else text[:max_characters])

        prepared = [prepare_text(item) if isinstance(item, str) else tuple(map(prepare_text, item)) for item in inputs]
        self._backend.enable_truncation(max_tokens, direction=side)
        try:
            return self._backend.encode_batch_fast(prepared)
        finally:
            self._backend.no_truncation()

    def truncate_texts(self, texts: Sequence[str], max_tokens: int) -> list[str]:
        """Truncate each text to its first `max_tokens` tokens."""
        prefixes = [self.escape_control_tokens(text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN]) for text in texts]
        encodings = self._backend.encode_batch(prefixes, add_special_tokens=False)
        return [
            unescape_control_tokens(prefix[: encoding.offsets[max_tokens][0]] if len(encoding) > max_tokens else prefix)
            for prefix, encoding in zip(prefixes, encodings, strict=True)
        ]

    def encode_prompts(self, conversations: Sequence[Sequence[Message]]) -> list[list[int]]:
        """Encode each conversation with the chat template, ending with the generation prompt."""
        prompts = [self._render_messages(messages, add_generation_prompt=True) for messages in conversations]
        return self.encode_escaped(prompts)

    @cached_property
    def end_of_turn_id(self) -> int:
        """The token with which the template closes an assistant's turn."""
        placeholder = "THE-ANSWER"
        messages = [Message(role="user", content="?"), Message(role="assistant", content=placeholder)]
        suffix_ids = self.encode_escaped([self._render_messages(messages).rpartition(placeholder)[2]])[0]
        end_token_id = next(filter(self.control_tokens.__contains__, suffix_ids), self.hf_tokenizer.eos_token_id)
        if end_token_id is None:
            raise InputError(f"{self.hf_tokenizer.name_or_path}: the tokenizer has no token that ends a turn")
        return end_token_id

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """Every token that ends a reply, `end_of_turn_id` first."""
        token_ids = [self.end_of_turn_id, self.hf_tokenizer.eos_token_id, *self.eos_token_ids]
        return [token_id for token_id in dict.fromkeys(token_ids) if token_id is not None]

    def copy_with_tokens(self, token_strings: Sequence[str]) -> "Tokenizer":
        """Return a copy with `token_strings` appended to the vocabulary, with ids starting at `vocab_size`."""
        hf_tokenizer = copy.deepcopy(self.hf_tokenizer)
        hf_tokenizer.add_tokens([tokenizers.AddedToken(string, normalized=False) for string in token_strings])
        expected_ids = list(range(self.vocab_size, self.vocab_size + len(token_strings)))
        if hf_tokenizer.convert_tokens_to_ids(list(token_strings)) != expected_ids:
            name = hf_tokenizer.name_or_path
            raise InputError(f"{name}: the tokenizer already has tokens such as {token_strings[0]}")
        return Tokenizer(hf_tokenizer, self.eos_token_ids)

    def with_lowercasing(self) -> "Tokenizer":
        """Return a copy that lowercases text before any other normalization."""
        hf_tokenizer = copy.deepcopy(self.hf_tokenizer)
        backend = hf_tokenizer.backend_tokenizer
        steps = [tokenizers.normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        return Tokenizer(hf_tokenizer, self.eos_token_ids)

    def save_pretrained(self, directory: Path) -> None:
        self.hf_tokenizer.save_pretrained(directory)
        # With this class name, every version of transformers loads tokenizer.json unchanged.
        path = directory / "tokenizer_config.json"
        config = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        # transformers 4 accepts a list only under the old key.
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        path.write_text(json.dumps(config, indent=2))

    def escape_control_tokens(self, text: str) -> str:
        """Mark the control token strings in `text`, so that `encode_escaped` encodes them as plain text."""
        return self._control_pattern.sub(rf"\g<0>{_ESCAPE_MARKER}", text)

    def encode_escaped(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode escaped text, in which only unmarked control token strings become control tokens."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode_escaped(self, tokens: Sequence[int]) -> str:
        """Decode to escaped text. A control token string that was made of ordinary tokens stays plain text."""
        runs = groupby(tokens, self.control_tokens.__contains__)
        return "".join(
            "".join(self.control_tokens[token] for token in run)
            if is_control
            else self.escape_control_tokens(self._backend.decode(list(run), skip_special_tokens=False))
            for is_control, run in runs
        )

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Apply the chat template to `messages`, whose content must already be escaped."""
        name = self.hf_tokenizer.name_or_path
        if not self.hf_tokenizer.chat_template:
            raise InputError(f"{name}: the tokenizer has no chat template; use an instruction-tuned model")
        try:
            options.setdefault("enable_thinking", False)
            return self.hf_tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except TemplateError as error:
            raise InputError(f"{name}: the chat template failed: {error}") from error

    def _render_messages(self, messages: Sequence[Message], **options: bool) -> str:
        escaped = [{**message, "content": self.escape_control_tokens(message["content"])} for message in messages]
        return self.apply_chat_template(escaped, **options)


def _is_control_token(token: Mapping[str, Any], template: str) -> bool:
    """Return whether an added token is markup, as opposed to an ordinary word that extends the vocabulary."""
    content = token["content"].strip()
    return bool(content) and (token["special"] or content.startswith(("<", "[")) or content in template)


def _clear_type_ids(post_processor: Any) -> Any:
    return json.loads(
        json.dumps(post_processor), object_hook=lambda part: part | {"type_id": 0} if "type_id" in part else part
    )


def unescape_control_tokens(text: str) -> str:
    return text.replace(_ESCAPE_MARKER, "")
