"""Time CLI commands and the server on a finished run. The baseline is the code in the run's model card."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import jaxmem
from benchmarks import workloads
from benchmarks.common import Options, Result, Timing, compare_timings, measure_function, time_calls
from benchmarks.serving import Client, WriteLog, start_server

QUERY = "the replica is behind"
QUERY_COUNT = 64


def benchmark_startup(options: Options) -> Iterator[Result]:
    def compare_commands(name: str, arguments: list[str], baseline_name: str, baseline_arguments: list[str]) -> Result:
        return compare_timings(
            "start-up",
            f"jaxmem {name}",
            {"": _time_process("-m", "jaxmem", *arguments)},
            {baseline_name: _time_process(*baseline_arguments)},
        )

    help_baseline = "transformers --help", ["-m", "transformers.cli.transformers", "--help"]
    yield compare_commands("--help", ["--help"], *help_baseline)
    with _export_run(options) as (export_directory, snippet):
        yield compare_commands("bank list", ["bank", "list", str(export_directory)], *help_baseline)
        for mode in ("generated", "default"):
            arguments = ["search", str(export_directory), QUERY, "--mode", mode]
            yield compare_commands(
                f"search --mode {mode}", arguments, "the card's generated search, on the CPU", ["-c", snippet]
            )


def benchmark_server(options: Options) -> Iterator[Result]:
    """Time `generated` recalls with 50 beams. The baseline runs in-process, one query at a time."""
    words = workloads.read_corpus_text().split()
    queries = [" ".join(words[20 * i : 20 * i + 5 + i % 15]) for i in range(QUERY_COUNT)]
    with _export_run(options) as (export_directory, snippet):
        setup_code, marker, search_code = snippet.partition("system = ")
        namespace = {}
        exec(setup_code, namespace)
        code = compile(marker + search_code.partition("for hit in hits")[0], "card", "exec")
        baseline_queries = queries[::8]
        baseline_timing = measure_function(
            lambda: lambda: [exec(code, namespace | {"query": query, "beams": 50}) for query in baseline_queries]
        )
        baseline_timing = baseline_timing._replace(
            seconds=baseline_timing.seconds * QUERY_COUNT / len(baseline_queries)
        )
        with ExitStack() as stack:
            startup_seconds, port = time_calls(lambda: stack.enter_context(start_server(export_directory)))
            for client_count in (1, 32):
                with ThreadPoolExecutor(client_count) as pool, closing(Client(port, WriteLog())) as metrics_client:
                    seconds, _ = time_calls(lambda: list(pool.map(partial(_send_recall, port), queries)), 3)
                    jaxmem_timing = Timing(
                        seconds,
                        seconds + startup_seconds,
                        int(metrics_client.read_metric("process_resident_memory_bytes")),
                    )
                case = f"generated recalls, {client_count} at a time"
                yield compare_timings(
                    "serve",
                    case,
                    {"": jaxmem_timing},
                    {"the card's search, on the CPU": baseline_timing},
                    item_count=(QUERY_COUNT, "recalls"),
                )


def _send_recall(port: int, query: str) -> None:
    with closing(Client(port, WriteLog())) as client:
        assert client.post_operation("recall", query=query, mode="generated")["hits"]


def _time_process(*arguments: str) -> Timing:
    """Time a Python subprocess. Its first run fills the compilation cache."""
    run_process = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    first_seconds, _ = time_calls(run_process)
    return Timing(time_calls(run_process, 3)[0], first_seconds)


@contextmanager
def _export_run(options: Options) -> Iterator[tuple[Path, str]]:
    run_directory = Path(options.run or "runs/quickstart")
    if not run_directory.is_dir():
        raise SystemExit(f"{run_directory} does not exist: run `make quickstart`, or pass --run.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        export_directory = Path(temporary_directory, "export")
        jaxmem.export_run(run_directory, export_directory)
        snippet = re.search(r"(?s)```python\n(.*?)```", (export_directory / "README.md").read_text())[1]
        yield export_directory, snippet.replace('= ".",', f"= {str(export_directory)!r},")
