import subprocess
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field

import pytest

from jaxmem.config import Rollout
from jaxmem.envs.tasks import RowTask
from jaxmem.rollout import loop
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Observation
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.runs.episode_text import render_episodes

TIMEOUT_SECONDS = 30  # Only a failing test reaches it.
COUNTING_POLICY = ScriptedPolicy(lambda request: str(len(request.messages)))


def make_user_messages(text):
    return [{"role": "user", "content": text}]


@dataclass
class HookEnv:
    """Calls `hook` with the name of each method that runs."""

    turns: int = 2
    hook: object = lambda name: None
    replace: bool = False
    reply_texts: list = field(default_factory=list)

    def reset(self):
        self.hook("reset")
        return Observation(make_user_messages("go"))

    def step(self, reply):
        self.hook("step")
        self.reply_texts.append(reply.text)
        return Observation(make_user_messages("on"), done=len(self.reply_texts) == self.turns, replace=self.replace)

    def score(self):
        self.hook("score")
        return len(self.reply_texts)

    def close(self):
        self.hook("close")


def run_rollouts(*envs, policy=COUNTING_POLICY, group=1, **settings):
    task = RowTask([{"n": n} for n in range(len(envs))], lambda row: envs[row["n"]]())
    return roll_out(policy, task, range(len(envs)), Rollout(**settings), group=group)


def test_groups_are_returned_in_problem_order():
    rollouts = run_rollouts(lambda: HookEnv(3), lambda: HookEnv(1), lambda: HookEnv(2), group=2, episodes=4)
    assert [[e.rewards["score"] for e in group] for group in rollouts.groups] == [[3, 3], [1, 1], [2, 2]]


@pytest.mark.parametrize(("replace", "expected"), [(False, ["1", "3", "5"]), (True, ["1", "1", "1"])])
def test_observation_extends_or_replaces_context(replace, expected):
    (episode,) = run_rollouts(lambda: HookEnv(3, replace=replace)).episodes
    assert [m["content"] for m in episode.messages if m["role"] == "assistant"] == expected


def test_reward_function_cannot_overwrite_env_score():
    task = RowTask([{}], lambda row: HookEnv(), lambda row, messages: {"score": 0})
    (episode,) = roll_out(COUNTING_POLICY, task, [0], Rollout()).episodes
    assert "both return 'score'" in episode.error and not episode.rewards


def test_episode_at_turn_limit_is_scored():
    (episode,) = run_rollouts(lambda: HookEnv(99), max_turns=4).episodes
    assert (episode.rewards, episode.events) == ({"score": 4}, {"turns": 4, "out_of_turns": 1})


def test_envs_run_concurrently_up_to_limit():
    barrier, active_threads, active_counts = threading.Barrier(4, timeout=TIMEOUT_SECONDS), set(), []

    def track_concurrency(name):
        (active_threads.discard if name == "close" else active_threads.add)(threading.get_ident())
        active_counts.append(len(active_threads))
        barrier.wait()

    assert run_rollouts(*[lambda: HookEnv(hook=track_concurrency)] * 6, group=2, episodes=4).figures()["failed"] == 0
    assert max(active_counts) == 4


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit("lost")], ids=["exception", "exit"])
@pytest.mark.parametrize("failing_method", ["reset", "step", "score"])
def test_crash_fails_only_its_episode(failing_method, error):
    calls = []

    def raise_in_method(name):
        calls.append(name)
        if name == failing_method:
            raise error

    rollouts = run_rollouts(HookEnv, lambda: HookEnv(hook=raise_in_method), HookEnv)
    assert [episode.rewards for episode in rollouts.episodes] == [{"score": 2}, {}, {"score": 2}]
    assert all(part in rollouts.episodes[1].error for part in (type(error).__name__, "lost", "test_loop.py"))
    assert (rollouts.figures()["failed"], rollouts.figures()["reward/score"], calls[-1]) == (1, 2, "close")


