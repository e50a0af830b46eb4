"""Demonstrations for mid-training. The teacher writes the text, and the SIDs come from the bank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxmem.config import PracticeConfig
from jaxmem.genmem.agent import MAX_FAILED_EPISODES, get_proposed_write, validate_scores
from jaxmem.genmem.annotator import (
    GUIDANCE_PROMPT,
    LOOKUP_REASONING_PROMPT,
    REVISE_PROMPT,
    WRITE_REASONING_PROMPT,
    LLMAnnotator,
)
from jaxmem.genmem.memory_lookup import (
    ANSWER_TAGS,
    NO_GUIDANCE_MESSAGE,
    MemoryLookupEnv,
    RolePromptFormat,
    run_rollouts,
)
from jaxmem.genmem.planner_runner import PlannerRunner, RecallFn
from jaxmem.genmem.retriever import SupportText
from jaxmem.genmem.rewards import is_answer_leak
from jaxmem.genmem.training_examples import TrainingExample, build_next_examples
from jaxmem.memory.overlay import Overlay
from jaxmem.rollout.teacher_forcing import TeacherForcedPolicy, TemplateValue
from jaxmem.sid.space import Sid
from jaxmem.types import Episode

NEIGHBOR_RADIUS = 8  # Distractor entries are drawn from this many on each side of the target SID.


@dataclass(frozen=True)
class DemonstrationGenerator:
    """Generates episodes whose `task` is the role's name and whose "score" reward is the planner's score."""

    annotator: LLMAnnotator
    planner: PlannerRunner
    retriever_format: RolePromptFormat
    evolver_format: RolePromptFormat
    top_k: int

    def generate_demonstrations(
        self, examples: Sequence[TrainingExample], config: PracticeConfig, seed: Sequence[int]
    ) -> list[Episode]:
        """Run `config.rounds` rounds of retrieval, planning and writing. Each example has a separate overlay."""
        rng = np.random.default_rng(seed)
        instances = [example.instance for example in examples]
        targets = [example.target_sid for example in examples]
        episodes: list[Episode] = []
        for round_index in range(config.rounds):
            round_seed = (*seed, round_index)
            banks = [example.bank for example in examples]
            retriever_envs = []
            for instance, target, bank in zip(instances, targets, banks, strict=True):
                sids = _sample_lookup_sids(bank, target, self.top_k, rng)
                retriever_envs.append(MemoryLookupEnv(self.retriever_format, instance.query, bank, sids))
            retriever_episodes = self._run_teacher_forcing(retriever_envs, targets, round_seed)
            supports = [SupportText(env.support_text) for env in retriever_envs]
            results = self.planner.run_episodes(instances, supports, _create_fixed_recall_fn(supports), round_seed)
            validate_scores(results, "demonstrate", MAX_FAILED_EPISODES)
            evolver_envs = [
                MemoryLookupEnv(self.evolver_format, result.trajectory, bank, [target] if result.trajectory else [])
                for result, target, bank in zip(results, targets, banks, strict=True)
            ]
            evolver_episodes = self._run_teacher_forcing(evolver_envs, targets, round_seed)
            for index, result in enumerate(results):
                # Whether a "no guidance" answer is correct does not depend on the planner's score.
                rewards = {} if retriever_envs[index].answer == NO_GUIDANCE_MESSAGE else {"score": result.score}
                if is_answer_leak(evolver_envs[index].answer or "", instances[index]):
                    evolver_episodes[index] = Episode((), error="the write leaks the reference answer")
                    evolver_envs[index].answer = None
                episodes.append(replace(retriever_episodes[index], task="retriever", rewards=rewards))
                episodes.append(replace(result.episode, task="planner", rewards={"score": result.score}))
                episodes.append(replace(evolver_episodes[index], task="evolver"))
            examples = build_next_examples(examples, list(map(get_proposed_write, evolver_envs)), config, rng)
        return episodes

    def _run_teacher_forcing(
        self, envs: Sequence[MemoryLookupEnv], targets: Sequence[Sid], seed: Sequence[int]
    ) -> list[Episode]:
        """Run each environment with text from the teacher. One missing or truncated part fails its episode."""
        prompt_format = envs[0].prompt_format
        role_config = prompt_format.role_config
        active_envs = {index: env for index, env in enumerate(envs) if env.retrieved_sids}
        inputs = [prompt_format.format_input(env.input_text) for env in active_envs.values()]
        full_inputs = [
            f"{text}\n{prompt_format.format_lookup_result(env.entry_texts)}"
            for text, env in zip(inputs, active_envs.values(), strict=True)
        ]

        def generate_column(instruction: str, texts: list[str], max_tokens: int, suffix: str) -> list[TemplateValue]:
            replies = self.annotator.generate_annotations(instruction, texts, seed, max_tokens)
            return ["" if reply.rejection_reason else reply.text + suffix for reply in replies]

        columns: list[Sequence[TemplateValue]] = []  # One per free part of the response templates.
        if prompt_format.reasoning_template:
            columns.append(generate_column(LOOKUP_REASONING_PROMPT, inputs, role_config.thought_tokens, "\n"))
        retrieved = {index: env.retrieved_sids for index, env in active_envs.items()}
        columns.append([targets[index] if targets[index] in sids else sids[0] for index, sids in retrieved.items()])
        if prompt_format.reasoning_template and prompt_format.is_evolver:
            columns.append(generate_column(WRITE_REASONING_PROMPT, full_inputs, role_config.thought_tokens, "\n"))
        instruction = REVISE_PROMPT if prompt_format.is_evolver else GUIDANCE_PROMPT
        columns.append(generate_column(instruction, full_inputs, role_config.max_tokens, ANSWER_TAGS[1]))

        values = {index: row for index, *row in zip(active_envs, *columns, strict=True) if all(row)}
        rollout_config = prompt_format.rollout_config
        policy = TeacherForcedPolicy(list(values.values()), prompt_format.chat, envs[0].bank.space, rollout_config)
        forced_episodes = run_rollouts(policy, [envs[index] for index in values], rollout_config)
        episodes = [Episode((), error="the teacher's text is missing, incomplete or invalid") for _ in envs]
        for index, episode in zip(values, forced_episodes, strict=True):
            env = envs[index]
            if episode.error or (env.answer is not None and env.sid == targets[index]):
                episodes[index] = episode
            elif env.answer is not None:  # Do not train on a SID that is not the target.
                episodes[index] = restrict_loss_mask(episode, prompt_format, env.bank, sid_tokens=False)
        return episodes


def build_lookup_demonstrations(
    prompt_format: RolePromptFormat, queries: Sequence[str], targets: Sequence[Sid], bank: Overlay
) -> list[Episode]:
    """Build first turns of the retriever with loss on the SID tokens only. They need no teacher."""
    rollout_config = prompt_format.rollout_config.model_copy(update={"max_turns": 1})
    values = [("", target) if prompt_format.reasoning_template else (target,) for target in targets]
    envs = [MemoryLookupEnv(prompt_format, query, bank) for query in queries]
    policy = TeacherForcedPolicy(values, prompt_format.chat, bank.space, rollout_config)
    return [
        replace(restrict_loss_mask(episode, prompt_format, bank, sid_tokens=True), task="retriever")
        for episode in run_rollouts(policy, envs, rollout_config)
        if not episode.error
    ]


def restrict_loss_mask(
    episode: Episode, prompt_format: RolePromptFormat, bank: Overlay, *, sid_tokens: bool
) -> Episode:
    """Restrict the loss to the SID tokens if `sid_tokens` is true, and to the other tokens otherwise."""
    first_sid_token = prompt_format.chat.tokenizer.vocab_size - sum(bank.space.levels)
    segments = (
        replace(segment, loss_mask=segment.loss_mask & ((segment.tokens >= first_sid_token) == sid_tokens))
        for segment in episode.segments
    )
    return replace(episode, segments=tuple(segments))


def _create_fixed_recall_fn(supports: Sequence[SupportText]) -> RecallFn:
    """Return a RecallFn that repeats each task's support, because no retriever is trained yet."""
    return lambda indices, queries: [supports[index] for index in indices]


def _sample_lookup_sids(bank: Overlay, target: Sid, count: int, rng: np.random.Generator) -> list[Sid]:
    """Simulate a good search: the target, if occupied, shuffled among neighboring SIDs with similar prefixes."""
    levels, occupied = bank.space.levels, bank.addresses()
    target_index = np.ravel_multi_index(target, levels)
    position, radius = int(np.searchsorted(occupied, target_index)), max(NEIGHBOR_RADIUS, count)
    neighbors = rng.permutation(occupied[max(position - radius, 0) : position + radius])
    selected = rng.permutation(neighbors[np.argsort(neighbors != target_index, kind="stable")][:count])
    return [tuple(codes) for codes in np.transpose(np.unravel_index(selected, levels)).tolist()]
