"""Files stored by any release must remain fully readable.

Each directory here was written by a release, with a tiny random model. It is never regenerated: a new format
gets a new directory. Complete runs are tested in test_stored_runs.py.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxmem
from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.memory.integrity import check_integrity
from jaxmem.memory.journal import Journal
from jaxmem.memory.jsonl import import_bank_jsonl
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.loop import train_model
from jaxmem.train.step import OptimizerSpec
from tests import toy

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/expected.json"))]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release_copy(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
def expected(release_copy):
    return json.loads((release_copy / "expected.json").read_text())


def restore_checkpoint(release_copy, name, mesh):
    """Restore checkpoint `name` into a placeholder model with the export's config."""
    model = jaxmem.load_model(release_copy / "export", mesh=mesh)
    placeholder_params = {
        key: jax.tree.map(lambda x: x * 0 + 1, subtree) for key, subtree in model.params.items() if key != "head"
    }
    model = replace(
        model, params=placeholder_params, config=replace(model.config, tie_word_embeddings=True)
    )  # as in training
    with CheckpointManager(release_copy / "checkpoints" / name, model.config.sid_space) as checkpoints:
        if name == "weights":
            return replace(model, params=checkpoints.restore_latest(model.params))
        return train_model(
            model,
            SimpleNamespace(optimizer_spec=OptimizerSpec(OptimizerConfig(), 2), num_steps=2),
            TrainConfig(),
            checkpoints,
        )


@pytest.mark.parametrize("name", ["export/bank.sqlite", "imported.sqlite"])
def test_bank_preserves_texts_history_sources_and_episodes(release_copy, name):
    import_bank_jsonl(release_copy / "bank.jsonl", release_copy / "imported.sqlite")
    with jaxmem.Bank.open(release_copy / name) as bank:
        check_integrity(bank)
        entry, (episode,) = bank.find("disk"), Journal(bank).episodes()
        assert [revision.text for revision in bank.history(entry.sid)] == [
            "Rotate the logs.",
            "Rotate the logs, then compress them.",
        ]
        assert (len(bank), bank.revision, bank.find("007").text) == (3, 2, "Promote the replica.")
        assert bank.sources(entry.sid)[0].tasks == ("disk task",)
        assert bank.history(bank.get_source_sids()["cache"])[-1].note == "outdated"
        assert (episode.played.reads, episode.played.verdict, episode.version) == (
            ((entry.codes, 1),),
            True,
            2,
        )
        assert bank.put(entry.sid, "Later.", expected_version=2).version == 3


def test_codebook_returns_recorded_codes(release_copy, expected):
    codebook = jaxmem.Codebook.load(release_copy / "export" / "codebook.safetensors")
    assert codebook.encode(np.array(expected["vectors"])).tolist() == expected["codes"]


def test_checkpoints_restore(release_copy, expected, one_device):
    final_model, resumed_model = (restore_checkpoint(release_copy, name, one_device) for name in ("weights", "state"))
    np.testing.assert_allclose(final_model.logits(np.array([[5, 600, 17]]))[0, -1, :4], expected["logits"], atol=1e-4)
    toy.assert_trees_close(resumed_model.params["layers"], final_model.params["layers"], 0)


def test_export_returns_recorded_sids(release_copy, expected, one_device):
    with jaxmem.Memory.open(release_copy / "export", mesh=one_device) as memory:
        (hits,), (fused_hits,) = (memory.search(["Disk is full"], mode=mode) for mode in ("generated", "default"))
    assert [[hit.sid, pytest.approx(hit.score, abs=1e-4), hit.text] for hit in hits] == expected["generated"]
    assert {hit.sid for hit in fused_hits} == {hit.sid for hit in hits}


@pytest.mark.parametrize(
    "name", ["bank.sqlite", "codebook.safetensors", "jaxmem.json", "origin.json", "fusion.json", "checkpoint"]
)
def test_newer_format_error_names_the_file(release_copy, name, one_device):
    path = release_copy / "export" / name
    if name == "checkpoint":
        toy.edit_json(next(release_copy.glob("checkpoints/weights/*/about/metadata")), format=99)
    elif path.suffix == ".json":
        toy.edit_json(path, format=99)
    elif path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA user_version = 99")
    else:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() | {"version": "99"}
        save_file({key: x.copy() for key, x in load_file(path).items()}, path, metadata)
    with pytest.raises(jaxmem.InputError, match=rf"{name}.* 99.*(newer|upgrade) jaxmem"):
        jaxmem.Codebook.load(release_copy / "export" / "codebook.safetensors")
        jaxmem.Memory.open(release_copy / "export", mesh=one_device).close()
        restore_checkpoint(release_copy, "weights", one_device)
