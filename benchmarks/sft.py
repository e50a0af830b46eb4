"""SFT steps on full rows without shared prefixes, against compiled PyTorch.

Every token is a target. The baseline compiles each layer and the loss, and uses fused AdamW without remat.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch
from torch.nn.functional import cross_entropy, linear

from benchmarks import models
from benchmarks.arithmetic import estimate_training
from benchmarks.common import (
    Options,
    Result,
    Timing,
    compare_timings,
    load_training_model,
    time_calls,
    track_peak_memory,
)
from jaxmem.capacity.roofline import compute_mfu
from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.config.hardware import find_chip_spec
from jaxmem.hf.configs import read_decoder_config
from jaxmem.train.loop import train_model
from jaxmem.train.packing import WeightedSample
from jaxmem.train.sft import SFTTrainer
from jaxmem.types import Segment

OPTIMIZER_CONFIG = OptimizerConfig()
STEPS = 3 if models.DEVICE == "cpu" else 6  # Timed steps, after one warmup step.


def run_benchmarks(options: Options) -> Iterator[Result]:
    with models.open_base_model(options) as model_directory:
        config = read_decoder_config(model_directory)
        row_count, row_length = (4, 256) if models.DEVICE == "cpu" else (4 if config.hidden_size <= 2048 else 1, 4096)
        tokens = np.random.default_rng(0).integers(0, config.vocab_size, (row_count, row_length + 1))
        baseline_timings = {
            f"compiled PyTorch ({name})": _measure_torch(model_directory, name, options.lora, tokens)
            for name in options.baseline_precisions
        }
        models.release_torch_memory()
        jaxmem_timings = {
            dtype: _measure_jaxmem(model_directory, dtype, options.lora, tokens) for dtype in options.compute_dtypes
        }
    if "float32" in jaxmem_timings:
        (loss, norm), expected = jaxmem_timings["float32"].value, baseline_timings["compiled PyTorch (float32)"].value
        np.testing.assert_allclose(loss, expected[0], rtol=1e-4)
        if not options.lora:  # adapters are initialized randomly
            np.testing.assert_allclose(norm, expected[1], rtol=1e-3)

    token_count, details = row_count * row_length, {}
    if chip := find_chip_spec(jax.devices()[0].device_kind):
        tokens_per_second = token_count / min(timing.seconds for timing in jaxmem_timings.values())
        details["share_of_peak"] = compute_mfu(
            config, row_length, tokens_per_second, chip, has_adapters=bool(options.lora)
        )
    phases = estimate_training(
        config, 2 if options.lora else 3, not options.lora, token_count, row_length / 2, token_count
    )
    case = f"{row_count} x {row_length} tokens, {'LoRA' if options.lora else 'all weights'}"
    yield compare_timings(
        "sft", case, jaxmem_timings, baseline_timings, lambda _: phases, (token_count, "tokens"), **details
    )


def _measure_jaxmem(model_directory: Path, dtype: str, lora_rank: int, tokens: np.ndarray) -> Timing:
    get_peak_bytes = track_peak_memory()
    model, row_count, step_metrics = load_training_model(model_directory, dtype, lora_rank), len(tokens), []
    train_config = TrainConfig(row_length=tokens.shape[1] - 1, microbatch_rows=row_count, remat=False)
    samples = [WeightedSample(Segment.from_turn(row[:1], row[1:]), 1) for row in tokens.tolist()]
    trainer = SFTTrainer(
        model, samples, OPTIMIZER_CONFIG, train_config, num_epochs=1 + STEPS, rows_per_step=row_count, seed=0
    )
    train_model(model, trainer, train_config, on_metrics=lambda _, metrics: step_metrics.append(metrics), donate=True)
    assert [step["tokens"] for step in step_metrics] == [tokens[:, 1:].size] * (1 + STEPS)
    seconds = min(step["seconds"] for step in step_metrics[1:])
    first_step = step_metrics[0]
    return Timing(seconds, first_step["seconds"], get_peak_bytes(), (first_step["loss"], first_step["gradient_norm"]))


def _measure_torch(model_directory: Path, precision: str, lora_rank: int, tokens: np.ndarray) -> Timing:
    torch.compiler.reset()
    model = models.load_torch_training_model(model_directory, precision, lora_rank)
    for layer in model.model.layers:
        layer.compile()
    trainable_params = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable_params, OPTIMIZER_CONFIG.learning_rate, weight_decay=0.0, fused=True)

    @torch.compile
    def compute_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(linear(hidden.flatten(0, 1), model.lm_head.weight).float(), targets.flatten())

    def train_step(ids: torch.Tensor) -> tuple[float, float]:
        with torch.autocast(models.DEVICE, torch.bfloat16, enabled=precision == "autocast"):
            loss = compute_loss(model.model(ids[:, :-1], use_cache=False).last_hidden_state, ids[:, 1:])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable_params, OPTIMIZER_CONFIG.max_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    run_step = partial(train_step, torch.tensor(tokens, device=models.DEVICE))
    first_seconds, first_step_metrics = time_calls(run_step)
    return Timing(time_calls(run_step, STEPS)[0], first_seconds, None, first_step_metrics)
