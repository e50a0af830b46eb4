"""The GenMem agent: a retriever, a planner and an evolver with frozen weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxmem.genmem.memory_lookup import MemoryLookupEnv, RolePromptFormat, run_rollouts
from jaxmem.genmem.planner_runner import PlannerResult, PlannerRunner, RecallFn
from jaxmem.genmem.retriever import GenMemRetriever, SearchFn, SupportText
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memory.overlay import Overlay
from jaxmem.rollout.failures import create_missing_reward_error
from jaxmem.rollout.protocols import Policy
from jaxmem.sid.space import Sid
from jaxmem.utils.progress import console

MAX_FAILED_EPISODES = 8  # Fewer failures may be due to a few bad rows, which must not block a run permanently.


class BankWrite(NamedTuple):
    sid: Sid
    text: str


def get_proposed_write(env: MemoryLookupEnv) -> BankWrite | None:
    """Return the evolver's write, or None if its answer is truncated or malformed."""
    return None if env.sid is None or env.answer is None else BankWrite(env.sid, env.answer)


def apply_write(bank: Overlay, write: BankWrite | None) -> Overlay:
    return bank.with_text(*write) if write else bank


@dataclass(frozen=True)
class Evolver:
    """Proposes bank writes from trajectories."""

    policy: Policy
    prompt_format: RolePromptFormat

    def propose_writes(
        self, trajectories: Sequence[str], banks: Sequence[Overlay], sids: Sequence[Sid] = ()
    ) -> list[BankWrite | None]:
        """Return a write or None for each trajectory, given the corresponding bank.

        The evolver receives neither the task row nor the score, so no reference answer can reach it. `sids`, one per
        trajectory, override the SIDs that it looks up.
        """
        envs = [
            MemoryLookupEnv(self.prompt_format, text, bank, sids[index : index + 1])
            for index, (text, bank) in enumerate(zip(trajectories, banks, strict=True))
        ]
        episodes = run_rollouts(self.policy, [env for env in envs if env.input_text], self.prompt_format.rollout_config)
        if errors := [episode.error for episode in episodes if episode.error]:
            console.print(f"the evolver failed on {len(errors)} trajectories, whose writes are skipped: {errors[0]!a}")
        writes = enumerate(map(get_proposed_write, envs))
        return [write._replace(sid=sids[index]) if write and sids else write for index, write in writes]


@dataclass(frozen=True)
class GenMemAgent:
    retriever: GenMemRetriever
    planner: PlannerRunner
    evolver: Evolver

    def run_episodes(
        self,
        instances: Sequence[TaskInstance],
        banks: Sequence[Overlay],
        search: SearchFn | None = None,
        seed: Sequence[int] = (),
    ) -> list[PlannerResult]:
        """Retrieve support for each task from the corresponding bank, then run the planner on it."""
        supports = self.retriever.retrieve_supports([instance.query for instance in instances], banks, search)
        return self.planner.run_episodes(instances, supports, self.create_recall_fn(banks, search), seed)

    def create_recall_fn(self, banks: Sequence[Overlay], search: SearchFn | None = None) -> RecallFn:
        def recall_supports(indices: Sequence[int], queries: Sequence[str]) -> list[SupportText]:
            return self.retriever.retrieve_supports(queries, [banks[index] for index in indices], search)

        return recall_supports


def validate_scores(results: Sequence[PlannerResult], context: str, min_episodes: int = 1) -> None:
    """Raise InputError if there are at least `min_episodes` results and none has a score.

    A single failure only loses its episode. If all fail, the cause is the configuration, not one row.
    `context` prefixes the error message.
    """
    if len(results) >= max(min_episodes, 1) and all(result.score is None for result in results):
        raise create_missing_reward_error([result.episode for result in results], context, ["reward.score"])
