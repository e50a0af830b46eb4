"""A worker process that hosts many ALFWorld or WebShop sessions: `python worker.py SUITE OPTIONS PARENT_PID`.

Each input line is a JSON request {"method", "session_id", "argument"}; each output line is {"result"} or {"error"}.
WebShop's interpreter runs this file, so it must stay compatible with Python 3.8 and must not import jaxmem.
"""

from __future__ import annotations

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any


class AlfWorldEngine:
    def __init__(self, long_ids: bool) -> None:
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        from textworld import EnvInfos
        from textworld.envs import PddlEnv

        self._requested_infos = EnvInfos(won=True, admissible_commands=True)
        # The demangler only renames: "book_bar__minus_03_dot_08_bar_..." becomes "book 1".
        self._env = PddlEnv(self._requested_infos) if long_ids else AlfredDemangler(PddlEnv(self._requested_infos))

    def reset(self, path: str) -> dict[str, Any]:
        self._env.load(path)
        return self._make_result(self._env.reset())

    def step(self, command: str) -> dict[str, Any]:
        previous_facts = self._get_facts()
        return {**self._make_result(self._env.step(command)[0]), "changed": self._get_facts() != previous_facts}

    def compute_plan(self, _: None) -> list[str]:
        # Planning is too slow to run at every step, so enable it only for one no-op command.
        self._requested_infos.policy_commands = True
        try:
            return self._env.step("")[0]["policy_commands"]
        finally:
            self._requested_infos.policy_commands = False

    def _make_result(self, state: Any) -> dict[str, Any]:
        return {"text": state.feedback, "commands": state["admissible_commands"], "won": bool(state["won"])}

    def _get_facts(self) -> set[Any]:
        """Return the true facts of the game state, except "checked", which examining sets and nothing depends on."""
        return {fact for fact in self._env.state["_facts"] if not fact.name.startswith(("checked", "not_"))}


class WebShopEngine:
    _server: Any = None  # The product catalog takes gigabytes, so all engines share one.

    def __init__(self, directory: str, product_count: int) -> None:
        if directory not in sys.path:
            sys.path.insert(0, directory)
        from web_agent_site.envs import WebAgentTextEnv

        # Prices and the goals' price limits are sampled while the catalog loads, and must match across workers.
        random.seed(0)
        self._env = WebAgentTextEnv(
            observation_mode="text",
            num_products=product_count or None,
            human_goals=True,
            server=WebShopEngine._server,
            session_prefix=f"{id(self)}-",  # Otherwise two episodes of one goal would share a basket.
        )
        WebShopEngine._server = self._env.server

    def reset(self, goal: int) -> dict[str, Any]:
        text, _ = self._env.reset(session=goal)
        return {**self._make_result(text, 0, False), "instruction": self._env.instruction_text}

    def step(self, action: str) -> dict[str, Any]:
        # The URL encodes the search, the page and the selected options. The page text omits the options.
        previous_url = self._env.state["url"]
        return {**self._make_result(*self._env.step(action)[:3]), "changed": self._env.state["url"] != previous_url}

    def list_goals(self, _: None) -> list[str]:
        return [goal["instruction_text"] for goal in self._env.server.goals]

    def _make_result(self, text: str, reward: float, done: bool) -> dict[str, Any]:
        return {"text": text, "reward": float(reward), "done": bool(done), **self._env.get_available_actions()}


class SessionServer:
    """Maps sessions to pooled engines. Each ALFWorld engine loads a 34 MB library copy that is never freed."""

    def __init__(self, suite_name: str, options: dict[str, Any]) -> None:
        self._engine_class: Any = {"alfworld": AlfWorldEngine, "webshop": WebShopEngine}[suite_name]
        self._options = options
        self._engine_by_session: dict[int, Any] = {}
        self._idle_engines: list[Any] = []

    def handle_request(self, method: str, session_id: int, argument: Any) -> Any:
        if method == "close":
            if session_id in self._engine_by_session:
                self._idle_engines.append(self._engine_by_session.pop(session_id))
            return None
        if session_id not in self._engine_by_session:
            engine = self._idle_engines.pop() if self._idle_engines else self._engine_class(**self._options)
            self._engine_by_session[session_id] = engine
        return getattr(self._engine_by_session[session_id], method)(argument)


def redirect_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Return private copies of stdin and stdout, and send all other output, from Python or C, to stderr."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def monitor_parent_process(parent_pid: int) -> None:
    """Exit when the parent process does. An engine that hangs would never notice the closed pipe."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def main(suite_name: str, options: str, parent_pid: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    threading.Thread(target=monitor_parent_process, args=(int(parent_pid),), daemon=True).start()
    # Remove this directory from sys.path, because its alfworld.py would shadow the `alfworld` package.
    sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).resolve().parent]
    requests, replies = redirect_standard_streams()
    server = SessionServer(suite_name, json.loads(options))
    for line in requests:
        try:
            reply = json.dumps({"result": server.handle_request(**json.loads(line))})
        except Exception as error:
            reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
        replies.write(reply.encode() + b"\n")
        replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
