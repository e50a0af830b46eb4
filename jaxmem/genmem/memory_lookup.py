"""The two-turn episode of the retriever and the evolver: look up a SID, then answer given the entry's text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxmem.agents.prompts import build_conversation
from jaxmem.config import MemoryRoleConfig, ModelConfig, Rollout
from jaxmem.genmem.validation import RESERVED_TAG_PATTERN, TAG_ESCAPER, find_text_error
from jaxmem.memory.overlay import Overlay
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Env, Observation, Policy, Reply, ResponseTemplate, Rewards
from jaxmem.sid.space import Sid
from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.tokenizer import unescape_control_tokens
from jaxmem.types import Address, Episode, Message, Text

NO_GUIDANCE_MESSAGE = "Nothing useful was found."
EMPTY_SLOT_MESSAGE = "This slot is empty."
RETRIEVER_PROMPT = (
    f'Look up the memory for this query, then answer with guidance for it, or with "{NO_GUIDANCE_MESSAGE}"'
)
EVOLVER_PROMPT = "Look up the slot for this trajectory, then answer with the complete text that it should hold."

LOOKUP_CALL_DELIMITERS = ('<tool_call>\n{"name": "memory_lookup", "arguments": {"sid_list": ["', '"]}}\n</tool_call>')
THINK_TAGS, ANSWER_TAGS = ("<think>\n", "</think>"), ("<answer>", "</answer>")
CHARACTERS_PER_TOKEN = 4  # An estimate, because a teacher's tokenizer is unknown.


def wrap_in_tag(tag: str, text: str) -> str:
    """Wrap `text` in an XML element, escaped so that it cannot close the element or open another."""
    return f"<{tag}>{TAG_ESCAPER.escape_text(unescape_control_tokens(text))}</{tag}>"


def truncate_middle(text: str, max_tokens: int) -> str:
    """Truncate to about `max_tokens` by removing the middle: a trajectory's task and result are at its ends."""
    half = max_tokens * CHARACTERS_PER_TOKEN // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


def format_entries(texts: Sequence[str]) -> str:
    return "\n".join(wrap_in_tag("entry", text) for text in texts if text) or EMPTY_SLOT_MESSAGE


@dataclass(frozen=True)
class RolePromptFormat:
    """The prompts and response templates of the retriever or, if `is_evolver`, of the evolver."""

    is_evolver: bool
    chat: Chat
    role_config: MemoryRoleConfig
    model_config: ModelConfig
    rollout_config: Rollout

    def build_initial_messages(self, input_text: str) -> list[Message]:
        instruction = EVOLVER_PROMPT if self.is_evolver else RETRIEVER_PROMPT
        return build_conversation(instruction, self.format_input(input_text))

    def format_input(self, input_text: str) -> str:
        if self.is_evolver:
            return wrap_in_tag("trajectory", truncate_middle(input_text, self.model_config.max_text_tokens))
        return wrap_in_tag("query", truncate_middle(input_text, self.model_config.max_query_tokens))

    def format_lookup_result(self, texts: Sequence[str]) -> str:
        """Format the entries as a tool result. The evolver's are not truncated, because its answer replaces them."""
        if not self.is_evolver:
            texts = [truncate_middle(text, self.model_config.max_text_tokens) for text in texts]
        return format_entries(texts)

    @cached_property
    def reasoning_template(self) -> ResponseTemplate:
        if not self.role_config.thought_tokens:
            return []
        # If the closing tag has several tokens, the model generates the first and the rest are forced.
        first_token, *other_tokens = self.chat.encode_continuation(THINK_TAGS[1])
        forced_text = self.chat.tokenizer.decode_escaped(other_tokens)
        return [THINK_TAGS[0], Text(self.role_config.thought_tokens, first_token), f"{forced_text}\n\n"]

    @property
    def lookup_template(self) -> ResponseTemplate:
        call_start, call_end = LOOKUP_CALL_DELIMITERS
        sid_part = Address(occupied=not self.is_evolver)
        return [*self.reasoning_template, call_start, sid_part, call_end + self.chat.end_of_turn]

    @property
    def answer_template(self) -> ResponseTemplate:
        reasoning = self.reasoning_template if self.is_evolver else []
        return [*reasoning, ANSWER_TAGS[0], Text(self.role_config.max_tokens)]


