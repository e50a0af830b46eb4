from copy import deepcopy
from dataclasses import dataclass, field

import pytest

from jaxmem import config
from jaxmem.agents.env_wrapper import TEXT_ACTION_INSTRUCTION, TOOL_ACTION_INSTRUCTION
from jaxmem.agents.planner import ReActPlanner, StackPlanner, make_planner, trajectory
from jaxmem.envs.tools import ToolEnv
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.types import Address


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_reply(text, **fields):
    return Reply(make_message("assistant", text, verbatim=text, **fields))


INITIAL = Observation([make_message("system", "Rules."), make_message("user", "Open the {door}.")])
FINAL = Observation([make_message("user", "It opens.")], done=True)


@dataclass
class ScriptedEnv:
    observations: list
    replies: list = field(default_factory=list)
    closed: bool = False

    def reset(self):
        return self.observations[0]

    def step(self, reply):
        self.replies.append(reply)
        return self.observations[len(self.replies)]

    def close(self):
        self.closed = True


@pytest.mark.parametrize(("support", "expected_prefix"), [("", ""), ("{Push}", "Guidance from memory:\n{Push}\n\n")])
def test_transcript_omits_support_and_instruction(support, expected_prefix):
    planner = ReActPlanner(env := ScriptedEnv([deepcopy(INITIAL), FINAL]), support)
    assert planner.reset().messages == [
        make_message("system", f"Rules.\n\n{TEXT_ACTION_INSTRUCTION}"),
        make_message("user", f"{expected_prefix}Open the {{door}}."),
    ]
    assert planner.step(make_reply("Thought: easy.\nAction: push")) == FINAL
    assert planner.transcript == [*INITIAL.messages, make_message("assistant", "push"), *FINAL.messages]
    assert trajectory(planner.transcript) == "Open the {door}.\n> push\nIt opens."
    assert env.observations[0] == INITIAL
    planner.close()
    assert env.closed


@pytest.mark.parametrize(
    ("reply_text", "action"),
    [
        ("Action: push \nObservation: it opens\nAction: enter", "push"),
        ("Thought: hm. Action:\n push", "push"),
        ("<think>Action: pull?</think>\nAction: push", "push"),
        ("<think>Action: pull? Or", ""),
        (" two\nlines ", "two\nlines"),
        ("Action:", ""),
    ],
)
def test_text_env_receives_only_action(reply_text, action):
    planner = ReActPlanner(env := ScriptedEnv([INITIAL, FINAL]))
    planner.reset()
    planner.step(make_reply(reply_text))
    assert env.replies[0].message == make_message("assistant", action)


def test_tool_calls_pass_through_without_thoughts():
    def double_number(x: int):
        return 2 * x

    planner = ReActPlanner(env := ToolEnv([make_message("user", "Twice 2?")], [double_number]))
    observation = planner.reset()
    assert (observation.messages[0], len(observation.tools)) == (make_message("system", TOOL_ACTION_INSTRUCTION), 1)
    observation = planner.step(
        make_reply("Thought: a tool.", tool_calls=[{"name": "double_number", "arguments": {"x": 2}}])
    )
    assert observation.messages == [make_message("tool", "4")]
    assert planner.step(make_reply("Thought: done.\nIt is\n4")).done
    assert env.answer == "It is\n4"
    assert trajectory(planner.transcript) == (
        'Twice 2?\n> {"name": "double_number", "arguments": {"x": 2}}\n4\n> It is 4'
    )
    assert not any("verbatim" in entry or "Thought" in entry["content"] for entry in planner.transcript)


def test_replaced_context_keeps_support_and_instruction():
    planner = ReActPlanner(ScriptedEnv([INITIAL, Observation(INITIAL.messages, replace=True)]), "Push.")
    assert Observation(planner.reset().messages, replace=True) == planner.step(make_reply("look"))


def test_auxiliary_requests_and_templates_pass_through():
    auxiliary_request = Observation([make_message("user", "psst")], aside="judge")
    templated = Observation(INITIAL.messages, form=[Address()])
    planner = ReActPlanner(env := ScriptedEnv([auxiliary_request, templated, FINAL]))
    assert planner.reset() == auxiliary_request
    replies = [make_reply("Action: a\nb"), make_reply("Action: c\nd")]
    assert planner.step(replies[0]) == templated
    planner.step(replies[1])
    assert env.replies == replies
    assert "psst" not in trajectory(planner.transcript)


@pytest.mark.parametrize(("style", "expected_class"), [("react", ReActPlanner), ("stack", StackPlanner)])
def test_make_planner_selects_class_by_style(style, expected_class):
    planner = make_planner(env := ScriptedEnv([FINAL]), "", config.Planner(style=style), recall=False)
    assert (type(planner), planner.env, planner.reset()) == (expected_class, env, FINAL)
