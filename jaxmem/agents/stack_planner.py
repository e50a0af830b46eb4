"""StackPlanner: a coordinator keeps notes and delegates subtasks to a specialist. One policy serves both roles."""

from jaxmem.agents.coordinator_tools import CoordinatorTools
from jaxmem.agents.env_wrapper import (
    ACTION_PREFIX,
    TEXT_ACTION_INSTRUCTION,
    EpisodeGenerator,
    Planner,
    parse_action,
    parse_final_answer,
    trajectory,
)
from jaxmem.agents.stack import TaskStack
from jaxmem.config import StackConfig
from jaxmem.rollout.protocols import Env, Observation, Reply
from jaxmem.types import Message

MEMORY_ROLE = "memory"  # The role that answers the `recall` tool.
REPORT_PREFIX = "Report:"
COORDINATOR_PROMPT = (
    "You coordinate a task. Only a specialist can act on it, when you delegate. You remember nothing but your"
    " numbered notes; pinned ones stay in view. Call exactly one tool."
)
SPECIALIST_TEXT_PROMPT = (
    f'Do only the subtask. {TEXT_ACTION_INSTRUCTION} When it is done or stuck, write "{REPORT_PREFIX} ..." instead.'
)
SPECIALIST_TOOL_PROMPT = (
    'Do only the subtask. You may write one line "Thought: ..." before a call. When it is done or stuck,'
    " report what you found, with no call."
)


class StackPlanner(Planner):
    """Replaces the context at every coordinator action and at the start of every subtask."""

    def __init__(self, env: Env, support: str, settings: StackConfig, enable_recall: bool) -> None:
        super().__init__(env, support)
        self._settings, self._enable_recall = settings, enable_recall

    def _run_episode(self) -> EpisodeGenerator:
        stack = TaskStack(self._settings.active, self._settings.shown)
        self._coordinator = coordinator = CoordinatorTools(stack, self._enable_recall)
        self._observation = yield from self._receive_observation(self.env.reset())
        self._task, self._env_instructions = trajectory(self._observation.messages), _get_system_text(self._observation)
        self._observation_text = ""  # Empty until the first action; the task describes the initial state.
        for remaining_actions in range(self._settings.actions, 0, -1):
            if self._observation.done:
                break
            command = coordinator.execute_first_call((yield self._build_coordinator_observation(remaining_actions)))
            if command is None:
                continue
            if command.kind == "finish":
                return (yield from self._step_env(Reply(Message(role="assistant", content=command.text))))
            if command.kind == "recall":
                memory_reply = yield Observation([Message(role="user", content=command.text)], aside=MEMORY_ROLE)
                coordinator.push_note("memory", memory_reply.spoken or "Nothing was found.")
            else:
                self._observation = yield from self._run_specialist(command.text)
        return self._observation if self._observation.done else Observation()

    def _run_specialist(self, subtask: str) -> EpisodeGenerator:
        """Run the specialist on `subtask`, push its report and return the environment's latest observation."""
        observation = self._observation
        specialist_observation = self._build_specialist_observation(subtask, observation)
        for _ in range(self._settings.specialist_turns):
            reply = yield specialist_observation
            if not observation.form and (report := self._parse_report(reply)) is not None:
                break
            observation = yield from self._execute_action(reply, observation)
            if observation.done:
                return observation
            self._observation_text = trajectory(observation.messages) or self._observation_text
            specialist_observation = observation
            if observation.replace:
                self._env_instructions = _get_system_text(observation) or self._env_instructions
                specialist_observation = self._build_specialist_observation(subtask, observation)
        else:
            report = f"Out of turns. Last observation: {self._observation_text}"
        # Include the subtask, because the coordinator's next context does not show its own call.
        self._coordinator.push_note("report", f"{subtask} -> {report}")
        return observation

    def _parse_report(self, reply: Reply) -> str | None:
        """Return the specialist's report, or None if `reply` is an action."""
        if reply.calls or reply.malformed:
            return None
        if self._tools:
            return parse_final_answer(reply.spoken).removeprefix(REPORT_PREFIX).strip()
        before, prefix, report = reply.spoken.partition(REPORT_PREFIX)
        # Ignore a report that follows an action: the model invented the action's result.
        has_earlier_action = ACTION_PREFIX in before and not parse_action(reply.spoken).startswith(REPORT_PREFIX)
        return report.strip() if prefix and not has_earlier_action else None

    def _build_coordinator_observation(self, remaining_actions: int) -> Observation:
        stack = self._coordinator.stack
        lines = [f"{n.number}. [{n.kind}{', pinned' * n.is_pinned}] {n.text}" for n in stack.visible_notes]
        if hidden_count := len(stack.notes) - len(lines):
            lines.insert(0, f"({hidden_count} older not shown)")
        # The environment's instructions often specify the answer format.
        instructions = _format_section("The specialist's instructions", self._env_instructions)
        messages = self._build_messages(
            _join_paragraphs(COORDINATOR_PROMPT, instructions),
            _format_section("Notes", "\n".join(lines)),
            _format_section("Your last reply", self._coordinator.last_error),
            f"Actions left: {remaining_actions}",
        )
        return Observation(messages, replace=True, tools=self._coordinator.tools)

    def _build_specialist_observation(self, subtask: str, observation: Observation) -> Observation:
        role_prompt = SPECIALIST_TOOL_PROMPT if self._tools else SPECIALIST_TEXT_PROMPT
        system_prompt = _join_paragraphs(self._env_instructions, "" if observation.form else role_prompt)
        messages = self._build_messages(system_prompt, f"Subtask:\n{subtask}")
        return Observation(messages, replace=True, tools=self._tools, form=observation.form)

    def _build_messages(self, system_prompt: str, *sections: str) -> list[Message]:
        observation_section = _format_section("Latest observation", self._observation_text)
        user_prompt = _join_paragraphs(self._prepend_support(self._task), observation_section, *sections)
        return [Message(role="system", content=system_prompt), Message(role="user", content=user_prompt)]


def _get_system_text(observation: Observation) -> str:
    return _join_paragraphs(*(message["content"] for message in observation.messages if message["role"] == "system"))


def _format_section(title: str, text: str) -> str:
    return f"{title}:\n{text}" if text else ""


def _join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
