"""The public functions that run and check a recipe of any kind."""

import json
import tempfile
from functools import partial
from pathlib import Path

from jaxmem.artifacts.report.run_report import write_report
from jaxmem.config import Recipe
from jaxmem.distributed.runtime import configure_process
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.runner import StageRunner
from jaxmem.runs.session import open_run
from jaxmem.runs.sync import is_bucket_uri
from jaxmem.runs.workflow import RunMetrics
from jaxmem.workflows.registry import get_recorded_stage, get_workflow
from jaxmem.workflows.shared.costs import CostEstimate, estimate_run_cost


def run_recipe(recipe: Recipe, out: str | Path, *, redo: bool = False) -> RunMetrics:
    """Run the stages of a recipe that have not finished in `out`, and write the metrics and the report.

    An interrupted run resumes where it stopped. With several hosts, every host must call this function.

    Args:
        recipe: The recipe, as returned by `load_recipe`.
        out: The run directory: a local path, or the string "gs://BUCKET/NAME". It is created if necessary.
        redo: Whether to discard the stages that ran with other settings, data, models or code.

    Returns:
        The content of metrics.json: the size of each data split under "data", and the results of each stage.

    Raises:
        InputError: If an input is invalid; if `out` is in use, damaged, or neither empty nor a run; if a stage ran
            with other inputs and `redo` is false; or if rerunning a stage would lose writes to the bank.
        SystemExit: After SIGTERM, once the current stage has saved its progress.
    """
    workflow = get_workflow(recipe)
    with open_run(out) as run_directory:
        context = workflow.context_class(recipe, run_directory, allow_rebuild=redo)
        runner = StageRunner(workflow, context, get_recorded_stage)
        runner.validate_run()
        with run_directory.acquire_lock():
            for metrics in workflow.finalize_metrics(context, runner.run_stages(), partial(run_recipe, redo=redo)):
                run_directory.write_text(run_directory.metrics_path, json.dumps(metrics, indent=2) + "\n")
                write_report(run_directory, metrics, workflow.report_sections)
                run_directory.upload_changes()
    return metrics


def check_recipe(recipe: Recipe, out: str | Path | None = None, *, redo: bool = False) -> CostEstimate:
    """Validate a recipe as `run_recipe` does before its first stage, and estimate its cost. No run is written.

    Args:
        recipe: The recipe, as returned by `load_recipe`.
        out: An existing local run directory to compare the recipe with. Its finished stages cost nothing.
            A "gs://" directory is not read.
        redo: As for `run_recipe`.

    Returns:
        A dict with the split sizes ("data"), "devices", the assumed "flops_per_second", the total "seconds",
        the float32 model size ("weight_bytes"), whether episode lengths were estimated ("plays_episodes"), and
        "stages". Each stage has "done" and, if it can be estimated, "steps", "tokens", "flops" and "seconds".

    Raises:
        InputError: If an input is invalid, or if `out` has stages with other inputs that cannot be discarded.
    """
    configure_process()
    workflow = get_workflow(recipe)
    with tempfile.TemporaryDirectory() as empty_directory:
        run_directory = RunDirectory(empty_directory if out is None or is_bucket_uri(str(out)) else out)
        run_directory.validate_run_or_empty()
        context = workflow.context_class(recipe, run_directory, allow_rebuild=redo)
        context.verify_shared_files(missing_ok=True)
        workflow.validate_inputs(context)
        stale_stages = StageRunner(workflow, context, get_recorded_stage).find_stale_stages()
        finished_stages = {name for name, record in run_directory.read_manifest().items() if "results" in record}
        return estimate_run_cost(workflow, context, finished_stages - stale_stages.keys())
