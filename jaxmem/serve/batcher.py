"""Dynamic batching: requests that arrive during one batch form the next. No request waits for a batch to fill."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

MAX_QUEUE_SIZE = 256


class OverloadError(Exception):
    """The queue is full. The request had no effect and may be retried."""


class RequestBatcher[Item, Result]:
    """Queues items and passes them in batches to `process_batch`, which runs in a thread.

    `process_batch` returns a result or an exception for each item. Batchers that share a `lock` run their batches
    one at a time, in FIFO order.
    """

    def __init__(
        self,
        process_batch: Callable[[list[Item]], Sequence[Result | Exception]],
        max_batch_size: int,
        observe_batch_size: Callable[[int], None],
        lock: asyncio.Lock | None = None,
    ) -> None:
        self._process_batch, self._max_batch_size = process_batch, max_batch_size
        self._observe_batch_size, self._lock = observe_batch_size, lock or asyncio.Lock()
        self._queue = deque[tuple[Item, asyncio.Future[Result]]]()
        self._worker: asyncio.Task | None = None

    def __len__(self) -> int:
        return len(self._queue)

    async def __call__(self, item: Item) -> Result:
        if len(self) >= MAX_QUEUE_SIZE:
            raise OverloadError(f"{MAX_QUEUE_SIZE} requests of this kind are already queued; try again shortly")
        future = asyncio.get_running_loop().create_future()
        request = item, future
        self._queue.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain_queue())
        try:
            return await future
        except asyncio.CancelledError:
            with suppress(ValueError):  # The request is already in a batch.
                self._queue.remove(request)
            raise

    async def _drain_queue(self) -> None:
        while self._queue:
            async with self._lock:
                if batch := [self._queue.popleft() for _ in range(min(len(self), self._max_batch_size))]:
                    await self._run_batch(batch)

    async def _run_batch(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        self._observe_batch_size(len(batch))
        try:
            results = await asyncio.to_thread(self._process_batch, [item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
