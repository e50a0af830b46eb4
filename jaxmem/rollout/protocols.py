"""The Policy, Env and Task protocols of the rollout loop, and the values that they exchange."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jaxmem.tokenization.messages import normalize_messages
from jaxmem.tokenization.replies import get_answer
from jaxmem.types import Address, Episode, Message, Segment, Text, ToolCall, ToolSchema

# The parts of a reply, in order: free text, a SID, or a string that is forced and excluded from the loss.
ResponseTemplate = Sequence[Text | Address | str]
Rewards = Mapping[str, float | None]


@dataclass(frozen=True)
class Request:
    """A request to a policy for one reply.

    Attributes:
        messages: The conversation so far.
        tools: JSON schemas of the tools that the reply may call.
        seed: The sampling seed, below 2**31.
        form: The response template, or empty for free text. Only a local policy enforces it.
        role: The auxiliary role that must answer, or "" for the episode's main policy.
    """

    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    seed: int = 0
    form: ResponseTemplate = ()
    role: str = ""


@dataclass(frozen=True)
class Reply:
    """A policy's reply to one request.

    Attributes:
        message: The assistant message.
        malformed: The parse error of each malformed tool call.
        truncated: Whether the reply reached the token limit.
        addresses: The SID codes generated for each `Address` of the response template.
        segment: The token ids of the prompt and the reply, with the loss mask on the reply. None if the policy has no
            tokenizer.
    """

    message: Message
    malformed: tuple[str, ...] = ()
    truncated: bool = False
    addresses: tuple[tuple[int, ...], ...] = ()
    segment: Segment | None = None

    @property
    def text(self) -> str:
        """The message content, without tool calls."""
        return self.message["content"]

    @property
    def spoken(self) -> str:
        """The message content, without tool calls and `<think>` reasoning."""
        return get_answer(self.message)

    @property
    def calls(self) -> list[ToolCall]:
        """The parsed tool calls."""
        return self.message.get("tool_calls", [])


class ContextOverflowError(Exception):
    """The prompt and the reply do not fit in the context window."""


class Policy(Protocol):
    """Generates replies. A policy that records token ids also has a `chat` attribute."""

    def generate_replies(self, requests: Mapping[int, Request]) -> Mapping[int, Reply | Exception]:
        """Reply to at least one request, by conversation id. The caller passes unanswered requests again.

        An error that concerns one request is returned as its value, not raised.
        """

    def release_conversation(self, conversation_id: int, /) -> None:
        """Free the state of a finished conversation."""


def capture_exception[T](function: Callable[..., T], *arguments: Any) -> T | Exception:
    """Call `function` and return its result, or the exception that it raises."""
    try:
        return function(*arguments)
    except ContextOverflowError as error:  # It is frequent, and its traceback would keep the policy's weights alive.
        return error.with_traceback(None)
    except Exception as error:
        return error


@dataclass(frozen=True)
class Observation:
    """What an environment returns from `reset` and `step`.

    Attributes:
        messages: Messages to append to the policy's context.
        done: Whether the episode is over.
        replace: Whether `messages` replace the context instead of extending it.
        tools: JSON schemas of the available tools. None keeps the previous ones.
        form: The response template of the next reply, or empty for free text.
        aside: The name of an auxiliary role. A `Cast` routes only these messages, tools and template to that role's
            policy, and the episode records neither the request nor the reply.
        changed: False if the action did not change the environment's state, so that repeating it is redundant.
    """

    messages: Sequence[Message] = ()
    done: bool = False
    replace: bool = False
    tools: Sequence[ToolSchema] | None = None
    form: ResponseTemplate = ()
    aside: str = ""
    changed: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", normalize_messages(self.messages))


class Env(Protocol):
    """The environment of one episode. It runs on a dedicated thread.

    When the episode ends, the optional methods `measures()` (environment metrics) and `close()` are called, in that
    order.
    """

    def reset(self) -> Observation:
        """Start the episode and return the first observation."""

    def step(self, reply: Reply) -> Observation:
        """Apply the policy's reply and return the next observation."""


class Task(Protocol):
    """An indexed set of problems. It creates their environments and scores their episodes."""

    def __len__(self) -> int: ...

    def create_env(self, problem: int) -> Env:
        """Create an environment for the problem at this index. All episodes of a group should start identically."""

    def score_episode(self, problem: int, env: Env, episode: Episode) -> Rewards:
        """Return the named rewards. Called when `env` is done, or the episode reaches its turn or context limit."""
