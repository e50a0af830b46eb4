"""Rewards for retriever and evolver episodes (GenMem, section 3.3)."""

from collections.abc import Sequence

from jaxmem.agents.retriever import compute_prefix_match
from jaxmem.genmem.annotator import JUDGE_GUIDANCE_PROMPT, JUDGE_WRITE_PROMPT, LLMAnnotator
from jaxmem.genmem.memory_lookup import MemoryLookupEnv, wrap_in_tag
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.sid.space import Sid
from jaxmem.text.words import split_words

# A write that contains the reference answer needs this many words that are in neither the query nor the answer.
MIN_NOVEL_WORDS = 8


def is_answer_leak(text: str, instance: TaskInstance) -> bool:
    """Return whether `text` is little more than the task's query and its reference answer."""
    text_words, query_words, answer_words = map(split_words, (text, instance.query, instance.answer))
    contains_answer = bool(answer_words) and f" {' '.join(answer_words)} " in f" {' '.join(text_words)} "
    return contains_answer and len(set(text_words) - set(query_words) - set(answer_words)) < MIN_NOVEL_WORDS


def compute_outcome_reward(score: float, baseline_score: float, both_correct_bonus: float) -> float:
    """Return the score gained over the no-memory baseline, plus a bonus if both succeed."""
    return score - baseline_score + both_correct_bonus * (score >= 1 and baseline_score >= 1)


def compute_process_rewards(
    envs: Sequence[MemoryLookupEnv],
    instances: Sequence[TaskInstance],
    targets: Sequence[Sid],
    judge: LLMAnnotator | None,
) -> list[dict[str, float | None]]:
    """Return the component rewards in [0, 1] and their mean, "process". "strategy" requires a judge."""
    rewards: list[dict[str, float | None]] = []
    for env, target in zip(envs, targets, strict=True):
        sid_reward = compute_prefix_match(env.sid, target) if env.sid else 0.0
        rewards.append({"format": float(env.answer is not None and env.is_reasoning_closed), "sid": sid_reward})
    if judge:
        for reward, rating in zip(rewards, _compute_judge_ratings(judge, envs, instances), strict=True):
            reward["strategy"] = rating
    for reward in rewards:
        components = [component for component in reward.values() if component is not None]
        reward["process"] = sum(components) / len(components) if len(components) == len(reward) else None
    return rewards


def _compute_judge_ratings(
    judge: LLMAnnotator, envs: Sequence[MemoryLookupEnv], instances: Sequence[TaskInstance]
) -> list[float | None]:
    def format_judge_input(env: MemoryLookupEnv, instance: TaskInstance) -> str | None:
        if env.answer is None:
            return None
        prompt_format = env.prompt_format
        parts = [
            prompt_format.format_input(env.input_text),
            prompt_format.format_lookup_result(env.entry_texts),
            wrap_in_tag("answer" if prompt_format.is_evolver else "guidance", env.answer),
        ]
        if instance.answer:
            parts.append(f"For you alone, the task's right result: {instance.answer}")
        return "\n".join(parts)

    inputs = [format_judge_input(env, instance) for env, instance in zip(envs, instances, strict=True)]
    distinct_inputs = [text for text in dict.fromkeys(inputs) if text]
    instruction = JUDGE_WRITE_PROMPT if envs[0].prompt_format.is_evolver else JUDGE_GUIDANCE_PROMPT
    ratings = dict(zip(distinct_inputs, judge.generate_ratings(instruction, distinct_inputs), strict=True))
    return [ratings[text] if text else 0.0 for text in inputs]
