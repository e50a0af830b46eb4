"""The task workflow on a toy model, with a user-defined environment, reward and teacher."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxmem
from jaxmem.runs.directory import RunDirectory
from jaxmem.workflows.shared.task_data import TaskLoader, read_task_splits
from tests.rollout.test_remote import server  # noqa: F401
from tests.shape_limits import limit_shapes

GRPO_GUIDE = (Path(__file__).parents[2] / "docs" / "guides" / "train-with-grpo.md").read_text()
PLUGIN_SOURCE = """
import os
from jaxmem import Observation, Text
class TwoTurnEnv:
    def __init__(self, row):
        self.row, self.replies = row, []

    def reset(self):
        return Observation([{"role": "user", "content": self.row["prompt"]}])

    def step(self, reply):
        if self.row["prompt"].endswith(("3", "7")):
            raise OSError("the sandbox is gone")
        self.replies.append(reply.text)
        return Observation([{"role": "user", "content": "Again.\\x1b[2J"}], done=len(self.replies) == 2)

    def score(self):
        return {"letters": len("".join(self.replies))}

def count_words(row, messages):
    return {"words": len(messages[1]["content"].split())}

def generate_reply(request):
    return "the disk is full" if request.seed % 2 else "no"

def read_missing_column(row, messages):
    return row["answer"]

def generate_set_rows(split):
    return [{"prompt": "?", "answers": {"a", "b"}}]

def score_selected_rows(row, messages):
    return {"words": 1 if row["prompt"][-1] in os.environ.get("SCORED_ROW_SUFFIXES", "") else None}

class TemplateEnv:
    def __init__(self, row):
        pass

    def reset(self):
        return Observation([{"role": "user", "content": "?"}], form=["Answer: ", Text(3)])

    def step(self, reply):
        self.answer = reply.text.split("Answer: ")[1]
        return Observation(done=True)

    def score(self):
        return {"letters": len(self.answer)}
