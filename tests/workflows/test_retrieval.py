"""The retrieval workflow on toy models: results, resumption and detection of changed inputs."""

import json
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import jax
import pytest

import jaxmem
from jaxmem.retrieval.corpus import read_corpus
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.logger import RunLogger
from jaxmem.train import step
from jaxmem.utils.atomic_io import remove_path
from tests import toy

STAGES = ["embed", "bank", "align", "grpo", "export", "index", "evaluate"]


def run_stages(recipe, out, *overrides, redo=False):
    """Run the recipe and return the names of the stages that were executed."""
    start_time = time.time()
    jaxmem.run_recipe(jaxmem.load_recipe(recipe, overrides), out, redo=redo)
    return [e["stage"] for e in RunDirectory(out).logger.read_events() if e.get("finished") and e["time"] >= start_time]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_results(directory):
    events = RunDirectory(directory).logger.read_events()
    return {
        "weights": (directory / "hf" / "model.safetensors").read_bytes(),
        "metrics": json.loads((directory / "metrics.json").read_text()),
        "curves": [(event["stage"], event["step"], event["loss"]) for event in events if "step" in event],
    }


def test_full_run_on_eight_devices(finished):
    names = ["config.toml", "bank.sqlite", "checkpoints", "hf", "metrics.json", "events.jsonl", "report.html"]
    assert all((finished / name).exists() for name in names)
    assert "jax" in tomllib.loads((finished / "config.toml").read_text())["versions"]
    assert {event["devices"] for event in RunDirectory(finished).logger.read_events() if "devices" in event} == {
        "8 x cpu"
    }

    result = read_results(finished)
    metrics, losses = result["metrics"], [loss for stage, _, loss in result["curves"] if stage == "align"]
    assert metrics["data"] == {
        "experiences": 10,
        "train": 81,
        "dev": 9,
        "test": 18,
        "dropped_as_held_out": 1,
    }
    assert metrics["bank"]["entries"] == 9
    assert metrics["align"]["tasks"]["sid_to_experience"] == {"examples": 10, "cut": 10}
    assert sum(losses[-5:]) < 0.75 * sum(losses[:5])
    assert len(metrics["evaluate"]["test"]["methods"]) == 9
    report = (finished / "report.html").read_text()
    assert report.count("<img") == 4
    assert f"{metrics['evaluate']['test']['methods']['tfidf']['hit@1']:.3f}" in report


@pytest.mark.parametrize("mode", ["generated", "default"])
def test_metrics_match_search_results(recipe, finished, mode):
    test_rows = [json.loads(line) for line in (recipe.parent / "test.jsonl").read_text().splitlines()]
    results = jaxmem.Memory.open(finished).search([row["query"] for row in test_rows], top=5, mode=mode)
    ranked_ids = [[source for hit in hits for source in hit.sources] for hits in results]
    reported_metrics = read_results(finished)["metrics"]["evaluate"]["test"]["methods"][mode]
    for k in (1, 5):
        hits = [row["experience_id"] in ids[:k] for row, ids in zip(test_rows, ranked_ids, strict=True)]
        assert reported_metrics[f"hit@{k}"] == sum(hits) / len(test_rows)


@pytest.mark.parametrize("collisions", ["separate", "merge"])
def test_bank_contains_every_experience(recipe, tmp_path, collisions):
    levels = [3, 3] if collisions == "separate" else [2, 2]
    run_stages(
        recipe,
        tmp_path,
        'stages=["embed", "bank"]',
        f"codebook.collisions={collisions}",
        f"codebook.levels={levels}",
    )
    with jaxmem.Bank.open(tmp_path / "bank.sqlite") as bank:
        assert len(bank) == 9 if collisions == "separate" else len(bank) <= 4
        for row in map(json.loads, (recipe.parent / "experiences.jsonl").read_text().splitlines()):
            entry = bank.find(row["id"])
            assert row["text"] in entry.text
            assert (row["id"], row["text"]) in [(source.id, source.text) for source in bank.sources(entry.sid)]


@pytest.mark.slow
def test_resume_after_kill_in_every_stage_matches_uninterrupted_run(recipe, finished, tmp_path):
    run = RunDirectory(tmp_path / "run")
    command = [sys.executable, "-m", "jaxmem", "run", recipe, "--out", run.path]

    def has_reached_step(stage, step):
        return any(event["stage"] == stage and event.get("step", 0) >= step for event in run.logger.read_events())

    kill_conditions = [
        lambda: "embed" in run.read_manifest(),
        lambda: "bank" in run.read_manifest(),
        lambda: has_reached_step("align", 8),  # A checkpoint save starts at this step.
        lambda: has_reached_step("align", 23),
        lambda: has_reached_step("grpo", 6),
        lambda: any(run.path.glob(".hf.partial-*")) or run.hf_directory.exists(),
        lambda: "index" in run.read_manifest(),
        lambda: "evaluate" in run.read_manifest(),
    ]
    for should_kill in kill_conditions:
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not should_kill():
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(word in stdout for word in ("Hit@50", "TF-IDF", "Dense", "generated", "report.html"))
    assert read_results(run.path) == read_results(finished)
    assert not list(run.path.glob(".*partial*"))


