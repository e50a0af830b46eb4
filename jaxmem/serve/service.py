"""The server's operations. Each one's signature and docstring define its HTTP route and its MCP tool."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from functools import partial, wraps
from typing import Any

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, Entry, MissingEntryError
from jaxmem.memory.journal import SERVING_STREAM, Journal, Played, Recorded
from jaxmem.memory.records import StorageError
from jaxmem.retrieval.memory import SearchMode
from jaxmem.serve import schemas
from jaxmem.serve.backend import MAX_BATCH_SIZE, MemoryBackend, RecallRequest, RecallResult
from jaxmem.serve.batcher import RequestBatcher
from jaxmem.serve.metrics import ServiceMetrics
from jaxmem.serve.monitor import RunUnavailableError
from jaxmem.text.datasets import normalize_identity
from jaxmem.utils.progress import console

OperationFn = Callable[..., Awaitable[Any]]
BankCall = Callable[[Bank], Any]

READ_OPERATIONS = ("recall", "read", "history")
WRITE_OPERATIONS = ("record", "write", "revert")
NO_WRITE_REASONS = {
    "none": "this run has no evolver: serve it with a teacher, or use write",
    "teacher": "the teacher proposed no valid write, no address is unused, or the entry kept changing",
    "trained": "the evolver proposed no valid write, no address is unused, or the entry kept changing",
}


class MemoryService:
    def __init__(self, backend: MemoryBackend) -> None:
        self._backend: MemoryBackend | None = backend
        self._reopen_run, self._bank_path = backend.reopen_run, str(backend.bank.path)
        self._reload_lock = threading.Lock()
        self.service_metrics = ServiceMetrics(lambda: self._get_backend().bank)
        device_lock = asyncio.Lock()
        self._recall_batcher = self._create_batcher("recall", _recall_batch, device_lock)
        record_lock = device_lock if backend.has_local_evolver else None
        self._record_batcher = self._create_batcher("record", _record_batch, record_lock)
        self._read_batcher = self._create_batcher("read", _run_bank_calls)
        self._write_batcher = self._create_batcher("write", _write_batch)

    def close(self) -> None:
        if self._backend:
            self._backend.bank.close()

    def get_operations(self) -> dict[str, OperationFn]:
        """Return the operations by name, wrapped to record request metrics."""

        def add_tracking(name: str) -> OperationFn:
            @wraps(method := getattr(self, name))
            async def call_operation(**arguments: Any) -> Any:
                with self.service_metrics.track_request(name):
                    return await method(**arguments)

            return call_operation

        return {name: add_tracking(name) for name in READ_OPERATIONS + WRITE_OPERATIONS}

    def format_client_error(self, error: Exception) -> str:
        """Return the error's message without the bank's path on the server."""
        return str(error).replace(self._bank_path, "the bank")

    async def recall(
        self,
        query: schemas.QueryField,
        top: schemas.TopKField = 5,
        mode: SearchMode = "default",
        min_probability: schemas.MinProbabilityField = 0.0,
    ) -> schemas.RecallResponse:
        """Look up what earlier work has taught about a task. Call it before you start the task."""
        hits, guidance, reads = await self._recall_batcher(RecallRequest(query, top, mode, min_probability))
        return schemas.RecallResponse(
            guidance=guidance,
            reads=[schemas.EntryReference(sid=entry.sid, version=entry.version) for entry in reads],
            hits=[schemas.RecallHit.from_entry(entry, score=score) for entry, score in hits],
        )

    async def read(self, sid: schemas.SidField) -> schemas.EntryResponse:
        """Get an address's text and version. An empty address has empty text."""
        return schemas.EntryResponse.from_entry(await self._read_batcher(lambda bank: bank.slot(sid)))

    async def record(
        self,
        query: schemas.QueryField,
        trajectory: schemas.TrajectoryField,
        reads: schemas.ReadsField = [],  # noqa: B006 (never mutated, and shown in the schemas)
        success: schemas.SuccessField = None,
        guidance: schemas.GuidanceField = "",
    ) -> schemas.RecordResponse:
        """Report how a task went, once it is over. The evolver writes what it teaches into the memory."""
        # The evolver was trained on trajectories that start with their task.
        full_trajectory = trajectory if query.strip() in trajectory else f"{query}\n{trajectory}"
        score = None if success is None else float(success)
        task = normalize_identity(query)
        episode = Played(SERVING_STREAM, 0, task, query, full_trajectory, guidance, (), score, success)
        return await self._record_batcher((episode, reads))

    async def write(
        self,
        sid: schemas.SidField,
        text: schemas.EntryTextField,
        expected_version: schemas.ExpectedVersionField,
        note: schemas.NoteField = "",
    ) -> schemas.EntryResponse:
        """Replace an address's whole text. It is refused if someone has written since you read it."""
        return await self._submit_write(lambda bank: bank.put(sid, text, expected_version=expected_version, note=note))

    async def history(
        self, sid: schemas.SidField, count: schemas.PageSizeField = 20, until: schemas.VersionField | None = None
    ) -> schemas.HistoryResponse:
        """List an address's last revisions, or those up to version `until`, and how tasks went with each."""
        return await self._read_batcher(lambda bank: _get_history(bank, sid, count, until))

    async def revert(
        self,
        sid: schemas.SidField,
        version: schemas.VersionField,
        expected_version: schemas.ExpectedVersionField | None = None,
        note: schemas.NoteField = "",
    ) -> schemas.EntryResponse:
        """Bring back the text of an earlier version, as a new revision."""
        return await self._submit_write(
            lambda bank: bank.revert(sid, version, expected_version=expected_version, note=note)
        )

    async def health(self) -> schemas.HealthResponse:
        """Say whether the service is up, and who writes when an episode is recorded."""
        return schemas.HealthResponse(evolver=(await asyncio.to_thread(self._get_backend)).evolver_kind)

    async def metrics(self) -> str:
        """Get counts, latencies, batch sizes and memory use, in Prometheus's text format."""
        return await asyncio.to_thread(self.service_metrics.render_text)

    def _get_backend(self) -> MemoryBackend:
        """Return the backend. Reload it first if the run's bank, model or index was replaced."""
        with self._reload_lock:
            if self._backend and self._backend.monitor.is_run_replaced():
                console.print("A file of the run was replaced: reloading")
                # Batches in progress keep the old backend. Dropping it now frees its weights for the new one.
                weakref.finalize(self._backend, self._backend.bank.close)
                self._backend = None
            try:
                self._backend = self._backend or self._reopen_run()
            except (InputError, OSError) as error:
                console.print(f"The run cannot be reloaded: {error}")
                raise RunUnavailableError("the run was replaced and cannot be loaded yet") from None
            return self._backend

    def _create_batcher(
        self, name: str, process_batch: Callable[[MemoryBackend, list], Sequence], lock: asyncio.Lock | None = None
    ) -> RequestBatcher:
        observe_batch_size = self.service_metrics.batch_sizes.labels(name).observe
        batcher: RequestBatcher = RequestBatcher(
            lambda items: process_batch(self._get_backend(), items), MAX_BATCH_SIZE, observe_batch_size, lock
        )
        self.service_metrics.queue_depth.labels(name).set_function(batcher.__len__)
        return batcher

    async def _submit_write(self, write: Callable[[Bank], Entry]) -> schemas.EntryResponse:
        return schemas.EntryResponse.from_entry(await self._write_batcher(write))


