import jax
import numpy as np
import pytest

import jaxmem
from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.models.sid_tokens import add_sid_tokens
from jaxmem.sid.space import SidSpace
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.loop import train_model
from jaxmem.train.sft import SFTTrainer, build_sft_samples
from jaxmem.types import Episode
from tests import toy

TRAIN_CONFIG = TrainConfig(row_length=48, checkpoint_every=1)


class Interrupted(Exception):
    pass


def make_trainer(model, epochs=3, learning_rate=1e-2, sample_count=6):
    """Create a trainer in which each sample needs its own row, so an epoch has `sample_count` / 2 steps."""
    samples = build_sft_samples(
        [Episode((segment,)) for segment in toy.make_segments(model.config, [30] * sample_count)], {}
    )
    return SFTTrainer(
        model,
        samples,
        OptimizerConfig(learning_rate=learning_rate),
        TRAIN_CONFIG,
        num_epochs=epochs,
        rows_per_step=2,
        seed=1,
    )


def make_interrupt_callback(last_step):
    def on_metrics(step, metrics):
        if step > last_step:
            raise Interrupted

    return on_metrics


def train_until_interrupt(model, directory, last_step):
    with CheckpointManager(directory, toy.SPACE) as checkpoints, pytest.raises(Interrupted):
        train_model(
            model,
            make_trainer(model),
            TrainConfig(checkpoint_every=last_step),
            checkpoints,
            make_interrupt_callback(last_step),
        )


def resume_training(model, directory):
    steps, config = [], TrainConfig(checkpoint_every=9)  # Saves only after the last step.
    with CheckpointManager(directory, toy.SPACE) as checkpoints:
        model = train_model(model, make_trainer(model), config, checkpoints, lambda step, _: steps.append(step))
    return model.params, steps


@pytest.mark.parametrize("last_step", [2, 3, 4], ids=["before", "at", "after"])
def test_resume_near_epoch_boundary_is_exact(toy_model, tmp_path, last_step):
    train_until_interrupt(toy_model, tmp_path, last_step)
    params, steps = resume_training(toy_model, tmp_path)
    assert steps == list(range(last_step + 1, 10))
    toy.assert_trees_close(params, train_model(toy_model, make_trainer(toy_model), TRAIN_CONFIG).params, 0)


@pytest.mark.parametrize(("minutes", "expected_step"), [(15, None), (1e-9, 9)])
def test_checkpoint_minutes_triggers_save(toy_model, tmp_path, minutes, expected_step):
    with CheckpointManager(tmp_path, toy.SPACE) as checkpoints:
        train_model(toy_model, make_trainer(toy_model), TrainConfig(checkpoint_minutes=minutes), checkpoints)
        assert checkpoints.latest_step == expected_step


def test_resume_on_different_mesh(toy_model, toy_directory, eight_devices, tmp_path):
    train_until_interrupt(toy_model, tmp_path, 7)
    params, _ = resume_training(toy.load_sid_model(toy_directory, eight_devices), tmp_path)
    toy.assert_trees_close(params, train_model(toy_model, make_trainer(toy_model), TRAIN_CONFIG).params, 1e-5)


def test_epochs_are_distinct_permutations(toy_model):
    trainer = make_trainer(toy_model)
    rows = [
        row.tobytes()
        for step_index in range(9)
        for row in np.asarray(trainer.prepare_step(step_index, toy_model).updates[0][0].targets.token)
    ]
    first, second, third = rows[:6], rows[6:12], rows[12:]
    assert len(set(first)) == 6
    assert set(first) == set(second) == set(third)
    assert first != second != third


def test_checkpoint_with_other_codebook_is_rejected(toy_model, tmp_path):
    train_until_interrupt(toy_model, tmp_path, 1)
    other = SidSpace(toy.SPACE.levels, "other")
    with (
        CheckpointManager(tmp_path, other) as checkpoints,
        pytest.raises(jaxmem.InputError, match="another codebook"),
    ):
        train_model(toy_model, make_trainer(toy_model), TRAIN_CONFIG, checkpoints)


def test_non_finite_steps_leave_state_unchanged_and_raise(toy_model, tmp_path):
    trainer = make_trainer(toy_model, epochs=5)
    prepare_step = trainer.prepare_step

    def prepare_nan_step(step_index, policy):
        inputs = prepare_step(step_index, policy)
        ((batch,),) = inputs.updates
        weight = batch.targets.weight * (np.nan if step_index >= 2 else 1)
        return inputs._replace(updates=[[batch.replace(targets=batch.targets.replace(weight=weight))]])

    trainer.prepare_step, saved_states = prepare_nan_step, []
    with (
        CheckpointManager(tmp_path, toy.SPACE) as checkpoints,
        pytest.raises(FloatingPointError, match="step 12"),
    ):
        checkpoints.save_checkpoint = lambda step, state: saved_states.append(jax.tree.map(np.array, state))
        train_model(toy_model, trainer, TRAIN_CONFIG, checkpoints)
    assert len(saved_states) == 11
    toy.assert_trees_close(saved_states[-1], saved_states[1], 0)


def test_small_updates_survive_bfloat16(toy_directory, tmp_path, one_device):
    toy.load_reference_model(toy_directory).bfloat16().save_pretrained(tmp_path)
    deltas = []
    for dtype in ("float32", "bfloat16"):
        model = add_sid_tokens(jaxmem.load_model(tmp_path, dtype, one_device), toy.SPACE, 600)
        trainer = make_trainer(model, epochs=50, learning_rate=4e-6, sample_count=2)
        assert trainer.optimizer_spec.num_steps == 50
        trained = train_model(model, trainer, TRAIN_CONFIG).params["layers"]["up"]
        deltas.append(np.float64(trained) - np.float64(model.params["layers"]["up"]))
    float32_delta, bfloat16_delta = deltas
    assert np.abs(float32_delta).mean() > 5e-5
    assert np.abs(bfloat16_delta - float32_delta).mean() < 0.05 * np.abs(float32_delta).mean()


# Last in the file, because `compiled` clears the in-memory caches that the tests above share.
@pytest.mark.parametrize("mesh", ["one_device", "eight_devices"])
def test_training_and_resume_compile_once(request, toy_directory, tmp_path, compiled, mesh):
    model = toy.load_sid_model(toy_directory, request.getfixturevalue(mesh))
    train_until_interrupt(model, tmp_path, 4)
    resume_training(model, tmp_path)
    assert (compiled.count("compute_gradients"), compiled.count("_apply_gradients_jit")) == (1, 1)
