"""The tools of StackPlanner's coordinator. Their names, parameters and docstrings are part of the prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from jaxmem.agents.stack import Note, TaskStack
from jaxmem.envs.tools import ToolEnv
from jaxmem.rollout.protocols import Reply
from jaxmem.types import Message

FinalAnswer = Annotated[str, Field(coerce_numbers_to_str=True)]  # Models write 42 for "42".


@dataclass(frozen=True)
class CoordinatorCommand:
    """A tool call that the planner must execute, because it needs more than the note stack."""

    kind: Literal["delegate", "recall", "finish"]
    text: str


class CoordinatorTools:
    """Executes tool calls on a note stack. A failed call changes nothing but `last_error`."""

    def __init__(self, stack: TaskStack, enable_recall: bool) -> None:
        self.stack, self.last_error = stack, ""
        self._command: CoordinatorCommand | None = None
        functions: list[Callable[..., None]] = [self.think, self.plan, self.delegate]
        functions += [self.recall] if enable_recall else []
        functions += [self.reflect, self.revise, self.backtrack, self.summarise, self.finish]
        self._tool_env = ToolEnv([], functions)
        self.tools = self._tool_env.reset().tools

    def execute_first_call(self, reply: Reply) -> CoordinatorCommand | None:
        """Execute only the first call of `reply`; later calls were written without seeing its result."""
        self._command = None
        if not reply.calls:
            self.last_error = f"Error: {reply.malformed[0] if reply.malformed else 'it called no tool'}."
            return None
        first_call_reply = Reply(Message(role="assistant", content="", tool_calls=reply.calls[:1]))
        result = self._tool_env.step(first_call_reply).messages[0]["content"]
        if result.startswith("Error:"):
            self.last_error = result
        else:
            self.last_error = "Only its first call was made." if reply.calls[1:] or reply.malformed else ""
        return self._command

    def push_note(self, kind: str, text: str, pin: bool = False) -> None:
        self.stack = self.stack.push_note(Note(kind, text, pin))

    def think(self, text: str, pin: bool = False) -> None:
        """Note a thought."""
        self.push_note("thought", text, pin)

    def plan(self, text: str, pin: bool = False) -> None:
        """Note the steps to take."""
        self.push_note("plan", text, pin)

    def delegate(self, subtask: str) -> None:
        """Have the specialist do a subtask and report."""
        self._command = CoordinatorCommand("delegate", subtask)

    def recall(self, query: str) -> None:
        """Ask long-term memory about earlier tasks."""
        self._command = CoordinatorCommand("recall", query)

    def reflect(self, text: str, pin: bool = False) -> None:
        """Note what has worked and what has not."""
        self.push_note("reflection", text, pin)

    def revise(self, notes: list[int], text: str, pin: bool = False) -> None:
        """Replace wrong notes, even pinned ones, with a corrected one."""
        self.stack = self.stack.revise_notes(notes, Note("revision", text, pin))

    def backtrack(self, note: int, reason: str) -> None:
        """Drop the notes after this one (0: all). It undoes no action."""
        self.stack = self.stack.backtrack_to_note(note, Note("backtrack", reason))

    def summarise(self, notes: list[int], text: str, pin: bool = False) -> None:
        """Fold notes into one."""
        self.stack = self.stack.summarize_notes(notes, Note("summary", text, pin))

    def finish(self, answer: FinalAnswer) -> None:
        """Give the final answer and stop."""
        self._command = CoordinatorCommand("finish", answer)
