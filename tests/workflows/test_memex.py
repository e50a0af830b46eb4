"""Memex's recipes at toy size."""

import json
import shutil
from contextlib import contextmanager

import pytest
import transformers
from tokenizers import Tokenizer

import jaxmem
from jaxmem.hf import scratch
from jaxmem.runs.directory import RunDirectory
from jaxmem.workflows.shared.demonstrations import read_demonstrations
from tests import multi_host, toy
from tests.shape_limits import limit_shapes

VOCABULARY_SIZE = 1024
TOY_OVERRIDES = """
model.dtype="float32" teacher.episodes=8 sft.epochs=1 grpo.steps=1 grpo.prompts=1 grpo.group=2 rollout.lanes=2
rollout.max_tokens=3 data.limits.dev=1 data.limits.test=1
"""
VAULT_OVERRIDES = [
    *TOY_OVERRIDES.split(),
    *[
        "scratch.layers=1",
        "scratch.width=32",
        "suite.horizon=8",
        "rollout.max_turns=12",
        "memex.threshold=40",
    ],
    *("data.limits.train=32", "train.microbatch_rows=1"),
]
TEACHER_SOURCE = """
def generate_reply(request):
    last_message = request.messages[-1]
    if len(request.messages) == 2:
        return "look"
    if last_message["content"].startswith("Summary"):
        return [{"name": "ReadExperience", "arguments": {"db_index": "room"}}]
    room = {"db_index": "room", "start_anchor": "You are", "mid_anchor": "see", "end_anchor": "_bar_"}
    return [{"name": "CompressExperience", "arguments": {"summary": "I looked.", "db_blocks": [room]}}]
"""


@contextmanager
def share_programs():
    """Pad all vocabularies to one size, so that a model and its baseline share compiled programs."""
    train_tokenizer = scratch._train_tokenizer

    def train_padded_tokenizer(*arguments):
        spec = json.loads(train_tokenizer(*arguments).to_str())
        vocabulary = spec["model"]["vocab"]
        vocabulary |= {f"unused{index}": index for index in range(len(vocabulary), VOCABULARY_SIZE)}
        return Tokenizer.from_str(json.dumps(spec))

    with limit_shapes(device_count=2, min_length=512), pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "_train_tokenizer", train_padded_tokenizer)
        # There are only 32 training problems.
        patch.setattr("jaxmem.workflows.task.scratch.EPISODES_PER_ROUND", (16, 32, 32))
        yield


@pytest.fixture(scope="module", autouse=True)
def use_few_shapes():
    with share_programs():
        yield


def run_vault(out, *overrides, **options):
    return jaxmem.run_recipe(jaxmem.load_recipe("vault", [*VAULT_OVERRIDES, *overrides]), out, **options)


def run_vault_on_host(out):
    with share_programs():
        run_vault(out)


@pytest.fixture(scope="module")
def vault_run(tmp_path_factory):
    run_vault(out := tmp_path_factory.mktemp("vault"))
    return out


def test_baseline_is_separate_run_and_appears_in_comparison(vault_run):
    metrics, baseline_metrics = (
        json.loads((run / "metrics.json").read_text()) for run in (vault_run, vault_run / "baselines/summary_only")
    )
    memex = metrics["memex"]
    assert list(memex["success"]) == ["warm_start", "trained", "summary_only"]
    assert memex["peak_context"]["summary_only"] == baseline_metrics["memex"]["peak_context"]["trained"]
    assert {"trained", "full_history"} < memex["peak_context"].keys() and memex["grpo_gain"]["count"] == 1
    assert "Context over held-out episodes" in (vault_run / "report.html").read_text()
    recipe, baseline_recipe = (
        jaxmem.load_recipe(run / "config.toml") for run in (vault_run, vault_run / "baselines/summary_only")
    )
    assert baseline_recipe.memex.mode == "summary_only"
    assert baseline_recipe.model_copy(update={"memex": recipe.memex}) == recipe
    assert recipe.task_grpo.channels == {"shaped": 1}


def test_full_history_estimate_matches_full_history_run(vault_run, tmp_path):
    overrides = ["memex.mode=full_history", "memex.baselines=[]", 'stages=["scratch", "demonstrate"]']
    expected_length = run_vault(tmp_path, *overrides)["demonstrate"]["length/context"]
    teacher_metrics = json.loads((vault_run / "metrics.json").read_text())["demonstrate"]
    assert teacher_metrics["measures/full_history"] == pytest.approx(expected_length, rel=0.1)
    assert teacher_metrics["measures/peak_context"] == pytest.approx(teacher_metrics["length/context"], abs=2)


def test_failed_baseline_is_named_and_keeps_other_results(vault_run, tmp_path):
    run = shutil.copytree(vault_run, tmp_path / "run")
    (run / "metrics.json").unlink()
    (run / "baselines" / "bm25").mkdir()
    (run / "baselines" / "bm25" / "notes.txt").write_text("mine")
    with pytest.raises(jaxmem.InputError, match=r"memex\.baselines, bm25: .* is neither a run"):
        run_vault(run, 'memex.baselines=["summary_only", "bm25"]')
    assert "summary_only" in json.loads((run / "metrics.json").read_text())["memex"]["success"]