def parse_answer(reply: str) -> str | None:
    """Return the answer's text, or None unless the reply ends with exactly one complete answer element."""
    text = reply.partition(ANSWER_TAGS[0])[2].rstrip()
    if not text.endswith(ANSWER_TAGS[1]) or RESERVED_TAG_PATTERN.search(text.removesuffix(ANSWER_TAGS[1])):
        return None
    return text.removesuffix(ANSWER_TAGS[1]).strip()


def parse_reasoning(reply: str) -> str:
    return reply.removeprefix(THINK_TAGS[0]).partition("</")[0]


@dataclass
class MemoryLookupEnv:
    """The Env of one retriever or evolver episode. It reads `bank` and never writes.

    If `lookup_message` is given, it is used as the first turn. If `retrieved_sids` are given, their entries are shown
    instead of the generated SID's. `sid`, `answer` and `is_reasoning_closed` record the results.
    """

    prompt_format: RolePromptFormat
    input_text: str
    bank: Overlay
    retrieved_sids: Sequence[Sid] = ()
    lookup_message: Message | None = None
    sid: Sid | None = None
    answer: str | None = None
    is_reasoning_closed: bool = True

    def reset(self) -> Observation:
        messages = self.prompt_format.build_initial_messages(self.input_text)
        if self.lookup_message is None:
            return Observation(messages, form=self.prompt_format.lookup_template)
        self.sid = self.retrieved_sids[0]
        messages += [self.lookup_message, self._build_tool_message()]
        return Observation(messages, form=self.prompt_format.answer_template)

    def step(self, reply: Reply) -> Observation:
        if THINK_TAGS[0] in reply.text and THINK_TAGS[1] not in reply.text:
            self.is_reasoning_closed = False
        if self.sid is None and reply.addresses:
            (self.sid,) = reply.addresses
            return Observation([self._build_tool_message()], form=self.prompt_format.answer_template)
        # Only leading reasoning is skipped: a think tag inside the answer makes it malformed.
        has_closed_reasoning = reply.text.startswith(THINK_TAGS[0]) and self.is_reasoning_closed
        text = reply.text.partition(THINK_TAGS[1])[2] if has_closed_reasoning else reply.text
        answer = None if self.sid is None or reply.truncated else parse_answer(text)
        # An evolver's empty answer element is its delete operation.
        if answer is not None and not (self.prompt_format.is_evolver and answer and find_text_error(answer)):
            self.answer = TAG_ESCAPER.unescape_text(answer)
        return Observation(done=True)

    @property
    def entry_texts(self) -> list[str]:
        return [self.bank.text(sid) for sid in self.retrieved_sids or filter(None, [self.sid])]

    @property
    def support_text(self) -> str:
        """The retriever's answer as the planner receives it: "" if it is malformed or offers no guidance."""
        return "" if self.answer in (None, NO_GUIDANCE_MESSAGE) else str(self.answer)

    def _build_tool_message(self) -> Message:
        return Message(role="tool", content=self.prompt_format.format_lookup_result(self.entry_texts))


@dataclass(frozen=True)
class PrebuiltEnvTask:
    """A Task over existing environments, which the caller can inspect after the rollout.

    They are run on every host (`replicate_envs`), so their state must depend only on the replies.
    """

    envs: Sequence[Env]

    def __len__(self) -> int:
        return len(self.envs)

    def create_env(self, problem: int) -> Env:
        return self.envs[problem]

    def score_episode(self, problem: int, env: Env, episode: Episode) -> Rewards:
        return {}


def run_rollouts(
    policy: Policy, envs: Sequence[Env], rollout_config: Rollout, seed: Sequence[int] = (0,)
) -> list[Episode]:
    task = PrebuiltEnvTask(envs)
    return roll_out(policy, task, range(len(envs)), rollout_config, seed=seed, replicate_envs=True).episodes
