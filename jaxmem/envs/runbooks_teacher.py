"""A scripted teacher for the runbooks environment. It reads only its messages, never the hidden procedure."""

import re

from jaxmem.envs.runbooks import FAULT_SYNONYMS, SYMPTOM_BY_ACTION, SYSTEM_PROMPT, SYSTEM_SYNONYMS
from jaxmem.rollout.protocols import Request

ACTION_BY_SYMPTOM = {symptom: action for action, symptom in SYMPTOM_BY_ACTION.items()}
FEEDBACK_PATTERN = re.compile(r"Step (\d) (?:(\w+) worked|refused: ([\w ]+))\.")
NO_GUIDANCE_MESSAGE = "Nothing useful was found."


def teach(request: Request) -> str:
    """Reply in the role that the prompt implies: planner, support writer, or author of a new or revised entry.

    Args:
        request: The conversation so far.

    Returns:
        The next action, guidance for a query, or the text of a bank entry.
    """
    first_text, *later_texts = (message["content"] for message in request.messages)
    if first_text.startswith(SYSTEM_PROMPT):
        return f"Action: {_choose_action(_parse_steps(later_texts[0]), later_texts[-1])}"
    entries = _find_tag_contents("entry", first_text)
    if queries := _find_tag_contents("query", first_text):
        family = _parse_family(queries[0])
        steps = next((_parse_steps(entry) for entry in entries if _parse_family(entry) == family), [])
        return _format_steps(steps) if steps else NO_GUIDANCE_MESSAGE
    if not (trajectories := _find_tag_contents("run", first_text) + _find_tag_contents("trajectory", first_text)):
        return "\n".join(entries)
    steps = max(map(_infer_steps, trajectories), key=len)
    # Keep an existing entry if the inferred steps are a prefix of its steps.
    for entry in entries:
        if _parse_family(entry) == _parse_family(trajectories[0]) and _parse_steps(entry)[: len(steps)] == steps:
            return entry
    return "When the {} is {}:\n{}".format(*_parse_family(trajectories[0]), _format_steps(steps))


def _choose_action(guidance: list[str], feedback: str) -> str:
    """Return the action for the reported symptom, or else the next step of `guidance`, or else a guess."""
    step_number, _, symptom = (FEEDBACK_PATTERN.findall(feedback) or [(0, "", "")])[0]
    return ACTION_BY_SYMPTOM[symptom] if symptom else [*guidance[int(step_number) :], "inspect"][0]


def _infer_steps(trajectory: str) -> list[str]:
    feedback = FEEDBACK_PATTERN.findall(trajectory)
    action_by_step = {step_number: action or ACTION_BY_SYMPTOM[symptom] for step_number, action, symptom in feedback}
    return list(action_by_step.values())


def _parse_family(text: str) -> tuple[str, ...]:
    first_line = text.partition("\n")[0]
    return tuple(
        next((name for name, synonyms in table.items() if re.search(rf"\b({'|'.join(synonyms)})\b", first_line)), "")
        for table in (SYSTEM_SYNONYMS, FAULT_SYNONYMS)
    )


def _parse_steps(text: str) -> list[str]:
    return re.findall(r" \d ([a-z]+)[,.]", text)


def _format_steps(steps: list[str]) -> str:
    return f"Run {', '.join(f'{step_number} {action}' for step_number, action in enumerate(steps, 1))}."


def _find_tag_contents(tag: str, text: str) -> list[str]:
    return re.findall(rf"<{tag}>(.*?)</{tag}>", text, re.DOTALL)
