"""Prompts for the teacher and the judge, and parsers for their replies. Replies are plain text, so any Policy works."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxmem.config import Rollout
from jaxmem.envs.tasks import SingleTurnEnv
from jaxmem.genmem.memory_lookup import (
    CHARACTERS_PER_TOKEN,
    NO_GUIDANCE_MESSAGE,
    format_entries,
    run_rollouts,
    truncate_middle,
    wrap_in_tag,
)
from jaxmem.genmem.scores import parse_score
from jaxmem.genmem.validation import TAG_ESCAPER, find_text_error
from jaxmem.memory.journal import Played
from jaxmem.rollout.protocols import Policy
from jaxmem.tokenization.replies import get_answer
from jaxmem.types import Episode
from jaxmem.utils.progress import console

DISTILL_PROMPT = (
    "Above are runs of one task. Compare what worked with what did not, and write one short experience for "
    "someone who meets a similar task. Say on the first line when it applies. Then give the key steps, how "
    "to verify the result, and how to recover from a mistake. Do not present an unverified run as a "
    "success, and leave out this task's own answer. "
    'End with a line "Kind: procedure", "Kind: fact" or "Kind: skill".'
)
MERGE_PROMPT = (
    "Merge these entries into one. Keep every distinct step, condition and warning, say nothing twice, and "
    "add nothing of your own. Reply with the merged text alone."
)
GUIDANCE_PROMPT = (
    "Rewrite what these entries say about the query as short guidance for that very task. Use only the "
    f'entries. If none of them applies, reply "{NO_GUIDANCE_MESSAGE}" Reply with the guidance alone.'
)
REVISE_PROMPT = (
    "A memory slot is shown after a trajectory. Write the complete text that the slot should hold from now "
    "on: keep what still holds, correct what the trajectory contradicts, and add what it teaches about "
    "similar tasks. Leave out this task's own answer. Reply with the text alone."
)
CHOOSE_OPERATION_PROMPT = (
    "A memory slot is shown after a trajectory. Start your reply with one of three lines. "
    '"Operation: revise" if the slot holds an entry about this same kind of task, which the trajectory '
    "corrects or extends; then write the entry's complete new text, keeping all that still holds. "
    '"Operation: insert" if the slot is empty or its entry is about something else; then write a new entry '
    'that says first when it applies. "Operation: keep" if the trajectory teaches nothing new; then write '
    "nothing more. Leave out this task's own answer."
)
LOOKUP_REASONING_PROMPT = "In one or two sentences, say what kind of experience this concerns."
WRITE_REASONING_PROMPT = "In one or two sentences, say what the trajectory confirms, contradicts or adds to the slot."
_SCORE_INSTRUCTION = 'Reason briefly, then end with a line "Score: N", where N is from 0 to 10.'
JUDGE_GUIDANCE_PROMPT = f"Is this guidance faithful to the entries, and useful for the query? {_SCORE_INSTRUCTION}"
JUDGE_WRITE_PROMPT = (
    "After this trajectory, the slot shown is to hold the text in the answer. Is it the right slot, is "
    "inserting, revising, keeping or deleting the right thing to do, and is the text faithful to the "
    f"trajectory and useful for similar tasks? Giving away this task's result is of no use. {_SCORE_INSTRUCTION}"
)
OUTCOME_SUFFIXES = {True: "\nThe task succeeded.", False: "\nThe task failed.", None: ""}
MAX_TRAJECTORY_TOKENS = 2048

_OPERATION = re.compile(
    r"^[^\w\n]*(?:(?i:operation[*_ ]*:[*_ ]*(insert|revise|keep|delete)\b)"
    r"|\A(?i:(insert|revise|keep|delete))(?=[^\w\n]*$)|\A(INSERT|REVISE|KEEP|DELETE)(?=[*_]*:))"
    r'(?:[^\w\n]*$|[*_.:"]*)',
    re.MULTILINE,
)


class Annotation(NamedTuple):
    text: str = ""  # As generated: neither validated nor unescaped.
    request_error: str | None = None
    is_truncated: bool = False  # Also set if part of the reply was parsed as a tool call or as reasoning.

    @property
    def rejection_reason(self) -> str | None:
        """The reason why the text must not be used, or None."""
        return self.request_error or ("the reply is incomplete" if self.is_truncated else find_text_error(self.text))

    @property
    def valid_text(self) -> str:
        """The unescaped text, or "" if there is a `rejection_reason`."""
        return "" if self.rejection_reason else TAG_ESCAPER.unescape_text(self.text)


class WriteDecision(NamedTuple):
    """A teacher's decision on a served episode: "insert" or "revise" with a valid `text`, "keep", or "none"."""

    operation: str
    text: str = ""