def test_memex_mode_override_enables_memex_on_stored_recipe(toy_directory, tmp_path):
    overrides = [f"model.source={toy_directory}", "teacher.episodes=8", 'stages=["demonstrate"]']
    plain_metrics = jaxmem.run_recipe(jaxmem.load_recipe("directory", overrides), tmp_path / "plain")["demonstrate"]
    recipe = jaxmem.load_recipe(tmp_path / "plain" / "config.toml", ["memex.mode=indexed"])
    teacher_metrics = jaxmem.run_recipe(recipe, tmp_path / "memex")["demonstrate"]
    assert "reward/shaped" not in plain_metrics and not teacher_metrics["failed"]
    assert teacher_metrics["reward/shaped"] == teacher_metrics["measures/score"] == plain_metrics["reward/correct"] > 0


def test_resume_skips_stages_and_rejects_changed_threshold(vault_run, capfd):
    expected = json.loads((vault_run / "metrics.json").read_text())
    assert run_vault(vault_run) == expected and capfd.readouterr().err.count("already done") == 12
    with pytest.raises(jaxmem.InputError, match=r"memex\.threshold has changed"):
        run_vault(vault_run, "memex.threshold=50")


def test_scratch_tokenizer_merges_prompt_phrases_but_not_generated_text(vault_run):
    tokenizer, hf_tokenizer = (
        jaxmem.load_tokenizer(vault_run),
        transformers.AutoTokenizer.from_pretrained(vault_run / "hf"),
    )
    segments = [s for episode in read_demonstrations(vault_run / "demonstrations") for s in episode.segments]
    for segment in segments:
        text = tokenizer.decode_escaped(segment.tokens.tolist())
        assert hf_tokenizer.encode(text) == segment.tokens.tolist()
        assert "CompressExperience" in tokenizer.decode_escaped(segment.tokens[:3].tolist())
    generated_tokens = {tokenizer.decode_escaped([token]) for s in segments for token in s.tokens[s.loss_mask]}
    assert max(generated_tokens, key=len) == "CompressExperience"
    unseen_text = "Zürich\t東京 [Context Status"
    assert tokenizer.decode_escaped(tokenizer.encode([unseen_text])[0]) == unseen_text


def test_horizon_sweep_uses_trained_models(vault_run, command, tmp_path):
    status, stdout, _ = command("horizons", vault_run, "--out", tmp_path, "--steps", "8, 12", "--episodes", 1)
    modes = json.loads((tmp_path / "horizons.json").read_text())["modes"]
    assert status == 0 and "Summary only" in stdout and list(modes) == ["indexed", "summary_only"]
    status, _, stderr = command("horizons", vault_run, "--out", tmp_path, "--modes", "bm25")
    assert status == 2 and "only indexed, summary_only" in stderr


@pytest.mark.slow
def test_paper_recipe_trains_int4_moe_on_hardened_alfworld(public_data, tmp_path):
    pytest.importorskip("alfworld")
    (tmp_path / "teacher.py").write_text(TEACHER_SOURCE)
    settings = {
        "model.source": toy.save_qwen(tmp_path / "model", public_data, "Qwen3-0.6B", experts=True),
        "quantise.group": 8,
        "data.train": public_data / "alfworld" / "sample",
        "data.dev_share": 0.1,
        "teacher.script": f"{tmp_path}/teacher.py:generate_reply",
        "teacher.episodes": 2,
        "suite.workers": 1,
        "sft.min_reward": 0,
        "rollout.max_turns": 3,
        "train.row_length": 1024,
    }
    recipe = jaxmem.load_recipe(
        "memex-qwen3-30b-a3b", [*TOY_OVERRIDES.split(), *(f"{k}={v}" for k, v in settings.items())]
    )
    metrics = jaxmem.run_recipe(recipe, tmp_path / "run")
    teacher_metrics = metrics["demonstrate"]
    assert (teacher_metrics["measures/reads_per_step"], teacher_metrics["measures/refused_calls"]) == (1, 0)
    assert [len(e.segments) for e in read_demonstrations(tmp_path / "run" / "demonstrations")] == [2, 2]
    (step,) = (e for e in RunDirectory(tmp_path / "run").logger.read_events() if e["stage"] == "grpo" and "step" in e)
    assert step["ratio_error"] < 1e-3 and not step["unscored"] and "reward/shaped" in step
    assert list(metrics["memex"]["success"]) == ["base", "warm_start", "trained"]


@pytest.mark.slow
def test_vault_and_baseline_on_two_hosts_match_single_host(vault_run, tmp_path):
    assert [result.status for result in multi_host.run_hosts(2, run_vault_on_host, tmp_path)] == [0, 0]
    actual, expected = (json.loads((run / "metrics.json").read_text())["memex"] for run in (tmp_path, vault_run))
    assert actual == expected
