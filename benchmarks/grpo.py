"""A complete GRPO step against TRL's GRPOTrainer: sampling, rewards, reference pass, backward pass and AdamW.

The baseline is the fastest of `trl_baseline.CONFIGS`. Each trainer's time is its fastest step after the first.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import models, trl_baseline
from benchmarks.arithmetic import estimate_sampling, estimate_training
from benchmarks.common import Options, Result, Timing, compare_timings
from benchmarks.workloads import Workload
from jaxmem.hf.configs import read_decoder_config

PRIMARY_WORKLOAD = models.WORKLOADS[0]
JAXMEM_TRAIN_CONFIG = {
    "cpu": {"row_length": 1024, "microbatch_rows": 1, "remat": False},
    "cuda": {"row_length": 2048, "microbatch_rows": 4, "remat": False},
}[models.DEVICE]


def run_benchmarks(options: Options) -> Iterator[Result]:
    with models.open_base_model(options) as model_directory:
        for workload in models.WORKLOADS:
            yield from _run_case(model_directory, workload, options)


def _run_case(model_directory: Path, workload: Workload, options: Options) -> Iterator[Result]:
    # On a CPU the other workloads take minutes, so they run one step fewer and only the patched baselines,
    # which compute the same results as the unpatched ones with less work.
    is_shortened = models.DEVICE == "cpu" and workload != PRIMARY_WORKLOAD
    measure_trainer = partial(_measure_in_subprocess, model_directory, workload, options.lora, 2 if is_shortened else 3)
    jaxmem_timing = measure_trainer("grpo_steps", JAXMEM_TRAIN_CONFIG)
    trl_configs = trl_baseline.CONFIGS[: 1 if options.brief else None]
    if options.compute_dtypes == ("float32",):
        trl_configs = (replace(trl_configs[0], precision="float32"),)
    baseline_timings = {
        f"TRL ({trl_config.display_name})": measure_trainer("trl_baseline", asdict(trl_config))
        for trl_config in trl_configs
        if trl_config.supports_workload(workload) and (trl_config.patched or not is_shortened)
    }
    config = read_decoder_config(model_directory)
    context_length = workload.prompt_tokens + workload.completion_tokens / 2
    token_count = workload.prompts * workload.prompt_tokens + workload.episode_count * workload.completion_tokens
    shape = workload.prompts, workload.group, workload.prompt_tokens, workload.turns * workload.reply_tokens
    # In forward-pass equivalents: one for the reference, plus three for training (two with adapters).
    training_phases = estimate_training(
        config, 3 if options.lora else 4, not options.lora, token_count, context_length, workload.trained_tokens
    )
    yield compare_timings(
        "grpo",
        workload.display_name,
        {options.compute_dtypes[-1]: jaxmem_timing},
        baseline_timings,
        lambda dtype: [*estimate_sampling(config, dtype, *shape), *training_phases],
        last_step=jaxmem_timing.value,
    )


def _measure_in_subprocess(
    model_directory: Path,
    workload: Workload,
    lora_rank: int,
    steps: int,
    module_name: str,
    trainer_config: dict[str, Any],
) -> Timing:
    spec = {
        "model": str(model_directory),
        "workload": asdict(workload),
        "steps": steps,
        "settings": trainer_config,
        "lora": lora_rank,
    }
    command = [sys.executable, "-m", f"benchmarks.{module_name}", json.dumps(spec)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    assert result["trained_tokens"] == [workload.trained_tokens] * steps, (
        f"{module_name} trained {result['trained_tokens']} tokens"
    )
    return Timing(min(result["seconds"][1:]), result["seconds"][0], result["peak_bytes"], result.get("last_step"))
