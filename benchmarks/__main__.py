import argparse
import json
import os
from dataclasses import asdict, fields, replace
from importlib import import_module
from itertools import islice
from pathlib import Path

from jaxmem.distributed.xla_flags import apply_platform_flags

# PyTorch shares the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
apply_platform_flags()

from benchmarks.common import SMOLLM, Options, Result  # noqa: E402
from jaxmem.capacity.model_configs import KNOWN_MODEL_CONFIGS  # noqa: E402

# Benchmark name -> (its "module.function", whether it uses the decoder and so runs at each model size).
BENCHMARKS = {
    "beam": ("beam.run_benchmarks", True),
    "kmeans": ("kmeans.run_benchmarks", False),
    "align": ("align.run_benchmarks", True),
    "sft": ("sft.run_benchmarks", True),
    "sample": ("sample.run_benchmarks", True),
    "grpo": ("grpo.run_benchmarks", True),
    "embed": ("texts.benchmark_embedding", False),
    "rerank": ("texts.benchmark_reranking", False),
    "import": ("weights.benchmark_import", True),
    "export": ("weights.benchmark_export", True),
    "checkpoint": ("weights.benchmark_checkpoint", True),
    "bank": ("bank.run_benchmarks", False),
    "serve": ("processes.benchmark_server", False),
    "start-up": ("processes.benchmark_startup", False),
}
LARGE_SHAPE = "Qwen3-0.6B"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time jaxmem against baseline libraries.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each case")
    parser.add_argument("--model", default=SMOLLM, help="a Hugging Face model ID or a local directory")
    parser.add_argument(
        "--random",
        metavar="SHAPE",
        type=lambda shape: shape.removesuffix("-Instruct"),
        choices=KNOWN_MODEL_CONFIGS,
        help=f"use random weights of this shape instead: {', '.join(KNOWN_MODEL_CONFIGS)}",
    )
    parser.add_argument("--large", action="store_true", help=f"also run the first case at {LARGE_SHAPE}'s shape")
    parser.add_argument(
        "--lora", type=int, default=0, metavar="RANK", help="train LoRA adapters in jaxmem and the baseline"
    )
    parser.add_argument("--brief", action="store_true", help="run one case each, in one precision, without checks")
    parser.add_argument("--native", action="store_true", help="use only the device's faster precision")
    parser.add_argument("--run", help="a finished retrieval run, for serve and start-up; by default runs/quickstart")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"Unknown benchmark {unknown.pop()!r}; expected one of {', '.join(BENCHMARKS)}.")

    options = Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)})
    for name in arguments.names or BENCHMARKS:
        function_path, takes_model = BENCHMARKS[name]
        module, function = function_path.split(".")
        run_benchmarks = getattr(import_module(f"benchmarks.{module}"), function)
        option_variants = [options]
        if arguments.large and takes_model:
            option_variants.append(replace(options, random=LARGE_SHAPE, brief=True))
        for variant in option_variants:
            for result in islice(run_benchmarks(variant), 1 if variant.brief else None):
                if takes_model:
                    result = replace(result, case=f"{variant.random or Path(variant.model).name}: {result.case}")
                print(json.dumps(asdict(result)) if arguments.json else _format_result(result), flush=True)


def _format_result(result: Result) -> str:
    optional_metrics = {"compiling {:.1f} s": result.compile_seconds, "peak {:.2f} GiB": result.peak_gib}
    optional_metrics["{:.0%} of the ceiling"] = result.ceiling_share
    return (
        f"{result.name}: {result.case}\n  {result.ratio:.2f}x: jaxmem {result.ours:.4g} {result.unit}, "
        f"{result.peer_name} {result.peer:.4g} {result.unit}"
    ) + "".join(f"; {template.format(value)}" for template, value in optional_metrics.items() if value is not None)


main()
