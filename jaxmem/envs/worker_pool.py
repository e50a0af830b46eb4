"""A pool of worker processes, each hosting the sessions of episodes that run on many threads.

A worker serves one request at a time, and no thread holds two locks, so deadlock is impossible.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from jaxmem.config import Suite
from jaxmem.errors import InputError

LOG_TAIL_BYTES = 300  # How much of a crashed worker's output is quoted in the error.


class WorkerError(RuntimeError):
    """An engine raised an exception, which fails one session, or a worker died, which fails all of its sessions."""


class WorkerProcess:
    """One worker subprocess. It is killed when this object is garbage-collected or the parent exits."""

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self.session_ids: set[int] = set()
        self._timeout, self._lock, self._failure_message = timeout, threading.Lock(), ""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # ALFWorld lists objects in set order, and all episodes of one game must start identically.
            env=os.environ | {"PYTHONHASHSEED": "0"},
        )
        weakref.finalize(self, _kill_process, self._process, self._log)

    @property
    def is_alive(self) -> bool:
        return not self._failure_message and self._process.poll() is None

    def send_request(self, request: Mapping[str, Any]) -> Any:
        with self._lock:
            if self._failure_message:
                raise WorkerError(self._failure_message)
            reply = json.loads(self._write_and_read(json.dumps(request).encode() + b"\n"))
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]

    def _write_and_read(self, request: bytes) -> bytes:
        """Write `request` and read the reply. The timeout excludes time spent waiting for the lock."""
        process, line = self._process, b""
        assert process.stdin and process.stdout
        timer = threading.Timer(self._timeout, self._handle_timeout)
        timer.daemon = True
        timer.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
                line = process.stdout.readline()
            if line.endswith(b"\n"):
                return line
            exit_status = process.wait()
        finally:
            timer.cancel()
        if not self._failure_message:
            self._failure_message = f"the worker exited with status {exit_status}: {self._read_log_tail()}"
        raise WorkerError(self._failure_message)

    def _handle_timeout(self) -> None:
        self._failure_message = f"the worker took more than suite.timeout = {self._timeout:g} seconds"
        self._process.kill()

    def _read_log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        return " ".join(self._log.read().decode(errors="replace").split())


def _kill_process(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for file in (log, process.stdout, process.stdin):
        with suppress(BrokenPipeError):  # Closing stdin flushes any request that the worker never read.
            assert file
            file.close()


class WorkerSession:
    """One episode's handle to an engine in a worker process."""

    def __init__(self, worker: WorkerProcess, session_id: int) -> None:
        self._worker, self._session_id = worker, session_id
        worker.session_ids.add(session_id)

    def call_engine(self, method: str, argument: Any = None) -> Any:
        """Call `method` on this session's engine and return its result."""
        return self._worker.send_request({"method": method, "session_id": self._session_id, "argument": argument})

    def close(self) -> None:
        self._worker.session_ids.discard(self._session_id)
        if self._worker.is_alive:
            self.call_engine("close")


class WorkerPool:
    """Starts workers on demand, which also replaces workers that have died."""

    def __init__(self, settings: Suite, default_worker_count: int, **options: Any) -> None:
        python = shutil.which(settings.python) if settings.python else sys.executable
        if python is None:
            raise InputError(f"suite.python = {settings.python!r} is not an executable")
        script = Path(__file__).with_name("worker.py")
        self._command = [python, str(script), settings.name, json.dumps(options), str(os.getpid())]
        self._max_workers, self._timeout = settings.workers or default_worker_count, settings.timeout
        self._workers: list[WorkerProcess] = []
        self._lock, self._session_counter = threading.Lock(), count()

    def open_session(self) -> WorkerSession:
        """Open a session on the worker that has the fewest sessions."""
        with self._lock:
            self._workers = [worker for worker in self._workers if worker.is_alive]
            if len(self._workers) < self._max_workers and all(worker.session_ids for worker in self._workers):
                self._workers.append(WorkerProcess(self._command, self._timeout))
            worker = min(self._workers, key=lambda worker: len(worker.session_ids))
            return WorkerSession(worker, next(self._session_counter))
