"""Runs the planner on tasks with their support texts, and returns scores and trajectories."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxmem.agents.planner import make_planner, trajectory
from jaxmem.agents.stack_planner import MEMORY_ROLE
from jaxmem.config import MemexSettings, Planner, Rollout
from jaxmem.distributed import hosts
from jaxmem.envs.tasks import RowTask
from jaxmem.genmem.retriever import SupportText
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memex.env import MemexTask
from jaxmem.rollout.cast import Cast
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Env, Observation, Policy, Reply, Request, Rewards, Task
from jaxmem.sid.space import Sid
from jaxmem.types import Episode, Message

# Retrieves support for the queries that planners issue during an episode. Takes (task indices, queries).
RecallFn = Callable[[Sequence[int], Sequence[str]], list[SupportText]]


@dataclass(frozen=True)
class PlannerResult:
    episode: Episode
    support: SupportText
    score: float | None  # None if the episode failed.
    trajectory: str = ""  # Observations and actions only, never a score.
    env_success: bool | None = None  # The success signal that the environment showed the planner, if any.
    recalled_sids: tuple[Sid, ...] = ()

    @property
    def success_score(self) -> float | None:
        return None if self.score is None else self.episode.rewards.get("success", float(self.score >= 1))


@dataclass
class RecallPolicy:
    """The auxiliary Policy that answers a planner's recall requests."""

    recall_fn: RecallFn
    group_size: int = 1
    recalled_sids: dict[int, tuple[Sid, ...]] = field(default_factory=dict)

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        queries = [request.messages[-1]["content"] for request in requests.values()]
        task_indices = [conversation_id // self.group_size for conversation_id in requests]
        supports = dict(zip(requests, self.recall_fn(task_indices, queries), strict=True))
        for conversation_id, support in supports.items():
            self.recalled_sids[conversation_id] = self.recalled_sids.get(conversation_id, ()) + support.source_sids
        return {key: Reply(Message(role="assistant", content=support.text)) for key, support in supports.items()}

    def release_conversation(self, conversation_id: int) -> None:
        """Do nothing: the caller reads `recalled_sids` after the rollout."""


@dataclass(frozen=True)
class PlannerTask:
    """A Task that wraps each environment in a planner with the corresponding support text."""

    task: RowTask
    supports: Sequence[SupportText]
    planner_config: Planner
    enable_recall: bool
    outcomes: dict[int, tuple[str, bool | None]] = field(default_factory=dict)  # (trajectory, env_success)

    def __len__(self) -> int:
        return len(self.task)

    def create_env(self, problem: int) -> Env:
        support = self.supports[problem]
        env = make_planner(self.task.create_env(problem), support.text, self.planner_config, self.enable_recall)
        return _SidPrefixWrapper(env, support.sid_prefixes) if support.sid_prefixes else env

    def score_episode(self, problem: int, env: Any, episode: Episode) -> Rewards:
        self.outcomes[problem] = trajectory(env.transcript), getattr(env.env, "verdict", lambda: None)()
        return self.task.score_episode(problem, env.env, replace(episode, messages=tuple(env.transcript)))


@dataclass(frozen=True)
class _SidPrefixWrapper:
    """Wraps a planner Env to prepend SID tokens to the first user message of every context."""

    planner: Any
    sid_prefixes: str

    def __getattr__(self, name: str) -> Any:
        return getattr(self.planner, name)

    def reset(self) -> Observation:
        return self._add_sid_prefixes(self.planner.reset())

    def step(self, reply: Reply) -> Observation:
        observation = self.planner.step(reply)
        return self._add_sid_prefixes(observation) if observation.replace else observation

    def _add_sid_prefixes(self, observation: Observation) -> Observation:
        first_user_message = next((message for message in observation.messages if message["role"] == "user"), None)
        messages = [m | {"sids": self.sid_prefixes} if m is first_user_message else m for m in observation.messages]
        return replace(observation, messages=messages)


@dataclass(frozen=True)
class PlannerRunner:
    """Runs planner episodes. `task` has no rows, which each call supplies. `reward_name` selects the score."""

    policy: Policy
    task: RowTask
    planner_config: Planner
    rollout_config: Rollout
    reward_name: str
    memex_config: MemexSettings = field(default_factory=MemexSettings)
    seed: int = 0  # Used when a call passes no seed.

    @property
    def effective_rollout_config(self) -> Rollout:
        """`rollout_config`, with `max_turns` derived from StackPlanner's limits: most of its turns are not actions."""
        if self.planner_config.style != "stack":
            return self.rollout_config
        stack = self.planner_config.stack
        return self.rollout_config.model_copy(update={"max_turns": stack.actions * (1 + stack.specialist_turns)})

    def create_task(
        self, instances: Sequence[TaskInstance], supports: Sequence[SupportText], enable_recall: bool
    ) -> PlannerTask:
        task = replace(self.task, rows=[instance.row for instance in instances])
        return PlannerTask(task, supports, self.planner_config, enable_recall)

    def wrap_with_memex(self, task: PlannerTask) -> Task:
        """Apply Memex, if enabled, outside the planner, so that compression never removes the support text."""
        if not self.memex_config.enabled:
            return task
        return MemexTask(task, self.memex_config, getattr(self.policy, "chat", None))

    def run_episodes(
        self,
        instances: Sequence[TaskInstance],
        supports: Sequence[SupportText] | None = None,
        recall_fn: RecallFn | None = None,
        seed: Sequence[int] = (),
    ) -> list[PlannerResult]:
        """Run one episode per task. Without `supports` and `recall_fn`, the planner has no memory."""
        supports, seed = supports or [SupportText()] * len(instances), seed or (self.seed,)
        task = self.create_task(instances, supports, enable_recall=recall_fn is not None)
        recall_policy = RecallPolicy(recall_fn) if recall_fn else None
        policy = Cast(self.policy, {MEMORY_ROLE: recall_policy}) if recall_policy else self.policy
        rollout_config = self.effective_rollout_config
        episodes = roll_out(policy, self.wrap_with_memex(task), range(len(task)), rollout_config, seed=seed).episodes
        outcomes = hosts.all_gather_dict(task.outcomes.copy())  # Copied, as a timed-out episode may still write to it.
        return [
            PlannerResult(
                episode,
                supports[index],
                episode.rewards.get(self.reward_name),
                *outcomes.get(index, ("", None)),
                recalled_sids=recall_policy.recalled_sids.get(index, ()) if recall_policy else (),
            )
            for index, episode in enumerate(episodes)
        ]
