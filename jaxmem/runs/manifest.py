"""The manifest of a run or export: its stages, and the size and checksum of each file."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from safetensors import SafetensorError, safe_open

from jaxmem.distributed.checksums import Checksum, parse_document, serialize_document
from jaxmem.errors import InputError, validate_format_version
from jaxmem.utils.atomic_io import write_text_atomically

MANIFEST_FORMAT_VERSION = 1

StageInputs = dict[str, Any]  # By flattened recipe key: the setting, or the hash of the content that it refers to.
StageResults = Mapping[str, Any]  # A JSON object. Each stage's module defines its keys in a TypedDict.


class StageRecord(TypedDict):
    """A stage's manifest entry. `results` and `files` are added when the stage finishes."""

    inputs: StageInputs
    results: NotRequired[StageResults]
    files: NotRequired[list[str]]


@dataclass
class Manifest:
    stages: dict[str, StageRecord] = field(default_factory=dict)
    # The valid states of each file, by relative name. There is one, except while the file is being replaced;
    # None is then the state of a file that does not exist yet.
    checksums: dict[str, list[Checksum | None]] = field(default_factory=dict)
    is_import: bool = False

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return an empty manifest if `path` does not exist."""
        if not path.exists():
            return cls()
        try:
            content = path.read_bytes()
            validate_format_version(path, json.loads(content).get("format"), MANIFEST_FORMAT_VERSION)
            document = parse_document(content)
            return cls(dict(document["stages"]), document.get("checksums", {}), "is_import" in document)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {error}; restore it from a backup") from error

    def write_file(self, path: Path) -> None:
        document = {"format": MANIFEST_FORMAT_VERSION, "stages": self.stages, "checksums": self.checksums}
        write_text_atomically(path, serialize_document(document | ({"is_import": True} if self.is_import else {})))

    def get_valid_states(self) -> dict[str, list[Checksum | None]]:
        """Return `checksums`, with an empty list for each stage output that has no recorded checksum."""
        outputs = (name for stage in self.stages.values() for name in stage.get("files", []))
        return {name: [] for name in outputs} | self.checksums


def find_structure_error(path: Path) -> str | None:
    """Return why a file without a recorded checksum cannot be parsed, or None."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                pass
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".toml":
            tomllib.loads(path.read_text(encoding="utf-8"))
        elif path.match("*.zarr/c/*/*"):  # An uncompressed float32 chunk.
            grid = json.loads((path.parents[2] / "zarr.json").read_bytes())["chunk_grid"]
            if path.stat().st_size != 4 * math.prod(grid["configuration"]["chunk_shape"]):
                return "is truncated"
    except (ValueError, KeyError, SafetensorError) as error:
        return f"is damaged: {error}"
    return None
