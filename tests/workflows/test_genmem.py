"""Runs the paper's recipe through every stage at toy size, then the commands on the finished run."""

import asyncio
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel

import jaxmem
from jaxmem.config import ScratchConfig
from jaxmem.config.recipe import GENMEM_STAGES
from jaxmem.hf.scratch import write_scratch_model
from jaxmem.memory.journal import Journal
from jaxmem.runs.directory import RunDirectory
from jaxmem.serve.backend import MemoryBackend
from jaxmem.serve.service import MemoryService
from jaxmem.workflows.genmem import evolution
from jaxmem.workflows.genmem.roles import RoleLoader
from tests import multi_host, toy
from tests.damage import run_with_all_files_damaged
from tests.genmem import doubles
from tests.shape_limits import limit_shapes

SHAPE_LIMITS = {"device_count": 2, "min_length": 512}
TEACHER_SOURCE = """
def teach(request):
    subject, _, instruction = request.messages[0]["content"].rpartition("\\n\\n")
    if instruction.startswith("Merge"):
        return "Merged."
    place = subject.split("Where is ")[-1][:2]
    return f"For {place}.\\nSearch." if instruction.startswith("Above") else "Search."

def judge(request):
    return f"Score: {request.seed % 11}"
"""
TOY_OVERRIDES = """
model.dtype="float32" model.max_text_tokens=16 codebook.levels=[2,2] codebook.restarts=1 cold_start.attempts=1
rollout.max_tokens=4 rollout.lanes=4 train.row_length=512 teacher.episodes=4
midtrain.min_score=0 practice.problems=4
align.rows=1 midtrain.rows=1 mesh.fsdp=-1 planner.stack.actions=1 planner.lora.rank=2 search.dtype="float32"
retriever.beams=5 retriever.keep=2 evolve.checkpoints=2 export.dtype="float32" data.dev_share=0
midtrain.learning_rate=1e-5 train.remat=false
"""


@pytest.fixture(scope="module", autouse=True)
def use_few_shapes():
    with limit_shapes(**SHAPE_LIMITS):
        yield


