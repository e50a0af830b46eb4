"""Resumable JSONL shards: an interrupted stage loses at most one shard of work."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmem.errors import InputError, validate_format_version
from jaxmem.runs.directory import RunDirectory
from jaxmem.utils.progress import track_progress

SHARD_FORMAT_VERSION = 1
SHARD_SIZE = 128

ShardRecord = dict[str, Any]


def write_shards(
    run_directory: RunDirectory,
    directory: Path,
    progress_label: str,
    item_count: int,
    generate_records: Callable[[range], Iterable[ShardRecord]],
) -> None:
    """Write the shards that do not exist yet. `generate_records` receives one shard's range of item indices."""
    with track_progress(progress_label, item_count) as update_progress:
        for start in range(0, item_count, SHARD_SIZE):
            indices = range(start, min(start + SHARD_SIZE, item_count))
            if not (path := directory / f"{start:08}.jsonl").exists():
                records = generate_records(indices)
                lines = (json.dumps({"format": SHARD_FORMAT_VERSION} | record, default=str) for record in records)
                run_directory.write_text(path, "".join(f"{line}\n" for line in lines))
            update_progress(indices.stop)


def read_shards(directory: Path) -> Iterator[ShardRecord]:
    for path in sorted(directory.glob("*.jsonl")):
        for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                record = json.loads(line)
            except ValueError as error:
                raise InputError(f"{path}, line {line_number}: not valid JSON") from error
            validate_format_version(path, record.pop("format", None), SHARD_FORMAT_VERSION)
            yield record
