"""Helpers for environments that take text actions."""

import re
from collections.abc import Sequence

from jaxmem.rollout.protocols import Observation
from jaxmem.types import Message


def make_initial_observation(system_prompt: str, task: str) -> Observation:
    return Observation([Message(role="system", content=system_prompt), Message(role="user", content=task)])


def make_text_observation(text: str, done: bool, changed: bool = True) -> Observation:
    return Observation([Message(role="user", content=text)], done=done, changed=changed)


def parse_bracket_action(reply: str, verbs: Sequence[str]) -> tuple[str, str]:
    """Parse the first `verb[argument]` in `reply`, or return ("", reply). Brackets may nest one level deep."""
    match = re.search(rf"\b({'|'.join(verbs)}) ?\[((?:[^\[\]]|\[[^\[\]]*\])*)\]", reply, re.IGNORECASE)
    return (match[1].lower(), match[2].strip()) if match else ("", reply.strip())
