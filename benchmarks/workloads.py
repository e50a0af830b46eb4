"""GRPO workloads shared by jaxmem and the baselines. This module imports neither JAX nor PyTorch.

Every reply is exactly `reply_tokens` long, sampled at temperature 1 from the full vocabulary with no stop
token. A step is one AdamW update of all weights or of adapters, without weight decay.
"""

import json
import resource
import sys
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

Message = dict[str, str]
Tokenizer = Any  # A transformers tokenizer.

BETA = 0.04
LEARNING_RATE = 1e-6
MAX_GRADIENT_NORM = 1.0

# Short, so that it fits any prompt length and the prompts of a step share almost no prefix.
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}
_EXPERIENCES = Path(__file__).parents[1] / "jaxmem" / "configs" / "quickstart" / "experiences.jsonl"


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: int
    group: int
    prompt_tokens: int  # Includes the chat template's tokens.
    reply_tokens: int
    turns: int = 1
    observation_tokens: int = 0  # All tokens between two replies, including the template's.

    @property
    def display_name(self) -> str:
        turns = f"{self.turns} x " * (self.turns > 1)
        tokens = f"{self.prompt_tokens} + {turns}{self.reply_tokens} tokens"
        return f"{self.name}, {self.prompts} prompts x {self.group}, {tokens}"

    @property
    def episode_count(self) -> int:
        return self.prompts * self.group

    @property
    def trained_tokens(self) -> int:
        """The number of tokens in the loss of one step."""
        return self.episode_count * self.turns * self.reply_tokens

    @property
    def completion_tokens(self) -> int:
        """The number of tokens after the prompt in one episode."""
        return self.turns * self.reply_tokens + (self.turns - 1) * self.observation_tokens


WORKLOADS = (
    Workload("long prompts", 2, 8, 256, 32),
    Workload("long replies", 2, 8, 32, 256),
    Workload("four turns", 2, 8, 256, 32, turns=4, observation_tokens=32),
)
# With only 16 episodes, an accelerator is limited by kernel launch overhead.
FULL_BATCH = Workload("full batch", 16, 8, 512, 128)


def get_peft_arguments(rank: int) -> dict[str, Any]:
    """Return the arguments of `peft.LoraConfig`."""
    return {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}


def make_prompts(workload: Workload, tokenizer: Tokenizer, step: int) -> list[list[Message]]:
    prompt_indices = range(step * workload.prompts, (step + 1) * workload.prompts)
    affixes = _get_template_affixes(tokenizer)[0]
    # Use a stride; otherwise consecutive prompts would be the same passage shifted by one word.
    return [
        [SYSTEM_MESSAGE, _make_user_message(tokenizer, affixes, 101 * index, workload.prompt_tokens)]
        for index in prompt_indices
    ]


def make_observation(workload: Workload, tokenizer: Tokenizer, reply: str) -> Message:
    """Return the environment's response to `reply`."""
    affixes = _get_template_affixes(tokenizer)[1]
    return _make_user_message(tokenizer, affixes, zlib.crc32(reply.encode()), workload.observation_tokens)


def compute_reward(reply: str) -> float:
    """Return a hash in [0, 1). Tied rewards would give zero advantages, and a trainer might skip those episodes."""
    return zlib.crc32(reply.encode()) / 2**32


def encode_prompt(tokenizer: Tokenizer, prompt: list[Message]) -> list[int]:
    return _encode_text(tokenizer, _render_chat(tokenizer, prompt))


def encode_observation(tokenizer: Tokenizer, message: Message) -> list[int]:
    """Return the tokens that end one reply, contain `message` and start the next reply."""
    prefix, suffix = _get_template_affixes(tokenizer)[1]
    return _encode_text(tokenizer, prefix + message["content"] + suffix)


def read_corpus_text() -> str:
    return " ".join(json.loads(line)["text"] for line in _EXPERIENCES.read_text().splitlines())


def get_peak_resident_bytes() -> int:
    """Return this process's peak RSS. On Linux, `ru_maxrss` is unsuitable: it starts at the parent's peak."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _make_user_message(tokenizer: Tokenizer, affixes: tuple[str, str], passage_index: int, length: int) -> Message:
    """Return a user message that has exactly `length` tokens together with the prefix and suffix in `affixes`."""
    (prefix, suffix), (words, starts) = affixes, _index_corpus()
    content_length = length - len(_encode_text(tokenizer, prefix)) - len(_encode_text(tokenizer, suffix))
    if content_length > 0:
        # Tokens can merge at the boundary between passage and template; in that case, try the next passage.
        for candidate_index in range(passage_index, passage_index + len(starts)):
            start = starts[candidate_index % len(starts)]
            passage = " ".join(words[index % len(words)] for index in range(start, start + content_length))
            text = tokenizer.decode(_encode_text(tokenizer, passage)[:content_length])
            if text == text.strip() and len(_encode_text(tokenizer, prefix + text + suffix)) == length:
                return {"role": "user", "content": text}
    raise ValueError(f"No message has length={length} tokens; the chat template alone has {length - content_length}.")


@cache
def _index_corpus() -> tuple[list[str], list[int]]:
    """Return the words, and the index of each one's first occurrence, so that passages differ in their first word."""
    words = read_corpus_text().split()
    first_indices: dict[str, int] = {}
    for index, word in enumerate(words):
        first_indices.setdefault(word, index)
    return words, list(first_indices.values())


@cache
def _get_template_affixes(tokenizer: Tokenizer) -> tuple[tuple[str, str], tuple[str, str]]:
    """Return the template's (prefix, suffix) around the first user message, and around one that follows a reply."""
    user, reply = {"role": "user", "content": "@user@"}, {"role": "assistant", "content": "@reply@"}
    first_turn = _render_chat(tokenizer, [SYSTEM_MESSAGE, user])
    later_turn = _render_chat(tokenizer, [SYSTEM_MESSAGE, user, reply, user]).partition("@reply@")[2]
    return first_turn.partition("@user@")[::2], later_turn.partition("@user@")[::2]


def _render_chat(tokenizer: Tokenizer, messages: list[Message]) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)


def _encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)
