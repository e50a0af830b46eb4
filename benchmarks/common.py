"""Options, timing and result types shared by the benchmarks."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxmem.capacity.throughput import measure_matmul_flops, measure_memory_bandwidth
from jaxmem.distributed.runtime import resolve_compute_dtype
from jaxmem.distributed.sharding import make_mesh
from jaxmem.hf.load import load_model
from jaxmem.models.decoder import Decoder
from jaxmem.models.lora import add_adapters
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.param_specs import PROJECTION_NAMES
from jaxmem.sid.space import SidSpace

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SID_SPACE = SidSpace((48, 16, 8, 8))


@dataclass(frozen=True)
class Options:
    model: str = SMOLLM
    random: str | None = None  # The name of a Qwen shape to use with random weights instead of `model`.
    lora: int = 0  # If positive, jaxmem and the baseline train only adapters of this rank on every projection.
    brief: bool = False  # Implies `native`, and runs only the first case against the likely fastest baseline.
    run: str | None = None  # A finished retrieval run, for the benchmarks that need one.
    native: bool = False  # Use only the device's faster precision, which may skip the float32 checks.

    @property
    def compute_dtypes(self) -> tuple[str, ...]:
        """Omits bfloat16 on a CPU without bfloat16 instructions, where it takes many minutes and is slower."""
        native_dtype = resolve_compute_dtype("auto")
        return (native_dtype,) if self.brief or self.native or native_dtype == "float32" else ("float32", native_dtype)

    @property
    def baseline_precisions(self) -> tuple[str, ...]:
        return self.compute_dtypes if len(self.compute_dtypes) == 1 else ("float32", "autocast", "bfloat16")


class Timing(NamedTuple):
    seconds: float  # The minimum over all calls after the first.
    first_seconds: float
    peak_bytes: int | None = None
    value: Any = None


class Phase(NamedTuple):
    """Unavoidable work. Its roofline time is the maximum of its compute time and its memory access time."""

    flops: float = 0
    bytes: float = 0


@dataclass(frozen=True)
class Result:
    """One case, measured for jaxmem (`ours`) and a baseline (`peer`) in the same run.

    A `ratio` above 1 means that jaxmem is faster. The field names are the keys of the `--json` output.
    """

    name: str
    case: str
    ours: float
    peer: float
    peer_name: str
    unit: str
    ratio: float
    compile_seconds: float | None = None  # The extra time of jaxmem's first call.
    peak_gib: float | None = None
    ceiling_share: float | None = None  # The roofline time at this machine's measured rates, divided by jaxmem's time.
    details: dict[str, Any] = field(default_factory=dict)


def compare_timings(
    name: str,
    case: str,
    jaxmem_timings: Mapping[str, Timing],
    baseline_timings: Mapping[str, Timing],
    estimate_phases: Callable[[str], Sequence[Phase]] | None = None,
    item_count: tuple[float, str] | None = None,
    **details: Any,
) -> Result:
    """Compare the fastest of `jaxmem_timings`, keyed by dtype, with the fastest of `baseline_timings`.

    `estimate_phases` maps a dtype to the work for the roofline. With `item_count`, a count and its unit,
    the result has throughputs instead of seconds.
    """
    dtype = min(jaxmem_timings, key=lambda key: jaxmem_timings[key].seconds)
    baseline_name = min(baseline_timings, key=lambda key: baseline_timings[key].seconds)
    best, baseline = jaxmem_timings[dtype], baseline_timings[baseline_name]
    values, unit = (best.seconds, baseline.seconds), "s"
    if item_count:
        count, noun = item_count
        values, unit = (count / best.seconds, count / baseline.seconds), f"{noun}/s"
    roofline_ratio = None
    if estimate_phases:
        flops_per_second, bandwidth = details["flops_and_bytes_per_second"] = _measure_device_rates(dtype)
        seconds = sum(max(phase.flops / flops_per_second, phase.bytes / bandwidth) for phase in estimate_phases(dtype))
        roofline_ratio = seconds / best.seconds
    details |= {
        json_key: {key: dict(zip(Timing._fields[:3], timing, strict=False)) for key, timing in timings.items()}
        for json_key, timings in (("ours", jaxmem_timings), ("peers", baseline_timings))
    }
    compile_seconds = max(best.first_seconds - best.seconds, 0)
    peak_gib = best.peak_bytes and best.peak_bytes / 2**30
    speedup = baseline.seconds / best.seconds
    return Result(name, case, *values, baseline_name, unit, speedup, compile_seconds, peak_gib, roofline_ratio, details)


def measure_function(prepare: Callable[[], Callable[[], Any]], repeats: int = 3) -> Timing:
    """Time the function that `prepare` returns. `prepare` counts toward peak memory but not toward time."""
    get_peak_bytes = track_peak_memory()
    function = prepare()
    first_seconds, _ = time_calls(function)
    seconds, value = time_calls(function, repeats)
    return Timing(seconds, first_seconds, get_peak_bytes(), value)


def time_calls[T](function: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """Return the minimum seconds of `repeats` calls, and the last value. `function` must block on its devices."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        value = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), value


def track_peak_memory() -> Callable[[], int | None]:
    """Return a function that gives the process's peak RSS growth on Linux, or JAX's peak on an accelerator.

    JAX's peak cannot be reset, so the function returns None for work that stays below an earlier peak.
    """
    device, status_path = jax.devices()[0], Path("/proc/self/status")
    if device.memory_stats():
        earlier_peak = device.memory_stats()["peak_bytes_in_use"]
        return lambda: peak if (peak := device.memory_stats()["peak_bytes_in_use"]) > earlier_peak else None
    if not status_path.exists():
        return lambda: None

    def read_status_bytes(name: str) -> int:
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", status_path.read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise memory freed by an earlier case is reused without raising the RSS.
    status_path.with_name("clear_refs").write_text("5")
    initial_bytes = read_status_bytes("VmRSS")
    return lambda: read_status_bytes("VmHWM") - initial_bytes


def load_single_device_model(model_directory: Path, dtype: str) -> Decoder:
    """Load the model on one device, like the baseline."""
    return load_model(model_directory, dtype, make_mesh(devices=jax.devices()[:1]))


def load_training_model(model_directory: Path, dtype: str, lora_rank: int) -> Decoder:
    model = load_single_device_model(model_directory, dtype if lora_rank else "float32")
    return prepare_for_training(model, dtype, lora_rank)


def prepare_for_training(model: Decoder, dtype: str, lora_rank: int) -> Decoder:
    """Compute in `dtype`, with adapters on every projection if `lora_rank` is positive."""
    model = replace(model, dtype=dtype)
    return add_adapters(model, LoRASpec(lora_rank, 2 * lora_rank, PROJECTION_NAMES)) if lora_rank else model


@cache
def _measure_device_rates(dtype: str) -> tuple[float, float]:
    return measure_matmul_flops(dtype), measure_memory_bandwidth()