def write_questions(path, locations):
    rows = (
        {"question": f"Where is {location}?", "answer": "north", "context": [[location, [f"{location} lies north."]]]}
        for location in locations
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("genmem")
    (directory / "teacher.py").write_text(TEACHER_SOURCE)
    (directory / "general.csv").write_text("prompt,text\nHello,Good day.\n,Plain text.\n")
    skills = "".join(f"{name},Read the first line{mark},skill,Where is Zug?\n" for name, mark in ("a.", "b!"))
    (directory / "skills.csv").write_text(f"id,text,kind,source_tasks\n{skills}")
    tables = {"train": "Aa Bb Cc Dd Ee Ff", "dev": "Gg Hh", "test": "Ii Jj", "stream": "Kk Ll"}
    overrides = {
        f"data.{name}": write_questions(directory / f"{name}.jsonl", names.split()) for name, names in tables.items()
    }
    overrides |= {
        "data.general": directory / "general.csv",
        "data.experiences": directory / "skills.csv",
        "model.source": toy.save_decoder(directory / "model", "qwen2", num_hidden_layers=1),
        "embedder.source": toy.save_encoder(directory / "embedder", "bert"),
        "search.reranker": toy.save_encoder(directory / "reranker", "xlm-roberta", is_cross_encoder=True),
        "teacher.script": f"{directory}/teacher.py:teach",
        "judge.script": f"{directory}/teacher.py:judge",
    }
    for role in ("retriever", "evolver", "planner"):
        overrides |= {f"{role}.grpo.{key}": value for key, value in (("steps", 2), ("prompts", 1), ("group", 4))}
    for role in ("retriever", "evolver"):
        overrides |= {f"{role}.thought_tokens": 8, f"{role}.max_tokens": 16, f"{role}.lora.rank": 2}
    return [*TOY_OVERRIDES.split(), *(f"{key}={value}" for key, value in overrides.items())]


def run_paper_recipe(settings, out, *extra_overrides, **options):
    return jaxmem.run_recipe(jaxmem.load_recipe("genmem-qwen2.5-7b", [*settings, *extra_overrides]), out, **options)


def run_paper_on_host(settings, out):
    with limit_shapes(**SHAPE_LIMITS):
        run_paper_recipe(settings, out)


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    run_paper_recipe(settings, out, 'stages=["cold_start", "embed", "bank"]')
    built = (out / "banks" / "built.sqlite").read_bytes()
    run_paper_recipe(settings, out)
    assert (out / "banks" / "built.sqlite").read_bytes() == built, "training or evaluation changed the bank"
    return out


@pytest.fixture
def scripted_agent(monkeypatch):
    """Replace the roles with test doubles, because a toy model never generates a well-formed write."""

    def create_agent(self, trained_stages=()):
        agent = doubles.create_agent(doubles.ScriptedEvolverPolicy((2, 2)))
        return replace(agent, planner=replace(agent.planner, task=self.context.task_loader.create_row_task([])))

    monkeypatch.setattr(RoleLoader, "create_agent", create_agent)


def test_every_stage_runs(finished):
    metrics = json.loads((finished / "metrics.json").read_text())
    assert list(metrics) == ["data", *(s for s in GENMEM_STAGES[:-1] if s != "scratch"), "genmem"]
    tasks = metrics["align"]["tasks"]
    assert len(tasks) == 6 and tasks["general"]["examples"] == 6
    assert metrics["midtrain"]["episodes"] == {"retriever": 4, "evolver": 4} and metrics["midtrain"]["replayed"]
    assert all(metrics[f"{role}_rl"]["unscored_episodes"] == 0 for role in ("retriever", "evolver", "planner"))
    assert [checkpoint["position"] for checkpoint in metrics["evolve"]["stream"]["checkpoints"]] == [0, 2]
    results = metrics["genmem"]
    assert set(results["success"]) == {
        "no_memory",
        "memory",
        *jaxmem.load_recipe("runbooks").evaluate.ablations,
    }
    expected_interval = {"mean": 0, "low": 0, "high": 0.658, "count": 2}
    assert results["conditions"]["memory"]["rewards"]["success"] == pytest.approx(expected_interval, abs=1e-3)
    assert {"align", "midtrain", "retriever_rl"} < set(results["retrieval"])
    assert "Without planner RL" in (finished / "report.html").read_text()

    with jaxmem.Bank.open(finished / "bank.sqlite") as bank:
        assert bank.find("a") == bank.find("b") and bank.find("a").text == "Merged."
        assert len(bank.get_source_sids()) == 8 and Journal(bank).cursor(metrics["evolve"]["stream"]["name"]) == 2


def test_trained_roles_are_served(run):
    service = MemoryService(MemoryBackend.open(run))
    recalled = asyncio.run(service.recall("Where is Zug?", top=2))
    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        assert [bank.get(hit.sid).text for hit in recalled.hits] == [hit.text for hit in recalled.hits]
        recorded = asyncio.run(service.record("Where is Zug?", "> north", recalled.reads))
        assert len(recalled.hits) == 2 and Journal(bank).episode(recorded.episode).played.stream == "served"
    assert asyncio.run(service.health()).evolver == "trained"


def test_roles_export_separately_with_shared_base(run, command, tmp_path):
    tokens, logits = torch.arange(20)[None], {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert command("export", run, "--role", "base", "--out", tmp_path / "base")[0] == 0
    for role in ("retriever", "evolver"):
        jaxmem.export_run(run, tmp_path / role, role=role)
        jaxmem.export_run(run, tmp_path / f"{role}-adapter", role=role, adapter=True)
        logits[role] = load(tmp_path / role)(tokens).logits.detach()
        adapted = PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / f"{role}-adapter")
        np.testing.assert_allclose(adapted(tokens).logits.detach(), logits[role], atol=1e-5)
    assert (logits["retriever"] - logits["evolver"]).abs().max() > 1e-5
    assert (
        "only for retriever, evolver, planner, base"
        in command("export", run, "--role", "judge", "--out", tmp_path / "x")[2]
    )


def test_eval_and_probe_do_not_modify_bank(run, command, monkeypatch):
    monkeypatch.setattr("jaxmem.workflows.genmem.probe.PROBE_BEAM_WIDTHS", (1, 5))  # Each compiles 3 programs.
    before = (run / "bank.sqlite").read_bytes()
    status, out, _ = command("eval", run, "--ablations", "none", "--probe", "--json")
    results = json.loads(out)
    assert status == 0 and list(results["success"]) == ["no_memory", "memory"]
    assert list(results["probe"]["beams_5"]) == ["prefix_1", "prefix_2", "shuffled", "text", "rewritten"]
    assert (run / "bank.sqlite").read_bytes() == before


@pytest.mark.slow
def test_eval_rejects_damaged_files(run, command):
    arguments = "eval", run, "--ablations", "none", "--json"
    expected = command(*arguments)[1]
    result, rejected_names = run_with_all_files_damaged(run, lambda: command(*arguments))
    assert result == expected
    assert {"cold_start/00000000.jsonl", "codebook.safetensors"} <= set(rejected_names)


def test_overlap_is_rejected(run, settings, command, scripted_agent, tmp_path):
    for location in ("aa", "Zug"):  # Source tasks of the cold start and of data.experiences.
        test = write_questions(tmp_path / "overlapping.jsonl", ["Yy", location])
        status, _, error = command("eval", run, "--test", test)
        assert status == 2 and f"Where is {location}?" in error
    with pytest.raises(jaxmem.InputError, match=r"dev and test are also source tasks of .*skills\.csv"):
        run_paper_recipe(settings, tmp_path / "new", f"data.test={test}")
    assert not (tmp_path / "new").exists()

    stream = write_questions(tmp_path / "stream.jsonl", ["Ii"])
    before = (run / "bank.sqlite").read_bytes()
    assert "Where is Ii?" in command("evolve", run, "--stream", stream)[2]
    assert "no task to evolve on" in command("evolve", run, "--stream", stream, "--set", "data.overlap=drop")[2]
    assert command("evolve", run)[0] == 0 and (run / "bank.sqlite").read_bytes() == before

    stream = write_questions(tmp_path / "stream.jsonl", ["Mm"])
    assert "the probes" in command("evolve", run, "--stream", stream, "--probes", stream)[2]
    assert command("evolve", run, "--stream", stream)[0] == 0
    assert "Where is Mm?" in command("eval", run, "--test", stream)[2]


def test_invalid_comparisons_are_rejected_or_skipped(run, settings, command, scripted_agent, tmp_path):
    assert "--set codebook.levels" in command("eval", run, "--set", "codebook.levels=[3,3]")[2]
    assert "other probes" in command("evolve", run, "--probes", write_questions(tmp_path / "new.jsonl", ["Nn"]))[2]
    corpus = tmp_path / "corpus.csv"
    corpus.write_text("title,text\nAa,Aa lies south.\n")
    with pytest.raises(jaxmem.InputError, match=r"suite\.corpus has changed"):
        run_paper_recipe(settings, run, f"suite.corpus={corpus}")
    with pytest.raises(jaxmem.InputError, match=r"planner\.grpo\.channels\.f2"):
        run_paper_recipe(settings, tmp_path / "new", "planner.grpo.channels.f2=1")

    ablation_overrides = ["evaluate.ablations=['no_memory_rl']"]
    assert "memory_rl" in jaxmem.evaluate_run(run, overrides=ablation_overrides)["effects"]
    jaxmem.evolve_run(run, tmp_path / "new.jsonl")
    assert "memory_rl" not in jaxmem.evaluate_run(run, overrides=ablation_overrides)["effects"]


def test_redo_of_unfinished_evolution_keeps_edits(run, settings):
    run_directory = RunDirectory(run)
    run_directory.update_manifest("evaluate", None)
    run_directory.update_manifest("evolve", {"inputs": run_directory.read_manifest()["evolve"]["inputs"]})
    with jaxmem.Bank.open(run_directory.bank_path) as bank:
        bank.put((0, 0), "mine")
    with pytest.raises(jaxmem.InputError, match="the bank has been written to"):
        run_paper_recipe(settings, run, "evolve.batch=1", redo=True)


def test_evolution_resumes_and_probes_are_read_only(run, settings, scripted_agent, tmp_path, monkeypatch):
    stream = write_questions(tmp_path / "stream.jsonl", [f"S{number}" for number in range(10)])
    options = ["evolve.batch=2", "evolve.checkpoints=3", "evolve.baselines=[]"]
    uninterrupted_run = shutil.copytree(run, tmp_path / "uninterrupted")
    evolve_batch, evaluate_probes = evolution.evolve_batch, evolution._evaluate_probes

    def check_read_only(context, *args):
        before, metrics = context.run_directory.bank_path.read_bytes(), evaluate_probes(context, *args)
        assert context.run_directory.bank_path.read_bytes() == before
        return metrics

    def evolve_then_interrupt(*args):
        evolve_batch(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(evolution, "_evaluate_probes", check_read_only)
    expected = jaxmem.evolve_run(uninterrupted_run, stream, overrides=options)
    monkeypatch.setattr(evolution, "evolve_batch", evolve_then_interrupt)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            jaxmem.evolve_run(run, stream, overrides=options)
    assert jaxmem.evolve_run(run, stream, overrides=options) == expected
    assert [checkpoint["position"] for checkpoint in expected["checkpoints"]] == [0, 5, 10]
    banks = [jaxmem.Bank.open(directory / "bank.sqlite") for directory in (run, uninterrupted_run)]
    assert list(banks[0].entries()) == list(banks[1].entries()) and banks[0].revision == 10

    with pytest.raises(jaxmem.InputError, match="the bank has been written to"):
        run_paper_recipe(settings, run, "planner.grpo.steps=3", redo=True)
    assert (run / "checkpoints" / "planner_rl" / "weights").exists()


def test_runbooks_trains_from_scratch_with_drift(settings, scripted_agent, tmp_path):
    stages = [name for name in GENMEM_STAGES if not name.endswith("_rl")]
    toy_overrides = "scratch.layers=1 scratch.width=32 codebook.levels=[2,2] teacher.episodes=4 align.epochs=1"
    toy_overrides += " evolve.checkpoints=2 evaluate.ablations=[] evaluate.probe=false evolve.baselines=[]"
    limits = [f"data.limits.{split}=4" for split in ("train", "dev", "test", "stream")]
    embedder = next(setting for setting in settings if setting.startswith("embedder.source"))
    recipe = jaxmem.load_recipe("runbooks", [*toy_overrides.split(), *limits, embedder, f"stages={stages}"])
    metrics = jaxmem.run_recipe(recipe, tmp_path)
    assert metrics["midtrain"]["episodes"] == {"retriever": 12, "planner": 12, "evolver": 12}
    assert list(metrics["genmem"]["success"]) == ["no_memory", "memory", "drifted_frozen", "drifted_evolved"]
    before, after = (jaxmem.Bank.open(tmp_path / name) for name in ("banks/before_drift.sqlite", "bank.sqlite"))
    # The evaluated bank contains only the episodes' writes.
    assert (before.revision, after.revision, Journal(after).revisions(), after.get_source_sids()) == (4, 8, 8, {})

    changed = recipe.model_copy(update={"stages": GENMEM_STAGES})
    with pytest.raises(jaxmem.InputError, match="has changed since the export stage"):
        jaxmem.run_recipe(changed, tmp_path)


def test_scratch_model_is_a_standard_checkpoint(tmp_path):
    write_scratch_model(tmp_path / "model", ["Run drain, flush."] * 9, ScratchConfig(layers=2, width=64), 0)
    tokenizer, text = jaxmem.load_tokenizer(tmp_path / "model"), "Run flush,\n ünseen <|end|> 字"
    (tokens,) = tokenizer.encode([text])
    assert tokenizer.hf_tokenizer.decode(tokens) == text and tokenizer.end_of_turn_id not in tokens
    assert len(tokenizer.encode(["Run drain, flush."])[0]) == 5
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")(torch.tensor([tokens])).logits
    np.testing.assert_allclose(jaxmem.load_model(tmp_path / "model").logits([tokens]), expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_planner_sft_and_grpo_with_memex(settings, tmp_path):
    toy_overrides = "scratch.layers=1 scratch.width=32 codebook.levels=[2,2] teacher.episodes=4 align.epochs=1"
    toy_overrides += " planner.grpo.steps=1 planner.grpo.prompts=1 planner.grpo.group=2 practice.problems=2"
    toy_overrides += " practice.rounds=1 rollout.lanes=4 memex.mode=summary_only"
    stages = [name for name in GENMEM_STAGES[:10] if name not in ("retriever_rl", "evolver_rl")]
    limits = [f"data.limits.{split}=4" for split in ("train", "dev", "test", "stream")]
    embedder = next(setting for setting in settings if setting.startswith("embedder.source"))
    overrides = [*toy_overrides.split(), *limits, embedder, f"stages={stages}"]
    with pytest.raises(jaxmem.InputError, match=r"scratch: none of .*rollout\.max_context = 200"):
        jaxmem.run_recipe(jaxmem.load_recipe("runbooks", [*overrides, "rollout.max_context=200"]), tmp_path / "a")
    jaxmem.run_recipe(jaxmem.load_recipe("runbooks", [*overrides, "rollout.max_context=1024"]), tmp_path / "b")
    (step,) = (
        e for e in RunDirectory(tmp_path / "b").logger.read_events() if e["stage"] == "planner_rl" and "step" in e
    )
    assert [key for key in step if key.startswith("reward/")] == ["reward/shaped"] and not step["unscored"]
    assert "[Context Status" in (tmp_path / "b" / "episodes" / "demonstrate" / "planner.txt").read_text()


@pytest.mark.slow
def test_two_hosts_match_single_host(settings, finished, tmp_path):
    processes = multi_host.run_hosts(2, run_paper_on_host, settings, tmp_path)
    assert [process.status for process in processes] == [0, 0]
    two_host_metrics, expected = (json.loads((run / "metrics.json").read_text()) for run in (tmp_path, finished))
    assert two_host_metrics["genmem"] == expected["genmem"] and two_host_metrics["evolve"] == expected["evolve"]
    for bank in ("bank.sqlite", "banks/built.sqlite"):
        with jaxmem.Bank.open(tmp_path / bank) as two_host_bank, jaxmem.Bank.open(finished / bank) as expected_bank:
            assert [(e.sid, e.text) for e in two_host_bank.entries()] == [
                (e.sid, e.text) for e in expected_bank.entries()
            ]
