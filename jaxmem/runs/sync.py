"""Synchronizes a local working copy with a run in object storage or on a shared file system."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec
from fsspec.spec import AbstractFileSystem

from jaxmem.config.extras import get_install_command
from jaxmem.distributed import hosts
from jaxmem.distributed.checksums import list_file_sizes
from jaxmem.distributed.preemption import defer_termination
from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank
from jaxmem.utils.atomic_io import atomic_write

MANIFEST_FILENAME = "stages.json"
# Not downloaded by default: they are too large for every host, or are runs with their own working copy.
REMOTE_ONLY_DIRECTORIES = ("checkpoints", "hf", "adapter", "roles", "profile", "baselines")


def is_bucket_uri(run_uri: str) -> bool:
    return run_uri.startswith("gs://")


def get_filesystem(run_uri: str) -> AbstractFileSystem:
    if not is_bucket_uri(run_uri):
        return fsspec.filesystem("file", auto_mkdir=True)
    if not find_spec("gcsfs"):
        raise InputError(f"{run_uri}: a run in a bucket needs gcsfs: {get_install_command('gcs')}")
    # A cached listing would hide the writes of other hosts. Orbax's client reads this setting too.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return fsspec.filesystem("gcs")


class RunSync:
    """A working copy of the run at `run_uri`. Host 0 uploads its changes; those of other hosts are discarded."""

    def __init__(self, run_uri: str, local_directory: Path) -> None:
        self.run_uri, self.local_directory, self._filesystem = run_uri, local_directory, get_filesystem(run_uri)
        self._signatures: dict[str, tuple[int, ...]] = {}  # Each file's signature at its last transfer.
        self._last_upload_time = -math.inf

    def list_sizes(self) -> dict[str, int]:
        """Return the size of each remote file by its relative name."""
        return list_file_sizes(self.run_uri)

    def download_run(self) -> None:
        self.local_directory.mkdir(parents=True)
        for name in filter(_should_sync, self.list_sizes()):
            if name.partition("/")[0] not in REMOTE_ONLY_DIRECTORIES:
                self._download_file(name)

    def fetch_directory(self, directory: str) -> None:
        """Make one of the REMOTE_ONLY_DIRECTORIES readable in the working copy."""
        if (self.local_directory / directory).exists():
            return
        if not is_bucket_uri(self.run_uri):
            (self.local_directory / directory).symlink_to(Path(self.run_uri, directory))
            return
        for name in self.list_sizes():
            if name.startswith(f"{directory}/"):
                self._download_file(name)

    def upload_changes(self, min_interval_seconds: float = 0) -> None:
        """Upload the changed files. The manifest is uploaded last, so it never lists a file that is missing."""
        if hosts.get_process_index() or time.monotonic() < self._last_upload_time + min_interval_seconds:
            return
        with defer_termination():
            files = filter(Path.is_file, self.local_directory.rglob("*"))
            names = (file.relative_to(self.local_directory).as_posix() for file in files)
            signatures = {name: self._get_signature(name) for name in names if _should_sync(name)}
            for name in self._signatures.keys() - signatures.keys():
                self.remove_remote_path(name)
            for name in sorted(signatures, key=lambda name: (name == MANIFEST_FILENAME, name)):
                if signatures[name] != self._signatures.get(name):
                    with _snapshot_file(self.local_directory / name) as file:
                        self._filesystem.put_file(str(file), f"{self.run_uri}/{name}")
                    self._signatures[name] = signatures[name]
        self._last_upload_time = time.monotonic()

    def remove_remote_path(self, name: str) -> None:
        """Delete a file or directory from the remote run."""
        self._signatures = {file: value for file, value in self._signatures.items() if not is_subpath(file, name)}
        if hosts.get_process_index() == 0 and self._filesystem.exists(f"{self.run_uri}/{name}"):
            self._filesystem.rm(f"{self.run_uri}/{name}", recursive=True)

    def _download_file(self, name: str) -> None:
        with atomic_write(self.local_directory / name) as temporary_path:
            if is_bucket_uri(self.run_uri):
                self._filesystem.get_file(f"{self.run_uri}/{name}", str(temporary_path))
            else:
                with _snapshot_file(Path(self.run_uri, name)) as file:
                    shutil.copyfile(file, temporary_path)
        self._signatures[name] = self._get_signature(name)

    def _get_signature(self, name: str) -> tuple[int, ...]:
        file_stat = (self.local_directory / name).stat()
        return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


def is_subpath(name: str, directory: str) -> bool:
    return f"{name}/".startswith(f"{directory}/")


def _should_sync(name: str) -> bool:
    """Return False for locks, temporary files and SQLite rollback journals."""
    return not (name.endswith(".sqlite-journal") or any(part.startswith(".") for part in name.split("/")))


@contextmanager
def _snapshot_file(file: Path) -> Iterator[Path]:
    """Yield `file` or, if another thread or process may be writing to it, a consistent copy."""
    with TemporaryDirectory() as directory:
        snapshot_path = Path(directory, file.name)
        if file.suffix == ".sqlite":
            with Bank.open(file) as bank:
                bank.snapshot(snapshot_path)
        elif "tfevents" in file.name:
            shutil.copyfile(file, snapshot_path)
        yield snapshot_path if snapshot_path.exists() else file
