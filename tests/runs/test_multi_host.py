"""Runs on several hosts and in a bucket, interrupted in various ways, must match a single-process run."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.distributed import preemption
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.logger import RunLogger
from tests import bucket, multi_host
from tests.workflows.test_task import write_task_recipe


def run_recipe(recipe, out, *overrides):
    multi_host.run_command(
        "run", recipe, "--out", out, *(item for override in overrides for item in ("--set", override))
    )


def run_until_killed_during_save(stage, step, recipe, out):
    def kill_when_save_starts():
        while not any(RunDirectory(out).get_train_state_directory(stage).glob(f"{step}.*tmp*/tree*/*process_1")):
            time.sleep(0.002 if RunDirectory(out).get_train_state_directory(stage).exists() else 0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    if multi_host.get_host_index() == 1:
        threading.Thread(target=kill_when_save_starts, daemon=True).start()
    run_recipe(recipe, out)


def run_until_sigterm(stage, step, host, *arguments):
    write_event = RunLogger.write_event

    def write_event_and_terminate(self, name, **fields):
        write_event(self, name, **fields)
        if (name, fields.get("step"), multi_host.get_host_index()) == (stage, step, host):
            os.kill(os.getpid(), signal.SIGTERM)

    RunLogger.write_event = write_event_and_terminate
    run_recipe(*arguments)


def read_losses(out):
    return {(e["stage"], e["step"]): e["loss"] for e in RunDirectory(out).logger.read_events() if "step" in e}


def read_evaluation(run):
    return json.loads((run / "metrics.json").read_text())["evaluate"]


def assert_same_training(out, reference):
    actual, expected = (load_file(run / "hf" / "model.safetensors") for run in (out, reference))
    for name in expected:
        # Adam and L-BFGS magnify rounding in a few weights. A step lost or repeated would move them all.
        difference = np.abs(actual[name] - expected[name])
        assert difference.mean() < 1e-5 and difference.max() < 1e-3, name
    steps = [(e["stage"], e["step"]) for e in RunDirectory(out).logger.read_events() if "step" in e]
    assert steps == list(read_losses(reference))
    assert read_losses(out) == pytest.approx(read_losses(reference), abs=1e-4)


def assert_same_run(out, reference):
    assert_same_training(out, reference)
    actual, expected = read_evaluation(out), read_evaluation(reference)
    assert actual["test"]["methods"] == expected["test"]["methods"]
    assert actual["test"]["abstention"] == pytest.approx(expected["test"]["abstention"], abs=1e-4)


def kill_during_save(host_count, recipe, run):
    assert (
        multi_host.run_hosts(host_count, run_until_killed_during_save, "align", 8, recipe, run.path)[1].status
        == -signal.SIGKILL
    )
    assert sorted(path.name.partition(".")[::2] for path in run.get_train_state_directory("align").iterdir()) == [
        ("4", ""),
        ("8", "orbax-checkpoint-tmp"),
    ]


def test_resume_on_one_host_after_kill_on_two_matches_uninterrupted_run(recipe, finished, tmp_path):
    run = RunDirectory(tmp_path / "run")
    kill_during_save(2, recipe, run)
    jaxmem.run_recipe(jaxmem.load_recipe(recipe), run.path)
    assert [e["devices"] for e in run.logger.read_events() if "devices" in e] == ["2 x cpu"] * 2 + ["8 x cpu"] * 5
    assert_same_run(run.path, finished)


@pytest.mark.slow
def test_resume_on_two_hosts_after_kill_on_four_matches_uninterrupted_run(recipe, finished, tmp_path):
    run = RunDirectory(tmp_path / "run")
    kill_during_save(4, recipe, run)
    first, second = multi_host.run_hosts(2, run_recipe, recipe, run.path)
    assert (first.status, second.status) == (0, 0)
    assert "evaluate: done" in first.stderr and "done" not in second.stderr
    assert [e["devices"] for e in run.logger.read_events() if "devices" in e] == ["4 x cpu"] * 2 + ["2 x cpu"] * 5
    assert_same_run(run.path, finished)


@pytest.mark.slow
def test_resume_from_bucket_after_sigterm_on_one_host(recipe, finished, tmp_path):
    with bucket.serve_bucket() as storage:
        out, variables = f"gs://{bucket.NAME}/run", storage.get_environment(tmp_path)
        results = multi_host.run_hosts(2, run_until_sigterm, "grpo", 3, 1, recipe, out, environment=variables)
        assert [result.status for result in results] == [143, 143] and preemption.SIGTERM_MESSAGE in results[0].stderr
        saved_run = RunDirectory(storage.copy_objects("run", tmp_path / "stopped"))
        assert [path.name for path in saved_run.get_train_state_directory("grpo").iterdir()] == ["3"]
        with jaxmem.Bank.open(saved_run.bank_path) as bank:
            assert len(bank) == 9
        (result,) = multi_host.run_hosts(
            1, run_recipe, recipe, out, "mesh.tensor=1", device_count=2, environment=variables
        )
        assert result.status == 0 and "align: already done" in result.stderr
        assert_same_run(storage.copy_objects("run", tmp_path / "run"), finished)
    assert jaxmem.Memory.open(tmp_path / "run").search(["the disk is full"], top=1)[0]


def run_in_host_local_directory(recipe, directory):
    run_recipe(recipe, directory / str(multi_host.get_host_index()))


def run_with_host_specific_seed(recipe, out):
    run_recipe(recipe, out, f"seed={multi_host.get_host_index()}")


def test_mismatched_hosts_fail_before_first_stage(recipe, tmp_path):
    """One directory per host simulates a path on each host's local disk."""
    for host_fn, expected_message in (
        (run_in_host_local_directory, "does not see what host 0 writes"),
        (run_with_host_specific_seed, "seed differs"),
    ):
        for status, stderr in multi_host.run_hosts(2, host_fn, recipe, tmp_path / host_fn.__name__):
            assert status == 2 and expected_message in stderr and "Traceback" not in stderr
    assert not [path for path in tmp_path.rglob("[!.]*") if path.is_file()]


def crash_on_one_host(recipe, out):
    if multi_host.get_host_index() == 1:
        RunDirectory.update_manifest = lambda *_: 1 / 0
    run_recipe(recipe, out)


def test_failure_on_one_host_stops_all_hosts(recipe, tmp_path):
    for status, stderr in multi_host.run_hosts(2, crash_on_one_host, recipe, tmp_path):
        assert status == 1 and "host 1 failed: ZeroDivisionError" in stderr


@pytest.mark.slow
def test_task_on_two_hosts_matches_single_host(toy_directory, tmp_path):
    recipe, overrides = (
        write_task_recipe(tmp_path, toy_directory),
        ("grpo.steps=2", "teacher.episodes=13", "sft.min_reward=0"),
    )
    assert {result.status for result in multi_host.run_hosts(2, run_recipe, recipe, tmp_path / "two", *overrides)} == {
        0
    }
    assert multi_host.run_hosts(1, run_recipe, recipe, tmp_path / "one", *overrides, device_count=2)[0].status == 0
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert read_evaluation(tmp_path / "two") == read_evaluation(tmp_path / "one")
