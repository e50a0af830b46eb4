import resource
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxmem.errors import InputError
from jaxmem.train.checkpoints import CheckpointManager
from tests.damage import DAMAGE_KINDS, damage_file, list_files


def make_tree(size):
    return {"weights": jax.device_put(np.arange(1, size + 1, dtype=np.float32))}


def restore_weights(directory, size):
    with CheckpointManager(directory, None) as checkpoints:
        return checkpoints.restore_latest(make_tree(size))["weights"].tolist()


@pytest.mark.parametrize("kind", DAMAGE_KINDS)
def test_damaged_checkpoint_file_is_rejected_by_name_or_unused(kind, tmp_path):
    with CheckpointManager(tmp_path, None) as checkpoints:
        checkpoints.save_checkpoint(3, make_tree(5000))
    for path in list_files(tmp_path):
        original = damage_file(path, kind)
        try:
            assert restore_weights(tmp_path, 5000) == list(range(1, 5001))
        except InputError as error:
            assert str(path) in str(error) and f"delete {tmp_path}" in str(error)
        path.write_bytes(original)


def test_truncated_checkpoint_without_checksums_is_rejected(command, tmp_path):
    release = shutil.copytree(Path(__file__).parents[1] / "formats" / "d0359d7", tmp_path / "release")
    run = release / "retrieval"
    shutil.rmtree(run / "hf")
    for directory in (run / "checkpoints").iterdir():
        path = max(list_files(directory), key=lambda path: path.stat().st_size)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    status, _, error = command("run", run / "config.toml", "--out", run)
    assert status == 2 and "is truncated" in error


def test_failed_save_keeps_the_previous_checkpoint(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with CheckpointManager(tmp_path, None) as checkpoints:
        checkpoints.save_checkpoint(1, make_tree(10))
    large_tree = make_tree(2**23)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with (
            pytest.raises(InputError, match="could not be written"),
            CheckpointManager(tmp_path, None) as checkpoints,
        ):
            checkpoints.save_checkpoint(2, large_tree)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert restore_weights(tmp_path, 10) == list(range(1, 11))
