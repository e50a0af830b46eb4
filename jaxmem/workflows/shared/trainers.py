"""Runs a trainer as a stage: resumes it from checkpoints, logs its metrics and saves its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

from jaxmem.config import GRPOConfig, MidtrainConfig, SFTConfig
from jaxmem.distributed import hosts
from jaxmem.distributed.preemption import defer_termination
from jaxmem.models.decoder import Decoder
from jaxmem.models.quantization import Quantizer
from jaxmem.runs.context import RunContext
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.grpo import GRPOTrainer, RolloutFn
from jaxmem.train.loop import Trainer, train_model
from jaxmem.train.packing import WeightedSample
from jaxmem.train.sft import SFTTrainer
from jaxmem.types import Rollouts
from jaxmem.utils.progress import console, track_progress
from jaxmem.workflows.shared.weights import save_weights


class TrainingResults(TypedDict):
    steps: int
    skipped_steps: int
    unscored_episodes: NotRequired[int]  # GRPO only.


def train_sft(
    context: RunContext,
    stage: str,
    model: Decoder,
    samples: Sequence[WeightedSample],
    config: SFTConfig | MidtrainConfig,
) -> TrainingResults:
    recipe = context.recipe
    trainer = SFTTrainer(
        model, samples, config, recipe.train, num_epochs=config.epochs, rows_per_step=config.rows, seed=recipe.seed
    )
    with defer_termination():
        return finalize_training(context, stage, run_trainer(context, stage, model, trainer), trainer)


def train_grpo(
    context: RunContext, stage: str, model: Decoder, rollout_fn: RolloutFn, config: GRPOConfig, max_tokens: int
) -> TrainingResults:
    recipe, reported_error_types = context.recipe, set[str]()

    def run_logged_rollouts(step: int, policy: Decoder) -> Rollouts:
        rollouts = rollout_fn(step, replace(policy, quantizer=Quantizer.from_config(recipe.quantise)))
        errors = {episode.error.partition(":")[0]: episode.error for episode in rollouts.episodes if episode.error}
        new_error_types = errors.keys() - reported_error_types
        for error_type in new_error_types:
            console.print(f"{stage}: an episode failed at step {step + 1} and is excluded: {errors[error_type]!a}")
        if new_error_types or step == 0 or (step + 1) % recipe.train.episodes_every == 0:
            context.run_directory.logger.save_episodes(stage, f"{step + 1:06}", rollouts.episodes)
        reported_error_types.update(errors)
        return rollouts

    trainer = GRPOTrainer(model, run_logged_rollouts, config, recipe.train, max_tokens)
    with defer_termination():
        return finalize_training(context, stage, run_trainer(context, stage, model, trainer), trainer)


def run_trainer(
    context: RunContext,
    stage: str,
    model: Decoder,
    trainer: Trainer,
    warm_start: Callable[[Decoder], Decoder] | None = None,
) -> Decoder:
    """Train from the stage's latest checkpoint or, if there is none, from `warm_start(model)`.

    `warm_start` may change only parameters that checkpoints store.
    """
    run_directory = context.run_directory
    trace_directory = None if hosts.get_process_index() else run_directory.get_profile_directory(stage)
    checkpoint_uri = run_directory.get_canonical_uri(run_directory.get_train_state_directory(stage))
    # Events are uploaded before each save, so no checkpoint is ahead of the event log.
    with CheckpointManager(checkpoint_uri, model.config.sid_space, run_directory.record_events) as checkpoints:
        start_step = checkpoints.latest_step or 0
        run_directory.rewind_log(stage, start_step)
        if warm_start and not start_step:
            model = warm_start(model)
        with (
            track_progress(stage, trainer.num_steps, start_step) as update_progress,
            run_directory.logger.open_scalar_writer(stage) as write_scalars,
        ):

            def log_metrics(step: int, metrics: dict[str, float]) -> None:
                write_scalars(step, metrics)
                displayed_keys = (key for key in metrics if key == "loss" or key.startswith("reward/"))
                update_progress(step, "  ".join(f"{key} {metrics[key]:.3f}" for key in displayed_keys))

            # With LoRA, donation saves little memory, and the SID embeddings may belong to a shared base model.
            donate, config = not model.config.lora, context.recipe.train
            return train_model(
                model, trainer, config, checkpoints, log_metrics, donate=donate, trace_directory=trace_directory
            )


def finalize_training(context: RunContext, stage: str, model: Decoder, trainer: Trainer) -> TrainingResults:
    """Save the trained weights and summarize the stage's events."""
    save_weights(context, stage, model, trainer.num_steps)
    events = [event for event in context.run_directory.logger.read_events() if event["stage"] == stage]
    skipped_steps = sum(bool(event.get("skipped")) for event in events)
    results = TrainingResults(steps=trainer.num_steps, skipped_steps=skipped_steps)
    if isinstance(trainer, GRPOTrainer):
        results["unscored_episodes"] = sum(int(event.get("unscored", 0)) for event in events)
    return results
