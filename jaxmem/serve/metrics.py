"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank
from jaxmem.memory.records import StorageError
from jaxmem.serve.batcher import OverloadError

OUTCOME_BY_ERROR = {OverloadError: "overloaded", StorageError: "failed", InputError: "refused", BaseException: "failed"}
LATENCY_BUCKETS_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64)


class ServiceMetrics:
    def __init__(self, get_bank: Callable[[], Bank]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("jaxmem_requests", "Completed requests.", ["operation", "outcome"], registry=registry)
        self._request_seconds = Histogram(
            "jaxmem_request_seconds",
            "Request latency, including time in the queue.",
            ["operation"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.batch_sizes = Histogram(
            "jaxmem_batch_size", "Requests per batch.", ["queue"], buckets=BATCH_SIZE_BUCKETS, registry=registry
        )
        self.queue_depth = Gauge("jaxmem_waiting", "Requests not yet in a batch.", ["queue"], registry=registry)
        Gauge("jaxmem_entries", "Bank entries.", registry=registry).set_function(lambda: len(get_bank()))
        Gauge("jaxmem_revision", "Writes since the build.", registry=registry).set_function(lambda: get_bank().revision)
        self._compilation_count = Counter("jaxmem_compilations", "JAX compilations since startup.", registry=registry)

    def render_text(self) -> str:
        return generate_latest(self._registry).decode()

    @contextmanager
    def track_request(self, operation: str) -> Iterator[None]:
        outcome = "ok"
        try:
            with self._request_seconds.labels(operation).time():
                yield
        except BaseException as error:
            outcome = next(name for error_type, name in OUTCOME_BY_ERROR.items() if isinstance(error, error_type))
            raise
        finally:
            self._requests.labels(operation, outcome).inc()

    def register_compilation_listener(self) -> None:
        """Count all later compilations in this process."""

        def count_compilation(event: str, duration_secs: float, **details: object) -> None:
            self._compilation_count.inc(event.endswith("jaxpr_to_mlir_module_duration"))

        jax.monitoring.register_event_duration_secs_listener(count_compilation)
