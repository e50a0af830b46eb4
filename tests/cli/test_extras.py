"""`jaxmem extras`: the extras of a command, and the errors that it reports without running the command."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxmem.cli import app
from jaxmem.config.extras import EXTRA_MODULES, get_install_command
from jaxmem.config.loading import load_recipe
from jaxmem.errors import InputError
from jaxmem.runs.directory import RunDirectory

MEMEX = "run memex-qwen3-30b-a3b --out run"
GENMEM = "run genmem-qwen2.5-7b --out run --set teacher.script=teacher.py:reply"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("overlay.toml").write_text('teacher.url = "URL"')
    Path("finished").mkdir()
    config_path = Path("finished/config.toml")
    config_path.write_text('method = "genmem"\nsuite.name = "alfworld"\nteacher.source = "a"')
    # A run stores its resolved stages, whose default depends on planner.url.
    stages = load_recipe(config_path, ["planner.url=URL"]).stages
    config_path.write_text(f"stages = {list(stages)}\n{config_path.read_text()}")
    RunDirectory("finished").update_manifest("evolve", {"inputs": {}, "results": {}, "files": []})
    Path("empty").mkdir()
    Path("unfinished").mkdir()
    Path("unfinished/config.toml").write_text(config_path.read_text())


def run_extras(command, options=""):
    return CliRunner().invoke(app, shlex.split(f"extras {options} -- {command}"), catch_exceptions=False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("doctor", ""),
        ("run retrieval --out run --set data.experiences=/only/on/hosts.csv", ""),
        ("eval finished --ablations tfidf,dense --test /only/on/hosts.jsonl", "alfworld"),
        ("run quickstart --check", ""),
        ("run quickstart --out=gs://bucket/run", "gcs"),
        ("bank build notes.csv --out gs://bucket/run", "gcs"),
        (f"{MEMEX} --set teacher.url=URL --hardware v5p-128", "alfworld,remote"),
        (f"{MEMEX} --hardware overlay.toml", "alfworld,remote"),
        (f"{MEMEX} --set teacher.source=model", "alfworld"),
        (f"{MEMEX} --set teacher.source=model --set suite.python=python3", ""),
        (GENMEM, ""),
        (f"{GENMEM} --set judge.url=URL", "remote"),
        (f"{GENMEM} --set planner.url=URL", "remote"),
        ("doctor memex-qwen3-30b-a3b --hardware v5p-128", ""),
        ("plan memex-qwen3-30b-a3b --hardware v5p-256", ""),
        ("eval finished --set planner.url=URL", "alfworld,remote"),
        ("serve finished", "alfworld,serve"),
        ("report finished", ""),
        ("horizons --out plots", ""),
        ("horizons --out plots --set teacher.script= --set teacher.url=URL", "remote"),
    ],
)
def test_extras_follow_resolved_recipe(command, expected):
    result = run_extras(command)
    assert (result.stdout, result.stderr) == (f"{expected}\n", "")


@pytest.mark.parametrize(
    ("options", "command", "expected"),
    [
        ("", "evolve gs://bucket/run", "alfworld,gcs,remote"),
        ("--mounted", "run /absent/recipe.toml --out run --set judge.url=URL", "alfworld,remote"),
        ("--mounted", "run quickstart --out run --hardware absent.toml", "alfworld,remote"),
        ("--mounted", "doctor absent.toml", ""),
        ("--mounted", "eval empty", "alfworld,remote"),
    ],
)
def test_unreadable_recipe_warns_and_assumes_all_recipe_extras(options, command, expected):
    result = run_extras(command, options)
    assert result.stdout == f"{expected}\n" and "not validated" in result.stderr


@pytest.mark.parametrize("options", ["", "--mounted"])
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rnu quickstart", "unknown command 'rnu'"),
        ("bank", "unknown command 'bank'; expected one of"),
        ("run", "Missing argument"),
        ("run quickstart", "give --out"),
        ("run quickstart --output run", "No such option: --output"),
        ("run --help", "No such option: --help"),
        ("run quickstrat --out run", "neither a file nor"),
        ("run quickstart --out run --hardware v5p-2", "overlays only for"),
        ("run quickstart --out run --set sede=1", "did you mean seed"),
        ("run quickstart --out run --set seed=-1", "seed = -1"),
        ("run quickstart --out s3://bucket/run", "expected a directory or gs://"),
        ("run quickstart --out gs://", "expected a directory or gs://"),
        ("report gs://bucket/run", "needs a local path"),
        (MEMEX, "needs teacher.script"),
        ("doctor --hardware v5p-128", "need a recipe"),
        ("export finished --out gs://bucket/model", "--out needs a local path, not gs://bucket/model"),
        ("horizons vault --out gs://bucket/plots", "--out needs a local path"),
        ("horizons gs://bucket/run --out plots", "source needs a local path"),
        ("eval finished --test gs://bucket/test.csv", "--test needs a local path"),
        ("convert skillrl gs://bucket/skills.json --out rows.jsonl", "needs a local path"),
        ("eval finished --set seed=5", "trained with another value"),
        ("serve finished --set seed=5", "trained with another value"),
        ("eval finished --ablations bogus", "evaluate.ablations"),
        ("eval gs://bucket/run --ablations bogus", "evaluate.ablations"),
        ("horizons quickstart --out plots --steps abc", "--steps abc"),
        ("horizons quickstart --out plots", "needs suite.name"),
        ("horizons --out plots --modes bogus", "has no policy for the mode"),
        ("run retrieval --out gs://bucket/run", "data.experiences is not set"),
        ("run quickstart --out run --set data.train=gs://bucket/t.csv", "data.train needs a local path"),
        ("eval gs://bucket/run --set data.test=gs://bucket/t.csv", "data.test needs a local path"),
        ("plan quickstart", "Missing option"),
        ("eval gs://bucket/run --set seed=-1", "seed = -1"),
        ("eval gs://bucket/run --set sede=1", "did you mean seed"),
    ],
)
def test_invalid_command_is_rejected(options, command, message):
    with pytest.raises(InputError, match=message):
        run_extras(command, options)


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ("", "run absent.toml --out run", "neither a file nor"),
        ("", "eval absent", "no such run directory"),
        ("", "eval empty", "config.toml"),
        ("", "eval unfinished", "not a finished run"),
        ("--mounted", "run absent.toml --out run --hardware v5p-2", "overlays only for"),
    ],
)
def test_missing_path_is_rejected(options, command, message):
    with pytest.raises(InputError, match=message):
        run_extras(command, options)


def test_installed_option_names_only_missing_extras(monkeypatch):
    monkeypatch.setattr("jaxmem.config.extras.find_spec", lambda module: module != "openai")
    assert run_extras("run quickstart --out gs://bucket/run", "--installed").stdout == "gcs\n"
    with pytest.raises(InputError, match=r"install 'jaxmem\[remote\]'"):
        run_extras(f"{MEMEX} --set teacher.url=URL", "--installed")


def test_mounted_option_accepts_unfinished_run():
    assert run_extras("eval unfinished", "--mounted").stdout == "alfworld\n"


def test_command_itself_rejects_uri_as_output_path():
    with pytest.raises(InputError, match="--out needs a local path"):
        CliRunner().invoke(app, ["horizons", "--out", "gs://bucket/plots"], catch_exceptions=False)
    assert not Path("gs:").exists()


def test_cuda_option_requires_one_plugin(monkeypatch):
    monkeypatch.setattr("jaxmem.config.extras.find_spec", lambda module: module == "jax_cuda12_plugin")
    assert run_extras("doctor", "--installed --cuda").stdout == "cuda\n"
    monkeypatch.setattr("jaxmem.config.extras.find_spec", lambda module: None)
    with pytest.raises(InputError, match=r"jaxmem\[cuda\]"):
        run_extras("doctor", "--installed --cuda")


@pytest.mark.parametrize(
    ("has_pip", "expected"),
    [
        (True, "'/a b/python' -m pip install 'jaxmem[serve]'"),
        (False, "uv pip install 'jaxmem[serve]' --python '/a b/python'"),
    ],
)
def test_install_command_targets_running_interpreter(monkeypatch, has_pip, expected):
    monkeypatch.setattr("jaxmem.config.extras.find_spec", lambda module: has_pip)
    monkeypatch.setattr(sys, "executable", "/a b/python")
    assert get_install_command("serve") == expected


def test_pyproject_declares_every_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert EXTRA_MODULES.keys() <= project["optional-dependencies"].keys()
