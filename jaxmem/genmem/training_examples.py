"""Examples for demonstrations and RL. Each task has a separate bank overlay, which is never committed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from jaxmem.config import PracticeConfig
from jaxmem.genmem.agent import BankWrite, GenMemAgent, apply_write, validate_scores
from jaxmem.genmem.planner_runner import PlannerResult
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memory.bank import Bank
from jaxmem.memory.overlay import Overlay
from jaxmem.sid.space import Sid

SHARED_WRITE_GROUP_SIZE = 128  # The number of tasks that see each other's writes.


@dataclass(frozen=True)
class TrainingExample:
    """A training task, the SID of its experience, and the bank state that the task sees."""

    instance: TaskInstance
    target_sid: Sid
    bank: Overlay
    initial_bank: Overlay  # Before any entry was hidden or written.


@dataclass(frozen=True)
class RLExample:
    example: TrainingExample
    planner_result: PlannerResult  # The result of the frozen roles on `example.bank`.
    baseline_score: float  # The score without memory.


def build_initial_examples(
    labeled_instances: Sequence[tuple[TaskInstance, str]], bank: Bank, empty_fraction: float, seed: Sequence[int]
) -> list[TrainingExample]:
    """Build an example from each (task, experience id) pair.

    For `empty_fraction` of them the target slot is empty, so the evolver must insert. If the entry has other
    sources, the task sees only the text of one of those, so the evolver must merge.
    """
    rng, initial_bank = np.random.default_rng(seed), Overlay.of(bank)
    examples = []
    for instance, experience_id in labeled_instances:
        target = bank.find(experience_id).codes
        other_texts = [source.text for source in bank.sources(target) if source.id != experience_id]
        text = other_texts[rng.integers(len(other_texts))] if other_texts else initial_bank.text(target)
        overlay = initial_bank.with_text(target, "" if rng.random() < empty_fraction else text)
        examples.append(TrainingExample(instance, target, overlay, initial_bank))
    return examples


def build_next_examples(
    examples: Sequence[TrainingExample],
    writes: Sequence[BankWrite | None],
    config: PracticeConfig,
    rng: np.random.Generator,
) -> list[TrainingExample]:
    """Apply each task's write to its bank or, for a fraction `config.crossed`, only the writes of other tasks.

    Without the latter, a role would learn that whatever the evolver wrote is correct for the current task.
    """
    next_examples = []
    for start in range(0, len(examples), SHARED_WRITE_GROUP_SIZE):
        end = start + SHARED_WRITE_GROUP_SIZE
        group_writes = {index: write for index, write in enumerate(writes[start:end], start) if write}
        shared_bank = reduce(apply_write, group_writes.values(), examples[start].initial_bank)
        for index, example in enumerate(examples[start:end], start):
            bank = apply_write(example.bank, writes[index])
            if rng.random() < config.crossed:
                other_writes = (write for other_index, write in group_writes.items() if other_index != index)
                other_texts = [text for sid, text in other_writes if sid == example.target_sid]
                text = other_texts[0] if other_texts else example.initial_bank.text(example.target_sid)
                bank = shared_bank.with_text(example.target_sid, "" if rng.random() < config.empty else text)
            next_examples.append(replace(example, bank=bank))
    return next_examples


def collect_rl_examples(
    agent: GenMemAgent, examples: Sequence[TrainingExample], config: PracticeConfig, seed: Sequence[int]
) -> list[RLExample]:
    """Run each task for `config.rounds` rounds, applying the evolver's write between rounds.

    Memory helps most where the planner fails without it, so only a fraction `config.solved` of the other tasks is kept.
    """
    baseline_results = agent.planner.run_episodes([example.instance for example in examples], seed=seed)
    validate_scores(baseline_results, "practice without memory")
    rng = np.random.default_rng(seed)
    pairs = zip(examples, baseline_results, strict=True)
    scored = [(example, result.score) for example, result in pairs if result.score is not None]
    selected = [(example, score) for example, score in scored if score < 1 or rng.random() < config.solved]
    current_examples, baseline_scores = zip(*(selected or scored), strict=True)

    rl_examples: list[RLExample] = []
    for round_index in range(config.rounds):
        banks = [example.bank for example in current_examples]
        instances = [example.instance for example in current_examples]
        results = agent.run_episodes(instances, banks, seed=(*seed, round_index))
        validate_scores(results, "practice with memory")
        rl_examples += map(RLExample, current_examples, results, baseline_scores)
        if round_index + 1 < config.rounds:
            writes = agent.evolver.propose_writes([result.trajectory for result in results], banks)
            current_examples = tuple(build_next_examples(current_examples, writes, config, rng))
    return [rl_example for rl_example in rl_examples if rl_example.planner_result.score is not None]
