"""Simulates several hosts with local processes, forked from a server that has preloaded the slow imports."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

TIMEOUT_SECONDS = 900

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(
    ["pytest", "jaxmem.cli", "jaxmem.workflows.api", "transformers.tokenization_utils_tokenizers"]
)


class HostResult(NamedTuple):
    status: int
    stderr: str


@contextmanager
def start_hosts(host_count, host_fn, *arguments, device_count=1, environment=None):
    """Yield a function that waits for all hosts. If one is killed, it kills the others, as a preemption does."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        address = f"127.0.0.1:{probe_socket.getsockname()[1]}"
    shared_environment = dict(os.environ, JAXMEM_HOSTS=str(host_count), **environment or {})
    shared_environment |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    with tempfile.TemporaryDirectory() as directory:
        log_paths = [Path(directory, str(host)) for host in range(host_count)]
        processes = [
            _fork_context.Process(
                target=_run_host,
                args=[shared_environment | {"JAXMEM_HOST": log.name}, device_count, log, host_fn, arguments],
            )
            for log in log_paths
        ]

        def wait_for_hosts():
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while alive := [process for process in processes if process.is_alive()]:
                if time.monotonic() > deadline or any(p.exitcode == -signal.SIGKILL for p in processes):
                    for process in alive:
                        process.kill()
                wait([process.sentinel for process in alive], 1)
            results = [HostResult(p.exitcode, log.read_text()) for p, log in zip(processes, log_paths, strict=True)]
            print(*(f"--- status {status}\n{errors}" for status, errors in results), sep="\n")
            return results

        for process in processes:
            process.start()
        try:
            yield wait_for_hosts
        finally:
            for process in processes:
                process.kill()


def run_hosts(host_count, host_fn, *arguments, **options):
    with start_hosts(host_count, host_fn, *arguments, **options) as wait_for_hosts:
        return wait_for_hosts()


def _run_host(environment, device_count, log, host_fn, arguments):
    import jax

    os.environ.clear()
    os.environ.update(environment)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    # One cache per worker: hosts that share executables must all hit or all miss, so no other pod may write.
    worker = environment.get("PYTEST_XDIST_WORKER", "main")
    jax.config.update("jax_compilation_cache_dir", f"{environment['XDG_CACHE_HOME']}/hosts/{worker}")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Host 0 compiles each multi-host program and sends the executable to the other hosts.
    jax.config.update("jax_share_binary_between_hosts", True)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        host_fn(*arguments)
    finally:
        jax.distributed.shutdown()  # A forked process runs no exit handlers.


def get_host_index():
    return int(os.environ["JAXMEM_HOST"])


def run_command(*arguments):
    from jaxmem.cli import main

    sys.argv = ["jaxmem", *map(str, arguments)]
    main()