def test_moved_run_and_data_rerun_no_stage(recipe, run, tmp_path):
    moved_recipe = shutil.copytree(recipe.parent, tmp_path / "data") / recipe.name
    assert run_stages(moved_recipe, run, "train.checkpoint_every=7", "mesh.tensor=1") == []
    assert run_stages(run / "config.toml", run) == []


@pytest.mark.parametrize(
    ("override", "stage"),
    [
        ("embedder.max_tokens=16", "embed"),
        ("seed=1", "bank"),
        ("align.tasks.query_to_sid=2", "align"),
        ("grpo.steps=3", "grpo"),
        ('stages=["embed", "bank", "align", "export", "evaluate"]', "grpo"),
        ('stages=["embed", "bank"]', "align"),
    ],
)
def test_changed_recipe_is_rejected_without_modifying_run(recipe, run, override, stage):
    original_files = read_files(run)
    with pytest.raises(jaxmem.InputError, match=f"has changed since the {stage} stage"):
        run_stages(recipe, run, override)
    assert read_files(run) == original_files


@pytest.mark.parametrize(("name", "stage"), [("experiences", "embed"), ("train", "align")])
def test_changed_table_is_rejected(recipe, run, tmp_path, name, stage):
    table = shutil.copytree(recipe.parent, tmp_path / "data") / f"{name}.jsonl"
    table.write_text(table.read_text().replace(" the ", " a "))
    with pytest.raises(jaxmem.InputError, match=f"data.{name}.* has changed since the {stage} stage"):
        run_stages(table.with_name(recipe.name), run)


def test_unrecorded_key_counts_as_default(recipe, run):
    manifest = json.loads((run / "stages.json").read_text())
    for entry in manifest["stages"].values():
        entry["inputs"] = {k: v for k, v in entry["inputs"].items() if not k.startswith(("lora.", "grpo.top_"))}
    del manifest["checksums"], manifest["xxh3"]
    (run / "stages.json").write_text(json.dumps(manifest))
    assert run_stages(recipe, run) == []
    with pytest.raises(jaxmem.InputError, match=r"grpo\.top_k has changed"):
        run_stages(recipe, run, "grpo.top_k=2")


@pytest.mark.slow
@pytest.mark.parametrize("omitted_stages", [["grpo"], []], ids=["without_grpo", "with_grpo"])
def test_lora_run_changes_only_target_weights(recipe, toy_directory, tmp_path, omitted_stages):
    """In the default suite, test_task.py and test_genmem.py cover whole runs with LoRA."""
    expected = [stage for stage in STAGES if stage not in omitted_stages]
    stages = f"stages={[stage for stage in expected if stage != 'index']}"
    settings = ["lora.rank=2", 'lora.targets=["v"]', "align.epochs=1", "grpo.steps=2", stages]
    assert run_stages(recipe, tmp_path, *settings) == expected
    base, merged = (
        dict(toy.load_reference_model(f).model.layers.named_parameters()) for f in (toy_directory, tmp_path / "hf")
    )
    assert {name.split(".", 1)[1] for name in base if not base[name].equal(merged[name])} == {"self_attn.v_proj.weight"}
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_redo_reruns_only_affected_stages(recipe, finished, run):
    assert run_stages(recipe, run, "grpo.steps=3", redo=True) == STAGES[3:]
    assert [step for stage, step, _ in read_results(run)["curves"] if stage == "grpo"] == [1, 2, 3]
    assert read_results(run)["weights"] != read_results(finished)["weights"]


def test_evaluate_reruns_after_setting_or_bank_change(recipe, run):
    assert run_stages(recipe, run, "evaluate.tuning_steps=1") == ["evaluate"]
    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        bank.put(bank.find("copy").sid, "")
    assert run_stages(recipe, run, "evaluate.tuning_steps=1") == ["index", "evaluate"]


def test_redo_rejects_edited_bank(recipe, run):
    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        bank.put(bank.find("copy").sid, "What we learned since.")
    original_files = read_files(run)
    with pytest.raises(jaxmem.InputError, match="has been written to"):
        run_stages(recipe, run, "seed=1", redo=True)
    assert read_files(run) == original_files


