"""Seeded damage to stored files."""

import random

DAMAGE_KINDS = ("truncate", "zero", "flip")


def damage_file(path, kind, seed=0):
    """Truncate the file, zero 512 bytes of it or flip one bit. Return its original content."""
    original = path.read_bytes()
    offset = random.Random(f"{seed} {kind} {len(original)}").randrange(len(original))
    offset = max(len(original[: offset + 1].rstrip(b"\0")) - 1, 0)  # Not in padding.
    if kind == "truncate":
        path.write_bytes(original[:offset])
    elif kind == "zero":
        path.write_bytes((original[:offset] + bytes(512) + original[offset + 512 :])[: len(original)])
    else:
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
    return original


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)


def run_with_all_files_damaged(directory, run_command, seed=0):
    """Damage every file, then restore in turn each one that the command rejects by name, until it succeeds.

    `run_command` returns the exit status, a result and stderr. Returns the result and the rejected names.
    """
    originals = {
        path: damage_file(path, DAMAGE_KINDS[(index + seed) % len(DAMAGE_KINDS)], seed)
        for index, path in enumerate(list_files(directory))
    }
    rejected_names = []
    while True:
        status, result, error = run_command()
        if status == 0:
            return result, rejected_names
        assert status == 2 and error.splitlines()[-1].startswith("error: "), error
        named_paths = [path for path in originals if str(path) in error]
        assert named_paths, error
        path = max(named_paths, key=lambda path: len(str(path)))
        path.write_bytes(originals.pop(path))
        rejected_names.append(path.relative_to(directory).as_posix())
