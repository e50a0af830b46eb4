"""Prompts for a retriever of the GenMem release, which reasons and then writes a SID inside a tool call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmem.config import Sampling
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.genmem.memory_lookup import LOOKUP_CALL_DELIMITERS
from jaxmem.hf.configs import LookupMetadata, SidMetadata
from jaxmem.models.decoder import Decoder
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.types import Text

TOOL_NAME = "memory_lookup"
MAX_REASONING_TOKENS = 1024
# Used if the release's tool schema is not provided.
DEFAULT_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "Read the memory entry at a SID.",
            "parameters": {
                "type": "object",
                "properties": {"sid_list": {"type": "array", "items": {"type": "string"}}},
                "required": ["sid_list"],
            },
        },
    }
]
# Replaces a generation that contains no SID.
FALLBACK_PREFIX = f"<think>\n\n</think>\n\n{LOOKUP_CALL_DELIMITERS[0]}"


def build_lookup_metadata(tools: Sequence[Any]) -> LookupMetadata:
    """Return the value of `lookup` in jaxmem.json."""
    return {"tools": list(tools), "max_tokens": MAX_REASONING_TOKENS, "fallback_prefix": FALLBACK_PREFIX}


def generate_lookup_prompts(
    model: Decoder, tokenizer: Tokenizer, metadata: SidMetadata, queries: Sequence[str]
) -> list[list[int]]:
    """Return each query's prompt, followed by the model's greedy generation up to its first SID token."""
    lookup, config = metadata["lookup"], model.config
    assert config.sid_space is not None
    # Only the query is escaped: training encoded the markup in the system prompt and tools as control tokens.
    system_messages = [{"role": "system", "content": metadata["instruction"]}] if metadata["instruction"] else []
    texts = []
    for query in queries:
        message = {"role": "user", "content": f"<query> {tokenizer.escape_control_tokens(query)} </query>"}
        options = {"tools": lookup["tools"], "add_generation_prompt": True, "enable_thinking": True}
        texts.append(tokenizer.apply_chat_template([*system_messages, message], **options))
    prompts = tokenizer.encode_escaped(texts)
    first_level_token_ids = range(config.first_sid_token_id, config.first_sid_token_id + config.sid_space.levels[0])
    sampler = Sampler(model, Sampling(temperature=0), [*tokenizer.stop_token_ids, *first_level_token_ids])
    completions = sampler.sample([Prompt(prompt, [Text(lookup["max_tokens"])]) for prompt in prompts])
    (fallback,) = tokenizer.encode_escaped([lookup["fallback_prefix"]])
    generated = [completion.segment.tokens.tolist() for completion in completions]
    return [
        tokens[:-1] if tokens[-1] in first_level_token_ids else prompt + fallback
        for prompt, tokens in zip(prompts, generated, strict=True)
    ]


def starts_with_reasoning_or_call(model: Decoder, tokenizer: Tokenizer, instruction: str) -> bool:
    """Return whether the greedy reply to a plain query starts with reasoning or a tool call instead of a SID."""
    opening_ids = {token for token, text in tokenizer.control_tokens.items() if text in ("<think>", "<tool_call>")}
    if not opening_ids:
        return False
    system_messages = [{"role": "system", "content": instruction}] if instruction else []
    messages = [*system_messages, {"role": "user", "content": "How do I heat an egg?"}]
    prompts = tokenizer.encode_escaped([tokenizer.apply_chat_template(messages, add_generation_prompt=True)])
    return int(model.logits(np.array(prompts))[0, -1].argmax()) in opening_ids
