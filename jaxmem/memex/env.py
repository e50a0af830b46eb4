"""The Memex wrapper: it executes the memory tool calls of each turn and forwards the rest to the environment."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jaxmem.agents.env_wrapper import EnvWrapper, EpisodeGenerator, append_system_instruction, parse_action
from jaxmem.config import SHAPED_REWARD_NAME, MemexSettings
from jaxmem.envs.tasks import to_named_rewards
from jaxmem.envs.tools import ToolError, format_malformed_call_errors
from jaxmem.memex.anchors import ANCHOR_FIELDS
from jaxmem.memex.context import ContextWindow
from jaxmem.memex.memory_modes import MEMORY_CLASS_BY_MODE
from jaxmem.memex.memory_tools import COMPRESS_TOOL_NAME, MalformedCallError
from jaxmem.memex.token_counter import TokenCounter, format_message
from jaxmem.memex.usage import UsageStats
from jaxmem.rollout.protocols import Env, Observation, Reply, Rewards, Task
from jaxmem.text.datasets import normalize_identity
from jaxmem.tokenization.chat import Chat
from jaxmem.types import Episode, Message, ToolCall, ToolSchema

# By call index within a turn: the text read, the error, or None for a successful compression.
MemoryCallResults = dict[int, str | ToolError | None]


class Memex(EnvWrapper):
    """An environment wrapper that adds memory tools, context status lines and a shaped reward.

    Args:
        env: The environment to wrap. It may take text actions or tool calls.
        settings: The memory mode, token limits and penalty weights.
        chat: The chat template and tokenizer used to count tokens. If None, a token is estimated as four bytes,
            which is the only option for most remote servers.
    """

    def __init__(
        self, env: Env, settings: MemexSettings = MemexSettings(), chat: Chat | TokenCounter | None = None
    ) -> None:
        super().__init__(env)
        self._settings, self._token_counter = settings, chat if isinstance(chat, TokenCounter) else TokenCounter(chat)
        self.usage = UsageStats()
        self._score: float | None = None

    def score(self) -> Rewards:
        """Score the episode with the wrapped environment's `score` method.

        Returns:
            The environment's rewards and the "shaped" reward.

        Raises:
            TypeError: If the wrapped environment has no `score` method.
            KeyError: If `settings.score` names a reward that the environment does not return.
        """
        if not hasattr(self.env, "score"):
            raise TypeError(f"{type(self.env).__name__} has no score method: wrap its task in a MemexTask")
        return self.add_shaped_reward(to_named_rewards("score", self.env.score()))

    def add_shaped_reward(self, rewards: Rewards) -> Rewards:
        """Return `rewards` with the training reward "shaped" added: the task score minus the penalties."""
        reward_name = self._settings.score or ("success" if "success" in rewards else "")
        if reward_name and reward_name not in rewards:
            raise KeyError(f"memex.score = {reward_name!r}, but the task's rewards are {', '.join(rewards)}")
        values: list[Any] = [rewards[reward_name]] if reward_name else list(rewards.values())
        self._score = score = None if None in values else float(sum(values))
        shaped = None if score is None else score - self.usage.compute_total_penalty(self._settings)
        return {**rewards, SHAPED_REWARD_NAME: shaped}

    def measures(self) -> dict[str, Any]:
        """Return the wrapped environment's metrics, the context usage metrics and the task score."""
        usage_metrics = self.usage.compute_metrics(self._settings.threshold)
        return getattr(self.env, "measures", dict)() | usage_metrics | {"score": self._score}

    def _run_episode(self) -> EpisodeGenerator:
        self.usage = UsageStats()
        self.memory = MEMORY_CLASS_BY_MODE[self._settings.mode](self._settings, self._token_counter)
        self._reads_since_action = 0
        observation = yield from self._receive_observation(self.env.reset())
        if not observation.done:
            self._reset_context(observation)
        while not observation.done:
            self.memory.enforce_budget(self._context)
            working_tokens = self._context.working_token_count
            messages, is_new_context = self._context.flush_messages(self.memory.format_status(working_tokens))
            context_tokens = self._prefix_tokens + self._context.working_token_count
            self.usage.record_context_size(context_tokens)
            replaces_context = is_new_context and bool(self.usage.working_token_counts)  # Never on the first turn.
            tools = self._get_all_tools()
            reply = yield Observation(messages, replace=replaces_context, tools=tools, form=observation.form)
            self.usage.working_token_counts.append(working_tokens)
            self.usage.record_context_size(context_tokens + self._token_counter.count_message_tokens(reply.message))
            observation = (yield from self._process_reply(reply, bool(observation.form))) or observation
        return observation

    def _get_all_tools(self) -> list[ToolSchema]:
        if duplicates := _get_tool_names(self._tools) & _get_tool_names(self.memory.tools):
            raise ValueError(f"the environment defines a tool named {min(duplicates)}, which Memex reserves")
        return [*self._tools, *self.memory.tools]

    def _reset_context(self, observation: Observation) -> None:
        """Start a new context from `observation`: after a reset, and whenever the environment replaces its context."""
        prefix = append_system_instruction(observation.messages, self.memory.system_instructions)
        self._context = ContextWindow(prefix, self._token_counter)
        self._prefix_tokens = self._token_counter.count_prompt_tokens(prefix, self._get_all_tools())
        # A tokenizer trained on the full prompt can need more tokens for the shorter prompt without Memex's text.
        env_prompt_tokens = self._token_counter.count_prompt_tokens(observation.messages, self._tools)
        self._history_tokens = min(env_prompt_tokens, self._prefix_tokens)

    def _process_reply(self, reply: Reply, has_template: bool) -> Generator[Observation, Reply, Observation | None]:
        """Process one reply. Return the environment's observation, or None if the reply had no action for it."""
        usage = self.usage
        usage.call_count += max(len(reply.calls) + len(reply.malformed), 1)
        usage.malformed_call_count += len(reply.malformed)
        results = self._execute_memory_calls(reply)
        self._append_reply(reply, results)

        observation = None
        env_calls = [call for index, call in enumerate(reply.calls) if index not in results]
        if not (results or reply.malformed):
            observation = yield from self._execute_action(reply, has_template)
        elif env_calls:
            observation = yield from self._execute_action(_replace_calls(reply, env_calls), has_template)
        if observation and observation.replace and not observation.done:
            self.memory.archive_texts(self._context.working_texts, usage.step_count)
            self._reset_context(observation)
        elif not (observation and observation.done):
            self._append_results(reply, results, observation.messages if observation else ())
        return observation

    def _execute_memory_calls(self, reply: Reply) -> MemoryCallResults:
        """Execute, in order, the calls in `reply` that are not for the environment."""
        results: MemoryCallResults = {}
        for index, call in enumerate(reply.calls):
            if self._tools and call["name"] not in _get_tool_names(self.memory.tools):
                continue
            try:
                if call["name"] == COMPRESS_TOOL_NAME and None in results.values():
                    raise ToolError("one compression in a turn is enough")
                results[index] = self._execute_memory_call(call, format_message(reply.message | {"tool_calls": []}))
            except ToolError as error:
                self.usage.rejected_call_count += 1
                self.usage.malformed_call_count += isinstance(error, MalformedCallError)
                results[index] = error
        return results

    def _execute_memory_call(self, call: ToolCall, thought: str) -> str | None:
        usage, max_reads = self.usage, self._settings.max_reads
        if call["name"] not in _get_tool_names(self.memory.tools):
            raise MalformedCallError("there is no such tool; write an action as plain text")
        if call["name"] == COMPRESS_TOOL_NAME:
            self.memory.compress_context(call["arguments"], self._context, thought, usage.step_count)
            usage.compression_count += 1
            return None
        if 0 < max_reads <= self._reads_since_action:
            raise ToolError(f"you have had your {max_reads} reads; act first")
        text = self.memory.read_memory(call["arguments"])
        self._reads_since_action += 1
        usage.read_count += 1
        return text

    def _append_reply(self, reply: Reply, results: MemoryCallResults) -> None:
        """Append `reply` to the context. After a successful compression, only its other calls are appended."""
        if None not in results.values():
            is_anchor_source = not reply.malformed and _is_anchor_source(reply.message)
            self._context.append_reply(reply.message, is_anchor_source=is_anchor_source)
        elif other_calls := [call for index, call in enumerate(reply.calls) if results.get(index, "") is not None]:
            message = Message(role="assistant", content="", tool_calls=other_calls)
            self._context.append_message(message, is_anchor_source=_is_anchor_source(message))

    def _execute_action(self, reply: Reply, has_template: bool) -> EpisodeGenerator:
        usage, tools = self.usage, self._tools
        observation = yield from self._step_env(reply)
        self._reads_since_action = 0
        self._history_tokens += self._token_counter.count_message_tokens(reply.message)
        usage.full_history_tokens = max(usage.full_history_tokens, self._history_tokens)
        self._history_tokens += sum(map(self._token_counter.count_message_tokens, observation.messages))
        if reply.calls:
            usage.malformed_call_count += sum(not _is_valid_call(call, tools) for call in reply.calls)
            actions = [json.dumps(call, sort_keys=True, default=str) for call in reply.calls]
        elif tools:  # Without a call, a reply is valid only if it is an answer, a report or templated.
            usage.malformed_call_count += not (observation.done or observation.replace or has_template)
            actions = []
        else:  # In a text environment, the reply text is the action.
            actions = list(filter(None, [normalize_identity(parse_action(reply.spoken).strip(" ."))]))
            usage.malformed_call_count += not actions
        usage.record_step(actions, observation.changed)
        return observation

    def _append_results(self, reply: Reply, results: MemoryCallResults, env_messages: Sequence[Message]) -> None:
        """Append one result per call, in call order, then the remaining messages and the parse errors."""
        pending_messages = list(env_messages)
        for index in range(len(reply.calls)):
            if index not in results:
                # Results are matched to calls by position, so a missing result needs an empty placeholder.
                has_result = pending_messages and pending_messages[0]["role"] == "tool"
                message = pending_messages.pop(0) if has_result else Message(role="tool", content="")
                self._context.append_message(message)
            elif isinstance(result := results[index], ToolError):
                error_message = Message(role="tool", content=f"Error: {result}. Nothing has changed.")
                self._context.append_message(error_message, is_anchor_source=False)
            elif result is not None:
                # An "auto.N" page may contain the anchors of a failed compression.
                message = Message(role="tool", content=result)
                self._context.append_message(message, is_anchor_source=_is_anchor_source(message))
        for message in pending_messages:
            self._context.append_message(message)
        for message in format_malformed_call_errors(reply):
            self._context.append_message(message, is_anchor_source=False)


