"""Exporting, uploading and serving a finished retrieval run, and `jaxmem run --check`."""

import asyncio
import json
import os
import shutil
import sys

import numpy as np
import pytest
import yaml
from mcp import Client, StdioServerParameters

import jaxmem
from jaxmem.hf import export
from jaxmem.memory.journal import Journal, Played
from jaxmem.serve.backend import MemoryBackend, RecallRequest
from jaxmem.serve.service import MemoryService
from tests import adversarial_texts, hub, snippets
from tests.shape_limits import limit_shapes

QUERY = "the replica is behind"
TEACHER_SOURCE = "def teach(request):\n    return 'Seen: ' + request.messages[0]['content'].split('> ')[1][:4]\n"


@pytest.fixture(scope="module")
def run_and_export(finished, tmp_path_factory):
    """A run whose bank history contains a secret, and its export."""
    run = shutil.copytree(finished, tmp_path_factory.mktemp("used") / "run")
    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        first, second, *_ = bank.entries()
        Journal(bank).record(Played("s", 0, "t", "q", "SECRET", "", (), None, None), (first.codes, "SECRET"))
        bank.put(first.sid, " ".join(adversarial_texts.TEXTS)), bank.put(second.sid, "")
    jaxmem.export_run(run, run.parent / "memory")
    return run, run.parent / "memory"


def search_memory(path, **options):
    with jaxmem.Memory.open(path) as memory:
        return memory.search([QUERY], **options)[0]


@pytest.mark.parametrize("mode", ["default", "generated"])
def test_moved_export_matches_run_search(run_and_export, tmp_path, mode):
    run_directory, export_directory = run_and_export
    if mode == "default":  # Without history, the index is refitted to remove the replaced texts.
        jaxmem.export_run(run_directory, export_directory := tmp_path / "export", history=True)
    moved_directory = shutil.copytree(export_directory, tmp_path / "moved")
    expected, hits = (search_memory(path, top=9, mode=mode) for path in (run_directory, moved_directory))
    assert len(hits) == 8 and [(hit.sid, hit.text, hit.sources) for hit in hits] == [
        (hit.sid, hit.text, hit.sources) for hit in expected
    ]
    np.testing.assert_allclose([hit.score for hit in hits], [hit.score for hit in expected], atol=1e-5)


def test_export_omits_history_and_local_paths_by_default(run_and_export, recipe, tmp_path):
    files = [path.read_bytes() for path in run_and_export[1].rglob("*") if path.is_file()]
    assert not any(secret in file for file in files for secret in (b"SECRET", bytes(recipe.parents[1])))
    jaxmem.export_run(run_and_export[0], tmp_path / "with_history", history=True)
    assert (tmp_path / "with_history" / "bank.sqlite").read_bytes().count(b"SECRET") == 2


def test_model_card_has_metrics_and_runnable_snippets(run_and_export):
    card = run_and_export[1] / "README.md"
    assert yaml.safe_load(card.read_text().split("---")[1])["library_name"] == "transformers"
    hit_rates = json.loads((run_and_export[0] / "metrics.json").read_text())["evaluate"]["test"]["methods"]["generated"]
    assert "| jaxmem, generated | {:.3f} | {:.3f} | {:.3f} |".format(*hit_rates.values()) in card.read_text()
    assert "written to since they were measured" in card.read_text()

    namespace, expected = (
        snippets.run_snippet(card, directory=run_and_export[1]),
        search_memory(run_and_export[0], beams=5, mode="generated"),
    )
    assert "jaxmem" not in namespace
    assert [(sid, text) for sid, _, text in namespace["hits"]] == [(hit.sid, hit.text) for hit in expected]
    np.testing.assert_allclose([hit[1] for hit in namespace["hits"]], [hit.score for hit in expected], atol=1e-4)
    assert len(snippets.run_snippet(card, 1, directory=run_and_export[1])["hits"]) == 5
    loaded = snippets.run_snippet(
        snippets.DOCS / "guides/export.md", replacements=[("my-retriever", str(run_and_export[1]))]
    )
    assert len(loaded["tokenizer"]) <= loaded["model"].config.vocab_size


