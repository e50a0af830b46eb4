"""Opens a run for writing: on one or several hosts, on a disk or in a bucket."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxmem.distributed import hosts
from jaxmem.distributed.preemption import handle_preemption
from jaxmem.distributed.runtime import configure_process
from jaxmem.errors import InputError
from jaxmem.runs.directory import RunDirectory, lock_directory
from jaxmem.runs.hashing import hash_value
from jaxmem.runs.sync import MANIFEST_FILENAME, RunSync, get_filesystem, is_bucket_uri
from jaxmem.utils.atomic_io import remove_path, translate_write_errors
from jaxmem.utils.progress import console


@contextmanager
def open_run(out: str | Path) -> Iterator[RunDirectory]:
    """Connect the hosts and yield this host's run directory. SIGTERM is handled as preemption within the block."""
    run_uri = _resolve_run_uri(str(out))
    configure_process()
    hosts.initialize_distributed()
    if hosts.get_process_index():
        console.quiet = True
    with handle_preemption(), translate_write_errors(run_uri), ExitStack() as stack:
        if is_bucket_uri(run_uri) or hosts.get_process_count() > 1:
            _validate_shared_storage(run_uri)
        needs_copy = is_bucket_uri(run_uri) or hosts.get_process_index() > 0
        sync = stack.enter_context(_open_working_copy(run_uri)) if needs_copy else None
        hosts.wait_at_barrier()  # Host 0 must not write while the other hosts copy the run.
        yield RunDirectory(sync.local_directory if sync else out, sync, collective=True)


def _resolve_run_uri(out: str) -> str:
    if is_bucket_uri(out) and out.removeprefix("gs://").strip("/"):
        return out.rstrip("/")
    # Path("gs://name") becomes "gs:/name".
    if "://" in out or out.startswith("gs:/"):
        raise InputError(f'{out}: a run must be a local directory or the string "gs://BUCKET/NAME"')
    return str(Path(out).expanduser().resolve())


def _validate_shared_storage(run_uri: str) -> None:
    """Raise InputError unless all hosts see the same writable directory. Each writes a part of every checkpoint."""
    filesystem = get_filesystem(run_uri)

    def write_marker() -> str:
        name = f".mark.partial-{secrets.token_hex(8)}"
        try:
            filesystem.pipe_file(f"{run_uri}/{name}", b"jaxmem")
            uris = filesystem.ls(run_uri, detail=False)  # A bucket may list the directory itself.
            filenames = [Path(uri).name for uri in uris if uri.rstrip("/") not in run_uri]
        except Exception as error:  # The storage clients' errors have no common base class.
            raise InputError(f"{run_uri} is not writable: {error}") from error
        if MANIFEST_FILENAME not in filenames and any(not filename.startswith(".") for filename in filenames):
            filesystem.rm_file(f"{run_uri}/{name}")
            raise InputError(f"{run_uri} is neither a run (no {MANIFEST_FILENAME}) nor an empty directory")
        return name

    marker_uri = f"{run_uri}/{hosts.run_on_primary(write_marker)}"
    is_visible = hosts.all_gather_object(filesystem.exists(marker_uri))
    hosts.run_on_primary(lambda: filesystem.rm_file(marker_uri))
    if not all(is_visible):
        raise InputError(
            f"{run_uri}: host {is_visible.index(False)} does not see what host 0 writes there; "
            "several hosts need a run in gs:// or on a file system that they share"
        )


@contextmanager
def _open_working_copy(run_uri: str) -> Iterator[RunSync]:
    """Create a local copy of the run. Its path is fixed, so the next start deletes the copy of a killed process."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = cache_directory / "jaxmem" / "runs" / f"{hash_value(run_uri)}-{hosts.get_process_index()}"
    with lock_directory(directory, run_uri):
        sync = RunSync(run_uri, directory / "copy" / (Path(run_uri).name or "run"))
        remove_path(sync.local_directory.parent)
        sync.download_run()
        try:
            yield sync
        finally:
            sync.upload_changes()
            remove_path(sync.local_directory.parent)
