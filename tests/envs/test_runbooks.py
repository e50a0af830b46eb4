import random
from collections import Counter

from jaxmem import RowTask, ScriptedPolicy, roll_out
from jaxmem.agents.planner import ReActPlanner
from jaxmem.config import Suite
from jaxmem.envs.runbooks import SYMPTOM_BY_ACTION, RunbooksSuite, sample_procedure
from jaxmem.envs.runbooks_teacher import teach
from tests.envs.episode_helpers import run_replies

SUITE = RunbooksSuite(Suite(name="runbooks"), 0)
HELD_OUT_SPLITS = [drift + split for drift in ("", "drifted_") for split in ("stream", "dev", "test")]


def get_procedure(row):
    return tuple(sample_procedure(row["world"], row["family"], "held-out" in row["world"]))


def compute_success_rate(script, rows, get_support):
    def make_env(row):
        planner = ReActPlanner(SUITE.env(row), get_support(row))
        planner.score = planner.env.score
        return planner

    return roll_out(ScriptedPolicy(script), RowTask(rows, make_env), range(len(rows))).figures()["reward/success"]


def test_splits_share_no_procedure_or_prompt():
    train, held_out = SUITE.rows("train", ""), [row for split in HELD_OUT_SPLITS for row in SUITE.rows(split, "")]
    assert not set(map(get_procedure, train)) & set(map(get_procedure, held_out))
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in held_out}
    stream_prompts, test_prompts = (
        {r["prompt"] for s in HELD_OUT_SPLITS if name in s for r in SUITE.rows(s, "")} for name in ("stream", "test")
    )
    assert not stream_prompts & test_prompts


def test_drift_changes_half_of_procedures_and_adds_families():
    before, after = (
        {row["family"]: get_procedure(row) for row in SUITE.rows(split, "")} for split in ("test", "drifted_test")
    )
    change_counts = Counter(
        "new" if family not in before else steps == before[family] for family, steps in after.items()
    )
    assert change_counts == {True: 60, False: 60, "new": 24}
    other_seed_procedures = {row["family"]: get_procedure(row) for row in RunbooksSuite(Suite(), 1).rows("test", "")}
    assert not other_seed_procedures.items() & before.items()


def test_only_expected_action_changes_state():
    row = SUITE.rows("dev", "")[0]
    first, second = get_procedure(row)[:2]
    observations = run_replies(SUITE.env(row), second, f"<think>Not {second}.</think>\n{first}")
    assert [observation.changed for observation in observations[1:]] == [False, True]


def test_success_requires_memory():
    rows = SUITE.rows("dev", "")
    assert compute_success_rate(teach, rows, lambda row: "") < 0.05
    assert (
        compute_success_rate(
            lambda request: random.Random(request.seed).choice(list(SYMPTOM_BY_ACTION)), rows, lambda row: ""
        )
        == 0
    )
    assert compute_success_rate(teach, rows, lambda row: "Run 1 {}, 2 {}, 3 {}.".format(*get_procedure(row))) == 1
    assert compute_success_rate(teach, rows, lambda row: "Run 1 {}, 2 {}.".format(*get_procedure(row))) < 0.2
