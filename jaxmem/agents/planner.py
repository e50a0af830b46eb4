"""The ReAct planner and the planner factory."""

from collections.abc import Sequence
from dataclasses import replace

from jaxmem.agents.env_wrapper import (
    TEXT_ACTION_INSTRUCTION,
    TOOL_ACTION_INSTRUCTION,
    EpisodeGenerator,
    Planner,
    append_system_instruction,
    trajectory,
)
from jaxmem.agents.stack_planner import StackPlanner
from jaxmem.config import Planner as PlannerSettings
from jaxmem.rollout.protocols import Env, Observation
from jaxmem.types import Message

__all__ = ["Planner", "ReActPlanner", "StackPlanner", "make_planner", "trajectory"]


class ReActPlanner(Planner):
    """Alternates thoughts and actions in one growing context."""

    def _run_episode(self) -> EpisodeGenerator:
        observation = yield from self._receive_observation(self.env.reset())
        is_first_turn = True
        while not observation.done:
            # When the environment replaces the context, add the support text and instruction again.
            if is_first_turn or observation.replace:
                observation = replace(observation, messages=self._build_initial_messages(observation))
            reply = yield observation
            observation = yield from self._execute_action(reply, observation)
            is_first_turn = False
        return observation

    def _build_initial_messages(self, observation: Observation) -> Sequence[Message]:
        messages = [message.copy() for message in observation.messages]
        if question := next((message for message in messages if message["role"] == "user"), None):
            question["content"] = self._prepend_support(question["content"])
        elif self._support:
            messages.append(Message(role="user", content=self._prepend_support("").rstrip()))
        if observation.form:  # The response template already defines the reply format.
            return messages
        return append_system_instruction(messages, TOOL_ACTION_INSTRUCTION if self._tools else TEXT_ACTION_INSTRUCTION)


def make_planner(env: Env, support: str, settings: PlannerSettings, recall: bool) -> Planner:
    """Wrap an environment in a planner.

    Args:
        env: The environment to act in. It may take text actions or tool calls.
        support: Text retrieved from memory, shown before the task. An empty string adds nothing.
        settings: The planner style ("react" or "stack") and StackPlanner's limits.
        recall: Whether StackPlanner's coordinator gets the `recall` tool. If true, the rollout's `Cast` must have
            the role "memory".

    Returns:
        A `ReActPlanner` or `StackPlanner`, which is itself an environment.
    """
    if settings.style == "react":
        return ReActPlanner(env, support)
    return StackPlanner(env, support, settings.stack, recall)
