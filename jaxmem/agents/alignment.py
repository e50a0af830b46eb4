"""SFT examples for the five alignment tasks (GenMem, section 3)."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from jaxmem.agents.prompts import ALIGNMENT_INSTRUCTIONS, encode_sid_prompts, encode_text_prompts
from jaxmem.config import AlignConfig, ModelConfig
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.sid.space import Sid
from jaxmem.sid.trie import Trie, get_token_levels_and_codes
from jaxmem.text.datasets import Experience, Query
from jaxmem.tokenization.queries import normalize_query, truncate_queries
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.types import Episode, Message, Segment


class ExampleCounts(TypedDict):
    """The size of one alignment task, as stored in the run's metrics."""

    examples: int
    cut: int  # Examples whose text was truncated.


def build_alignment_examples(
    config: DecoderConfig,
    tokenizer: Tokenizer,
    experiences: Sequence[Experience],
    queries: Sequence[Query],
    sid_by_id: Mapping[str, Sid],
    model_config: ModelConfig,
    align_config: AlignConfig,
) -> tuple[list[Episode], dict[str, ExampleCounts]]:
    """Return one-turn episodes, and counts by task, for every task that has data and a nonzero weight."""
    assert config.sid_space is not None
    pairs_by_task = {
        "query_to_sid": [(q.query, q.experience_id) for q in queries],
        "trajectory_to_sid": [(q.trajectory, q.experience_id) for q in queries if q.trajectory],
        "experience_to_sid": [(e.text, e.id) for e in experiences],
        "sid_to_experience": [(e.text, e.id) for e in experiences],
        "sid_to_description": [(e.description, e.id) for e in experiences if e.description],
    }
    unique_ids = list(dict.fromkeys(id_ for pairs in pairs_by_task.values() for _, id_ in pairs))
    levels = config.sid_space.levels
    codes = np.array([sid_by_id[id_] for id_ in unique_ids], np.int32).reshape(-1, len(levels))
    token_ids = config.first_sid_token_id + codes + config.sid_space.level_offsets
    tokens_by_id = dict(zip(unique_ids, token_ids.tolist(), strict=True))
    masks = _build_allowed_masks(levels, codes, list(sid_by_id.values()), align_config.normalise)
    mask_by_id = dict(zip(unique_ids, masks, strict=True))
    end_of_turn = [tokenizer.end_of_turn_id]

    episodes: list[Episode] = []
    counts: dict[str, ExampleCounts] = {}
    for task, weight in align_config.tasks:
        if not weight or not pairs_by_task[task]:
            continue
        full_texts, experience_ids = zip(*pairs_by_task[task], strict=True)
        max_tokens = model_config.max_text_tokens
        if task == "query_to_sid":
            full_texts, max_tokens = tuple(map(normalize_query, full_texts)), model_config.max_query_tokens
        texts = tokenizer.truncate_texts(full_texts, max_tokens)
        truncated_flags = [len(text) < len(full_text) for text, full_text in zip(texts, full_texts, strict=True)]
        instruction = ALIGNMENT_INSTRUCTIONS[task]
        if task.endswith("_to_sid"):
            segments = [
                Segment.from_turn(prompt, tokens_by_id[id_] + end_of_turn, mask_by_id[id_])
                for prompt, id_ in zip(encode_text_prompts(tokenizer, instruction, texts), experience_ids, strict=True)
            ]
        else:
            prompts = encode_sid_prompts(tokenizer, instruction, [tokens_by_id[id_] for id_ in experience_ids])
            # A truncated text gets no end-of-turn target, which would teach the model to stop mid-text.
            segments = [
                Segment.from_turn(prompt, reply if is_truncated else reply + end_of_turn)
                for prompt, reply, is_truncated in zip(prompts, tokenizer.encode(texts), truncated_flags, strict=True)
            ]
        episodes += [Episode((segment,), task=task) for segment in segments]
        counts[task] = {"examples": len(segments), "cut": sum(truncated_flags)}
    return episodes, counts


def build_general_text_examples(
    tokenizer: Tokenizer, rows: Sequence[Sequence[str]], model_config: ModelConfig
) -> tuple[list[Episode], ExampleCounts]:
    """Convert (text, prompt) rows to chat turns, or to plain-text examples where the prompt is blank."""
    full_texts, full_prompts = zip(*rows, strict=True)
    texts = tokenizer.truncate_texts(full_texts, model_config.max_text_tokens)
    episodes, truncated_count = [], 0
    questions = truncate_queries(tokenizer, full_prompts, model_config.max_query_tokens)
    for reply, question, text, full_text in zip(tokenizer.encode(texts), questions, texts, full_texts, strict=True):
        truncated_count += (is_truncated := len(text) < len(full_text))
        prompt = [tokenizer.end_of_turn_id]
        if question.strip():
            (prompt,) = tokenizer.encode_prompts([[Message(role="user", content=question)]])
            reply += [tokenizer.end_of_turn_id] * (not is_truncated)
        episodes.append(Episode((Segment.from_turn(prompt, reply),), task="general"))
    return episodes, {"examples": len(episodes), "cut": truncated_count}


def _build_allowed_masks(
    levels: tuple[int, ...], codes: np.ndarray, occupied_sids: Sequence[Sid], softmax_scope: str
) -> np.ndarray:
    """Return the SID tokens in the softmax at each target position, shape [example, level + 1, SID token].

    An all-False row, such as the last (the end of turn), means the full vocabulary.
    """
    allowed = np.zeros((len(codes), len(levels) + 1, sum(levels)), bool)
    if softmax_scope == "trie":
        allowed[:, :-1] = Trie.from_codes(levels, occupied_sids).get_allowed_mask(codes)
    elif softmax_scope == "level":
        allowed[:, :-1] = get_token_levels_and_codes(levels)[0] == np.arange(len(levels))[:, None]
    return allowed