def _recall_batch(backend: MemoryBackend, requests: list[RecallRequest]) -> list[RecallResult | Exception]:
    errors = [_catch_input_error(partial(backend.retrieval_backend.validate_request, request)) for request in requests]
    valid_requests = [request for request, error in zip(requests, errors, strict=True) if not error]
    results = iter(backend.retrieval_backend.recall_batch(valid_requests))
    return [error or next(results) for error in errors]


def _record_batch(
    backend: MemoryBackend, requests: list[tuple[Played, list[schemas.EntryReference]]]
) -> list[schemas.RecordResponse | Exception]:
    bank = backend.bank

    def attach_reads(episode: Played, reads: list[schemas.EntryReference]) -> Played:
        Journal(bank).validate_reads([(read.sid, read.version) for read in reads], "the episode")
        return replace(episode, reads=[(bank.space.parse_sid(read.sid), read.version) for read in reads])

    def build_response(result: Recorded | Exception) -> schemas.RecordResponse | Exception:
        if isinstance(result, Exception):
            return result
        entry = result.address and schemas.EntryResponse.from_entry(bank.slot(result.address))
        reason = NO_WRITE_REASONS[backend.evolver_kind] if result.operation == "none" else ""
        return schemas.RecordResponse.model_validate(
            {"episode": result.id, "operation": result.operation, "entry": entry, "reason": reason}
        )

    episodes = [_catch_input_error(partial(attach_reads, *request)) for request in requests]
    valid_episodes = [episode for episode in episodes if isinstance(episode, Played)]
    results = iter(backend.record_batch(valid_episodes) if valid_episodes else ())
    return [build_response(next(results) if isinstance(item, Played) else item) for item in episodes]


def _run_bank_calls(backend: MemoryBackend, calls: list[BankCall]) -> list[Any]:
    return [_catch_input_error(partial(call, backend.bank)) for call in calls]


def _write_batch(backend: MemoryBackend, calls: list[BankCall]) -> list[Any]:
    """Run `calls` in one transaction, so that they share one fsync. None is acknowledged before the commit."""
    with backend.bank.transaction():
        return _run_bank_calls(backend, calls)


def _get_history(bank: Bank, sid: str, count: int, until: int | None) -> schemas.HistoryResponse:
    if not (latest_version := bank.version(sid)):
        raise MissingEntryError(f"the bank has never had an entry at {sid}")
    journal = Journal(bank)
    last_version, outcomes, revisions = min(until or latest_version, latest_version), journal.outcomes(sid), []
    for revision in bank.history(sid, max(last_version - count + 1, 1), min(count, last_version)):
        episode = journal.episode_of(sid, revision.version)
        fields = asdict(revision) | asdict(outcomes[revision.version])
        revisions.append(schemas.RevisionSummary(episode=episode.id if episode else None, **fields))
    return schemas.HistoryResponse(sid=sid, version=latest_version, revisions=revisions)


def _catch_input_error(call: Callable[[], Any]) -> Any:
    """Return the result of `call`, or its InputError. A StorageError propagates and rolls back the whole batch."""
    try:
        return call()
    except StorageError:
        raise
    except InputError as error:
        return error
