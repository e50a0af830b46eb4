"""Runs one episode on a dedicated thread."""

import math
import threading
import traceback
from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from jaxmem.rollout.protocols import ContextOverflowError, Env, Observation, Reply, Request, Task
from jaxmem.types import Episode, Message, Segment, ToolSchema

PolicyResult = Reply | Exception | None  # None starts the episode.

# Limit on consecutive auxiliary requests. They do not count as turns, so rollout.max_turns does not bound them.
MAX_AUXILIARY_REQUESTS = 100


class RemoteHostError(Exception):
    """An error raised on another host. Its message is the output of `format_error` on that host."""


class EpisodeRunner:
    """Drives one environment on a daemon thread, so that a hung environment cannot block interpreter exit."""

    def __init__(self, task: Task, problem: int, max_turns: int, seed: Sequence[int]) -> None:
        self._task, self._problem, self._max_turns, self._seed = task, problem, max_turns, seed
        self._segments: list[Segment] = []
        self._messages: list[Message] = []
        self._events = Counter[str]()
        self._inbox: SimpleQueue[tuple[PolicyResult, Future] | None] = SimpleQueue()
        threading.Thread(target=self._process_inbox, name="jaxmem-env", daemon=True).start()

    def submit_result(self, result: PolicyResult) -> Future[Request | Episode]:
        """Resume the episode with `result`. The future yields the next request, or the finished episode."""
        future: Future[Request | Episode] = Future()
        self._inbox.put((result, future))
        return future

    def close(self) -> None:
        self._inbox.put(None)

    def build_episode(self, error: str | None = None) -> Episode:
        """Return the episode as recorded so far."""
        segments, messages = tuple(self._segments), tuple(self._messages)
        return Episode(segments, messages=messages, events=dict(self._events), error=error)

    def _process_inbox(self) -> None:
        generator = self._run_episode()
        for result, future in iter(self._inbox.get, None):
            try:
                future.set_result(generator.send(result))
            except StopIteration as stop:
                future.set_result(stop.value)
            except BaseException as error:  # An environment may even call sys.exit.
                future.set_result(self.build_episode(format_error(error)))
        with suppress(Exception):  # The episode was abandoned, so there is no caller to report to.
            generator.close()

    def _run_episode(self) -> Generator[Request, PolicyResult, Episode]:
        env = self._task.create_env(self._problem)
        try:
            yield from self._run_turns(env)
            scores = self._task.score_episode(self._problem, env, self.build_episode())
            env_metrics = dict(getattr(env, "measures", dict)())
        finally:
            try:
                getattr(env, "close", lambda: None)()
            except Exception:  # It must not replace the rewards or an earlier error.
                self._events["failed_closes"] = 1
        rewards = {str(name): _to_finite_reward(name, score) for name, score in scores.items()}
        return replace(self.build_episode(), rewards=rewards, measures=env_metrics)

    def _run_turns(self, env: Env) -> Generator[Request, PolicyResult, None]:
        rng, events = np.random.default_rng(self._seed), self._events
        context: list[Message] = []
        tools: Sequence[ToolSchema] = ()
        (auxiliary_rng,) = rng.spawn(1)  # Spawning does not advance `rng`.
        observation = yield from self._resolve_observation(env, env.reset(), auxiliary_rng)
        while not observation.done:
            if observation.aside or events["turns"] == self._max_turns:
                events["out_of_turns"] = 1
                return
            context = [*([] if observation.replace else context), *observation.messages]
            tools = tools if observation.tools is None else observation.tools
            reply = yield Request(tuple(context), tools, int(rng.integers(2**31)), observation.form)
            if isinstance(reply, ContextOverflowError) and events["turns"]:
                events["out_of_context"] = 1
                return
            if isinstance(reply, Exception):
                raise reply
            assert reply is not None
            context.append(reply.message)
            self._record_reply(reply)
            observation = yield from self._resolve_observation(env, env.step(reply), auxiliary_rng)

    def _resolve_observation(
        self, env: Env, observation: Observation, rng: np.random.Generator
    ) -> Generator[Request, PolicyResult, Observation]:
        """Answer auxiliary requests, then record and return the next regular observation.

        After MAX_AUXILIARY_REQUESTS consecutive auxiliary observations, return the last one unrecorded.
        """
        _validate_observation(observation)
        for _ in range(MAX_AUXILIARY_REQUESTS):
            if observation.done or not observation.aside:
                break
            messages, seed = tuple(observation.messages), int(rng.integers(2**31))
            reply = yield Request(messages, observation.tools or (), seed, observation.form, observation.aside)
            if isinstance(reply, Exception):
                raise reply
            assert reply is not None
            observation = env.step(reply)
            _validate_observation(observation)
        if not observation.aside:
            self._messages += observation.messages
            self._events += Counter(replacements=int(observation.replace))
        return observation

    def _record_reply(self, reply: Reply) -> None:
        self._messages.append(reply.message)
        self._events += Counter(turns=1, malformed_calls=len(reply.malformed), truncated_replies=int(reply.truncated))
        if reply.segment is not None:
            if self._segments and (merged := self._segments[-1].merge_continuation(reply.segment)):
                self._segments[-1] = merged
            else:
                self._segments.append(reply.segment)


def format_error(error: BaseException) -> str:
    """Return a one-line description of `error`, with the file and line that raised it."""
    if isinstance(error, RemoteHostError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return " ".join(f"{type(error).__name__}: {error}".split()) + location


def _validate_observation(observation: Observation) -> None:
    if not isinstance(observation, Observation):
        raise TypeError(f"reset and step must return an Observation, not {type(observation).__name__}")


def _to_finite_reward(reward_name: str, score: float | None) -> float | None:
    try:
        return float(score) if score is not None and math.isfinite(score) else None
    except TypeError:
        raise TypeError(f"the reward {reward_name!r} must be a number or None, not {type(score).__name__}") from None
