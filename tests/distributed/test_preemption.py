import signal
import subprocess
import sys

from jaxmem.distributed.preemption import handle_preemption

PROGRAM = """
import ctypes, multiprocessing, os, signal, threading, time
from jaxmem.distributed import preemption

def run_child(ready):
    ready.set()
    time.sleep(60)

preemption.SHUTDOWN_TIMEOUT_SECONDS, fork = 0.1, multiprocessing.get_context("fork")
with preemption.handle_preemption():
    process = fork.Process(target=run_child, args=[ready := fork.Event()])
    process.start(), ready.wait(), process.terminate(), process.join()
    time.sleep(2 * preemption.POLL_INTERVAL_SECONDS)
    preemption.raise_if_preempted()
    print(process.exitcode, flush=True)

    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
    lock, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)  # Blocks in native code, like a compilation.
"""


def test_sigterm_exits_forked_child_only_and_process_blocked_in_native_code():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=50)
    assert (result.stdout, result.returncode) == ("-15\n", 143)
    assert "the same command resumes" in result.stderr


def test_sigterm_handler_is_installed_again_in_second_block():
    for _ in range(2):
        default_handler = signal.getsignal(signal.SIGTERM)
        with handle_preemption():
            assert signal.getsignal(signal.SIGTERM) is not default_handler
