"""After damage to any file of a run, a command gives the clean result or exits with status 2 and names it."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.runs import shards
from jaxmem.runs.directory import RunDirectory
from jaxmem.serve.backend import MemoryBackend
from jaxmem.utils.atomic_io import remove_path
from tests.damage import DAMAGE_KINDS, damage_file, list_files, run_with_all_files_damaged

QUERY = "the disk is filling up"
# Each command, and a file that it requires.
COMMANDS = {
    "run": "hf/model.safetensors",
    "resume": "checkpoints/grpo/weights/8/tree/_METADATA",
    "search": "index.safetensors",
    "export": "codebook.safetensors",
    "report": "events.jsonl",
    "bank export": "bank.sqlite",
    "bank add": "codebook.safetensors",
    "serve": "fusion.json",
}


@pytest.fixture
def run_command(command, recipe, tmp_path):
    """Return a function that runs a command of COMMANDS, and returns its status, result and stderr."""
    output_directory, table = tmp_path / "output", tmp_path / "new.csv"
    table.write_text("id,text\nnew,Rotate the signing key.\n")

    def run_command(name, run):
        if name == "serve":
            try:
                with (backend := MemoryBackend.open(run)).bank as bank:
                    return 0, (list(bank.entries()), backend.recipe), ""
            except jaxmem.InputError as error:
                return 2, None, f"error: {error}"
        remove_path(output_directory)
        arguments = {
            "run": ["run", recipe, "--out", run],
            "resume": ["run", recipe, "--out", run],
            "search": ["search", run, QUERY, "--json"],
            "export": ["export", run, "--out", output_directory],
            "report": ["report", run, "--out", output_directory / "report.html"],
            "bank export": ["bank", "export", run, "--out", output_directory / "bank.jsonl"],
            "bank add": ["bank", "add", run, table],
        }[name]
        status, output, error = command(*arguments)
        paths = list_files(output_directory)
        if arguments[0] == "run" and status == 0:
            paths = [run / "metrics.json", run / "fusion.json", run / "hf" / "model.safetensors"]
        return status, (output, [read_content(path) for path in paths if path.name != "origin.json"]), error

    return run_command


def read_content(path):
    """A safetensors header has no fixed order, so such a file's bytes and checksum vary between writes."""
    if path.suffix == ".safetensors":
        return {name: array.tobytes() for name, array in load_file(path).items()}
    return path.read_bytes()


def reset_run(finished, run, command_name):
    remove_path(run)
    shutil.copytree(finished, run)
    if command_name == "resume":  # The export stage then reads the checkpoint.
        remove_path(run / "hf")


@pytest.mark.parametrize("name", COMMANDS)
def test_command_rejects_each_damaged_file_that_it_uses(name, finished, run, run_command):
    status, expected, _ = run_command("run" if name == "resume" else name, run)
    assert status == 0
    reset_run(finished, run, name)
    result, rejected_names = run_with_all_files_damaged(run, lambda: run_command(name, run))
    assert result == expected
    assert COMMANDS[name] in rejected_names


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("kind", [*DAMAGE_KINDS, "delete"])
def test_command_with_one_damaged_file(name, kind, finished, run, run_command):
    reset_run(finished, run, name)
    paths = list_files(run)
    _, expected, _ = run_command(name, run)
    for path in paths:
        reset_run(finished, run, name)
        path.unlink() if kind == "delete" else damage_file(path, kind, seed=1)
        status, result, error = run_command(name, run)
        assert (status, result) == (0, expected) or (status == 2 and path.name in error), (path, error)


def test_search_rejects_each_damaged_file_of_an_export(finished, run_command, tmp_path):
    jaxmem.export_run(finished, export := tmp_path / "export")
    _, expected, _ = run_command("search", export)
    result, rejected_names = run_with_all_files_damaged(export, lambda: run_command("search", export), seed=1)
    assert result == expected
    assert {"origin.json", "model.safetensors", "reranker/model.safetensors"} <= set(rejected_names)


@pytest.mark.parametrize("name", ["fusion.json", "index.safetensors", "stages.json", "hf/tokenizer.json"])
def test_search_names_a_missing_file(name, run, run_command):
    (run / name).unlink()
    status, _, error = run_command("search", run)
    assert status == 2 and str(run / name) in error


def test_manifest_with_an_altered_result_is_rejected(run, run_command):
    path = run / "stages.json"
    path.write_text(path.read_text().replace('"entries": 9', '"entries": 8'))
    status, _, error = run_command("run", run)
    assert status == 2 and f"{path} is damaged" in error


@pytest.mark.parametrize("completed_renames", range(3))
def test_kill_while_replacing_a_file_leaves_a_valid_checksum(completed_renames, tmp_path, monkeypatch):
    run, rename, renames = RunDirectory(tmp_path), Path.replace, []
    run.write_text(run.fusion_path, "old")

    def rename_until_killed(source, target):
        if len(renames) == completed_renames:
            raise KeyboardInterrupt
        renames.append(rename(source, target))

    monkeypatch.setattr(Path, "replace", rename_until_killed)
    with pytest.raises(KeyboardInterrupt):
        run.write_text(run.fusion_path, "new")
    assert run.validate_exists(run.fusion_path).read_text() == ("new" if completed_renames == 2 else "old")
    run.fusion_path.write_text("bad")
    with pytest.raises(jaxmem.InputError, match=r"fusion\.json is damaged"):
        run.validate_exists(run.fusion_path)


def test_shard_that_lost_whole_lines_is_rejected(tmp_path):
    run = RunDirectory(tmp_path)
    shards.write_shards(run, run.demonstrations_directory, "test", 3, lambda indices: ({"index": i} for i in indices))
    (path,) = list_files(run.demonstrations_directory)
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    with pytest.raises(jaxmem.InputError, match=f"{path.name} is damaged: it has 26 bytes, expected 78"):
        run.verify_files(run.demonstrations_directory)


@pytest.mark.parametrize("error_code", [errno.ENOSPC, pytest.param(errno.EDQUOT, marks=pytest.mark.slow)])
def test_full_disk_in_a_native_writer_loses_nothing(error_code, run, run_command, monkeypatch):
    def raise_write_error(*arguments):
        raise Exception(f"Error while serializing: I/O error: {os.strerror(error_code)} (os error {error_code})")

    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        bank.put(bank.find("copy").sid, "")  # The index stage must run again.
    expected = run_command("search", run)[1]
    monkeypatch.setattr("jaxmem.retrieval.index.SearchIndex.save_to_file", raise_write_error)
    status, _, error = run_command("run", run)
    assert status == 2 and f"index.safetensors could not be written: {os.strerror(error_code)}" in error
    assert run_command("search", run)[1] == expected
