import gzip
import json
import subprocess
import sys
from collections import Counter

import pytest

from jaxmem.errors import InputError
from jaxmem.text.converters import convert
from jaxmem.text.datasets import Run, normalize_identity, read_experiences, read_runs
from jaxmem.text.tables import read_rows

SKILL = {"skill_id": "gen_001", "title": "Look first", "principle": "Open it.", "when_to_apply": "It is shut."}
TURNS = ["Who?", "Action: finish[Ann]", "Observation: Episode finished, reward = False"]
EPISODE = {"reward": False, "gt": "Bob", "traj": [{"content": turn} for turn in TURNS]}


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.fixture(scope="module")
def skillrl(public_data, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("skillrl") / "out.jsonl"
    convert("skillrl", sorted((public_data / "skillrl").glob("*/*.json")), output_path)
    return read_experiences(output_path)


def test_skillrl_converts_all_records(skillrl):
    assert Counter(
        (experience.text.partition(":")[0], experience.kind, bool(experience.source_tasks)) for experience in skillrl
    ) == {("Skill", "skill", False): 128, ("Mistake", "skill", False): 34, ("Task", "procedure", True): 619}
    # The files nest these in three ways. 365 memories are successes, of which 13 list no steps.
    counts = [sum(f"\n{label}: " in experience.text for experience in skillrl) for label in ("Plan", "Steps", "Avoid")]
    assert counts == [365, 352, 254]


@pytest.mark.parametrize(("table", "count"), [("nq-open-oracle", 14), ("test", 28)])
def test_skillrl_source_tasks_match_test_questions(skillrl, public_data, table, count):
    rows = read_rows(public_data / "search_qa" / f"{table}.jsonl.gz", ["question"])
    questions = {normalize_identity(row["question"]) for row in rows}
    assert (
        len(questions & {normalize_identity(task) for experience in skillrl for task in experience.source_tasks})
        == count
    )


def test_knowagent_identity_is_game_name(public_data, tmp_path):
    convert("knowagent", [public_data / "trajectories/knowagent_alfworld.jsonl.gz"], tmp_path / "out.jsonl")
    runs = read_runs(tmp_path / "out.jsonl")
    assert Counter(run.success for run in runs) == {True: 134, False: 376}
    assert len({run.identity for run in runs}) == 510
    assert runs[0].prompt == "put some keychain on drawer."
    assert runs[0].trajectory.endswith("You put the keychain 1 in/on the drawer 1.")


def test_fireact_omits_answer_and_reward(public_data, tmp_path):
    path, output_path = public_data / "trajectories/fireact_hotpotqa_gpt35.json.gz", tmp_path / "out.jsonl"
    convert("fireact", [path], output_path)
    runs = read_runs(output_path)
    assert Counter(run.success for run in runs) == {True: 200, False: 265}
    assert all(run.identity == run.prompt and "reward =" not in run.trajectory for run in runs)

    masked_runs = {key: run | {"gt": "?"} for key, run in json.loads(gzip.decompress(path.read_bytes())).items()}
    convert("fireact", [write_file(tmp_path / "blind.json", masked_runs)], tmp_path / "blind.jsonl")
    assert (tmp_path / "blind.jsonl").read_text() == output_path.read_text()


def test_command_needs_no_jax_and_never_overwrites(tmp_path):
    path = write_file(tmp_path / "in.json", {"1": EPISODE, "2": EPISODE | {"reward": None}})
    output_path = tmp_path / "o.jsonl"
    script = "import sys; sys.modules['jax'] = None; from jaxmem.cli import main; main()"
    command = [sys.executable, "-c", script, "convert", "fireact", path, "--out", output_path]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"2 rows in {output_path}\n"
    assert read_runs(output_path) == [Run("Who?", "Who?", "Action: finish[Ann]", success) for success in (False, None)]
    with pytest.raises(InputError, match="already exists"):
        convert("fireact", [path], output_path)


def test_same_file_names_get_distinct_ids(tmp_path):
    files = [write_file(tmp_path / directory / "skills.json", {"general_skills": [SKILL]}) for directory in "ab"]
    convert("skillrl", files, tmp_path / "out.jsonl")
    first, second = read_experiences(tmp_path / "out.jsonl")
    assert (first.id, second.id) == ("a/skills/gen_001", "b/skills/gen_001")
    assert first.text == "Skill: Look first\nWhen: It is shut.\nHow: Open it."


@pytest.mark.parametrize(
    ("format", "content", "message"),
    [
        ("skillrl", {"general_skills": [SKILL, SKILL]}, "general_skills, row 2: duplicate id"),
        ("skillrl", {"general_skills": [SKILL | {"title": 3}]}, "row 1: 'title' must be text"),
        ("skillrl", [{"name": "x"}], "row 1: 'memory_id' is missing"),
        ("skillrl", {"1": EPISODE}, "has no records in the skillrl format"),
        ("skillrl", "{}\n{}", "line 2: not one valid JSON value"),
        ("knowagent", {"name": "x", "traj": "> look"}, "line 1: 'traj' has no line"),
        ("knowagent", {"name": "x", "traj": "Your task is to: go", "result": "won"}, "'result' must be true"),
        ("fireact", [EPISODE], "expected a JSON object"),
        ("fireact", {"7": {"traj": []}}, "key '7': 'traj' must hold a question"),
        ("react", {}, "must be one of skillrl, knowagent, fireact"),
    ],
)
def test_invalid_input_is_rejected_without_output(tmp_path, format, content, message):
    path = write_file(tmp_path / "in.json", content)
    with pytest.raises(InputError, match=message):
        convert(format, [path], tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == [path]
