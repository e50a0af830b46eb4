from typing import Annotated

import pytest
from pydantic import Field

from jaxmem.envs import records
from jaxmem.envs.tasks import RowTask
from jaxmem.envs.tools import ToolEnv, ToolError
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Reply
from jaxmem.rollout.teachers import ScriptedPolicy


async def divide_number(json: Annotated[int, Field(le=9)], by: int = 2, **unused):
    """Divide a number."""
    if by < 0:
        raise ToolError("too small.")
    return {"result": json // by}


def call_tool(name, **arguments):
    message = {"role": "assistant", "content": "", "tool_calls": [{"name": name, "arguments": arguments}]}
    return [(m["role"], m["content"]) for m in ToolEnv([], [divide_number]).step(Reply(message)).messages]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("divide_number", {"json": 8}, '{"result": 4}'),
        ("divide_number", {"json": "9", "by": 3}, '{"result": 3}'),
        ("divide_number", {"json": 10}, "Error: json: Input should be less than or equal to 9."),
        ("divide_number", {}, "Error: json: Field required."),
        ("divide_number", {"json": 1, "x": 1}, "Error: x: Extra inputs are not permitted."),
        ("divide_number", {"json": 1, "by": -1}, "Error: too small."),
        ("__init__", {}, "Error: the tools are divide_number."),
    ],
)
def test_call_returns_result_or_error_message(name, arguments, expected):
    assert call_tool(name, **arguments) == [("tool", expected)]


def test_unexpected_tool_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        call_tool("divide_number", json=1, by=0)


def test_malformed_call_does_not_end_episode():
    observation = ToolEnv([], [divide_number]).step(Reply({"role": "assistant", "content": ""}, malformed=("bad",)))
    assert (observation.done, observation.messages) == (False, [{"role": "user", "content": "Error: bad."}])


def test_guessing_teacher_has_chance_accuracy():
    task = RowTask(records.directory_rows("train"), records.Directory)
    metrics = roll_out(ScriptedPolicy(records.guessing_teacher), task, range(300)).figures()
    assert (metrics["failed"], metrics["events/turns"]) == (0, 3)
    assert metrics["reward/correct"] == pytest.approx(1 / 3, abs=0.08)


def test_find_is_read_only():
    row = records.directory_rows("dev")[0]
    calls = [{"name": "find", "arguments": {"name": row["person"]}}]
    observation = records.Directory(row).step(Reply({"role": "assistant", "content": "", "tool_calls": calls}))
    assert "city: " in observation.messages[0]["content"] and not observation.changed


def test_answer_without_lookups_scores_zero():
    task = RowTask(records.directory_rows("train"), records.Directory)
    assert roll_out(ScriptedPolicy(lambda _: "Paris"), task, range(100)).figures()["reward/correct"] == 0


def test_listing_all_values_scores_zero():
    row = records.field_rows("dev")[0]
    replies = [f"It is {row['answer'].upper()}.", " ".join(row["values"]), ""]
    assert [records.field_reward(row, [{"content": reply}])["correct"] for reply in replies] == [1, 0, 0]