def test_export_failing_verification_is_discarded(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "merge_lora_weight", lambda model, key, layer: model.params["layers"][key][0])
    with pytest.raises(RuntimeError, match="different logits"):
        jaxmem.export_run(finished, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_push_is_complete_and_private_by_default(run_and_export, command, monkeypatch, tmp_path):
    command_arguments, export_directory = ["export", run_and_export[0], "--push", hub.REPO, "--out"], tmp_path / "out"
    with hub.serve_hub(monkeypatch) as mock:
        mock.files = {"model-00001-of-00002.safetensors": b"of an earlier export"}
        status, stdout, error = command(*command_arguments, export_directory)
        assert status == 0 and f"{mock.url}/{hub.REPO}" in stdout and mock.private, error
        assert mock.files == {
            str(path.relative_to(export_directory)): path.read_bytes()
            for path in export_directory.rglob("*")
            if path.is_file()
        }

        expected_names = set(mock.files)
        for name in (".env", "secrets.json", "model-old.safetensors", "embedder/keys.txt", "old/bank.sqlite"):
            (export_directory / name).parent.mkdir(exist_ok=True)
            (export_directory / name).write_text("private")
        jaxmem.push_export(export_directory, hub.REPO)
        assert set(mock.files) == expected_names

        with jaxmem.Bank.open(export_directory / "bank.sqlite") as bank:
            bank.put(next(bank.entries()).sid, "")
        with pytest.raises(jaxmem.InputError, match="used since it was exported"):
            jaxmem.push_export(export_directory, hub.REPO)

        mock.private = False
        assert "add --public" in command(*command_arguments, tmp_path / "other")[2]
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
        status, _, error = command(*command_arguments, tmp_path / "other", "--public")
        assert status == 2 and "cannot push" in error and not (tmp_path / "other").exists()


@limit_shapes(device_count=1, min_length=48)  # Prompts still span two length buckets.
def test_warm_recall_is_batch_invariant_without_recompiling(run, compiled):
    backend = MemoryBackend.open(run)
    backend.warm_up()
    compiled.clear()
    requests = [
        RecallRequest("lag " * word_count, 1 + word_count % 3, ["default", "generated"][word_count % 2])
        for word_count in range(1, 40, 3)
    ]
    backend.bank.put(next(backend.bank.entries()).sid, "word " * 100)
    for request, batched_result in zip(requests, backend.retrieval_backend.recall_batch(requests), strict=True):
        (single_result,) = backend.retrieval_backend.recall_batch([request])
        assert (
            batched_result.source_entries == single_result.source_entries
            and len(batched_result.source_entries) == request.top_k
        )
    assert compiled == []


def test_episode_recorded_without_evolver_blocks_rebuild(run, recipe):
    response = asyncio.run(MemoryService(MemoryBackend.open(run)).record(QUERY, "> wait"))
    assert (response.episode, response.operation) == (1, "none") and "no evolver" in response.reason
    with pytest.raises(jaxmem.InputError, match="rebuilding it would lose"):
        jaxmem.run_recipe(jaxmem.load_recipe(recipe, ["seed=1"]), run, redo=True)


def test_stdio_mcp_server_records_with_teacher(run_and_export, tmp_path):
    (tmp_path / "teacher.py").write_text(TEACHER_SOURCE)
    export_copy = shutil.copytree(run_and_export[1], tmp_path / "copy")
    command_arguments = [
        "-m",
        "jaxmem",
        "serve",
        str(export_copy),
        "--mcp",
        "--set",
        f"teacher.script={tmp_path}/teacher.py:teach",
    ]

    async def run_scenario():
        async with Client(
            StdioServerParameters(command=sys.executable, args=command_arguments, env=dict(os.environ))
        ) as client:

            async def call_tool(tool, **arguments):
                return (await client.call_tool(tool, {"query": "tune violin"} | arguments)).structured_content

            before = await call_tool("recall", mode="generated")
            recorded = await call_tool("record", trajectory="> wait", reads=before["reads"])
            return recorded, await call_tool("recall", top=9)

    recorded, after = asyncio.run(run_scenario())
    # No entry is relevant to the query.
    assert (recorded["operation"], recorded["entry"]["text"]) == ("insert", "Seen: wait")
    assert recorded["entry"]["sid"] in [hit["sid"] for hit in after["hits"]]


def test_check_validates_and_estimates_without_writing(recipe, run, command, tmp_path):
    status, stdout, _ = command("run", recipe, "--check", "--out", tmp_path / "new")
    assert status == 0 and "10 experiences" in stdout and not (tmp_path / "new").exists()
    costs = jaxmem.check_recipe(jaxmem.load_recipe(recipe))["stages"]
    assert costs["grpo"]["steps"] == 8 and costs["align"]["flops"] > costs["embed"]["flops"] > 0
    assert jaxmem.check_recipe(jaxmem.load_recipe(recipe), run)["seconds"] == 0

    (tmp_path / "bad.csv").write_text("query,experience_id\nWhy?,nobody\n")
    assert "line 2" in command("run", recipe, "--check", "--set", f"data.train={tmp_path}/bad.csv")[2]
    assert "seed has changed" in command("run", recipe, "--check", "--out", run, "--set", "seed=1")[2]


def test_documented_search_snippets_run(run):
    swaps = [("runs/quickstart", str(run))]
    assert snippets.run_snippet(snippets.DOCS / "guides/search.md", replacements=swaps)["logits"].ndim == 3
    namespace = snippets.run_snippet(snippets.DOCS.parent / "README.md", replacements=swaps)
    snippets.run_snippet(snippets.DOCS / "guides/own-data.md", namespace=namespace)
    bank = namespace["memory"].bank
    assert (bank.get(namespace["hits"][0].sid).text, bank.find("new-id").text) == (
        namespace["hits"][0].text + " Check the disk too.",
        "Its text.",
    )
