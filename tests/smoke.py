"""Smoke tests that `make smoke` runs from the uninstalled checkout, on the oldest supported Python and jax.

They need neither torch nor a download.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

VAULT_OVERRIDES = """
scratch.layers=1 scratch.width=32 suite.horizon=8 memex.threshold=40 memex.baselines=[] teacher.episodes=8
data.limits.train=32 data.limits.dev=1 data.limits.test=1 rollout.max_turns=12 rollout.max_tokens=3
grpo.steps=1 grpo.prompts=1 grpo.group=2 train.microbatch_rows=1 quantise.bits=4 quantise.group=32
model.dtype=float32
"""


def run_jaxmem(working_directory, *arguments):
    environment = {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment |= {
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
        "XDG_CACHE_HOME": str(working_directory / "cache"),
    }
    # Link only the package: a jaxmem.egg-info in the checkout would make it appear installed.
    (working_directory / "jaxmem").symlink_to(Path(__file__).parents[1] / "jaxmem")
    command = [sys.executable, "-m", "jaxmem", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=working_directory, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_recipe_runs_sft_grpo_export_and_evaluation(tmp_path):
    run_jaxmem(
        tmp_path,
        "run",
        "vault",
        "--out",
        tmp_path / "run",
        *(f"--set={override}" for override in VAULT_OVERRIDES.split()),
    )
    events = list(map(json.loads, (tmp_path / "run" / "events.jsonl").read_text().splitlines()))
    losses = [event["loss"] for event in events if event["stage"] == "sft" and "loss" in event]
    (ratio_error,) = (event["ratio_error"] for event in events if "ratio_error" in event)
    assert losses[-1] < losses[0] and ratio_error < 1e-4
    assert (events[-1]["stage"], events[-1]["devices"]) == ("evaluate", "2 x cpu")


def test_doctor_checks_pass(tmp_path):
    checks = list(map(json.loads, run_jaxmem(tmp_path, "doctor", "--json").splitlines()))
    assert [check["passed"] for check in checks] == [True] * 6