def test_hung_env_times_out_and_closes_later(monkeypatch):
    wake, closed, hung = threading.Event(), threading.Event(), threading.Event()
    hooks = {"step": lambda: hung.set() or wake.wait(TIMEOUT_SECONDS), "close": closed.set}

    def wait_once_idle(futures, timeout):
        """Start `timeout` when only the hung environment is pending, so that CPU load cannot expire it."""
        while len(wait(futures, 0.01).not_done) > hung.is_set():
            pass
        return wait(futures, timeout)

    monkeypatch.setattr(loop, "wait", wait_once_idle)
    timed_out, succeeded = run_rollouts(
        lambda: HookEnv(hook=lambda name: hooks.get(name, int)()), HookEnv, timeout=0.05
    ).episodes
    assert ("rollout.timeout" in timed_out.error, timed_out.rewards, succeeded.rewards) == (True, {}, {"score": 2})
    wake.set()
    assert closed.wait(TIMEOUT_SECONDS)


def test_hung_env_does_not_block_exit():
    code = """
import threading, jaxmem
task = jaxmem.RowTask([{}], lambda row: threading.Event().wait())
print(jaxmem.roll_out(jaxmem.ScriptedPolicy(str), task, [0], jaxmem.Rollout(timeout=0.1)).figures()["failed"])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).stdout == b"1\n"


def test_policy_error_fails_only_its_episode():
    policy = ScriptedPolicy(lambda request: str(1 / (len(request.messages) - 3)))
    assert [bool(e.error) for e in run_rollouts(lambda: HookEnv(1), lambda: HookEnv(2), policy=policy).episodes] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("score", "rewards"),
    [
        (True, {"reward": 1.0}),
        (None, {"reward": None}),
        ({"a": float("nan"), "b": 2}, {"a": None, "b": 2}),
        ("1", {}),
    ],
)
def test_reward_is_number_or_none(score, rewards):
    task = RowTask([{}], lambda row: HookEnv(), lambda row, messages: score)
    (episode,) = roll_out(COUNTING_POLICY, task, [0]).episodes
    assert episode.rewards == (rewards and {"score": 2} | rewards)


def test_turn_seeds_are_distinct_and_deterministic():
    def collect_seeds(seed, **settings):
        task, policy = RowTask([{}], lambda row: HookEnv()), ScriptedPolicy(lambda request: str(request.seed))
        rollouts = roll_out(policy, task, [0, 0], Rollout(**settings), group=3, seed=[seed])
        return [m["content"] for e in rollouts.episodes for m in e.messages if m["role"] == "assistant"]

    assert collect_seeds(0) == collect_seeds(0, episodes=1)
    assert len({*collect_seeds(0), *collect_seeds(1)}) == 24


@pytest.mark.parametrize("messages", ["Correct!", make_user_messages("x")[0], [{"role": "user", "content": 3}]])
def test_malformed_messages_fail_episode_and_render(messages):
    env = HookEnv()
    env.step = lambda reply: Observation(messages, done=True)
    assert "takes a list of messages" in render_episodes(run_rollouts(lambda: env).episodes)


def test_close_error_is_counted_and_keeps_score():
    (episode,) = run_rollouts(lambda: HookEnv(hook=lambda name: 1 / (name != "close"))).episodes
    assert (episode.rewards, episode.events["failed_closes"]) == ({"score": 2}, 1)


def test_queueing_for_judge_does_not_time_out(monkeypatch):
    """The judge serves exactly one environment per timeout, so the last of 5 waits for 4 timeouts."""
    judge = threading.Semaphore(0)

    def wait_for_judge(name):
        if name in ("reset", "score"):  # one call per synchronous step
            assert judge.acquire(timeout=TIMEOUT_SECONDS)

    def wait_after_one_completes(futures, timeout):
        if futures:
            judge.release()
            wait(futures, TIMEOUT_SECONDS, FIRST_COMPLETED)
        return wait(futures, timeout)

    monkeypatch.setattr(loop, "wait", wait_after_one_completes)
    rollouts = run_rollouts(lambda: HookEnv(1, wait_for_judge), group=5, timeout=0.02)
    assert [episode.rewards for episode in rollouts.episodes] == [{"score": 1}] * 5
    assert rollouts.figures()["failed"] == 0
