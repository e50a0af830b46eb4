"""File checksums inside an Orbax checkpoint. They are written before its commit, so both are saved atomically."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from jaxmem.distributed import hosts
from jaxmem.distributed.checksums import (
    Checksum,
    compute_checksums,
    describe_mismatch,
    list_file_sizes,
    parse_document,
    serialize_document,
)

CHECKSUMS_FILE = "checksums.json"


class ChecksumHandler(ocp.PyTreeCheckpointHandler):
    """Each host hashes the files that it wrote, in Orbax's background thread. Host 0 merges the results."""

    async def async_save(self, directory: Any, *args: Any, **kwargs: Any) -> list[Any]:
        def write_host_checksums() -> None:
            root, prefix = epath.Path(str(directory)), f"ocdbt.process_{jax.process_index()}"
            sizes = {f"{prefix}/{name}": size for name, size in list_file_sizes(root / prefix).items()}
            checksums = compute_checksums(str(root), sizes)
            (root / f"checksums.{jax.process_index()}").write_text(json.dumps(checksums))

        # Orbax waits for these in order.
        return [*(await super().async_save(directory, *args, **kwargs) or []), _LazyFuture(write_host_checksums)]

    def finalize(self, directory: epath.Path) -> None:
        super().finalize(directory)
        checksums: dict[str, Checksum] = {}
        for process_index in range(jax.process_count()):
            path = directory / f"checksums.{process_index}"
            checksums |= json.loads(path.read_text())
            path.unlink()
        sizes = {name: size for name, size in list_file_sizes(str(directory)).items() if name not in checksums}
        checksums |= compute_checksums(str(directory), sizes)
        (directory / CHECKSUMS_FILE).write_text(serialize_document({"checksums": checksums}))


def find_checksum_error(directory: epath.Path) -> str | None:
    """Describe the first damaged file of a tree that ChecksumHandler saved. All hosts call this together."""
    path = directory / CHECKSUMS_FILE
    try:
        expected = parse_document(path.read_bytes())["checksums"]
    except FileNotFoundError:
        return f"{path} is missing"
    except (ValueError, KeyError) as error:
        return f"{path} is damaged: {error}"
    sizes = hosts.run_on_primary(lambda: list_file_sizes(str(directory)))
    actual = compute_checksums(str(directory), {n: sizes[n] for n in expected if n in sizes}, collective=True)
    for name, checksum in expected.items():
        if actual.get(name) != checksum:
            return f"{directory / name} {describe_mismatch(actual.get(name), checksum)}"
    return None


def find_truncated_file(directory: epath.Path) -> str | None:
    """Describe the first truncated file of a tree without checksums. TensorStore reads past the end without error."""
    spec = f"{directory}/" if "://" in str(directory) else {"driver": "file", "path": f"{directory}/"}
    store, sizes = ts.KvStore.open(spec).result(), list_file_sizes(str(directory))
    locations = [ts.ocdbt.dump(store).result()["versions"][-1]["root"]["location"]]
    while locations:
        location = locations.pop()
        kind, base_path, relative_path, offset, length = location.split(":")
        name = base_path + relative_path
        if sizes.get(name, 0) < int(offset) + int(length):
            return f"{directory / name} is truncated or missing"
        if kind == "btreenode":
            entries = ts.ocdbt.dump(store, location).result()["entries"]
            locations += filter(None, (entry.get("indirect_value", entry.get("location")) for entry in entries))
    return None


@dataclass(frozen=True)
class _LazyFuture:
    """A future that runs `function` when Orbax waits for it."""

    function: Callable[[], None]

    def result(self, timeout: float | None = None) -> None:
        self.function()

    def cancel(self) -> None:
        pass
