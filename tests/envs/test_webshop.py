"""WebShop and the worker pool, tested against a fake WebShop. JAXMEM_WORKER_PYTHON selects the interpreter."""

import ast
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxmem import config
from jaxmem.envs import worker_pool
from jaxmem.envs.tasks import RowTask
from jaxmem.envs.worker_pool import WorkerError
from jaxmem.errors import InputError
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.teachers import ScriptedPolicy
from tests import snippets
from tests.envs.episode_helpers import get_text, make_suite, run_replies, send_text, write_rows

SHOP_DIRECTORY = str(Path(__file__).with_name("shop"))


@pytest.fixture
def open_shop(tmp_path):
    def open_shop(**settings):
        python = os.environ.get("JAXMEM_WORKER_PYTHON", sys.executable)
        suite = make_suite("webshop", folder=SHOP_DIRECTORY, python=python, **settings)
        return suite, suite.rows("test", write_rows(tmp_path / "goals.jsonl", *suite.goals()))

    return open_shop


def run_test_command(env, name):
    return get_text(send_text(env, f"search[{name}]")).partition("\n")[0]


def start_envs(suite, row, count):
    envs = [suite.env(row) for _ in range(count)]
    for env in envs:
        env.reset()
    return envs


def wait_for_exit(pid):
    for _ in range(100):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
        if state.strip()[:1] in ("", "Z"):
            return True
        time.sleep(0.05)
    return False


def test_docs_snippet_writes_goal_table(open_shop, tmp_path):
    swaps = [("/opt/webshop/bin/python", sys.executable), ('"WebShop"', repr(SHOP_DIRECTORY))]
    snippets.run_snippet(snippets.DOCS / "reference/environments.md", 1, directory=tmp_path, replacements=swaps)
    suite, rows = open_shop()
    assert suite.rows("test", str(tmp_path / "test.json")) == rows[:500]


def test_episode_observations_and_scores(open_shop):
    suite, rows = open_shop(products=2, max_steps=4)
    assert [row["identity"] for row in rows] == ["0", "1"]
    env = suite.env(rows[1])
    observations = run_replies(env, "hello", "Search[a\nlamp]", "I will click[Lamp].", "click[buy now]")
    assert get_text(observations[0]).endswith(f"{rows[1]['prompt']} [SEP] Search\nActions: search[words]")
    assert get_text(observations[3]).startswith("Basket: ['lamp']\nActions: click[mug], click[lamp]")
    assert observations[4].done and "hidden" not in get_text(observations[4])
    assert env.score() == {"success": 0, "score": 0.5} and not hasattr(env, "verdict")

    env = suite.env(rows[1])
    assert [observation.done for observation in run_replies(env, *["search[lamp]"] * 4)] == [False] * 4 + [True]
    assert env.score() == {"success": 0, "score": 0}


def test_changed_is_true_only_for_new_url(open_shop):
    suite, rows = open_shop()
    expected_changes = {
        "hello": False,
        "search[mug]": True,
        "search[Mug]": False,
        "search[cup]": True,  # Same page text, different URL.
        "click[absent]": False,
        "<think>click[buy now]</think>click[red]": True,
        "click[red]": False,
    }
    observations = run_replies(suite.env(rows[0]), *expected_changes)[1:]
    assert [(observation.changed, observation.done) for observation in observations] == [
        (changed, False) for changed in expected_changes.values()
    ]


def test_concurrent_episodes_have_separate_baskets(open_shop):
    suite, rows = open_shop(workers=2)

    def choose_action(request):
        product = request.messages[1]["content"].split(" red ")[1].split()[0]
        color = "red" if request.seed % 2 else "blue"
        return ["search[it]", f"click[{product}]", f"click[{color}]", "click[buy now]"][len(request.messages) // 2 - 1]

    task, settings = RowTask(rows, suite.env), config.Rollout(episodes=200)
    for episode in roll_out(ScriptedPolicy(choose_action), task, range(3), settings, group=100).episodes:
        is_red = episode.messages[6]["content"] == "click[red]"
        assert episode.rewards == {"success": is_red, "score": 1 if is_red else 0.5}
    assert len({run_test_command(env, "pid") for env in start_envs(suite, rows[0], 6)}) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [("crash", "exited with status 7: .* of lineout of memory"), ("hang", "timeout = 2 ")],
)
def test_dead_worker_fails_its_sessions_and_is_replaced(open_shop, command, message):
    suite, rows = open_shop(workers=2, timeout=2)
    envs = start_envs(suite, rows[0], 4)
    pids = [run_test_command(env, "pid") for env in envs]
    with pytest.raises(WorkerError, match=message):
        run_test_command(envs[0], command)
    for env, pid in zip(envs, pids, strict=True):
        if pid == pids[0]:
            with pytest.raises(WorkerError, match=message):
                run_test_command(env, "pid")
            env.close()
        else:
            assert run_test_command(env, "pid") == pid
    assert run_test_command(start_envs(suite, rows[0], 1)[0], "pid") not in pids
    assert wait_for_exit(pids[0])


def test_worker_isolates_errors_imports_and_stdin(open_shop):
    suite, rows = open_shop()
    first, second = start_envs(suite, rows[0], 2)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        run_test_command(first, "raise")
    assert (run_test_command(second, "modules"), run_test_command(second, "input")) == ("[]", "")
    ast.parse(Path(worker_pool.__file__).with_name("worker.py").read_text(), feature_version=(3, 8))


def test_hung_worker_exits_when_parent_is_killed():
    script = f"""
from jaxmem import config
from jaxmem.envs.worker_pool import WorkerPool
session = WorkerPool(config.Suite(name="webshop"), 1, directory={SHOP_DIRECTORY!r}, product_count=0).open_session()
session.call_engine("reset", 0)
print(session.call_engine("step", "search[pid]")["text"], flush=True)
session.call_engine("step", "search[hang]")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        pid = parent.stdout.readline().strip()
        time.sleep(0.2)
        parent.kill()
    assert pid and wait_for_exit(pid)


def test_invalid_settings_and_tables_raise_input_error(open_shop, tmp_path):
    with pytest.raises(InputError, match=r"suite\.folder"):
        make_suite("webshop", folder=str(tmp_path))
    with pytest.raises(InputError, match=r"suite\.python"):
        make_suite("webshop", folder=SHOP_DIRECTORY, python=str(tmp_path / "python"))
    suite, rows = open_shop()
    with pytest.raises(InputError, match="line 1: 'goal' must be a non-negative integer"):
        suite.rows("test", write_rows(tmp_path / "bad.jsonl", {"goal": -1, "instruction": "a mug"}))
    with pytest.raises(InputError, match="regenerate the table"):
        suite.env(rows[0] | {"goal": 1}).reset()
