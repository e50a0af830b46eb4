"""Early termination: graceful shutdown on SIGTERM, and exit of all hosts when one fails.

A run can resume after a kill at any point, so exiting is always safe; saving first only avoids repeating work.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from jax.errors import JaxRuntimeError

from jaxmem.distributed import hosts
from jaxmem.errors import InputError

SHUTDOWN_TIMEOUT_SECONDS = 10  # Exit this long after SIGTERM unless termination is deferred.
FAILURE_BARRIER_TIMEOUT_SECONDS = 10  # How long to wait for the other hosts to reach, or learn of, a failure.
POLL_INTERVAL_SECONDS = 0.5
SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
SIGTERM_MESSAGE = "stopped by SIGTERM; the same command resumes"
_EXIT_KEY_PREFIX = "jaxmem/exit_requests/"


class Preempted(SystemExit):
    """Raised on every host at the same point."""

    def __init__(self) -> None:
        super().__init__(SIGTERM_EXIT_CODE)


@dataclass
class _PreemptionState:
    is_handler_installed: bool = False
    is_sigterm_received: bool = False
    defer_depth: int = 0


_state = _PreemptionState()


def raise_if_preempted() -> None:
    """Raise `Preempted` on all hosts if any has received SIGTERM. All hosts must call it together."""
    if _state.is_handler_installed and hosts.all_reduce_any(_state.is_sigterm_received):
        raise Preempted


@contextmanager
def defer_termination() -> Iterator[None]:
    """Suspend the shutdown timeout, so that SIGTERM waits for the block to end or to call `raise_if_preempted`."""
    _state.defer_depth += 1
    try:
        yield
    finally:
        _state.defer_depth -= 1


def wait_at_failure_barrier(barrier_name: str) -> bool:
    """Return whether all hosts reach the barrier before the timeout. A failure may affect only one host."""
    timeout_ms = 1000 * FAILURE_BARRIER_TIMEOUT_SECONDS
    try:
        if hosts.get_process_count() > 1:
            hosts.get_coordinator_client().wait_at_barrier(f"jaxmem/{barrier_name}", timeout_ms)
    except JaxRuntimeError:
        return False
    return True


@contextmanager
def handle_preemption() -> Iterator[None]:
    """Handle SIGTERM within the block. With several hosts, an exception exits all of them, to avoid a deadlock."""
    if _state.is_handler_installed:
        yield
        return
    with ExitStack() as stack:
        _state.is_handler_installed, _state.is_sigterm_received = True, False
        stack.callback(setattr, _state, "is_handler_installed", False)
        stop_event = threading.Event()
        # Python runs no signal handler while the main thread is in native code, but it does write to the wakeup fd.
        receiver, sender = map(stack.enter_context, socket.socketpair())
        receiver.setblocking(False)
        sender.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, _record_sigterm)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
        monitor = threading.Thread(target=_monitor_shutdown, args=[stop_event, receiver], daemon=True)
        monitor.start()
        stack.callback(monitor.join)
        stack.callback(stop_event.set)
        try:
            yield
            hosts.wait_at_barrier()
        except Preempted:
            with defer_termination():
                hosts.wait_at_barrier()  # Host 0 may still be uploading.
            print(SIGTERM_MESSAGE, file=sys.stderr)
            raise
        except BaseException as error:
            if hosts.get_process_count() > 1:
                _broadcast_exit(*_report_error(error))
                monitor.join()
            raise


def _record_sigterm(*_: object) -> None:
    _state.is_sigterm_received = True


def _restore_in_child() -> None:
    """Restore the default handler after a fork, so that terminating a child does not preempt the parent."""
    if signal.getsignal(signal.SIGTERM) is _record_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_restore_in_child)


def _report_error(error: BaseException) -> tuple[int, str]:
    """Print the traceback of an unexpected error, and return the exit code and message."""
    if isinstance(error, InputError):
        return 2, f"error: host {hosts.get_process_index()}: {error}"
    if not _read_exit_requests():  # Otherwise this error is a consequence of another host's.
        traceback.print_exception(error)
    return 1, f"error: host {hosts.get_process_index()} failed: {traceback.format_exception_only(error)[0]}"


def _monitor_shutdown(stop_event: threading.Event, receiver: socket.socket) -> None:
    countdown_start = time.monotonic()
    while not stop_event.wait(POLL_INTERVAL_SECONDS):
        with suppress(BlockingIOError):
            if signal.SIGTERM in receiver.recv(256):
                _record_sigterm()
        if _state.defer_depth or not _state.is_sigterm_received:
            countdown_start = time.monotonic()
        elif time.monotonic() > countdown_start + SHUTDOWN_TIMEOUT_SECONDS:
            if hosts.get_process_count() == 1:
                _exit_process(SIGTERM_EXIT_CODE, SIGTERM_MESSAGE)
            _broadcast_exit(SIGTERM_EXIT_CODE, SIGTERM_MESSAGE)
        if hosts.get_process_count() > 1 and (exit_requests := _read_exit_requests()):
            _exit_process(*exit_requests[0])


def _broadcast_exit(exit_code: int, message: str) -> None:
    with suppress(JaxRuntimeError):  # The key is already set if another host failed first.
        hosts.get_coordinator_client().key_value_set(f"{_EXIT_KEY_PREFIX}first", json.dumps([exit_code, message]))


def _read_exit_requests() -> list[tuple[int, str]]:
    try:
        return [json.loads(value) for _, value in hosts.get_coordinator_client().key_value_dir_get(_EXIT_KEY_PREFIX)]
    except JaxRuntimeError:
        return [(1, "error: the coordinator host is unreachable")]


def _exit_process(exit_code: int, message: str) -> NoReturn:
    """Exit without cleanup, because the main thread may be blocked in a collective with a dead host."""
    message = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(message.split()))
    print(message, file=sys.stderr, flush=True)
    wait_at_failure_barrier("exit")
    if hosts.get_process_count() > 1 and hosts.get_process_index() == 0:
        time.sleep(2 * POLL_INTERVAL_SECONDS)  # JAX aborts a process that outlives the coordinator.
    os._exit(exit_code)
