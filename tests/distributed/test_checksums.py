import random

import fsspec
import pytest
import xxhash

from jaxmem.distributed import checksums


@pytest.mark.parametrize("size", [0, 1, 1000, 2500])
def test_local_and_remote_checksums_match_the_definition(size, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(checksums, "LOCAL_READ_BYTES", 300)
    content = random.Random(size).randbytes(size)
    digests = "".join(xxhash.xxh3_128_hexdigest(content[i : i + 1000]) for i in range(0, size, 1000))
    expected = {"file": {"size": size, "xxh3": xxhash.xxh3_128_hexdigest(digests.encode())}}
    for directory in (tmp_path, f"memory://{tmp_path.name}"):
        with fsspec.open(f"{directory}/file", "wb") as file:
            file.write(content + b"appended")
        assert checksums.compute_checksums(directory, {"file": size}) == expected
