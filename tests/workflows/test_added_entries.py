"""The `retrieval` recipe on toy models, with a bank that changes after training."""

import json
import os
import shutil
import time
import unicodedata

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import jaxmem
from jaxmem.distributed import xla_flags
from jaxmem.runs.directory import RunDirectory
from jaxmem.text import lexical
from tests import toy
from tests.shape_limits import limit_shapes

TOPICS = {
    "disk": "disk volume inode partition",
    "replica": "replica primary failover standby",
    "queue": "queue broker consumer backlog",
    "cache": "cache eviction stale warm",
    "certificate": "certificate handshake expired chain",
    "clock": "clock drift leap timezone",
}
BUILT_TOPICS, ADDED_TOPICS = list(TOPICS)[:4], list(TOPICS)[4:]


@pytest.fixture(scope="module", autouse=True)
def use_few_shapes():
    with limit_shapes(device_count=1, min_length=128):
        yield


def generate_queries(names, seed, count=12):
    rng = np.random.default_rng(seed)
    return [
        {"query": " ".join(rng.choice(TOPICS[name].split(), 5 + seed)), "experience_id": name}
        for name in names
        for _ in range(count)
    ]


def write_tables(directory, names):
    directory.mkdir(exist_ok=True)
    experiences = [{"id": name, "text": f"About {TOPICS[name]}."} for name in names]
    for table, rows in (
        ("experiences", experiences),
        ("train", generate_queries(names, 0)),
        ("test", generate_queries(names, 1, 4)),
    ):
        (directory / f"{table}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"data.{table}={directory / table}.jsonl" for table in ("experiences", "train", "test")]


@pytest.fixture(scope="module")
def run_retrieval(recipe, toy_directory):
    """Return a function that runs the recipe and returns the executed stages and the metrics."""
    model_overrides = [
        f"model.source={toy_directory}",
        f"embedder.source={recipe.parent / 'embedder'}",
        "search.reranker=",
    ]
    size_overrides = ["model.dtype=float32", "model.pool_after=1", "align.max_steps=2", "evaluate.tuning_steps=0"]

    def run_retrieval(out, *settings):
        start_time = time.time()
        metrics = jaxmem.run_recipe(
            jaxmem.load_recipe("retrieval", [*model_overrides, *size_overrides, *settings]), out
        )
        events = RunDirectory(out).logger.read_events()
        return [event["stage"] for event in events if event.get("finished") and event["time"] >= start_time], metrics

    return run_retrieval


@pytest.fixture(scope="module")
def original_run(run_retrieval, tmp_path_factory):
    directory = tmp_path_factory.mktemp("added_entries")
    tables = write_tables(directory, BUILT_TOPICS)
    run_retrieval(directory / "run", *tables)
    return directory / "run", tables


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run[0], tmp_path / "run")


def search_top_sources(memory, names, mode):
    return [hits[0].sources for hits in memory.search([TOPICS[name] for name in names], mode=mode)]


def test_transformers_generate_on_export_emits_sid_and_stops(run):
    with jaxmem.Memory.open(run) as memory:
        (prompt,) = memory.prompts([TOPICS["queue"]])
        generated_ids = toy.load_reference_model(run / "hf").generate(torch.tensor([prompt]), max_new_tokens=9)[
            0, len(prompt) :
        ]
        assert memory.tokenizer.hf_tokenizer.decode(generated_ids) == memory.bank.find("queue").sid + "<|im_end|>"


def test_added_entry_is_searchable_without_compilation(run, compiled, command, tmp_path):
    with jaxmem.Memory.open(run) as memory:
        assert search_top_sources(memory, BUILT_TOPICS[:1], "default") == [["disk"]]
        compiled.clear()
        (tmp_path / "more.csv").write_text(f"id,text\nclock,{TOPICS['clock']}\ntwin,{TOPICS['clock']}\n")
        status, stdout, _ = command("bank", "add", run, tmp_path / "more.csv")
        assert (status, stdout) == (0, f"{memory.bank.find('clock').sid}\tclock,twin\n")
        assert search_top_sources(memory, ["clock"], "default") == [["clock", "twin"]]
        memory.bank.put((60, 3), TOPICS["certificate"])
        assert memory.search([TOPICS["certificate"]])[0][0].sid == "<SID_L1_60><SID_L2_3>"
    assert not {"run_beam_search", "_embed_batch"} & set(compiled)


@pytest.mark.parametrize("experiences", [{"new": "Fine.", "disk": "Again."}, {"new": "Fine.", "blank": " "}, {3: "x"}])
def test_invalid_addition_leaves_bank_unchanged(run, experiences):
    with jaxmem.Memory.open(run) as memory:
        with pytest.raises(jaxmem.InputError, match=repr(list(experiences)[-1])):
            memory.add(experiences)
        assert not memory.bank.edited


