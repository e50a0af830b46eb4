"""Measure jaxmem against its absolute targets for one H100, on random weights created on the device.

    python -m benchmarks.targets [NAME ...]

Each case prints one JSON line. A case runs in its own process, since JAX does not return device memory.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import grpo_steps, synthetic
from benchmarks.common import SID_SPACE, prepare_for_training, time_calls
from benchmarks.workloads import FULL_BATCH, Workload
from jaxmem.capacity.model_configs import KNOWN_MODEL_CONFIGS
from jaxmem.capacity.roofline import compute_mfu
from jaxmem.config import OptimizerConfig, Sampling, TrainConfig
from jaxmem.config.hardware import find_chip_spec
from jaxmem.distributed.sharding import make_mesh
from jaxmem.distributed.xla_flags import apply_platform_flags
from jaxmem.generate.beam_search import run_beam_search
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.models.param_specs import init_random_params
from jaxmem.models.sid_tokens import add_sid_tokens
from jaxmem.sid.trie import Trie
from jaxmem.train.loop import train_model
from jaxmem.train.packing import WeightedSample
from jaxmem.train.sft import SFTTrainer
from jaxmem.types import Segment, Text

SMALL_SHAPE, LARGE_SHAPE = "Qwen3-0.6B", "Qwen2.5-7B"
LARGE_BATCH = Workload("large batch", 32, 8, 512, 512)
LORA_RANK = 16
SFT_LENGTH = 4096

Metrics = dict[str, Any]


class Target(NamedTuple):
    shape: str
    measure_fn: Callable[[Decoder], Metrics]
    metric: str
    goal: float


def create_random_model(shape: str) -> Decoder:
    """Return a bfloat16 decoder of a shape in `KNOWN_MODEL_CONFIGS`, on one device."""
    config, mesh = KNOWN_MODEL_CONFIGS[shape], make_mesh(devices=jax.devices()[:1])
    return Decoder(init_random_params(get_param_specs(config, mesh), mesh, "bfloat16"), config, mesh, "bfloat16")


def measure_decoding(workload: Workload, model: Decoder) -> Metrics:
    """Time whole `Sampler` calls. `step_ms` excludes the time of a call that generates one token."""
    shape = workload.prompts, workload.prompt_tokens
    prompts = np.random.default_rng(0).integers(100, model.config.vocab_size, shape)

    def sample_replies(token_count: int) -> None:
        requests = [Prompt(prompt, [Text(token_count)], seed) for prompt in prompts for seed in range(workload.group)]
        Sampler(model, Sampling(), group=workload.group).sample(requests)

    first_seconds, _ = time_calls(partial(sample_replies, workload.reply_tokens))
    seconds, prefill_seconds = (time_calls(partial(sample_replies, n), 3)[0] for n in (workload.reply_tokens, 1))
    return {
        "step_ms": 1000 * (seconds - prefill_seconds) / (workload.reply_tokens - 1),
        "tokens_per_second": workload.trained_tokens / seconds,
        "prefill_seconds": prefill_seconds,
        "first_seconds": first_seconds,
    }


def measure_beam_search(model: Decoder) -> Metrics:
    """Time 50 beams after a 128-token prompt, among 30,000 SIDs."""
    text_size = model.config.vocab_size - synthetic.UNUSED_EMBEDDING_ROWS
    model, rng = add_sid_tokens(model, SID_SPACE, text_size), np.random.default_rng(0)
    trie = jax.device_put(
        Trie.from_flat_indices(SID_SPACE.levels, rng.choice(SID_SPACE.num_sids, 30_000, replace=False))
    )
    prompt = rng.integers(100, text_size, (1, 128))
    seconds, _ = time_calls(lambda: jax.device_get(run_beam_search(model, trie, prompt, np.array([128]), 50)), 6)
    return {"search_ms": 1000 * seconds}


def measure_sft(row_count: int, lora_rank: int, model: Decoder) -> Metrics:
    """Time SFT steps on full rows. With LoRA, MFU counts no gradients of frozen weights."""
    model, step_metrics = prepare_for_training(model, "bfloat16", lora_rank), []
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (row_count, SFT_LENGTH + 1))
    samples = [WeightedSample(Segment.from_turn(row[:1], row[1:]), 1) for row in tokens.tolist()]
    train_config = TrainConfig(row_length=SFT_LENGTH, microbatch_rows=row_count, remat=False)
    trainer = SFTTrainer(model, samples, OptimizerConfig(), train_config, num_epochs=5, rows_per_step=row_count, seed=0)
    train_model(model, trainer, train_config, on_metrics=lambda _, metrics: step_metrics.append(metrics), donate=True)
    tokens_per_second = row_count * SFT_LENGTH / min(step["seconds"] for step in step_metrics[1:])
    chip = find_chip_spec(jax.devices()[0].device_kind)
    mfu = chip and compute_mfu(model.config, SFT_LENGTH, tokens_per_second, chip, has_adapters=bool(lora_rank))
    return {"tokens_per_second": tokens_per_second, "mfu": mfu, "first_seconds": step_metrics[0]["seconds"]}


def measure_grpo(workload: Workload, model: Decoder) -> Metrics:
    """Time the second of two whole GRPO steps with LoRA."""
    train_config = TrainConfig(row_length=4608, microbatch_rows=1, remat=False)
    with tempfile.TemporaryDirectory() as directory:
        synthetic.save_tokenizer(model.config, Path(directory))
        model = prepare_for_training(model, "bfloat16", LORA_RANK)
        result = grpo_steps.run_steps(model, load_tokenizer(directory), workload, 2, train_config)
    return {"generated_tokens_per_second": workload.trained_tokens / result["seconds"][-1]} | result


TARGETS = {
    "decode-small": Target(SMALL_SHAPE, partial(measure_decoding, FULL_BATCH), "step_ms", 2),
    "decode-large": Target(LARGE_SHAPE, partial(measure_decoding, LARGE_BATCH), "step_ms", 10.5),
    "beam-large": Target(LARGE_SHAPE, measure_beam_search, "search_ms", 40),
    "sft-large": Target(LARGE_SHAPE, partial(measure_sft, 1, LORA_RANK), "mfu", 0.55),
    "grpo-large": Target(LARGE_SHAPE, partial(measure_grpo, LARGE_BATCH), "generated_tokens_per_second", 5500),
}


def main() -> None:
    names = sys.argv[1:] or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        sys.exit(f"Unknown target {unknown.pop()!r}; expected one of {', '.join(TARGETS)}.")
    if len(names) > 1:
        command = [sys.executable, "-m", "benchmarks.targets"]
        sys.exit(max(subprocess.run([*command, name]).returncode != 0 for name in names))
    apply_platform_flags()
    target, start = TARGETS[names[0]], time.perf_counter()
    metrics = target.measure_fn(create_random_model(target.shape))
    result = {"name": names[0], "device": jax.devices()[0].device_kind, "goal": {target.metric: target.goal}}
    print(json.dumps(result | metrics | {"total_seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main()
