"""Base classes for the planners and Memex, which wrap an environment and record a transcript of it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import replace

from jaxmem.rollout.protocols import Env, Observation, Reply
from jaxmem.tokenization.replies import remove_reasoning
from jaxmem.types import Message, ToolSchema

# Yields observations for the policy, receives its replies, and returns the final observation.
EpisodeGenerator = Generator[Observation, Reply, Observation]

ACTION_PREFIX = "Action:"
TEXT_ACTION_INSTRUCTION = f'You may first write one line "Thought: ...". Then write one line "{ACTION_PREFIX} ...".'
TOOL_ACTION_INSTRUCTION = 'You may first write one line "Thought: ...". Then call a tool, or answer.'
GUIDANCE_TEMPLATE = "Guidance from memory:\n{support}\n\n{question}"

_THOUGHT_PATTERN = re.compile(r"\AThought:.*\n")


class EnvWrapper(ABC):
    """An environment that wraps another. Subclasses implement the episode as a generator.

    Attributes:
        env: The wrapped environment.
        transcript: The observations of `env` and the actions sent to it, without the wrapper's own messages.
    """

    def __init__(self, env: Env) -> None:
        self.env = env
        self.transcript: list[Message] = []
        self._tools: Sequence[ToolSchema] = ()

    def reset(self) -> Observation:
        """Start an episode and return its first observation."""
        self.transcript, self._tools = [], ()
        self._episode = self._run_episode()
        return self._resume_episode(None)

    def step(self, reply: Reply) -> Observation:
        """Process the policy's `reply` and return the next observation."""
        return self._resume_episode(reply)

    def close(self) -> None:
        """Close the wrapped environment, if it has a `close` method."""
        getattr(self.env, "close", lambda: None)()

    @abstractmethod
    def _run_episode(self) -> EpisodeGenerator:
        """Run one episode from reset to the final observation."""

    def _resume_episode(self, reply: Reply | None) -> Observation:
        try:
            return next(self._episode) if reply is None else self._episode.send(reply)
        except StopIteration as stop:
            return replace(stop.value, done=True)

    def _receive_observation(self, observation: Observation) -> EpisodeGenerator:
        """Forward the environment's auxiliary requests, then record and return its next regular observation."""
        while observation.aside and not observation.done:
            observation = self.env.step((yield observation))
        if not observation.aside:
            self.transcript += map(_strip_verbatim, observation.messages)
            self._tools = self._tools if observation.tools is None else observation.tools
        return observation

    def _step_env(self, reply: Reply) -> EpisodeGenerator:
        """Record `reply`, step the wrapped environment and return its observation."""
        self.transcript.append(self._to_transcript_message(reply))
        return (yield from self._receive_observation(self.env.step(reply)))

    def _to_transcript_message(self, reply: Reply) -> Message:
        return reply.message


class Planner(EnvWrapper):
    """A wrapper that adds support text from memory to the task and omits thoughts from the transcript."""

    def __init__(self, env: Env, support: str = "") -> None:
        super().__init__(env)
        self._support = support

    def _to_transcript_message(self, reply: Reply) -> Message:
        # Text that accompanies a tool call is a thought.
        content = "" if reply.calls or reply.malformed else reply.spoken
        return _strip_verbatim(remove_reasoning(reply.message)) | {"content": content}

    def _execute_action(self, reply: Reply, observation: Observation) -> EpisodeGenerator:
        """Send the action in `reply` to the environment. Tool calls and templated replies pass through unchanged."""
        if not (reply.calls or reply.malformed or observation.form):
            action = parse_final_answer(reply.spoken) if self._tools else parse_action(reply.spoken)
            reply = replace(reply, message=Message(role="assistant", content=action))
        return (yield from self._step_env(reply))

    def _prepend_support(self, question: str) -> str:
        return GUIDANCE_TEMPLATE.format(support=self._support, question=question) if self._support else question


def append_system_instruction(messages: Sequence[Message], instruction: str) -> list[Message]:
    """Append `instruction` to the system message, adding a system message if there is none."""
    if not instruction:
        return list(messages)
    if messages and messages[0]["role"] == "system":
        return [Message(role="system", content=f"{messages[0]['content']}\n\n{instruction}"), *messages[1:]]
    return [Message(role="system", content=instruction), *messages]


def parse_action(text: str) -> str:
    """Return the first line after the first "Action:", or all of `text` if it has no such prefix.

    Later lines are dropped because small models continue with invented observations.
    """
    before, prefix, after = text.strip().partition(ACTION_PREFIX)
    return after.strip().partition("\n")[0].strip() if prefix else before


def parse_final_answer(text: str) -> str:
    """Return `text` without a leading "Thought:" line or "Action:" prefix."""
    return _THOUGHT_PATTERN.sub("", text.strip()).strip().removeprefix(ACTION_PREFIX).strip()


def trajectory(transcript: Sequence[Message]) -> str:
    """Format a transcript as text.

    Args:
        transcript: Chat messages, usually `Planner.transcript`.

    Returns:
        The observations unchanged, and each action on its own line after "> ". Tool calls are written as JSON, and
        system messages are omitted.
    """
    lines = []
    for message in transcript:
        if message["role"] == "assistant":
            calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls", [])]
            lines += [f"> {action}" for action in calls or [" ".join(message["content"].split())]]
        elif message["role"] != "system":
            lines.append(message["content"])
    return "\n".join(lines)


def _strip_verbatim(message: Message) -> Message:
    copy = message.copy()
    copy.pop("verbatim", None)
    return copy
