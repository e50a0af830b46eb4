"""The training loop that SFT and GRPO share: restore, step, report metrics, and save checkpoints."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxmem.config import TrainConfig
from jaxmem.distributed.hosts import all_reduce_any
from jaxmem.distributed.preemption import Preempted, raise_if_preempted, wait_at_failure_barrier
from jaxmem.models.decoder import Decoder
from jaxmem.train import step
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.step import LossFn, OptimizerSpec

MAX_CONSECUTIVE_SKIPS = 10


class StepInputs(NamedTuple):
    updates: Sequence[Sequence[Any]]  # For each optimizer update of the step, its microbatches on the devices.
    metrics: Mapping[str, float]  # Those known before the updates. Must include "tokens".


class Trainer(Protocol):
    @property
    def loss_fn(self) -> LossFn: ...

    @property
    def optimizer_spec(self) -> OptimizerSpec: ...

    @property
    def num_steps(self) -> int: ...

    def prepare_step(self, step_index: int, policy: Decoder) -> StepInputs:
        """Return the inputs of a step, counted from 0. Exact resumption requires that only the arguments matter."""


MetricsCallback = Callable[[int, dict[str, float]], None]  # Receives the number of completed steps, and the metrics.


def train_model(
    model: Decoder,
    trainer: Trainer,
    config: TrainConfig,
    checkpoints: CheckpointManager | None = None,
    on_metrics: MetricsCallback | None = None,
    *,
    donate: bool = False,
    trace_directory: Path | None = None,
) -> Decoder:
    """Train `model`, resuming from the latest checkpoint if there is one, and return the trained model.

    With `donate`, the parameters are updated in place, which saves a copy but invalidates `model`.
    The steps in `config.profile` are profiled into `trace_directory`.
    """
    params, frozen = step.partition_params(model, config.top_layers, copy=not donate)
    state = step.init_train_state(frozen, params, trainer.optimizer_spec, offload=config.offload_optimiser)
    del params
    start_step = 0
    if checkpoints and checkpoints.latest_step is not None:
        # Free the initial state first, so that two states never exist at once.
        state = checkpoints.restore_latest(jax.tree.map(_free_and_get_shape, state))
        start_step = checkpoints.latest_step

    skip_count, last_save_time = 0, time.monotonic()
    for step_index in range(start_step, trainer.num_steps):
        step_number = step_index + 1
        with _profile_step(trace_directory if step_number in config.profile else None, step_number):
            start_time = time.perf_counter()
            try:
                raise_if_preempted()
                updates, input_metrics = trainer.prepare_step(step_index, step.combine_params(frozen, state.params))
            except (Exception, Preempted) as error:
                # The state is still valid, so save it: SIGTERM or an unreachable judge then loses no training.
                all_hosts_stopped = isinstance(error, Preempted) or wait_at_failure_barrier("failed step")
                if checkpoints and all_hosts_stopped and step_index > (checkpoints.latest_step or 0):
                    checkpoints.save_checkpoint(step_index, state)
                raise
            update_start_time, update_metrics = time.perf_counter(), []
            for batches in updates:
                grads, loss_metrics = step.accumulate_gradients(trainer.loss_fn, frozen, state.params, batches)
                loss = loss_metrics["loss"]
                state, optimizer_metrics = step.apply_gradients(trainer.optimizer_spec, frozen, state, grads, loss)
                update_metrics.append(jax.device_get(loss_metrics | optimizer_metrics))
                del grads
            end_time = time.perf_counter()
        metrics = dict(input_metrics)
        if update_metrics:
            metrics |= {name: float(np.mean([update[name] for update in update_metrics])) for name in update_metrics[0]}
        if on_metrics:
            seconds = end_time - start_time
            throughput = metrics.get("episode_tokens", metrics["tokens"]) / seconds / model.mesh.size
            durations = {"seconds": seconds, "seconds/update": end_time - update_start_time}
            on_metrics(step_number, metrics | durations | {"tokens_per_second_per_chip": throughput})
        skip_count = skip_count + 1 if metrics.get("skipped") == 1 else 0
        if skip_count == min(MAX_CONSECUTIVE_SKIPS, trainer.num_steps):
            raise FloatingPointError(
                f"The loss or gradient was not finite in {skip_count} consecutive steps, up to step {step_number}"
            )
        is_save_due = time.monotonic() > last_save_time + 60 * config.checkpoint_minutes
        if checkpoints and (step_number % config.checkpoint_every == 0 or all_reduce_any(is_save_due)):
            checkpoints.save_checkpoint(step_number, state)
            last_save_time = time.monotonic()
    return step.merge_trained_params(model, state.params)


def _profile_step(trace_directory: Path | None, step_number: int) -> AbstractContextManager:
    if trace_directory is None:
        return nullcontext()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing Python calls slows the step and obscures the device events.
    return jax.profiler.trace(trace_directory / f"{step_number:06}", profiler_options=options)


def _free_and_get_shape(x: jax.Array) -> jax.ShapeDtypeStruct:
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
    x.delete()
    return shape
