"""Prompts for the alignment tasks."""

from collections.abc import Sequence

from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.types import Message

# The instructions are short because every search processes one.
ALIGNMENT_INSTRUCTIONS = {
    "query_to_sid": "Name the memory that helps with this request.",
    "trajectory_to_sid": "Name the memory that this attempt belongs to.",
    "experience_to_sid": "Name the memory that holds this text.",
    "sid_to_experience": "Write out the memory at this address.",
    "sid_to_description": "Say briefly what the memory at this address is for.",
}


def build_conversation(instruction: str, text: str) -> list[Message]:
    return [Message(role="system", content=instruction), Message(role="user", content=text)]


def encode_text_prompts(tokenizer: Tokenizer, instruction: str, texts: Sequence[str]) -> list[list[int]]:
    return tokenizer.encode_prompts([build_conversation(instruction, text) for text in texts])


def encode_sid_prompts(tokenizer: Tokenizer, instruction: str, sid_token_ids: Sequence[list[int]]) -> list[list[int]]:
    """Encode prompts whose user turn is a SID. Text never encodes to SID tokens, so they replace a placeholder."""
    prompt, variant = encode_text_prompts(tokenizer, instruction, ["a", "b"])
    placeholder_index = next(i for i, (x, y) in enumerate(zip(prompt, variant, strict=True)) if x != y)
    return [prompt[:placeholder_index] + tokens + prompt[placeholder_index + 1 :] for tokens in sid_token_ids]
