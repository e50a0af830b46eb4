"""The layout of a run directory, and access to its manifest and checksummed files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from jaxmem.distributed import hosts
from jaxmem.distributed.checksums import Checksum, compute_checksums, compute_file_checksum, describe_mismatch
from jaxmem.errors import InputError
from jaxmem.runs.logger import RunLogger
from jaxmem.runs.manifest import Manifest, StageRecord, StageResults, find_structure_error
from jaxmem.runs.sync import MANIFEST_FILENAME, RunSync, is_bucket_uri, is_subpath
from jaxmem.utils.atomic_io import atomic_write, remove_path, sync_file

EXPORT_MANIFEST_FILENAME = "origin.json"


class RunDirectory:
    """The paths and manifest of a run. A run stores no path to itself, so it can be moved.

    With `sync`, the paths are in a local working copy, and the run itself is at `run_uri`. All hosts must call
    `list_files`, `has_stage_outputs` and `remove_paths` together. With `collective`, all hosts have opened the run:
    they must then also call `verify_files` and `record_checksums` together, and each file is hashed only once.
    """

    def __init__(self, path: str | Path, sync: RunSync | None = None, *, collective: bool = False) -> None:
        if "://" in str(path):
            raise InputError(f"{path}: this operation needs a run on a local disk; copy it with `gcloud storage cp -r`")
        self.path, self._sync = Path(path).expanduser(), sync
        self.run_uri = sync.run_uri if sync else str(self.path)
        self.config_path = self.path / "config.toml"
        self.embeddings_path = self.path / "embeddings.zarr"
        self.codebook_path = self.path / "codebook.safetensors"
        self.bank_path = self.path / "bank.sqlite"
        self.index_path = self.path / "index.safetensors"
        self.fusion_path = self.path / "fusion.json"
        self.hf_directory = self.path / "hf"
        self.adapter_directory = self.path / "adapter"
        self.demonstrations_directory = self.path / "demonstrations"
        self.cold_start_directory = self.path / "cold_start"
        self.scratch_model_directory = self.path / "scratch"
        self.merges_directory = self.path / "merges"
        self.built_bank_path = self.path / "banks" / "built.sqlite"
        self.pre_drift_bank_path = self.path / "banks" / "before_drift.sqlite"
        self.evolution_directory = self.path / "evolution"
        self.roles_directory = self.path / "roles"
        self.metrics_path = self.path / "metrics.json"
        self.report_path = self.path / "report.html"
        self.logger = RunLogger(self.path)
        self._manifest_path = self.path / MANIFEST_FILENAME
        self._collective = collective
        self._checksum_cache: dict[str, Checksum] = {}

    def get_weights_directory(self, stage: str) -> Path:
        """Return the directory of the weights that a training stage produces."""
        return self.path / "checkpoints" / stage / "weights"

    def get_train_state_directory(self, stage: str) -> Path:
        """Return the directory of the checkpoints that an unfinished training stage resumes from."""
        return self.path / "checkpoints" / stage / "state"

    def get_profile_directory(self, stage: str) -> Path:
        return self.path / "profile" / stage

    def get_baseline_directory(self, mode: str) -> Path:
        """Return the run directory of the same recipe with another Memex memory mode."""
        return self.path / "baselines" / mode

    def get_model_directory(self, role: str) -> Path:
        """Return the directory of a role's exported model. The retriever is the run's main model."""
        return self.hf_directory if role == "retriever" else self.roles_directory / role

    def get_adapter_directory(self, role: str) -> Path:
        return self.adapter_directory if role == "retriever" else self.roles_directory / f"{role}-adapter"

    def list_files(self, paths: Sequence[Path]) -> list[str]:
        """Return the relative names of the local and remote files at or under `paths`."""

        def find_names() -> list[str]:
            local_files = (file for path in paths for file in [path, *path.rglob("*")] if file.is_file())
            remote_names = filter(self._make_filter(paths), self._list_remote_files())
            return sorted({*map(self._get_relative_name, local_files), *remote_names})

        return hosts.run_on_primary(find_names)

    def remove_paths(self, *paths: Path) -> None:
        self.discard_checksums(*paths)
        for path in paths:
            remove_path(path)
            if self._sync:
                self._sync.remove_remote_path(self._get_relative_name(path))
        hosts.wait_at_barrier()

    def get_canonical_uri(self, path: Path) -> str:
        """Map a path in the working copy to its URI in the run. Checkpoints exist only at such URIs."""
        return f"{self.run_uri}/{self._get_relative_name(path)}"

    def fetch_export(self, directory: Path) -> Path:
        """Make an exported model's `directory` readable on this host, verify it and return it."""
        if self._sync:
            self._sync.fetch_directory(self._get_relative_name(directory))
        self.verify_files(directory)
        return directory

    def upload_changes(self, min_interval_seconds: float = 0) -> None:
        """Upload changes to the working copy, unless the last upload was within `min_interval_seconds`."""
        if self._sync:
            self._sync.upload_changes(min_interval_seconds)

    def validate_exists(self, path: Path) -> Path:
        """Return `path`, which must exist and pass `verify_files`."""
        self.verify_files(path)
        if not path.exists():
            raise InputError(f"{self.run_uri} is not a finished run: it has no {path.name}")
        return path

    def validate_run_or_empty(self) -> None:
        if not self._manifest_path.exists() and any(self.path.glob("[!.]*")):
            raise InputError(f"{self.run_uri} is neither a run (no {self._manifest_path.name}) nor an empty directory")
        if Manifest.from_file(self._manifest_path).is_import:
            raise InputError(f"{self.run_uri} is an import: neither a run to resume nor an empty directory")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for this process, and delete the temporary files that a killed process left."""
        self.validate_run_or_empty()
        with lock_directory(self.path, self.run_uri):
            hint = "another process has changed the run; restart the command"
            hosts.validate_same_across_hosts({MANIFEST_FILENAME: self.read_manifest()}, hint)
            for temporary_path in list(self.path.rglob(".*.partial-*")):
                remove_path(temporary_path)
            self._write_manifest(Manifest.from_file(self._manifest_path))
            yield

    def read_manifest(self) -> dict[str, StageRecord]:
        """Return the record of each stage that has started."""
        return Manifest.from_file(self._manifest_path).stages

    def get_stage_results(self, stage: str) -> StageResults | None:
        """Return the stage's results, or None unless it has finished."""
        record = self.read_manifest().get(stage)
        return record.get("results") if record else None

    def validate_search_format(self) -> None:
        """Reject a run or export whose search was fitted with a `rerank_weight`, which would be ignored."""
        if "rerank_weight" in (self.get_stage_results("evaluate") or {}):
            raise InputError(
                f"{self._manifest_path} has a rerank_weight, which is no longer supported; upgrade the run with "
                "`jaxmem run RUN/config.toml --out RUN`, then repeat any export"
            )

    def has_stage_outputs(self, stage: str) -> bool:
        """Return whether all files of a finished stage exist. Raises InputError if one is damaged."""
        if self.find_missing_files(stage):
            return False
        self._verify_names(set(self.read_manifest()[stage]["files"]).__contains__, missing_ok=False)
        return True

    def find_missing_files(self, stage: str) -> list[str]:
        names = set(self.read_manifest()[stage].get("files", []))
        return hosts.run_on_primary(lambda: sorted(self._select_missing(names)))

    def verify_files(self, *paths: Path, missing_ok: bool = False) -> None:
        """Raise InputError if a recorded file at or under `paths` is missing, truncated or altered."""
        self._verify_names(self._make_filter(paths), missing_ok)

    def record_checksums(self, *paths: Path) -> None:
        """Record the files at or under `paths` that have no checksum yet. A bank has its own checksums."""
        self._write_manifest(self._add_checksums(paths))

    def discard_checksums(self, *paths: Path, only_missing: bool = False) -> None:
        """Call before the files at or under `paths` are deleted or rewritten."""
        manifest, is_selected = Manifest.from_file(self._manifest_path), self._make_filter(paths)
        names = set(filter(is_selected, manifest.checksums))
        if only_missing:
            names = self._select_missing(names)
        for name in names:
            del manifest.checksums[name]
            self._checksum_cache.pop(name, None)
        if names:
            self._write_manifest(manifest)

    @contextmanager
    def replace_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path that then replaces `path`. A kill at any point leaves a valid checksum."""
        name = self._get_relative_name(path)
        with atomic_write(path) as temporary_path:
            yield temporary_path
            checksum, manifest = compute_file_checksum(temporary_path), Manifest.from_file(self._manifest_path)
            old_states = manifest.checksums.get(name) or [compute_file_checksum(path) if path.exists() else None]
            manifest.checksums[name] = [*old_states, checksum]
            self._write_manifest(manifest)
        manifest.checksums[name] = [checksum]
        self._checksum_cache.pop(name, None)
        self._write_manifest(manifest)

    def write_text(self, path: Path, text: str) -> None:
        with self.replace_file(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def record_events(self) -> None:
        """Record the checksum of the event log at its current length, and upload. Appends keep it valid."""
        manifest, path = Manifest.from_file(self._manifest_path), self.logger.events_path
        if path.exists():
            sync_file(path)  # After a power failure, the log must not be shorter than its record.
            manifest.checksums[self._get_relative_name(path)] = [compute_file_checksum(path)]
        self._write_manifest(manifest)

    def rewind_log(self, stage: str, step: int = 0) -> None:
        """Discard the stage's events and sample episodes after `step`, and update their checksums."""
        self.discard_checksums(self.logger.events_path, self.logger.episodes_directory / stage)
        self.logger.discard_after_step(stage, step)
        self.record_events()

    def update_manifest(self, stage: str, record: StageRecord | None, outputs: Sequence[Path] = ()) -> None:
        """Set or delete a stage's record and, in the same atomic write, store the checksums of `outputs`."""
        manifest = self._add_checksums(outputs) if outputs else Manifest.from_file(self._manifest_path)
        manifest.stages = {name: value for name, value in (manifest.stages | {stage: record}).items() if value}
        self._write_manifest(manifest)

    def record_import(self) -> None:
        """Record all files, and that `jaxmem run` must not build over them."""
        self._write_manifest(replace(self._add_checksums([self.path]), is_import=True))

    def _add_checksums(self, paths: Sequence[Path]) -> Manifest:
        manifest = Manifest.from_file(self._manifest_path)
        skipped_names = self._run_on_primary(lambda: [*manifest.checksums, self._manifest_path.name])
        names = set(self.list_files(paths)).difference(skipped_names)
        checksums = self._compute_checksums(sorted(name for name in names if not name.endswith(".sqlite")), {})
        manifest.checksums |= {name: [checksum] for name, checksum in checksums.items()}
        return manifest

    def _verify_names(self, is_selected: Callable[[str], bool], missing_ok: bool) -> None:
        if not self._manifest_path.exists() and self.logger.events_path.exists():
            raise InputError(f"{self._manifest_path} is missing; restore it from a backup")
        states = self._run_on_primary(lambda: Manifest.from_file(self._manifest_path).get_valid_states())
        states = {name: valid_states for name, valid_states in states.items() if is_selected(name)}
        # The event log may have grown since its checksum was recorded, so only that prefix is hashed.
        log_name = self._get_relative_name(self.logger.events_path)
        log_checksums = [checksum for checksum in states.get(log_name, ()) if checksum]
        prefix_sizes = {log_name: log_checksums[-1]["size"]} if log_checksums else {}
        checksums = self._compute_checksums([name for name in states if states[name]], prefix_sizes)

        def find_error() -> str | None:
            # Another process may have replaced a file while it was hashed.
            new_states = Manifest.from_file(self._manifest_path).checksums
            remote_names = self._list_remote_files() if states else ()
            for name, valid_states in states.items():
                path, actual = self.path / name, checksums.get(name)
                if actual in valid_states + new_states.get(name, []):
                    continue
                if not path.exists() and name not in remote_names:
                    error = None if missing_ok else "is missing"
                elif expected := next(filter(None, valid_states), None):
                    error = describe_mismatch(actual, expected)
                else:
                    error = find_structure_error(path) if path.exists() else None
                if error:
                    return f"{self.run_uri}/{name} {error}; {self._get_remedy(path)}"
            return None

        if message := self._run_on_primary(find_error):
            raise InputError(message)

    def _compute_checksums(self, names: Sequence[str], prefix_sizes: dict[str, int]) -> dict[str, Checksum]:
        """Hash the named files that exist. The hosts share the work, except for files that only host 0 can read."""

        def get_sizes() -> tuple[dict[str, Checksum], dict[str, int], dict[str, int]]:
            cached_checksums = {name: self._checksum_cache[name] for name in names if name in self._checksum_cache}
            paths = {name: self.path / name for name in names if name not in cached_checksums}
            local_sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
            local_sizes = {name: min(size, prefix_sizes.get(name, size)) for name, size in local_sizes.items()}
            remote_names = paths.keys() - local_sizes.keys()
            remote_sizes = self._sync.list_sizes() if self._sync and remote_names else {}
            remote_sizes = {name: remote_sizes[name] for name in remote_names & remote_sizes.keys()}
            return cached_checksums, local_sizes, remote_sizes

        checksums, local_sizes, shared_sizes = self._run_on_primary(get_sizes)
        if is_bucket_uri(self.run_uri):
            checksums |= self._run_on_primary(lambda: compute_checksums(self.path, local_sizes))
        else:
            shared_sizes |= local_sizes
        checksums |= compute_checksums(self.run_uri, shared_sizes, collective=self._collective)
        if self._collective:
            self._checksum_cache |= {name: checksums[name] for name in checksums if name not in prefix_sizes}
        return checksums

    def _get_remedy(self, path: Path) -> str:
        if Manifest.from_file(self._manifest_path).is_import:
            return "restore it from a backup, or repeat the import"
        if path == self.config_path:
            return "restore it from a backup, or move it out of the run and repeat `jaxmem run` with your recipe"
        return "restore it from a backup, or repeat `jaxmem run` without it"

    def _run_on_primary[T](self, function: Callable[[], T]) -> T:
        return hosts.run_on_primary(function) if self._collective else function()

    def _make_filter(self, paths: Sequence[Path]) -> Callable[[str], bool]:
        prefixes = [self._get_relative_name(path) for path in paths]
        return lambda name: any(prefix == "." or is_subpath(name, prefix) for prefix in prefixes)

    def _get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _list_remote_files(self) -> set[str]:
        return set(self._sync.list_sizes()) if self._sync else set()

    def _select_missing(self, names: set[str]) -> set[str]:
        return {name for name in names - self._list_remote_files() if not (self.path / name).exists()}

    def _write_manifest(self, manifest: Manifest) -> None:
        manifest.write_file(self._manifest_path)
        self.upload_changes()


class ExportDirectory(RunDirectory):
    """A read-only export: the files that search needs, with the model at the top level and a reduced manifest."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.hf_directory = self.path
        # The manifest has another name, so that `jaxmem run` never mistakes an export for a run.
        self._manifest_path = self.path / EXPORT_MANIFEST_FILENAME

    def _get_remedy(self, path: Path) -> str:
        return "restore it from a backup, or repeat the export"


def open_run_or_export(path: str | Path) -> RunDirectory:
    export = ExportDirectory(path)
    if (export.path / EXPORT_MANIFEST_FILENAME).exists():
        return export
    if export.bank_path.exists() and (export.path / "config.json").exists():
        raise InputError(f"{export.path / EXPORT_MANIFEST_FILENAME} is missing; restore it, or repeat the export")
    return RunDirectory(path)


def lock_directory(directory: Path, run_uri: str) -> AbstractContextManager:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{run_uri} is in use by another process") from error
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from error
