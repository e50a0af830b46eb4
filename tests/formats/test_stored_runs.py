"""Runs and banks written by commit d0359d7 must open, search, resume and export with the same results.

`d0359d7/` is never regenerated or edited; `write_d0359d7.py` records how it was written. These tests use only
public interfaces, so that they stay unchanged when internal classes, fields and modules are renamed.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.memory.journal import Journal

RELEASE_DIRECTORY = Path(__file__).parent / "d0359d7"
EXPECTED_DIRECTORY = RELEASE_DIRECTORY / "expected"


@pytest.fixture(autouse=True)
def single_device(monkeypatch):
    """A recipe's mesh spans all devices, and compiling for one is faster."""
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda backend=None: devices)


@pytest.fixture
def release_copy(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")


def read_expected(name):
    return json.loads((EXPECTED_DIRECTORY / f"{name}.json").read_text())


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def resume_run(run_directory, *overrides):
    """Run the stored recipe. Return the metrics and the names of the stages that were executed."""
    events_path = run_directory / "events.jsonl"
    old_events = read_jsonl(events_path)
    metrics = jaxmem.run_recipe(jaxmem.load_recipe(run_directory / "config.toml", overrides), run_directory)
    new_events = [event for event in read_jsonl(events_path) if event not in old_events]
    return metrics, [event["stage"] for event in new_events if event.get("finished")]


def assert_rebuilt_search_matches(run_directory):
    """Default scores are not compared: the release fitted its fusion weights on truncated dev queries."""
    assert_search_matches(run_directory, "retrieval", modes=["generated"])
    tensors = load_file(run_directory / "index.safetensors")
    for name, expected in load_file(RELEASE_DIRECTORY / "retrieval" / "index.safetensors").items():
        np.testing.assert_allclose(tensors[name], expected, atol=1e-3, err_msg=name)


def assert_search_matches(directory, run_name, modes=("default", "generated")):
    with jaxmem.Memory.open(directory) as memory:
        for mode in modes:
            expected = read_expected(run_name)["search"][mode]
            results = memory.search(list(expected), top=9, mode=mode)
            for hits, expected_hits in zip(results, expected.values(), strict=True):
                assert [(hit.sid, hit.text, hit.sources, hit.score) for hit in hits] == [
                    (hit["sid"], hit["text"], hit["sources"], pytest.approx(hit["score"], abs=5e-3))
                    for hit in expected_hits
                ]


@pytest.fixture
def assert_bank_matches(command, tmp_path):
    """Compare entries, sources, history and journal with the release's `bank export`."""

    def assert_bank_matches(bank_path, name):
        assert command("bank", "check", bank_path)[0] == 0
        assert command("bank", "export", bank_path, "--out", tmp_path / "dump.jsonl")[0] == 0
        assert read_jsonl(tmp_path / "dump.jsonl") == read_jsonl(EXPECTED_DIRECTORY / f"{name}.jsonl")

    return assert_bank_matches


@pytest.mark.parametrize("run_name", ["retrieval", "genmem"])
def test_finished_run_repeats_no_stage(release_copy, run_name, assert_bank_matches):
    run_directory = release_copy / run_name
    expected_metrics = json.loads((run_directory / "metrics.json").read_text())
    metrics, executed_stages = resume_run(run_directory)
    assert executed_stages == []
    assert metrics == expected_metrics
    assert_bank_matches(run_directory, f"{run_name}_bank")


@pytest.mark.parametrize(
    ("run_name", "table", "text", "key"),
    [
        ("retrieval", "experiences.jsonl", "rm", "data.experiences"),
        ("retrieval", "train.jsonl", "df", "data.train"),
        ("genmem", "genmem_runs.jsonl", "restart", "data.runs"),
        ("genmem", "genmem_stream.jsonl", "Fix Kk", "data.stream"),
        ("task", "plugins.py", "restart", "task.reward"),
    ],
)
def test_changed_input_is_detected(release_copy, run_name, table, text, key):
    path = release_copy / "inputs" / table
    path.write_text(path.read_text().replace(text, text.upper()))
    with pytest.raises(jaxmem.InputError, match=f"{key}.* changed"):
        resume_run(release_copy / run_name)


@pytest.mark.parametrize("run_name", ["retrieval", "genmem"])
def test_run_and_export_return_recorded_hits(release_copy, run_name, tmp_path):
    assert_search_matches(release_copy / run_name, run_name)
    jaxmem.export_run(release_copy / run_name, tmp_path / "export")
    assert_search_matches(tmp_path / "export", run_name)


def test_retrieval_run_resumes_from_checkpoint_and_keeps_bank_edits(release_copy, assert_bank_matches):
    run_directory = release_copy / "retrieval"
    shutil.rmtree(run_directory / "hf")
    assert resume_run(run_directory)[1] == ["export", "index", "evaluate"]
    assert_rebuilt_search_matches(run_directory)
    assert_bank_matches(run_directory, "retrieval_bank")


def test_interrupted_grpo_resumes_to_uninterrupted_result(release_copy, tmp_path):
    run_directory = release_copy / "task"
    stored_events = read_jsonl(run_directory / "events.jsonl")
    with pytest.raises(jaxmem.InputError, match="not a finished run"):
        jaxmem.export_run(run_directory, tmp_path / "export")

    assert resume_run(run_directory)[1] == ["grpo", "export"]
    events = read_jsonl(run_directory / "events.jsonl")
    steps = [event for event in events if event["stage"] == "grpo" and "step" in event]
    assert [step["step"] for step in steps if step not in stored_events] == [4, 5]
    for step, expected in zip(steps, read_expected("task")["steps"], strict=True):
        assert {key: step[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)

    jaxmem.export_run(run_directory, tmp_path / "export")
    weights = load_file(tmp_path / "export" / "model.safetensors")
    expected_weights = load_file(EXPECTED_DIRECTORY / "task_weights.safetensors")
    assert weights.keys() == expected_weights.keys()
    for name, expected in expected_weights.items():
        # One step changes a weight by up to 5e-3.
        np.testing.assert_allclose(weights[name], expected, atol=2e-4, rtol=0, err_msg=name)


def test_genmem_run_resumes_from_checkpoints_and_repeats_no_episode(release_copy, assert_bank_matches):
    run_directory = release_copy / "genmem"
    shutil.rmtree(run_directory / "hf")
    stages = [name for name in jaxmem.load_recipe(run_directory / "config.toml").stages if name != "evaluate"]
    assert resume_run(run_directory, f"stages={json.dumps(stages)}")[1] == ["export"]
    assert_search_matches(run_directory, "genmem")
    jaxmem.evolve_run(run_directory)  # The journal identifies the stream by the hash of its rows.
    assert_bank_matches(run_directory, "genmem_bank")


@pytest.mark.slow
def test_genmem_run_evolves_on_new_stream(release_copy, assert_bank_matches):
    run_directory = release_copy / "genmem"
    jaxmem.evolve_run(run_directory, release_copy / "inputs" / "genmem_later.jsonl")
    assert_bank_matches(run_directory, "genmem_bank_after_evolve")


def test_genmem_export_keeps_journal(release_copy, tmp_path, assert_bank_matches):
    jaxmem.export_run(release_copy / "genmem", tmp_path / "export", history=True)
    assert_bank_matches(tmp_path / "export", "genmem_bank")
    with jaxmem.Bank.open(tmp_path / "export" / "bank.sqlite") as bank:
        journal, sid = Journal(bank), bank.find("log").sid
        assert [revision.text for revision in bank.history(sid)] == [
            "Read the log.",
            "Delete the log.",
            "Read the log.",
        ]
        assert (journal.outcomes(sid)[1].successes, journal.outcomes(sid)[2].failures) == (3, 3)
        assert [(revert.version, revert.restored) for revert in journal.reverts()] == [(3, 1)]


def test_bank_migrated_to_version_2_opens_and_accepts_writes(release_copy, assert_bank_matches):
    assert_bank_matches(release_copy / "bank_migrated.sqlite", "bank_migrated")
    with jaxmem.Bank.open(release_copy / "bank_migrated.sqlite") as bank:
        assert bank.put((1, 2), "Later.", expected_version=3).version == 4


def test_version_1_bank_is_rejected_and_its_export_imports(release_copy, command, assert_bank_matches):
    path = release_copy / "bank_version_1.sqlite"
    status, _, error = command("bank", "put", path, "<SID_L1_1><SID_L2_2>", "Later.")
    assert status == 2
    assert f"{path} has bank format 1" in error and "`jaxmem bank export` of jaxmem commit d0359d7" in error
    assert path.read_bytes() == (RELEASE_DIRECTORY / path.name).read_bytes()

    converted_path = release_copy / "converted.sqlite"
    assert command("bank", "import", EXPECTED_DIRECTORY / "bank_version_1.jsonl", "--out", converted_path)[0] == 0
    assert_bank_matches(converted_path, "bank_version_1")


def test_run_with_rerank_weight_is_rejected_until_upgraded(release_copy, tmp_path):
    run_directory = release_copy / "retrieval"
    manifest = json.loads((run_directory / "stages.json").read_text())
    del manifest["stages"]["index"]
    manifest["stages"]["evaluate"]["results"]["rerank_weight"] = 30.0
    (run_directory / "stages.json").write_text(json.dumps(manifest))
    for name in ("index.safetensors", "fusion.json"):
        (run_directory / name).unlink()

    message = r"retrieval/stages\.json has a rerank_weight.*`jaxmem run RUN/config\.toml --out RUN`"
    with pytest.raises(jaxmem.InputError, match=message):
        jaxmem.Memory.open(run_directory)
    with pytest.raises(jaxmem.InputError, match=message):
        jaxmem.export_run(run_directory, tmp_path / "export")
    assert resume_run(run_directory)[1] == ["index", "evaluate"]
    assert_rebuilt_search_matches(run_directory)
