"""Evaluates each Memex memory mode on the same vault problems at increasing horizons."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from jaxmem.config import MEMEX_MODES, MemexMode, Recipe
from jaxmem.config.loading import load_recipe
from jaxmem.distributed.runtime import configure_process
from jaxmem.distributed.sharding import make_mesh
from jaxmem.errors import InputError
from jaxmem.evaluate.context_lengths import compute_mean_context_lengths
from jaxmem.evaluate.intervals import compute_mean_interval
from jaxmem.rollout.failures import raise_if_all_failed
from jaxmem.rollout.loop import roll_out
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.policies import create_policy
from jaxmem.utils.atomic_io import atomic_write, write_text_atomically
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.shared.task_data import TaskLoader
from jaxmem.workflows.task.report import plot_horizon_sweep

DEFAULT_HORIZONS = (25, 50, 100, 200, 500)
MAX_TURNS_PER_STEP = 3  # Memory calls also count as turns.


class SweepPolicySpec(NamedTuple):
    recipe_source: str | Path
    teacher_settings: dict[str, Any]  # Overrides that replace the recipe's teacher with a trained model.


class HorizonResults(TypedDict):
    horizon: int
    success: Mapping[str, object]
    doors: float  # The mean of the vault suite's `doors` reward.
    failed: float  # The number of failed episodes.
    peak_context: float
    reads_per_step: float
    compressions_per_step: float
    context: list[float]  # The mean context length at each step.


class SweepResults(TypedDict):
    threshold: int
    modes: dict[MemexMode, list[HorizonResults]]


def sweep_horizons(
    source: str | Path,
    out: str | Path,
    horizons: Sequence[int] = DEFAULT_HORIZONS,
    modes: Sequence[str] = (),
    episodes: int = 32,
    overrides: Sequence[str] = (),
) -> SweepResults:
    """Evaluate Memex memory modes on the vault suite at several horizons, and plot the results.

    Args:
        source: A vault recipe, whose teacher is evaluated with every memory mode; or a finished run, whose trained
            model and baselines are each evaluated with the mode that they were trained with.
        out: The directory for horizons.json and horizons.png. It is created if necessary.
        horizons: The episode lengths, in environment steps.
        modes: The memory modes to evaluate. By default, all that `source` supports.
        episodes: The number of test episodes for each mode and horizon.
        overrides: Recipe overrides of the form "key=value".

    Returns:
        The content of horizons.json: Memex's token "threshold" and, under "modes", each mode's list of metrics,
        one item per horizon.

    Raises:
        InputError: If `horizons` is empty or `episodes` is below 1; if `source` is not a vault recipe with a teacher
            or a finished vault run, or lacks one of `modes`; or if all episodes of a mode and horizon fail.
    """
    configure_process()
    if not horizons or episodes < 1:
        raise InputError(f"a sweep needs at least one horizon and one episode, got {horizons=} and {episodes=}")
    recipes_by_mode = {
        mode: [load_sweep_recipe(policy, overrides, mode, horizon, episodes) for horizon in sorted(set(horizons))]
        for mode, policy in resolve_sweep_policies(source, modes).items()
    }
    output_directory = Path(out)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{output_directory}: {error.strerror}") from error
    threshold = next(iter(recipes_by_mode.values()))[0].memex.threshold
    results_by_mode = {mode: list(map(_evaluate_horizon, recipes)) for mode, recipes in recipes_by_mode.items()}
    results = SweepResults(threshold=threshold, modes=results_by_mode)
    write_text_atomically(output_directory / "horizons.json", json.dumps(results) + "\n")
    with atomic_write(output_directory / "horizons.png") as temporary_path:
        plot_horizon_sweep(results).savefig(temporary_path, format="png", dpi=110)
    return results


def resolve_sweep_policies(source: str | Path, modes: Sequence[str]) -> dict[MemexMode, SweepPolicySpec]:
    policies: dict[MemexMode, SweepPolicySpec] = dict.fromkeys(MEMEX_MODES, SweepPolicySpec(source, {}))
    if Path(source).is_dir():
        run_directory = RunDirectory(source)
        recipe = load_recipe(run_directory.validate_exists(run_directory.config_path))
        policies = {recipe.memex.mode: _get_trained_policy(run_directory, recipe)}
        for mode in recipe.memex.baselines:
            policies[mode] = _get_trained_policy(RunDirectory(run_directory.get_baseline_directory(mode)), recipe)
    if unknown_modes := [mode for mode in modes if mode not in policies]:
        raise InputError(f"{source} has no policy for the mode {unknown_modes[0]!r}, only {', '.join(policies)}")
    return {mode: policy for mode, policy in policies.items() if mode in modes or not modes}


def _get_trained_policy(run_directory: RunDirectory, recipe: Recipe) -> SweepPolicySpec:
    """Return the run's exported model, with the sampling settings of the evaluate stage."""
    teacher_settings = {
        "teacher.script": "",
        "teacher.url": "",
        "teacher.source": str(run_directory.validate_exists(run_directory.hf_directory)),
        "teacher.temperature": recipe.evaluate.temperature,
        "teacher.max_tokens": recipe.rollout.max_tokens,
    }
    return SweepPolicySpec(run_directory.config_path, teacher_settings)


def load_sweep_recipe(
    policy: SweepPolicySpec, overrides: Sequence[str], mode: MemexMode, horizon: int, episodes: int
) -> Recipe:
    source, teacher_settings = policy
    recipe = load_recipe(source, overrides)
    if recipe.suite.name != "vault" or not (teacher_settings or recipe.teacher.is_configured):
        raise InputError(f'{source}: a horizon sweep needs suite.name = "vault" and a teacher')
    settings: dict[str, Any] = teacher_settings | {
        "suite.horizon": horizon,
        "rollout.max_turns": MAX_TURNS_PER_STEP * horizon,
        "data.limits.test": episodes,
        "memex.enabled": True,
        "memex.mode": mode,
        "memex.baselines": [],
    }
    sweep_overrides = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    return load_recipe(source, [*overrides, *sweep_overrides])


def _evaluate_horizon(recipe: Recipe) -> HorizonResults:
    loader, policy = TaskLoader(recipe), create_policy(recipe, "teacher", make_mesh(**recipe.mesh.model_dump()))
    task = loader.create_rollout_task(loader.load_split("test"), getattr(policy, "chat", None))
    label, seed = f"{recipe.memex.mode}, {recipe.suite.horizon} steps", (recipe.seed,)
    with track_progress(label, len(task)) as on_progress:
        rollouts = roll_out(policy, task, range(len(task)), recipe.rollout, seed=seed, on_progress=on_progress)
    raise_if_all_failed(rollouts.episodes, label)
    metrics = rollouts.figures()
    return {
        "horizon": recipe.suite.horizon,
        "success": compute_mean_interval(episode.rewards.get("success") for episode in rollouts.episodes),
        "doors": metrics["reward/doors"],
        "failed": metrics["failed"],
        "peak_context": metrics["measures/peak_context"],
        "reads_per_step": metrics["measures/reads_per_step"],
        "compressions_per_step": metrics["measures/compressions_per_step"],
        "context": compute_mean_context_lengths(rollouts.episodes),
    }
