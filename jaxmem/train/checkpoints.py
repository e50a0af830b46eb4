"""Asynchronous Orbax checkpoints that record their SID space."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxmem.distributed.checksums import parse_document, serialize_document
from jaxmem.errors import InputError, validate_format_version
from jaxmem.sid.space import SidSpace
from jaxmem.train.checkpoint_checksums import ChecksumHandler, find_checksum_error, find_truncated_file
from jaxmem.train.tied_heads import restore_with_heads
from jaxmem.utils.atomic_io import translate_write_errors

CHECKPOINT_FORMAT_VERSION = 1


@cache
def _suppress_duplicate_save_errors() -> None:
    """Silence the tracebacks that Orbax and TensorStore print for a failed save, which also raises in the caller."""
    logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))
    # Orbax awaits only the first write that fails.
    logging.getLogger("asyncio").addFilter(lambda record: not (record.exc_info and "OCDBT" in str(record.exc_info[1])))
    previous_hook = sys.unraisablehook

    def handle_unraisable(report: Any) -> None:
        # Each write still in flight calls back, from a native thread, into the event loop that Orbax closed.
        entry_point = report.exc_traceback and report.exc_traceback.tb_frame.f_code
        if entry_point is not asyncio.BaseEventLoop.call_soon_threadsafe.__code__:
            previous_hook(report)

    sys.unraisablehook = handle_unraisable


class CheckpointManager:
    """Keeps the latest complete checkpoint of a pytree. An interrupted save leaves the previous one intact."""

    def __init__(
        self,
        directory: str | Path,
        space: SidSpace | None,
        before_save: Callable[[], None] = lambda: None,
        *,
        checksums: bool = True,
    ) -> None:
        """Open `directory`, which may be in object storage. Every host writes its own shards there.

        With `checksums`, each save includes the checksums of its files, which `restore_latest` verifies.
        """
        self._directory, self._space, self._before_save = directory, space, before_save
        self._checksums = checksums
        self._path = epath.Path(directory if "://" in str(directory) else Path(directory).resolve())
        for path in self._path.glob("*/_CHECKPOINT_METADATA"):
            if path.parent.name.isdecimal():
                self._read_document(path)  # Report damage here, before Orbax parses it.
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        # Trained weights barely compress, and compressing takes longer than writing them.
        tree_handler = (ChecksumHandler if checksums else ocp.PyTreeCheckpointHandler)(use_compression=False)
        registry = ocp.DefaultCheckpointHandlerRegistry()
        registry.add("tree", ocp.args.PyTreeSave, tree_handler)
        registry.add("tree", ocp.args.PyTreeRestore, tree_handler)
        registry.add("about", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._manager = ocp.CheckpointManager(self._path, options=options, handler_registry=registry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with translate_write_errors(self._directory):
            self._manager.close()  # Waits for the save in progress.

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save_checkpoint(self, step: int, tree: Any) -> None:
        _suppress_duplicate_save_errors()
        self._before_save()
        space = self._space and {"levels": self._space.levels, "fingerprint": self._space.fingerprint}
        header = serialize_document({"format": CHECKPOINT_FORMAT_VERSION, "space": space, "checksums": self._checksums})
        items = ocp.args.Composite(tree=ocp.args.PyTreeSave(tree), about=ocp.args.JsonSave(json.loads(header)))
        with translate_write_errors(self._directory):
            self._manager.save(step, args=items, force=True)

    def restore_latest(self, target: Any) -> Any:
        """Restore directly into the shardings of `target`, whose mesh may differ from that of the saved tree."""
        self._manager.wait_until_finished()
        step_directory = self._path / str(self.latest_step)
        header = self._read_document(step_directory / "about" / "metadata")
        validate_format_version(self._directory, header.get("format"), CHECKPOINT_FORMAT_VERSION)
        if self._space:
            self._space.validate_compatible(SidSpace(**header["space"]), f"the checkpoint {self._directory}")
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), target)
        find_damage = find_checksum_error if header.get("checksums") else find_truncated_file
        try:
            if reason := find_damage(step_directory / "tree"):
                self._raise_damaged(reason)
            if "checksums" in header:
                return self._restore_tree(shapes)
            metadata = self._read_document(step_directory / "tree" / "_METADATA")
            return restore_with_heads(self._restore_tree, shapes, metadata)
        except (InputError, jax.errors.JaxRuntimeError):  # The latter is, for example, out of device memory.
            raise
        except Exception as error:  # Orbax raises the base class.
            self._raise_damaged(f"{step_directory} cannot be read: {str(error.__cause__ or error)[:300]}")

    def _restore_tree(self, shapes: Any) -> Any:
        tree = ocp.args.PyTreeRestore(shapes, ocp.checkpoint_utils.construct_restore_args(shapes))
        return self._manager.restore(self.latest_step, args=ocp.args.Composite(tree=tree)).tree

    def _read_document(self, path: epath.Path) -> dict[str, Any]:
        try:
            return parse_document(path.read_bytes())
        except FileNotFoundError:
            self._raise_damaged(f"{path} is missing")
        except ValueError as error:
            self._raise_damaged(f"{path} is damaged: {error}")

    def _raise_damaged(self, reason: str) -> NoReturn:
        raise InputError(f"{reason}; restore it from a backup, or delete {self._directory} to train it again")
