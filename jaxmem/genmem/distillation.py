"""Distills recorded runs into experiences, and merges several experiences into one entry."""

import re
from collections.abc import Mapping, Sequence

from jaxmem.errors import InputError
from jaxmem.genmem.annotator import DISTILL_PROMPT, MERGE_PROMPT, Annotation, LLMAnnotator
from jaxmem.genmem.memory_lookup import format_entries, truncate_middle, wrap_in_tag
from jaxmem.rollout.protocols import ContextOverflowError
from jaxmem.text.datasets import Experience, Run
from jaxmem.utils.progress import console

OUTCOME_HEADERS = {True: "This run succeeded:", False: "This run failed:", None: "This run is unverified:"}
MAX_RUNS_PER_PROMPT = 4
MAX_TEXTS_PER_MERGE = 8

_KIND = re.compile(r"^\W*kind\W+(procedure|fact|skill)\W*\Z", re.IGNORECASE | re.MULTILINE)


def distill_experiences(
    teacher: LLMAnnotator, runs: Mapping[str, Sequence[Run]], max_tokens: int, seed: Sequence[int]
) -> dict[str, Experience]:
    """Return an experience for each id in `runs` for which the teacher wrote a valid text."""
    inputs = [_format_runs(_select_contrasting_runs(task_runs), max_tokens) for task_runs in runs.values()]
    experiences = {}
    annotations = _generate_checked_annotations(teacher, DISTILL_PROMPT, inputs, seed)
    for (experience_id, task_runs), annotation in zip(runs.items(), annotations, strict=True):
        kind_match = _KIND.search(annotation.text)
        if text := annotation._replace(text=_KIND.sub("", annotation.text).strip()).valid_text:
            first_line, _, rest = text.partition("\n")
            if not any(run.success for run in task_runs):
                text += "\nUnverified."
            description, kind = first_line if rest else None, kind_match[1].lower() if kind_match else "procedure"
            source_tasks = tuple(dict.fromkeys(run.identity for run in task_runs))
            experiences[experience_id] = Experience(experience_id, text, description, kind, source_tasks)
    return experiences


def merge_text_groups(teacher: LLMAnnotator, groups: Sequence[Sequence[str]], seed: Sequence[int]) -> list[str | None]:
    """Merge each group into one text, in chunks. The result is None if any of its replies was invalid."""
    pending: dict[int, list[str]] = {index: list(texts) for index, texts in enumerate(groups)}
    while chunks := [
        (index, texts[start : start + MAX_TEXTS_PER_MERGE])
        for index, texts in pending.items()
        if len(texts) > 1
        for start in range(0, len(texts), MAX_TEXTS_PER_MERGE)
    ]:
        inputs = [format_entries(texts) for _, texts in chunks]
        merged = _generate_checked_annotations(teacher, MERGE_PROMPT, inputs, seed)
        pending |= {index: [] for index, _ in chunks}
        for (index, _), annotation in zip(chunks, merged, strict=True):
            pending[index].append(annotation.valid_text)
        pending = {index: texts for index, texts in pending.items() if all(texts)}
    return [pending[index][0] if index in pending else None for index in range(len(groups))]


def _format_runs(runs: Sequence[Run], max_tokens: int) -> str:
    texts = [wrap_in_tag("run", truncate_middle(run.trajectory, max_tokens)) for run in runs]
    return "\n".join(f"{OUTCOME_HEADERS[run.success]}\n{text}" for run, text in zip(runs, texts, strict=True))


def _select_contrasting_runs(runs: Sequence[Run]) -> list[Run]:
    """Select up to MAX_RUNS_PER_PROMPT distinct runs, starting with one of each outcome."""
    distinct = list(dict.fromkeys(runs))
    run_by_outcome = {run.success: run for run in reversed(distinct)}
    return list(dict.fromkeys([*run_by_outcome.values(), *distinct]))[:MAX_RUNS_PER_PROMPT]


def _generate_checked_annotations(
    teacher: LLMAnnotator, instruction: str, inputs: Sequence[str], seed: Sequence[int]
) -> list[Annotation]:
    replies = teacher.generate_annotations(instruction, inputs, seed)
    # Context overflow is permanent for its input. Other errors may be transient, so they stop the resumable stage.
    request_errors = [reply.request_error for reply in replies]
    if replies and all(error and not error.startswith(ContextOverflowError.__name__) for error in request_errors):
        raise InputError(f"all {len(replies):,} requests to the teacher failed. First error: {request_errors[0]}")
    if errors := [reply.rejection_reason for reply in replies if reply.rejection_reason]:
        console.print(f"{len(errors):,} of {len(replies):,} teacher replies were not used. First: {errors[0]!a}")
    return replies
