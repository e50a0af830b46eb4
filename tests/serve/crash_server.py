"""`python -m tests.serve.crash_server DIRECTORY ROUNDS`: repeatedly SIGKILL a server while clients write.

It is a separate program so that each server can be a fork with all modules already imported.
"""

import gc
import json
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path

from benchmarks.serving import Client, WriteLog
from jaxmem.memory.bank import Bank
from jaxmem.serve.http import create_http_app
from jaxmem.serve.launch import bind_socket, run_http_server
from tests.serve import doubles


def write_until_killed(port, write_log, word, client_name):
    with closing(Client(port, write_log)) as client, suppress(OSError, HTTPException):
        for request_index in count():
            client.run_episode(
                f"{word} {client_name}.{request_index}",
                f"> tried {client_name}.{request_index}",
                f"{client_name}.{request_index}",
            )


def main(directory, round_count):
    path, rng, write_log, interrupted_count = Path(directory, "bank.sqlite"), random.Random(0), WriteLog(), 0
    with doubles.create_bank(path) as bank:
        create_http_app(doubles.create_service(bank))  # Triggers the lazy imports that every fork would repeat.
    gc.freeze()  # Garbage collection in a fork would copy every page that contains an imported object.
    for round_index in range(round_count):
        with bind_socket("127.0.0.1", 0, "") as listener:
            listener.listen()
            port = listener.getsockname()[1]
            if not (child_pid := os.fork()):
                try:
                    run_http_server(doubles.create_service(Bank.open(path)), listener)
                finally:
                    os._exit(1)
        with ThreadPoolExecutor(6) as pool:
            initial_write_count = len(write_log.writes)
            clients = [
                pool.submit(write_until_killed, port, write_log, word, f"{round_index}.{index}")
                for index, word in enumerate(2 * list(doubles.WORDS))
            ]
            while len(write_log.writes) == initial_write_count and not any(client.done() for client in clients):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.1))
            os.kill(child_pid, signal.SIGKILL)
            assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
            for client in clients:
                client.result()
        interrupted_count += path.with_name("bank.sqlite-journal").exists()
    write_log.assert_persisted(path)
    print(
        json.dumps(
            {
                "writes": len(write_log.writes),
                "episodes": len(write_log.episodes),
                "interrupted_transactions": interrupted_count,
            }
        )
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
