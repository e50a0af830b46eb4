"""Weight I/O on a local disk, against transformers and `torch.save`. All writes are synced to disk."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import torch

from benchmarks import models
from benchmarks.common import (
    Options,
    Phase,
    Result,
    Timing,
    compare_timings,
    load_single_device_model,
    measure_function,
)
from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.train.checkpoints import CheckpointManager


def benchmark_import(options: Options) -> Iterator[Result]:
    """Time loading to float32 on the device, as training requires."""
    with models.open_base_model(options) as model_directory:
        size_bytes = sum(x.nbytes for x in jax.tree.leaves(load_single_device_model(model_directory, "float32")))
        jaxmem_timing = measure_function(
            lambda: lambda: bool(jax.block_until_ready(load_single_device_model(model_directory, "float32")))
        )
        # Sum every weight, since a memory-mapped weight is not loaded until it is read.
        baseline_timing = measure_function(
            lambda: lambda: [x.sum().item() for x in models.load_torch_model(model_directory, "float32").parameters()]
        )
    yield compare_timings(
        "import",
        _format_size(size_bytes),
        {"float32": jaxmem_timing},
        {"from_pretrained": baseline_timing},
        lambda _: [Phase(0, 1.5 * size_bytes)],
    )


def benchmark_export(options: Options) -> Iterator[Result]:
    with models.open_base_model(options) as model_directory:
        model, tokenizer = load_single_device_model(model_directory, "float32"), load_tokenizer(model_directory)
        torch_model = models.load_torch_model(model_directory, "float32")

        def run_baseline(output_directory: Path) -> None:
            torch_model.save_pretrained(output_directory)
            tokenizer.hf_tokenizer.save_pretrained(output_directory)
            _fsync_files(output_directory)

        timings = (
            {"float32": _measure_write(partial(export_model, model, tokenizer, model_directory))},
            {"save_pretrained": _measure_write(run_baseline)},
        )
    yield compare_timings("export", _format_size(sum(x.nbytes for x in jax.tree.leaves(model))), *timings)


def benchmark_checkpoint(options: Options) -> Iterator[Result]:
    """Time saving and restoring the weights and two optimizer moments of the same size."""
    with models.open_base_model(options) as model_directory:
        sample_noise = partial(jax.random.normal, jax.random.key(0))
        params = load_single_device_model(model_directory, "float32").params
        # Add noise: trained weights use all float32 bits, whereas the base weights were bfloat16.
        state = jax.block_until_ready(
            [jax.tree.map(lambda x: x + 1e-4 * sample_noise(x.shape), params) for _ in range(3)]
        )
        size_bytes = sum(x.nbytes for x in jax.tree.leaves(state))

        def save_and_restore(output_directory: Path) -> None:
            with CheckpointManager(output_directory, None) as checkpoints:
                checkpoints.save_checkpoint(1, state)
            with CheckpointManager(output_directory, None) as checkpoints:
                jax.block_until_ready(checkpoints.restore_latest(state))

        jaxmem_timing = _measure_write(save_and_restore)
        state = [
            {
                name: torch.randn_like(x)
                for name, x in models.load_torch_model(model_directory, "float32").named_parameters()
            }
            for _ in range(3)
        ]

        def run_baseline(output_directory: Path) -> None:
            output_directory.mkdir()
            torch.save(state, output_directory / "state.pt")
            _fsync_files(output_directory)
            torch.load(output_directory / "state.pt", weights_only=True)

        yield compare_timings(
            "checkpoint",
            _format_size(size_bytes),
            {"float32": jaxmem_timing},
            {"torch.save and load": _measure_write(run_baseline)},
        )


def _measure_write(write: Callable[[Path], None]) -> Timing:
    with tempfile.TemporaryDirectory() as temporary_directory:

        def write_and_delete() -> None:
            write(Path(temporary_directory, "out"))
            shutil.rmtree(Path(temporary_directory, "out"))

        return measure_function(lambda: write_and_delete, 2)


def _fsync_files(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB in float32"
