"""Load-test a server on a copy of a run, with one client and then many: `python -m benchmarks.serving RUN`.

Each client loops over recall, record, read and write. Afterward, every acknowledged write and episode must
be in the bank. The tasks come from the run's journal, or from the `--queries` table.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.memory.bank import Bank
from jaxmem.memory.integrity import check_integrity
from jaxmem.memory.journal import Journal
from jaxmem.text.datasets import read_query_texts

Task = tuple[str, str]  # a query and its trajectory


@dataclass
class WriteLog:
    """The writes and episodes that the server acknowledged, and the number of version conflicts."""

    writes: list[dict[str, Any]] = field(default_factory=list)
    episodes: dict[int, str] = field(default_factory=dict)
    conflicts: int = 0

    def assert_persisted(self, path: Path) -> None:
        with Bank.open(path) as bank:
            check_integrity(bank)
            for write in self.writes:
                (revision,) = bank.history(write["sid"], write["version"], 1)
                assert (revision.text, revision.note) == (write["text"], write.get("note", revision.note)), write
            for episode, query in self.episodes.items():
                assert Journal(bank).episode(episode).played.query == query, episode


class Client:
    def __init__(self, port: int, write_log: WriteLog) -> None:
        self.connection, self.write_log = HTTPConnection("127.0.0.1", port, timeout=300), write_log
        self.latencies = defaultdict[str, list[float]](list)

    def close(self) -> None:
        self.connection.close()

    def post_operation(self, operation: str, **arguments: Any) -> Any:
        """POST `operation` and return the response body, or None on a version conflict. Other errors raise."""
        start = time.perf_counter()
        self.connection.request("POST", f"/{operation}", json.dumps(arguments), {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        body = json.load(response)
        self.latencies[operation].append(time.perf_counter() - start)
        if response.status == 409:
            self.write_log.conflicts += 1
            return None
        assert response.status == 200, (operation, response.status, body)
        return body

    def run_episode(self, query: str, trajectory: str, note: str) -> None:
        recall_response = self.post_operation("recall", query=query)
        record_response = self.post_operation(
            "record", query=query, trajectory=trajectory, reads=recall_response["reads"]
        )
        self.write_log.episodes[record_response["episode"]] = query
        if record_response["entry"]:
            self.write_log.writes.append(record_response["entry"])
        for hit in recall_response["hits"][:1]:
            entry = self.post_operation("read", sid=hit["sid"])
            text = entry["text"] or hit["text"]
            if write_response := self.post_operation(
                "write", sid=entry["sid"], text=text, expected_version=entry["version"], note=note
            ):
                self.write_log.writes.append(write_response | {"note": note})

    def read_metric(self, name: str) -> float:
        self.connection.request("GET", "/metrics")
        return float(re.search(rf"^{name} (\S+)", self.connection.getresponse().read().decode(), re.M)[1])


@contextmanager
def start_server(run_directory: Path, *options: str) -> Iterator[int]:
    """Run `jaxmem serve` in a subprocess, and yield its port."""
    command = [sys.executable, "-m", "jaxmem", "serve", str(run_directory), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor() as pool:
        try:
            for line in server.stderr:
                if match := re.search(r"http://127.0.0.1:(\d+)", line):
                    pool.submit(sys.stderr.writelines, server.stderr)
                    yield int(match[1])
                    return
                sys.stderr.write(line)
            raise SystemExit(f"The server for {run_directory} exited before it reported a port.")
        finally:
            server.terminate()


def run_load_test(
    port: int, write_log: WriteLog, tasks: Sequence[Task], client_count: int, seconds: float
) -> dict[str, Any]:
    start = time.monotonic()

    def run_client(client_index: int) -> Client:
        with closing(Client(port, write_log)) as client:
            for turn, task in enumerate(cycle(tasks[client_index::client_count] or tasks)):
                if time.monotonic() > start + seconds:
                    break
                client.run_episode(*task, note=f"client {client_index} of {client_count}, turn {turn}")
        return client

    with ThreadPoolExecutor(client_count) as pool, closing(Client(port, write_log)) as metrics_client:
        client_results, resident_mib = pool.map(run_client, range(client_count)), []
        for _ in range(6):
            time.sleep(seconds / 6)
            resident_mib.append(round(metrics_client.read_metric("process_resident_memory_bytes") / 2**20))
        finished_clients = list(client_results)
        elapsed = time.monotonic() - start
        latencies = {
            name: np.concatenate([client.latencies[name] for client in finished_clients])
            for name in finished_clients[0].latencies
        }
        return {
            "requests_per_second": sum(map(len, latencies.values())) / elapsed,
            "median_and_99th_seconds": {
                name: np.quantile(values, [0.5, 0.99]).round(3).tolist() for name, values in latencies.items()
            },
            "resident_mib": resident_mib,
            "compilations_so_far": metrics_client.read_metric("jaxmem_compilations_total"),
        }


def measure_serving(
    run_directory: Path, queries_path: Path | None, client_count: int, seconds: float
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_copy = shutil.copytree(
            run_directory, Path(temporary_directory, "run"), ignore=shutil.ignore_patterns("checkpoints")
        )
        with Bank.open(run_copy / "bank.sqlite") as bank:
            tasks = [(entry.played.query, entry.played.trajectory) for entry in Journal(bank).episodes()]
        if queries_path:
            tasks = [(query, f"{query}\n> done") for query in read_query_texts(queries_path, "query")]
        if not tasks:
            raise SystemExit(f"{run_directory} has no recorded episodes: add --queries FILE")
        np.random.default_rng(0).shuffle(tasks)
        start, write_log = time.monotonic(), WriteLog()
        with start_server(run_copy) as port:
            results: dict[str, Any] = {"start_seconds": time.monotonic() - start}
            single_client = run_load_test(port, write_log, tasks, 1, seconds / 4)
            multi_client = run_load_test(port, write_log, tasks, client_count, seconds)
        write_log.assert_persisted(run_copy / "bank.sqlite")
    return results | {
        "one": single_client,
        "many": multi_client,
        "ratio": multi_client["requests_per_second"] / single_client["requests_per_second"],
        "kept": {"writes": len(write_log.writes), "episodes": len(write_log.episodes)},
        "stale_writes_refused": write_log.conflicts,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--queries", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=120)
    arguments = parser.parse_args()
    print(json.dumps(measure_serving(arguments.run, arguments.queries, arguments.clients, arguments.seconds)))
