"""Sizes and XXH3 checksums of local or remote files, and JSON documents that contain their own checksum."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import xxhash
from fsspec import AbstractFileSystem, url_to_fs

from jaxmem.distributed import hosts

# Part of the storage format: a file's checksum is the hash of its blocks' hashes, so blocks hash in parallel.
BLOCK_BYTES = 2**25
LOCAL_READ_BYTES = 2**18  # Fits in the CPU cache.
THREAD_COUNT = 16


class Checksum(TypedDict):
    size: int
    xxh3: str


def compute_checksums(
    directory: str | Path, sizes: Mapping[str, int], *, collective: bool = False
) -> dict[str, Checksum]:
    """Hash the first `sizes[name]` bytes of each file `directory/name`. `directory` may be a URI.

    With `collective`, all hosts call this together with equal arguments, and they divide the blocks.
    """
    filesystem, root = resolve_directory(directory)
    offsets = {name: range(0, size, BLOCK_BYTES) for name, size in sizes.items()}
    blocks = [(name, offset) for name in sorted(sizes) for offset in offsets[name]]
    if collective:
        blocks = blocks[hosts.get_process_index() :: hosts.get_process_count()]

    def hash_block(block: tuple[str, int]) -> tuple[str, str]:
        name, start = block
        end = min(start + BLOCK_BYTES, sizes[name])
        if "://" in str(directory):
            digest = xxhash.xxh3_128_hexdigest(filesystem.cat_file(f"{root}/{name}", start=start, end=end))
        else:
            digest = _hash_local_range(Path(root, name), start, end)
        return f"{name}:{start}", digest

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        digests = dict(pool.map(hash_block, blocks))
    if collective:
        digests = hosts.all_gather_dict(digests)
    block_digests = {name: "".join(digests[f"{name}:{start}"] for start in offsets[name]).encode() for name in sizes}
    return {
        name: Checksum(size=size, xxh3=xxhash.xxh3_128_hexdigest(block_digests[name])) for name, size in sizes.items()
    }


def compute_file_checksum(path: Path) -> Checksum:
    return compute_checksums(path.parent, {path.name: path.stat().st_size})[path.name]


def resolve_directory(directory: str | Path) -> tuple[AbstractFileSystem, str]:
    """Return the file system of a local path or URI, and the path within that file system."""
    if "://" in str(directory):
        return url_to_fs(str(directory))
    return url_to_fs("file:///")[0], str(Path(directory).absolute())


def list_file_sizes(directory: str | Path) -> dict[str, int]:
    """Return the size of each file under `directory`, by relative name."""
    filesystem, root = resolve_directory(directory)
    files = filesystem.find(root, detail=True)
    return {path.removeprefix(f"{root}/"): info["size"] for path, info in files.items() if not path.endswith("/")}


def describe_mismatch(actual: Checksum | None, expected: Checksum) -> str:
    if actual is None:
        return "is missing"
    if actual["size"] != expected["size"]:
        return f"is damaged: it has {actual['size']:,} bytes, expected {expected['size']:,}"
    return "is damaged: its checksum differs from the recorded one"


def serialize_document(document: Mapping[str, Any]) -> str:
    """Return `document` as JSON, with an additional key "xxh3" that covers all other keys."""
    document = json.loads(json.dumps(document))
    return json.dumps(document | {"xxh3": _hash_document(document)}, indent=1) + "\n"


def parse_document(content: bytes) -> dict[str, Any]:
    """Invert `serialize_document`. Raises ValueError if `content` was truncated or altered.

    A document without the keys "checksums" and "xxh3" predates checksums, and is not verified.
    """
    document = json.loads(content)
    if not isinstance(document, dict):
        raise ValueError(f"expected a JSON object, not {type(document).__name__}")
    if {"checksums", "xxh3"} & document.keys() and document.pop("xxh3", None) != _hash_document(document):
        raise ValueError("its checksum differs from the recorded one")
    return document


def _hash_document(document: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(document).encode())


def _hash_local_range(path: Path, start: int, end: int) -> str:
    hasher, buffer = xxhash.xxh3_128(), memoryview(bytearray(LOCAL_READ_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while byte_count := file.readinto(buffer[: end - file.tell()]):
            hasher.update(buffer[:byte_count])
    return hasher.hexdigest()
