"""Atomic writes of files and directories."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxmem.errors import InputError

_WRITE_ERROR_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def translate_write_errors(path: str | Path) -> Iterator[None]:
    """Raise InputError for a full disk or quota. Native libraries report these only in an error's text."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for message in _WRITE_ERROR_MESSAGES:
            if message in str(error):
                advice = "free disk space and repeat the command"
                raise InputError(f"{path} could not be written: {message}; {advice}") from error
        raise


def validate_output_directory(output_directory: Path, operation_name: str = "an export") -> None:
    """Raise InputError unless `output_directory` is empty or can be created."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(
            f"{output_directory} already exists and is not an empty directory; {operation_name} never overwrites files"
        )
    _validate_creatable(output_directory)


@contextmanager
def temporary_path(target: Path) -> Iterator[Path]:
    """Yield a path on the same file system as `target`, and delete it when the block exits."""
    _validate_creatable(target)
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as temporary_directory:
            yield Path(temporary_directory) / target.name


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` if the block succeeds.

    A file replaces an existing file. A directory replaces only an empty directory.
    """
    with temporary_path(target) as staging_path:
        yield staging_path
        for path in [staging_path, *staging_path.rglob("*")]:
            if path.is_file():
                sync_file(path)
        staging_path.replace(target)


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text_atomically(target: Path, text: str) -> None:
    with atomic_write(target) as staging_path:
        staging_path.write_text(text, encoding="utf-8")


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _validate_creatable(path: Path) -> None:
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not ancestor.is_dir():
        raise InputError(f"{path} cannot be created: {ancestor} is a file")
