"""The bank against a plain SQLite table of SID and text, with the same durability and no history."""

import itertools
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.common import Options, Result, compare_timings, measure_function
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.memory.schema import flat_index_to_codes
from jaxmem.sid.space import SidSpace

SID_SPACE = SidSpace((256, 64, 16))
CALL_COUNT = 200
TEXT = "Drain the queue before the restart. " * 15


def run_benchmarks(options: Options) -> Iterator[Result]:
    for entry_count in (1000, 138_243):
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield from _run_cases(Path(temporary_directory), entry_count)


def _run_cases(directory: Path, entry_count: int) -> Iterator[Result]:
    flat_indices = np.random.default_rng(0).choice(SID_SPACE.num_sids, entry_count, replace=False).tolist()
    entries = (
        NewEntry(flat_index_to_codes(SID_SPACE, index), TEXT, [Source(str(index), TEXT)]) for index in flat_indices
    )
    sampled_sids = {index: flat_index_to_codes(SID_SPACE, index) for index in flat_indices[:CALL_COUNT]}
    with (
        Bank.create(directory / "bank", SID_SPACE, entries) as bank,
        closing(sqlite3.connect(directory / "baseline")) as connection,
    ):
        connection.executescript("PRAGMA synchronous = EXTRA; CREATE TABLE entries (sid INTEGER PRIMARY KEY, text)")
        connection.executemany("INSERT INTO entries VALUES (?, ?)", ((index, TEXT) for index in flat_indices))
        connection.commit()
        texts = (f"{TEXT}{n}" for n in itertools.count())  # SQLite skips writes that leave a page unchanged.

        def write_baseline() -> None:
            for index in sampled_sids:
                connection.execute("REPLACE INTO entries VALUES (?, ?)", (index, next(texts)))
                connection.commit()

        operations = {
            "durable writes": (lambda: [bank.put(sid, next(texts)) for sid in sampled_sids.values()], write_baseline),
            "reads": (
                lambda: [bank.get(sid).text for sid in sampled_sids.values()],
                lambda: [
                    connection.execute("SELECT text FROM entries WHERE sid = ?", (index,)).fetchall()
                    for index in sampled_sids
                ],
            ),
        }
        for operation, functions in operations.items():
            jaxmem_timing, baseline_timing = (
                measure_function(lambda function=function: function) for function in functions
            )
            yield compare_timings(
                "bank",
                f"{operation}, {entry_count:,} entries",
                {"": jaxmem_timing},
                {"a bare table": baseline_timing},
                item_count=(CALL_COUNT, "calls"),
            )
