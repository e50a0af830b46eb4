"""The vault environment, and the results of scripted teachers in each memory mode."""

import json
import re
from functools import cache

import pytest

import jaxmem
from jaxmem.config import MemexSettings, Rollout, Suite
from jaxmem.envs.vault import VaultEnv, VaultSuite
from jaxmem.memex.vault_teacher import late, punctual

RECORD = re.compile(r"Record \[(\w+)\] (.*;)")


@cache
def run_vault(mode, horizon=200, blocks=1, max_reads=0, script=punctual, episodes=20, threshold=8000):
    """Run a scripted teacher in the vault. The default threshold is the paper's."""
    suite = VaultSuite(Suite(name="vault", horizon=horizon, blocks=blocks), seed=0)
    rows = jaxmem.RowTask(suite.rows("dev", ""), suite.env)
    task = jaxmem.MemexTask(rows, MemexSettings(mode=mode, max_reads=max_reads, threshold=threshold))
    return jaxmem.roll_out(jaxmem.ScriptedPolicy(script), task, range(episodes), Rollout(max_turns=3 * horizon))


def compute_success_rate(*arguments, **settings):
    metrics = run_vault(*arguments, **settings).figures()
    assert not metrics["failed"] and not metrics["events/out_of_turns"]
    return metrics["reward/success"]


def collect_rooms(vault, choose_action=lambda room: "next"):
    rooms, observation = [], vault.reset()
    while not observation.done:
        rooms.append(observation.messages[-1]["content"])
        observation = vault.step(jaxmem.Reply({"role": "assistant", "content": choose_action(rooms)}))
    return rooms


@pytest.mark.parametrize(("horizon", "blocks"), [(8, 1), (8, 2), (25, 3), (200, 1), (1000, 4)])
def test_records_appear_once_and_before_doors(horizon, blocks):
    rooms = collect_rooms(VaultEnv(Suite(horizon=horizon, blocks=blocks), "seed"))
    records = {name: (step, key) for step, room in enumerate(rooms) for name, key in RECORD.findall(room)}
    doors = {step: re.findall(r"\[(\w+)\]", room) for step, room in enumerate(rooms) if "A door" in room}
    assert len(rooms) == horizon and len(records) == horizon // 4 and doors
    assert all(len(set(names)) == blocks for names in doors.values())
    assert min(doors) - max(step for step, _ in records.values()) >= horizon // 4
    assert all("\n".join(rooms).count(key) == 1 for _, key in records.values())


def test_only_exact_keys_open_door():
    def score_with_keys(format_keys):
        def choose_action(rooms):
            keys, door_names = dict(RECORD.findall("\n".join(rooms))), re.findall(r"\[(\w+)\]", rooms[-1])
            return f"open {format_keys([keys[name] for name in door_names])}" if "A door" in rooms[-1] else "next"

        collect_rooms(vault := VaultEnv(Suite(horizon=40, blocks=2), "seed"), choose_action)
        return vault.score()

    assert score_with_keys(" ".join) == {"success": 1, "doors": 1}
    for format_keys in (lambda keys: " ".join(keys[::-1]), lambda keys: keys[0], lambda keys: " ".join(keys)[1:]):
        assert score_with_keys(format_keys) == {"success": 0, "doors": 0}


def test_splits_and_seeds_differ():
    suites = [VaultSuite(Suite(name="vault", horizon=8), seed) for seed in (0, 1)]
    room_sequences = [
        collect_rooms(suite.env(suite.rows(split, "")[0])) for suite in suites for split in ("train", "dev", "test")
    ]
    assert len(set(map(tuple, room_sequences))) == 6
    assert room_sequences[0] == collect_rooms(suites[0].env(suites[0].rows("train", "")[0]))


def test_indexed_matches_full_history_where_lossy_modes_fail():
    assert (
        compute_success_rate("indexed")
        == compute_success_rate("full_history")
        == compute_success_rate("bm25", episodes=2)
        == 1
    )
    assert compute_success_rate("truncation") <= 0.15 and compute_success_rate("summary_only") <= 0.15


def test_lossy_modes_succeed_when_context_fits():
    """Shows that the lossy modes fail from information loss, not because the teacher cannot use them."""
    assert compute_success_rate("truncation", 50) == compute_success_rate("summary_only", 50) == 1
    assert run_vault("summary_only").figures()["reward/doors"] > 0.2


def test_indexed_context_is_bounded_while_full_history_grows():
    def get_peak_context(mode, horizon):
        return max(episode.measures["peak_context"] for episode in run_vault(mode, horizon, episodes=2).episodes)

    assert get_peak_context("full_history", 500) > 2.4 * get_peak_context("full_history", 200) > 2.4 * 2 * 8000
    assert (
        max(get_peak_context("indexed", 200), get_peak_context("indexed", 500)) < 8000 + 1000
    )  # the task, the tools and one call
    # The "full_history" estimate of an indexed run equals the actual peak of a full-history run.
    episode_metrics = [run_vault(mode, episodes=2).episodes[0].measures for mode in ("indexed", "full_history")]
    assert episode_metrics[0]["full_history"] == episode_metrics[1]["peak_context"]


@pytest.mark.parametrize("limit", [1, 3])
def test_door_fails_when_keys_exceed_read_limit(limit):
    assert compute_success_rate("indexed", blocks=limit, max_reads=limit, episodes=4) == 1
    assert compute_success_rate("indexed", blocks=limit + 1, episodes=4) == 1
    assert run_vault("indexed", blocks=limit + 1, max_reads=limit, episodes=4).figures()["reward/doors"] == 0


def test_one_search_finds_two_keys():
    assert compute_success_rate("bm25", blocks=2, max_reads=1, episodes=2) == 1


def test_late_teacher_succeeds_with_higher_penalty():
    metrics = [
        run_vault("indexed", script=teacher, episodes=2, threshold=600).figures() for teacher in (late, punctual)
    ]
    assert metrics[0]["reward/success"] == 1 and metrics[0]["reward/shaped"] < metrics[1]["reward/shaped"] - 0.03


def test_sweep_writes_metrics_and_plot(tmp_path):
    results = jaxmem.sweep_horizons("vault-scripted", tmp_path, [120, 16], episodes=2)
    assert results == json.loads((tmp_path / "horizons.json").read_text())
    assert (tmp_path / "horizons.png").read_bytes().startswith(b"\x89PNG")
    short, long = results["modes"]["indexed"]
    assert (short["horizon"], len(long["context"]), short["reads_per_step"]) == (16, 120, 0)
    assert long["reads_per_step"] == 1 / 8 and long["compressions_per_step"] == 2 / 120
    assert [result["success"]["mean"] for result in results["modes"]["truncation"]] == [1, 0]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("runbooks", {}, 'suite.name = "vault"'),
        ("vault-scripted", {"horizons": [200, 4]}, "suite.horizon = 4"),
        ("vault-scripted", {"modes": ["index"]}, "has no policy for the mode 'index', only indexed"),
    ],
)
def test_invalid_sweep_is_rejected_before_running(tmp_path, source, options, message):
    with pytest.raises(jaxmem.InputError, match=message):
        jaxmem.sweep_horizons(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