def test_added_table_rows_are_trained_without_moving_existing_sids(run_retrieval, original_run, run, tmp_path):
    with jaxmem.Memory.open(run) as memory:
        memory.add({"clock": f"About {TOPICS['clock']}."})
        original_sids = memory.bank.get_source_sids()
    tables = write_tables(tmp_path / "grown", BUILT_TOPICS + ADDED_TOPICS)
    stages, metrics = run_retrieval(run, *tables)
    assert stages == ["teach", "export", "index", "evaluate"]
    assert metrics["evaluate"]["test"]["added"]["methods"]["generated"]["hit@1"] == 1
    assert metrics["evaluate"]["test"]["built"]["methods"]["generated"]["hit@1"] == 1
    with jaxmem.Memory.open(run) as memory:
        assert original_sids.items() < memory.bank.get_source_sids().items()
        memory.bank.put(original_sids["clock"], "Rewritten.")
    assert run_retrieval(run, *tables)[0] == ["index", "evaluate"]

    table = tmp_path / "grown" / "experiences.jsonl"
    table.write_text(table.read_text().replace("leap", "jump"))
    with pytest.raises(jaxmem.InputError, match="'clock' was added with another text"):
        run_retrieval(run, *tables)
    table.write_text(table.read_text().replace("inode", "block"))
    with pytest.raises(jaxmem.InputError, match=r"data\.experiences has changed"):
        run_retrieval(run, *tables)


