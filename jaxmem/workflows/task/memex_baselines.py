"""Runs a Memex recipe again with other memory modes, and compares their metrics."""

from collections.abc import Iterator, Mapping

from jaxmem.config import SHAPED_REWARD_NAME, MemexMode
from jaxmem.errors import InputError
from jaxmem.runs.workflow import RunMetrics, RunRecipeFn
from jaxmem.utils.progress import console
from jaxmem.workflows.task.context import TaskContext
from jaxmem.workflows.task.evaluation import SplitResults

# The name of each compared metric, and its key in a model's evaluation metrics.
COMPARED_METRICS = {
    "success": "measures/score",
    SHAPED_REWARD_NAME: f"reward/{SHAPED_REWARD_NAME}",
    **{name: f"measures/{name}" for name in ("peak_context", "reads_per_step", "compressions_per_step")},
}


def run_memex_baselines(context: TaskContext, metrics: RunMetrics, run_recipe: RunRecipeFn) -> Iterator[RunMetrics]:
    """Yield `metrics`. With Memex, add the comparison before and after each baseline, so a failure loses nothing."""
    recipe, run_directory = context.recipe, context.run_directory
    if not recipe.memex.enabled:
        yield metrics
        return
    baseline_metrics: dict[MemexMode, RunMetrics] = {}
    yield metrics | {"memex": _compare_memory_modes(metrics, baseline_metrics)}
    for mode in dict.fromkeys(recipe.memex.baselines):
        console.print(f"baseline: {mode}")
        memex = recipe.memex.model_copy(update={"mode": mode, "baselines": ()})
        baseline_uri = run_directory.get_canonical_uri(run_directory.get_baseline_directory(mode))
        try:
            baseline_metrics[mode] = run_recipe(recipe.model_copy(update={"memex": memex}), baseline_uri)
        except InputError as error:
            raise InputError(f"memex.baselines, {mode}: {error}") from error
        yield metrics | {"memex": _compare_memory_modes(metrics, baseline_metrics)}


def _compare_memory_modes(metrics: RunMetrics, baseline_metrics: Mapping[MemexMode, RunMetrics]) -> RunMetrics:
    """Return each metric by model, on test or else on dev. A baseline contributes its run's trained model."""
    split = next((split for split in ("test", "dev") if split in metrics.get("evaluate", {})), None)
    if split is None:
        return {}
    results: SplitResults = metrics["evaluate"][split]
    models, context_lengths = dict(results["models"]), dict(results["context"])
    for mode, run_metrics in baseline_metrics.items():
        models[mode] = run_metrics["evaluate"][split]["models"]["trained"]
        context_lengths[mode] = run_metrics["evaluate"][split]["context"]["trained"]
    comparison = {name: {model: models[model][key] for model in models} for name, key in COMPARED_METRICS.items()}
    # Without a full_history baseline, use the trained model's episodes without memory calls and status messages.
    comparison["peak_context"].setdefault("full_history", models["trained"]["measures/full_history"])
    summary = {"split": split, "problems": results["problems"], "grpo_gain": results.get("grpo_gain")}
    return {**summary, **comparison, "context": context_lengths}