def test_removing_grpo_stage_discards_its_results(recipe, run):
    stages = 'stages=["embed", "bank", "align", "export", "evaluate"]'
    assert run_stages(recipe, run, stages, redo=True) == STAGES[4:]
    assert "grpo" not in read_results(run)["metrics"]
    assert "GRPO" not in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("deleted_paths", "expected_stages"),
    [
        (["checkpoints", "embeddings.zarr"], []),
        (["hf/model.safetensors", "embeddings.zarr/c"], STAGES[4:]),
        pytest.param(["checkpoints/grpo/weights", "hf"], STAGES[3:], marks=pytest.mark.slow),
        (["bank.sqlite"], ["bank", "index", "evaluate"]),
        pytest.param(["index.safetensors"], ["index", "evaluate"], marks=pytest.mark.slow),
    ],
)
def test_deleted_outputs_are_rebuilt_when_needed(recipe, finished, run, deleted_paths, expected_stages):
    for name in deleted_paths:
        remove_path(run / name)
    assert run_stages(recipe, run) == expected_stages
    assert read_results(run) == read_results(finished)


def test_changed_embedder_config_is_rejected(recipe, run, tmp_path):
    directory = shutil.copytree(recipe.parent, tmp_path / "data")
    (directory / "embedder" / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    with pytest.raises(jaxmem.InputError, match=r"embedder\.source has changed"):
        run_stages(directory / recipe.name, run)


def test_dev_excludes_test_queries(recipe):
    corpus = read_corpus(jaxmem.load_recipe(recipe, [f"data.dev={recipe.parent}/test.jsonl"]))
    assert (corpus.dev, corpus.leaked_count) == ([], 18 + 1)


def test_non_run_or_locked_directory_is_rejected(recipe, run, tmp_path):
    with pytest.raises(jaxmem.InputError, match="neither a run"):
        run_stages(recipe, tmp_path)
    with RunDirectory(run).acquire_lock(), pytest.raises(jaxmem.InputError, match="in use"):
        run_stages(recipe, run)
    (run / "stages.json").unlink()
    with pytest.raises(jaxmem.InputError, match="neither a run"):
        run_stages(recipe, run)


@pytest.mark.slow
def test_full_run_with_qwen_tokenizer(recipe, public_data, tmp_path):
    model = toy.save_qwen(tmp_path / "qwen", public_data, "Qwen3-0.6B")
    overrides = [
        "align.epochs=1",
        "align.fit_head=0",
        "align.normalise=vocabulary",
        "grpo.steps=1",
        "search.reranker=",
    ]
    assert run_stages(recipe, tmp_path / "run", f"model.source={model}", *overrides) == STAGES
    exported = toy.load_reference_model(tmp_path / "run" / "hf")
    assert (exported.config.vocab_size, exported.config.tie_word_embeddings) == (151_936, True)
    assert exported.generation_config.eos_token_id[0] == 151_645


def test_offloading_and_profiling_preserve_results_across_sigterm(recipe, finished, run, monkeypatch):
    write_event, memory_kinds, apply_gradients = RunLogger.write_event, set(), step.apply_gradients

    def write_event_and_terminate(self, stage, **fields):
        write_event(self, stage, **fields)
        if fields.get("step") == 3:
            signal.raise_signal(signal.SIGTERM)

    def record_memory_kinds(optimizer_spec, frozen, state, *arguments):
        memory_kinds.update(leaf.sharding.memory_kind for leaf in jax.tree.leaves(state.optimiser))
        return apply_gradients(optimizer_spec, frozen, state, *arguments)

    remove_path(run / "hf")
    remove_path(run / "checkpoints" / "grpo")
    monkeypatch.setattr(RunLogger, "write_event", write_event_and_terminate)
    monkeypatch.setattr(step, "apply_gradients", record_memory_kinds)
    settings = "train.offload_optimiser=true", "train.profile=[5]"
    with pytest.raises(SystemExit, match="143"):
        run_stages(recipe, run, *settings)
    assert [path.name for path in RunDirectory(run).get_train_state_directory("grpo").iterdir()] == ["3"]
    assert run_stages(recipe, run, *settings) == STAGES[3:]
    assert read_results(run) == read_results(finished) and memory_kinds == {"pinned_host"}
    assert [path.relative_to(run).parts[1:3] for path in run.rglob("*.xplane.pb")] == [("grpo", "000005")]


def test_quantized_rollouts_affect_ratio_but_not_export(recipe, tmp_path):
    overrides = "align.max_steps=1", "grpo.steps=1", 'stages=["embed", "bank", "align", "grpo", "export"]'
    with pytest.raises(jaxmem.InputError, match=r"quantise\.group = 128 does not divide"):
        run_stages(recipe, tmp_path, *overrides, "quantise.bits=4")
    assert not RunDirectory(tmp_path).read_manifest()
    run_stages(recipe, tmp_path, *overrides, "quantise={bits=4, group=32, training=false}")
    (event,) = (e for e in RunDirectory(tmp_path).logger.read_events() if "ratio_error" in e)
    assert event["ratio_error"] > 1e-3
    assert len(toy.load_reference_model(tmp_path / "hf").model.layers[0].mlp.up_proj.weight[0].unique()) == 32


def test_insufficient_disk_space_fails_before_first_stage(recipe, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(jaxmem.InputError, match=r"the export needs .* choose another --out"):
        run_stages(recipe, tmp_path)
    assert not RunDirectory(tmp_path).read_manifest()
