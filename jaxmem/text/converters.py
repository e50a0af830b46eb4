"""Converters from the skills, memories and trajectories of other projects to jaxmem tables."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxmem.errors import InputError
from jaxmem.text.datasets import parse_success
from jaxmem.text.file_readers import read_json_document
from jaxmem.text.json_fields import JsonObject, wrap_json_objects
from jaxmem.text.tables import read_table
from jaxmem.utils.atomic_io import write_text_atomically

# (source location for error messages, row) pairs.
LocatedRows = Iterator[tuple[str, dict[str, Any]]]

_GOAL = re.compile(r"^Your task is to: *(\S.*)", re.MULTILINE)
_REWARD_LINE = "Observation: Episode finished"


def convert(format: str, files: Sequence[str | Path], out: str | Path) -> int:
    """Convert another project's files to one JSONL table, which is written atomically.

    Args:
        format: "skillrl" produces a table of experiences. "knowagent" and "fireact" produce a table of recorded
            runs.
        files: The input files, which may be gzipped.
        out: The new `.jsonl` file.

    Returns:
        The number of rows written.

    Raises:
        InputError: If `out` exists or cannot be written, an input does not match `format`, or an id is repeated.
    """
    out = Path(out)
    if format not in _READERS:
        raise InputError(f"the format must be one of {', '.join(_READERS)}, not {format!r}")
    if isinstance(files, str | Path) or not files:
        raise InputError(f"files must be a list of one or more paths, not {files!r}")
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"{out}: the output's name must end in .jsonl")
    if out.exists():
        raise InputError(f"{out} already exists; a conversion never overwrites files")

    lines: list[str] = []
    first_locations: dict[str, str] = {}
    for path in map(Path, files):
        if not (rows := list(_READERS[format](path))):
            raise InputError(f"{path} has no records in the {format} format")
        for location, row in rows:
            if first_location := first_locations.get(row.get("id", "")):
                raise InputError(f"{location}: duplicate id {row['id']!r}, first used at {first_location}")
            if "id" in row:
                first_locations[row["id"]] = location
            lines.append(json.dumps(row) + "\n")
    try:
        write_text_atomically(out, "".join(lines))
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}") from error
    return len(lines)


def _read_skillrl(path: Path) -> LocatedRows:
    document = read_json_document(path)
    if isinstance(document, list):
        for memory in wrap_json_objects(document, str(path)):
            yield memory.location, _convert_skillrl_memory(memory)
        return
    library = JsonObject(document, str(path))
    # Skill ids restart at gen_001 in every library, and two libraries have the same file name.
    prefix = f"{path.resolve().parent.name}/{path.name.partition('.')[0]}/"
    skills = library.get_object_list("general_skills")
    for groups in map(library.get_object, ("task_specific_skills", "query_type_skills")):
        skills += [skill for name in groups.values for skill in groups.get_object_list(name)]
    for skill in skills:
        title, condition = skill.get_required_text("title"), skill.get_optional_text("when_to_apply")
        text = _format_fields(Skill=title, When=condition, How=skill.get_required_text("principle"))
        yield skill.location, _build_experience_row(prefix + skill.get_required_text("skill_id"), text, title, "skill")
    for mistake in library.get_object_list("common_mistakes"):
        description, cause = mistake.get_required_text("description"), mistake.get_optional_text("why_it_happens")
        text = _format_fields(Mistake=description, Why=cause, Instead=mistake.get_required_text("how_to_avoid"))
        mistake_id = prefix + mistake.get_required_text("mistake_id")
        yield mistake.location, _build_experience_row(mistake_id, text, description, "skill")


def _convert_skillrl_memory(memory: JsonObject) -> dict[str, Any]:
    memory_id = memory.get_required_text("memory_id")
    summary = memory.get_required_text("contextual_description")
    content = memory.get_object("content")
    goal = content.get_object("task_meta").get_required_text("original_goal").strip()
    steps = _get_parent_object(content, "refined_trajectory").get_object_list("refined_trajectory")
    guidelines = _get_parent_object(content, "strategic_guidelines").get_object("strategic_guidelines")
    text = _format_fields(
        Task=goal,
        Outcome=memory.get_object("tags").get_optional_text("outcome"),
        Summary=summary,
        Plan=guidelines.get_optional_text("planning_pattern"),
        Steps="; ".join(step.get_required_text("action") for step in steps),
    )
    for mistake in guidelines.get_object_list("mistakes_to_avoid"):
        condition, action = mistake.get_required_text("trigger_condition"), mistake.get_required_text("bad_action")
        text += "\n" + _format_fields(When=condition, Avoid=action)
    # SkillRL appends "?" to Natural Questions queries, so the overlap check needs both forms.
    tasks = list(dict.fromkeys([goal, goal.removesuffix("?")]))
    return _build_experience_row(memory_id, text, summary, "procedure", tasks)


def _get_parent_object(content: JsonObject, key: str) -> JsonObject:
    """Return the object that holds the value of `key`. Some files nest it as {key: {key: value}}."""
    inner = content.values.get(key)
    return content.get_object(key) if isinstance(inner, dict) and key in inner else content


def _build_experience_row(
    experience_id: str, text: str, description: str, kind: str, tasks: Sequence[str] = ()
) -> dict[str, Any]:
    return {"id": experience_id, "text": text, "description": description, "kind": kind, "source_tasks": tasks}


def _format_fields(**fields: str) -> str:
    return "\n".join(f"{label}: {text.strip()}" for label, text in fields.items() if text)


def _read_knowagent(path: Path) -> LocatedRows:
    for row_location, (identity, trajectory, result) in read_table(path, ["name", "traj"], ["result"]):
        location = f"{path}, {row_location}"
        if not (goal := _GOAL.search(trajectory)):
            raise InputError(f"{location}: 'traj' has no line that starts with 'Your task is to:'")
        success = parse_success(result, f"{location}: 'result'")
        row = {"prompt": goal[1].strip(), "identity": identity, "trajectory": trajectory.strip(), "success": success}
        yield location, row


def _read_fireact(path: Path) -> LocatedRows:
    """Read only the turns, omitting the reward line so that a trajectory does not leak the answer."""
    for key, value in JsonObject(read_json_document(path), str(path)).values.items():
        run = JsonObject(value, f"{path}, key {key!r}")
        turns = [turn.get_optional_text("content").strip() for turn in run.get_object_list("traj")]
        turns = [turn for turn in turns if turn and not turn.startswith(_REWARD_LINE)]
        if len(turns) < 2:
            raise InputError(f"{run.location}: 'traj' must hold a question and at least one turn after it")
        reward = run.values.get("reward")
        success = parse_success("" if reward is None else str(reward), f"{run.location}: 'reward'")
        yield run.location, {"prompt": turns[0], "trajectory": "\n".join(turns[1:]), "success": success}


_READERS: dict[str, Callable[[Path], LocatedRows]] = {
    "skillrl": _read_skillrl,
    "knowagent": _read_knowagent,
    "fireact": _read_fireact,
}
