import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from jaxmem.cli.bank import app
from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, ConflictError, NewEntry, Source
from jaxmem.memory.journal import Journal, Played
from jaxmem.sid.space import SidSpace

SID = "<SID_L1_1><SID_L2_0>"
TEXT = "[bold]keep[/oops] :smile:\n" + "word " * 40


@pytest.fixture
def run(tmp_path):
    entries = [NewEntry((1, 0), TEXT, [Source("a", TEXT)]), NewEntry((0, 1), "other")]
    Bank.create(tmp_path / "bank.sqlite", SidSpace((2, 2)), entries).close()
    return tmp_path


@pytest.fixture
def evolved_run(run):
    with Bank.open(run / "bank.sqlite") as bank:
        episode = Played("online", 0, "task", "the query", "the \x1bsteps", "a hint", [((1, 0), 1)], 0.25, False)
        Journal(bank).record(episode, ((1, 0), "learned"))
    return run


def run_bank_command(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_get_prints_text_verbatim(run):
    assert run_bank_command("get", run, SID) == run_bank_command("get", run / "bank.sqlite", SID) == TEXT + "\n"


def test_list_prints_one_line_per_entry(run):
    first, second = run_bank_command("list", run).splitlines()
    assert first == "<SID_L1_0><SID_L2_1>\tv1\t\tother"
    assert second.startswith(f"{SID}\tv1\ta\t[bold]keep[/oops] :smile: word") and second.endswith("...")
    assert run_bank_command("list", run, "--limit", 1) == first + "\n"
    last = json.loads(run_bank_command("list", run, "--json").splitlines()[-1])
    assert last == {"sid": SID, "codes": [1, 0], "text": TEXT, "version": 1, "sources": ["a"]}


def test_put_appears_in_history(run):
    assert "version 2" in run_bank_command("put", run, SID, "new", "--note", "why", "--expected-version", 1)
    with pytest.raises(ConflictError):
        run_bank_command("put", run, SID, "stale", "--expected-version", 1)
    assert run_bank_command("put", run, SID, "").startswith("Deleted")
    revisions = [json.loads(line) for line in run_bank_command("history", run, SID, "--json").splitlines()]
    assert [(revision["text"], revision["note"]) for revision in revisions] == [(TEXT, ""), ("new", "why"), ("", "")]
    assert "why\nnew\n" in run_bank_command("history", run, SID)


def test_control_characters_are_escaped(run):
    run_bank_command("put", run, SID, "a\x1b[2Jb")
    assert run_bank_command("get", run, SID) == "a\\x1b[2Jb\n"
    assert json.loads(run_bank_command("get", run, SID, "--json"))["text"] == "a\x1b[2Jb"


@pytest.mark.parametrize("command", ["get", "history"])
def test_unused_sid_raises_input_error(run, command):
    with pytest.raises(InputError, match="entry at <SID_L1_0><SID_L2_0>"):
        run_bank_command(command, run, "<SID_L1_0><SID_L2_0>")


def test_history_shows_episode_and_outcomes(evolved_run):
    initial_revision, new_revision = map(
        json.loads, run_bank_command("history", evolved_run, SID, "--json").splitlines()
    )
    outcome = {"reads": 1, "successes": 0, "failures": 1, "mean_score": 0.25}
    assert initial_revision == {
        "version": 1,
        "text": TEXT,
        "note": "",
        "time": None,
        "episode": None,
        "outcome": outcome,
    }
    assert (new_revision["episode"], new_revision["outcome"]["reads"]) == (1, 0)
    output = run_bank_command("history", evolved_run, SID)
    assert "built\nreads: 1, successes: 0, failures: 1, mean score: 0.250\n" in output
    assert "  episode 1\nlearned\n" in output


def test_revert_restores_version(evolved_run):
    assert (
        run_bank_command("revert", evolved_run, SID, 1, "--note", "why")
        == f"Restored version 1 of {SID} as version 3\n"
    )
    assert run_bank_command("get", evolved_run, SID) == TEXT + "\n"
    assert "revert to version 1: why" in run_bank_command("history", evolved_run, SID)
    with pytest.raises(InputError, match="has no version 9"):
        run_bank_command("revert", evolved_run, SID, 9)


def test_episode_prints_journal_entry(evolved_run):
    record = json.loads(run_bank_command("episode", evolved_run, 1, "--json"))
    assert record["reads"] == [{"sid": SID, "version": 1}]
    assert [record[key] for key in ("operation", "sid", "version", "verdict")] == ["revise", SID, 2, False]
    output = run_bank_command("episode", evolved_run, 1)
    assert f"reads: {SID} v1\n" in output and output.endswith("trajectory:\nthe \\x1bsteps\n")
    for missing_id in (2, 10**30):
        with pytest.raises(InputError, match=f"has no episode {missing_id}"):
            run_bank_command("episode", evolved_run, missing_id)


def test_stats_without_episodes(run):
    assert run_bank_command("stats", run).startswith("entries: 2\nrevisions: 0\nepisodes: 0\nmean score: -\n")


def test_stats_counts_episodes_without_loading_jax(evolved_run):
    script = "import sys; sys.modules['jax'] = None; from jaxmem.cli import main; main()"
    command = [sys.executable, "-c", script, "bank", "stats", evolved_run, "--json"]
    statistics = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert [statistics[key] for key in ("entries", "revisions", "episodes", "mean_score")] == [2, 1, 1, 0.25]