@dataclass(frozen=True)
class MemexTask:
    """A task that wraps each environment of another task in `Memex`.

    The wrapped task scores a transcript without memory calls or status lines.

    Args:
        task: The task to wrap.
        settings: The memory mode, token limits and penalty weights.
        chat: The chat template and tokenizer used to count tokens. If None, a token is estimated as four bytes.
    """

    task: Task
    settings: MemexSettings = field(default_factory=MemexSettings)
    chat: Chat | None = None

    @cached_property
    def _token_counter(self) -> TokenCounter:
        return TokenCounter(self.chat)

    def __len__(self) -> int:
        return len(self.task)

    def create_env(self, problem: int) -> Env:
        """Create the wrapped task's environment for the problem index `problem` and wrap it in `Memex`."""
        return Memex(self.task.create_env(problem), self.settings, self._token_counter)

    def score_episode(self, problem: int, env: Any, episode: Episode) -> Rewards:
        """Return the wrapped task's rewards for `episode`, with the "shaped" reward added."""
        # If every turn was a memory call, add an empty reply so that the question is not scored as the answer.
        empty_reply = [] if env.usage.step_count else [Message(role="assistant", content="")]
        env_episode = replace(episode, messages=(*env.transcript, *empty_reply))
        return env.add_shaped_reward(self.task.score_episode(problem, env.env, env_episode))


def _get_tool_names(tools: Sequence[ToolSchema]) -> set[str]:
    return {tool.get("function", tool)["name"] for tool in tools}


def _is_anchor_source(message: Message) -> bool:
    """Return whether anchors may match `message`.

    A compression attempt is excluded, even if misnamed or inside a thought, because its anchors would match themselves.
    """
    text, names = format_message(message), {call["name"] for call in message.get("tool_calls", [])}
    return COMPRESS_TOOL_NAME not in names and not any(anchor in text for anchor in ANCHOR_FIELDS)


def _replace_calls(reply: Reply, calls: list[ToolCall]) -> Reply:
    message = reply.message | {"tool_calls": calls}
    message.pop("verbatim", None)
    return replace(reply, message=message, malformed=())


def _is_valid_call(call: ToolCall, tools: Sequence[ToolSchema]) -> bool:
    """Return whether `call` names one of `tools` and has all of that tool's required arguments."""
    functions = (tool.get("function", tool) for tool in tools)
    return any(
        tool["name"] == call["name"] and call["arguments"].keys() >= set(tool.get("parameters", {}).get("required", ()))
        for tool in functions
    )