def test_failed_teach_stage_leaves_search_unchanged(run_retrieval, original_run, run, monkeypatch):
    with jaxmem.Memory.open(run) as memory:
        memory.add({"clock": TOPICS["clock"]})
        expected = memory.search([TOPICS["disk"]])
    monkeypatch.setattr("jaxmem.workflows.retrieval.training.load_weights", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_retrieval(run, *original_run[1])
    assert jaxmem.Memory.open(run).search([TOPICS["disk"]]) == expected


def test_changed_embedder_is_rejected(recipe, run):
    config = run / "config.toml"
    RunDirectory(run).write_text(
        config, config.read_text().replace(str(recipe.parent / "embedder"), str(recipe.parent / "reranker"))
    )
    with pytest.raises(jaxmem.InputError, match="no longer the model"):
        jaxmem.Memory.open(run).search(["disk"])


def test_rewriting_every_text_leaves_generated_results_identical(run):
    with jaxmem.Memory.open(run) as memory:

        def search_topics(mode):
            return [[(hit.sid, hit.score) for hit in hits] for hits in memory.search(list(TOPICS.values()), mode=mode)]

        generated, default = search_topics("generated"), search_topics("default")
        for entry, name in zip(list(memory.bank.entries()), reversed(TOPICS), strict=False):
            memory.bank.put(entry.sid, TOPICS[name])
        assert search_topics("generated") == generated and search_topics("default") != default


def test_min_probability_filters_unrelated_query(run, command):
    outputs = [command("search", run, TOPICS[name], "--min-probability", 0.5)[1] for name in ("disk", "clock")]
    assert "About disk" in outputs[0] and outputs[0].count("<SID_L1") == 1 and "Nothing relevant." in outputs[1]
    assert command("search", run, "x", "--min-probability", 0.5, "--mode", "generated")[0] == 2


def test_run_without_training_queries_searches_by_text(run_retrieval, original_run, tmp_path):
    _, metrics = run_retrieval(tmp_path / "run", *original_run[1], "data.train=")
    methods = metrics["evaluate"]["test"]["methods"]
    assert methods["default"]["hit@1"] == 1 and methods["generated"]["hit@1"] > 0.7
    assert "dense_head" not in methods


def test_sweep_prints_each_codebook(run, command, tmp_path):
    status, stdout, _ = command("sweep", run, "--levels", "2,2", "--weight", 0, "--weight", 1, "--json")
    outputs = list(map(json.loads, stdout.splitlines()))
    assert (status, [(row["levels"], row["weight"], row["rows"]) for row in outputs]) == (
        0,
        [([2, 2], w, 4) for w in (0, 1)],
    )
    assert f"{outputs[0]['leaf_occupancy']:.3f}" in command("sweep", run, "--levels", "2,2", "--weight", 0)[1]
    assert command("sweep", run, "--levels", "2,x")[0] == command("sweep", tmp_path)[0] == 2


def test_default_search_uses_every_part_of_a_long_query(run):
    padding = "zero one two three four five six seven eight nine. " * 20
    with jaxmem.Memory.open(run) as memory:
        for name, template in zip(BUILT_TOPICS, ("{1}{0}", "{1}{0} {1}", "{1}{1}\n{0}\n{1}"), strict=False):
            query = template.format(f"{TOPICS[name]} " * 3, padding)
            assert memory.search([TOPICS[BUILT_TOPICS[3]], query])[1][0].sources == [name]
        with pytest.raises(jaxmem.InputError, match="query 1 has 100,001 characters"):
            memory.search(["x" * 100_001])


@pytest.mark.parametrize("mode", ["default", "generated"])
def test_normalization_form_does_not_change_scores(run, mode):
    with jaxmem.Memory.open(run) as memory:
        composed, decomposed = (
            memory.search([unicodedata.normalize(form, "réplique désynchronisée 서버")], mode=mode)
            for form in ("NFC", "NFD")
        )
    assert composed == decomposed


@pytest.mark.parametrize("restore", [shutil.copyfile, shutil.move])
def test_open_memory_follows_restored_backup(run, tmp_path, restore):
    with jaxmem.Memory.open(run) as memory:
        memory.bank.snapshot(tmp_path / "backup.sqlite")
        first_sid, second_sid = [sid for sid in np.ndindex(memory.bank.space.levels) if sid not in memory.bank][:2]
        memory.bank.put(first_sid, TOPICS["clock"])
        memory.search([TOPICS["clock"]])
        restore(tmp_path / "backup.sqlite", run / "bank.sqlite")
        with jaxmem.Bank.open(run / "bank.sqlite") as bank:
            bank.put(second_sid, TOPICS["certificate"])
            expected = {entry.sid: entry.text for entry in bank.entries()}
        for mode in ("default", "generated"):
            (hits,) = memory.search([TOPICS["certificate"]], top=9, mode=mode)
            assert {hit.sid: hit.text for hit in hits} == expected


@pytest.mark.parametrize("new_text", ["Removed.", ""])
def test_export_has_no_terms_or_vectors_of_replaced_text(run, tmp_path, new_text):
    with jaxmem.Memory.open(run) as memory:
        entry = memory.bank.find(BUILT_TOPICS[1])
        (old_vector,) = memory.embedding_model([entry.text])
        memory.bank.put(entry.sid, new_text)
    jaxmem.export_run(run, tmp_path / "export")

    def count_leaks(directory):
        index, codebook = (load_file(directory / f"{name}.safetensors") for name in ("index", "codebook"))
        (old_phrase,) = lexical.count_bigrams([" ".join(entry.text.split()[:2])]).indices  # No query contains it.
        matrices = [index["dense"], *codebook.values()]
        vector_count = sum((np.abs(matrix - old_vector).max(1) < 1e-4).sum() for matrix in matrices)
        return (index["phrases.indices"] == old_phrase).sum(), vector_count

    assert count_leaks(run) == (1, 2)
    assert count_leaks(tmp_path / "export") == (0, 0)
    names = [name for name in BUILT_TOPICS if new_text or name != BUILT_TOPICS[1]]
    with jaxmem.Memory.open(tmp_path / "export") as memory:
        assert search_top_sources(memory, names, "default") == [[name] for name in names]


def test_export_without_training_tables_indexes_current_texts(run, original_run, tmp_path, capsys):
    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        bank.put(bank.find(BUILT_TOPICS[0]).sid, TOPICS["clock"])
    train_path = original_run[0].parent / "train.jsonl"
    moved_path = train_path.rename(tmp_path / "train.jsonl")
    try:
        jaxmem.export_run(run, tmp_path / "export")
    finally:
        moved_path.rename(train_path)
    assert "without training queries" in capsys.readouterr().err
    with jaxmem.Memory.open(tmp_path / "export") as memory:
        assert search_top_sources(memory, ["clock"], "default") == [[BUILT_TOPICS[0]]]


def test_memory_leaves_accelerator_settings_to_the_command_line(run, command, monkeypatch):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA", "JAX"))}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(xla_flags, "_has_gpu", lambda root: True)
    jaxmem.Memory.open(run).close()
    assert not {"XLA_FLAGS", "XLA_CLIENT_MEM_FRACTION"} & environment.keys()
    assert command("search", run, "disk")[0] == 0
    assert environment["XLA_CLIENT_MEM_FRACTION"] == "0.9"


@pytest.mark.slow
def test_rerun_indexes_other_text_at_same_revision(run_retrieval, original_run, run, tmp_path):
    shutil.copyfile(run / "bank.sqlite", tmp_path / "backup.sqlite")
    for name in ADDED_TOPICS[:2]:
        shutil.copyfile(tmp_path / "backup.sqlite", run / "bank.sqlite")
        with jaxmem.Bank.open(run / "bank.sqlite") as bank:
            bank.put(bank.find(BUILT_TOPICS[0]).sid, TOPICS[name])
        assert run_retrieval(run, *original_run[1])[0] == ["index", "evaluate"]