"""
RECIPE = """
model = {{ source = "{model}", dtype = "float32" }}
data = {{ train = "train.csv", test = "test.csv" }}
task = {{ env = "plugins.py:TwoTurnEnv", reward = "plugins.py:count_words", columns = ["prompt"] }}
teacher = {{ script = "plugins.py:generate_reply", episodes = 40 }}
rollout = {{ max_tokens = 6, lanes = 8 }}
mesh = {{ fsdp = -1, tensor = 2 }}
lora = {{ rank = 2 }}
train = {{ row_length = 128, microbatch_rows = 1, checkpoint_every = 2, episodes_every = 3 }}
sft = {{ learning_rate = 1e-2, min_reward = 20 }}
grpo = {{ steps = 6, prompts = 4, group = 4, channels = {{ letters = 1, words = 0.5 }} }}
"""


@pytest.fixture(scope="module", autouse=True)
def use_few_shapes():
    with limit_shapes(device_count=4, min_length=128):
        yield


def write_task_recipe(directory, model):
    (directory / "plugins.py").write_text(PLUGIN_SOURCE)
    (directory / "train.csv").write_text("Prompt;id\n" + "".join(f"Say {n};{n}\n" for n in range(21)))
    (directory / "test.csv").write_text("Prompt;id\n" + "".join(f"Say {n};{n}\n" for n in range(20, 28)))
    (directory / "task.toml").write_text(RECIPE.format(model=model))
    return directory / "task.toml"


@pytest.fixture
def recipe_path(toy_directory, tmp_path):
    return write_task_recipe(tmp_path, toy_directory)


@pytest.fixture(scope="module")
def task_run(toy_directory, tmp_path_factory):
    recipe = write_task_recipe(tmp_path_factory.mktemp("task"), toy_directory)
    jaxmem.run_recipe(jaxmem.load_recipe(recipe), recipe.parent / "run")
    return RunDirectory(recipe.parent / "run")


def read_grpo_steps(run):
    return [event for event in run.logger.read_events() if event["stage"] == "grpo" and "step" in event]


def read_tensorboard_scalars(run, tag):
    return [(s.step, s.value) for s in EventAccumulator(str(run.path / "tensorboard" / "grpo")).Reload().Scalars(tag)]


def test_user_environment_runs_through_all_stages(task_run):
    metrics = json.loads(task_run.metrics_path.read_text())
    assert metrics["data"] == {"train": 18, "dev": 2, "test": 8, "dropped_as_held_out": 1}
    assert 0 < metrics["sft"]["episodes"] < 40 - metrics["demonstrate"]["failed"] < 40
    assert metrics["grpo"]["unscored_episodes"] == sum(step["failed"] for step in read_grpo_steps(task_run)) > 0
    models = metrics["evaluate"]["test"]["models"]
    assert {name: model_metrics["failed"] for name, model_metrics in models.items()} == {
        "base": 2,
        "warm_start": 2,
        "trained": 2,
    }
    assert all(
        word in task_run.report_path.read_text() for word in ("GRPO reward: letters", "8 held-out test problems")
    )


def test_scalars_match_between_events_and_tensorboard(task_run):
    phases = [f"seconds/{phase}" for phase in ("sample", "environment", "reference", "update")]
    other_tags = ["kl", "entropy", "clip_share", "length/sampled", "length/context", "tokens_per_second_per_chip"]
    for tag in ["reward/letters", "reward/words", *phases, *other_tags]:
        np.testing.assert_allclose(
            read_tensorboard_scalars(task_run, tag),
            [(step["step"], step[tag]) for step in read_grpo_steps(task_run)],
            rtol=1e-6,
        )
    assert all(sum(step[phase] for phase in phases) <= step["seconds"] for step in read_grpo_steps(task_run))
    assert max(step["ratio_error"] for step in read_grpo_steps(task_run)) < 1e-4


def test_sample_episodes_are_saved_as_text(task_run):
    transcripts = {path.stem: path.read_text() for path in (task_run.path / "episodes" / "grpo").iterdir()}
    assert {"000001", "000003", "000006"} <= transcripts.keys()
    assert "[user]\n    Again.\\x1b[2J\n[assistant]" in transcripts["000001"]
    assert "OSError: the sandbox is gone (plugins.py, line 13)" in "".join(transcripts.values())


def test_cli_exports_merged_model_and_adapter(task_run, command, tmp_path):
    assert command("export", task_run.path, "--out", tmp_path / "merged")[0] == 0
    assert command("export", task_run.path, "--out", tmp_path / "adapter", "--adapter")[0] == 0
    assert (tmp_path / "merged" / "model.safetensors").read_bytes() == (
        task_run.hf_directory / "model.safetensors"
    ).read_bytes()
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["r"] == 2


def test_search_rejects_task_run(task_run, command):
    assert "no bank to search" in command("search", task_run.path, "disk")[2]


@pytest.mark.slow
def test_resume_after_two_kills_matches_uninterrupted_run(recipe_path):
    # The `task_run` fixture is no reference here: its padding and mesh round differently from a child process's.
    run, reference = RunDirectory(recipe_path.parent / "run"), RunDirectory(recipe_path.parent / "uninterrupted")
    arguments = [sys.executable, "-m", "jaxmem", "run", recipe_path, "--out", run.path]
    subprocess.run([*arguments[:-1], reference.path], capture_output=True, check=True)
    for should_kill in (lambda: "sft" in run.read_manifest(), lambda: len(read_grpo_steps(run)) >= 5):
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            while not should_kill():
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
    assert "After the warm start" in subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    for name in ("hf/model.safetensors", "metrics.json", "episodes/grpo/000006.txt"):
        assert (run.path / name).read_bytes() == (reference.path / name).read_bytes()
    assert read_tensorboard_scalars(run, "loss") == read_tensorboard_scalars(reference, "loss")


def test_moved_plugin_is_accepted_and_changed_plugin_is_rejected(task_run, recipe_path, command):
    assert "grpo: already done" in command("run", recipe_path, "--out", task_run.path, "--set", "rollout.timeout=99")[2]
    (recipe_path.parent / "plugins.py").write_text(PLUGIN_SOURCE.replace('["content"].split()', '["content"]'))
    status, _, stderr = command("run", recipe_path, "--out", task_run.path)
    assert (status, "task.env has changed" in stderr) == (2, True)


def test_changed_plugin_import_is_rejected(recipe_path, command, tmp_path):
    (recipe_path.parent / "plugins.py").write_text(f"import scoring_constants\n{PLUGIN_SOURCE}")
    (helper := recipe_path.parent / "scoring_constants.py").write_text("SCALE = 1\n")
    arguments = "run", recipe_path, "--out", tmp_path / "imports", "--set", 'stages=["demonstrate"]'
    assert command(*arguments)[0] == 0
    helper.write_text("SCALE = 2\n")
    status, _, stderr = command(*arguments)
    assert status == 2 and "a module that task.env imports has changed" in stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.env=missing.py:TwoTurnEnv", "missing.py:TwoTurnEnv': No such file"),
        ("task.env=plugins.py", "file.py:name"),
        ("task.env=plugins.py:MissingEnv", "no function or class"),
        ("task.env=no_such_package.envs:TwoTurnEnv", "ModuleNotFoundError"),
        ("task.reward=plugins.py:generate_reply", "is called with (row, messages)"),
        ("task.reward=plugins.py:read_missing_column", "KeyError: 'answer' (plugins.py, line 27)"),
        ('task.columns=["answer"]', "train.csv, line 1"),
        ("grpo.channels.leters=1", "rewards are letters, words"),
        ("rollout.max_context=4", "rollout.max_context = 4"),
        ("data.train=", "data.train"),
        ("data.test=train.csv", "no training row is left"),
    ],
)
def test_invalid_task_fails_before_first_stage(recipe_path, command, monkeypatch, override, message):
    monkeypatch.chdir(recipe_path.parent)
    status, stdout, stderr = command("run", recipe_path, "--out", "run", "--set", override)
    assert (status, stdout, stderr.count("\n"), Path("run").exists()) == (2, "", 1, False)
    assert message in stderr


@pytest.mark.parametrize("status_code", [401, 404])
def test_check_rejects_failing_teacher_server(recipe_path, command, server, status_code):  # noqa: F811
    server.answer = lambda text: (status_code, {"error": {"message": "unknown"}})
    overrides = ["teacher.script=", f"teacher.url={server.url}", "teacher.model=teacher"]
    options = [argument for override in overrides for argument in ("--set", override)]
    status, _, stderr = command("run", recipe_path, "--out", recipe_path.parent / "run", "--check", *options)
    assert (status, f"status {status_code}" in stderr, server.url in stderr) == (2, True, True)


def test_non_json_rows_are_rejected(recipe_path):
    settings = ["data.train=", "data.test=", f"task.rows={recipe_path.parent}/plugins.py:generate_set_rows"]
    with pytest.raises(jaxmem.InputError, match=r"task.rows\('train'\).*set"):
        read_task_splits(TaskLoader(jaxmem.load_recipe(recipe_path, settings)))


def test_evaluate_reports_missing_rewards_and_fails_without_any(recipe_path, command, monkeypatch):
    monkeypatch.chdir(recipe_path.parent)
    settings = [
        "task.env=plugins.py:TemplateEnv",
        "task.reward=plugins.py:score_selected_rows",
        "grpo.steps=0",
        "data.dev_share=0",
    ]
    arguments = ["run", recipe_path, "--out", "run", "--set", 'stages=["grpo", "export", "evaluate"]']
    arguments += [argument for setting in settings for argument in ("--set", setting)]
    status, _, stderr = command(*arguments)
    assert (status, "base model on test: none of 8 episodes has a score for 'words'" in stderr) == (2, True)
    monkeypatch.setenv("SCORED_ROW_SUFFIXES", "12")
    assert "6 test episodes (trained) failed or have no words" in command(*arguments)[1]


@pytest.mark.parametrize("name", ["fields", "directory"])
def test_builtin_task_splits_are_disjoint(name):
    assert read_task_splits(TaskLoader(jaxmem.load_recipe(name))).row_counts == {
        "train": 4000,
        "dev": 100,
        "test": 200,
        "dropped_as_held_out": 0,
    }


@limit_shapes(device_count=1, min_length=512)
@pytest.mark.slow
def test_documented_gsm8k_example_is_short_and_runs(public_data, toy_directory, tmp_path):
    files = dict(re.findall(r"```\w+\n# (gsm8k\.\w+)\n(.*?)```", GRPO_GUIDE, re.DOTALL))
    assert len("".join(files.values()).splitlines()) + len(files) < 40
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    size_overrides = [
        "grpo.steps=1",
        "grpo.prompts=2",
        "grpo.group=2",
        "rollout.max_tokens=4",
        "rollout.lanes=4",
        "train={row_length=512, microbatch_rows=1, remat=false}",
        "evaluate.max_dev_queries=2",
        "data.test=",
    ]
    settings = [f"model.source={toy_directory}", f"data.train={public_data}/gsm8k/train.jsonl.gz", *size_overrides]
    for index, env_overrides in enumerate([[], [f"task.env={tmp_path}/gsm8k.py:with_calculator"]]):
        recipe = jaxmem.load_recipe(tmp_path / "gsm8k.toml", settings + env_overrides)
        metrics = jaxmem.run_recipe(recipe, tmp_path / f"run{index}")
        assert (metrics["data"]["train"] + metrics["data"]["dev"], metrics["grpo"]["unscored_episodes"]) == (
            7473,
            0,
        )

    reward, row = sys.modules["jaxmem_plugin_gsm8k"].reward, {"answer": "3 * 400 = 1200\n#### 1,200"}
    result = {"role": "tool", "content": "1200"}  # The last message if the model runs out of turns.
    replies = ["So 3 times 400.\n#### 1200", "It is $1,200.", "#### 12", "No idea"]
    assert [tuple(reward(row, [{"role": "assistant", "content": reply}, result]).values()) for reply in replies] == [
        (1, 1),
        (1, 0),
        (0, 1),
        (0, 0),
    ]