@dataclass(frozen=True)
class LLMAnnotator:
    """Prompts a teacher or a judge with batches of single-turn requests."""

    policy: Policy
    rollout_config: Rollout
    max_tokens: int = 1024
    seed: int = 0  # Used when a call passes no seed.

    def generate_annotations(
        self, instruction: str, inputs: Sequence[str], seed: Sequence[int] = (), max_tokens: int = 0
    ) -> list[Annotation]:
        """Apply `instruction` to each input.

        The instruction follows the input, which makes a model less likely to simply continue the input.
        """
        max_words = min(max_tokens or self.max_tokens, self.max_tokens) // 2
        envs = [SingleTurnEnv(f"{text}\n\n{instruction} Use at most {max_words} words.") for text in inputs]
        return list(map(_extract_reply, run_rollouts(self.policy, envs, self.rollout_config, seed or (self.seed,))))

    def choose_operations(self, episodes: Sequence[Played], entry_texts: Sequence[str]) -> list[WriteDecision]:
        """Choose a write for each episode. Its entry text is the one that may be revised, or "" if there is none."""
        inputs = []
        for episode, text in zip(episodes, entry_texts, strict=True):
            trajectory = truncate_middle(episode.trajectory, MAX_TRAJECTORY_TOKENS) + OUTCOME_SUFFIXES[episode.verdict]
            inputs.append(f"{wrap_in_tag('trajectory', trajectory)}\n{format_entries([text])}")
        return list(map(_parse_decision, self.generate_annotations(CHOOSE_OPERATION_PROMPT, inputs)))

    def can_rewrite(self, text: str) -> bool:
        """Return whether a reply can be as long as `text`. Otherwise a revision would have to drop content."""
        return len(text) <= self.max_tokens * CHARACTERS_PER_TOKEN

    def generate_ratings(self, instruction: str, inputs: Sequence[str]) -> list[float | None]:
        """Return a score in [0, 1] per input. A failed, truncated or unparsable reply gives None, not 0."""
        replies = self.generate_annotations(instruction, inputs)
        return [None if reply.is_truncated else parse_score(reply.text) for reply in replies]


def _extract_reply(episode: Episode) -> Annotation:
    if episode.error:
        return Annotation(request_error=episode.error)
    message = episode.messages[-1]
    answer = get_answer(message)
    is_incomplete = (
        "tool_calls" in message
        or any(event in episode.events for event in ("truncated_replies", "malformed_calls"))
        or not message["content"].rstrip().endswith(answer)  # A reasoning block interrupts the answer.
    )
    return Annotation(answer, is_truncated=is_incomplete)


def _parse_decision(reply: Annotation) -> WriteDecision:
    """Parse the operation and the text. A reply without an operation line is a "revise" with that text."""
    operation = "keep" if reply.text == NO_GUIDANCE_MESSAGE else "revise"
    if header := _OPERATION.search(reply.text):
        operation = (header[1] or header[2] or header[3]).lower()
        reply = reply._replace(text=reply.text[header.end() :].strip())
        if operation == "delete" or (header.start() and operation != "keep"):
            reply = Annotation(request_error="the reply must start with the operation insert, revise or keep")
    if operation == "keep" and not reply.is_truncated:
        return WriteDecision("keep")
    if reply.rejection_reason:
        console.print(f"the teacher's reply was not written: {reply.rejection_reason!a}")
        return WriteDecision("none")
    return WriteDecision(operation, reply.valid_text)
