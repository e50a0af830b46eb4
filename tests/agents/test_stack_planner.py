from dataclasses import dataclass, field

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from jaxmem.agents.planner import StackPlanner, trajectory
from jaxmem.config import Rollout, Sampling, StackConfig
from jaxmem.envs.tasks import RowTask, SingleTurnEnv
from jaxmem.envs.tools import ToolEnv
from jaxmem.generate import sampler
from jaxmem.hf.source import load_tokenizer
from jaxmem.ops import batching
from jaxmem.rollout.cast import Cast
from jaxmem.rollout.local import LocalPolicy
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.tokenization.chat import Chat
from tests import toy

COORDINATOR_TOOLS = ["think", "plan", "delegate", "recall", "reflect", "revise", "backtrack", "summarise", "finish"]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_calls(name, **arguments):
    return [{"name": name, "arguments": arguments}]


@dataclass
class RoomEnv:
    """Ends on "leave", replaces the context on "sleep", and sends an auxiliary request on "shout"."""

    actions: list = field(default_factory=list)

    def reset(self):
        return Observation([{"role": "system", "content": "Room rules."}, make_user_message("Get out.")])

    def step(self, reply):
        self.actions.append(action := reply.text)
        auxiliary_role = "memory" if action == "shout" else ""
        return Observation(
            [make_user_message(f"You {action}.")], action == "leave", action == "sleep", aside=auxiliary_role
        )


def make_search_env():
    def search_pages(query: str):
        return f"Page on {query}."

    return ToolEnv([make_user_message("Who?")], [search_pages])


def run_episode(policy, planner, **rollout):
    task = RowTask([{}], lambda row: planner, lambda row, messages: 0)
    (episode,) = roll_out(policy, task, [0], Rollout(max_turns=99, **rollout)).episodes
    assert episode.error is None
    return episode


def run_planner(env, *replies, support="", recall=False, **limits):
    """Run a planner on exactly these `replies`, and return it with the requests that it made."""
    requests = []

    def get_next_reply(request):
        requests.append(request)
        return replies[len(requests) - 1]

    memory = ScriptedPolicy(lambda request: f"remember {request.messages[-1]['content']}")
    planner = StackPlanner(env, support, StackConfig(**limits), recall)
    run_episode(Cast(ScriptedPolicy(get_next_reply), {"memory": memory}), planner)
    assert len(requests) == len(replies)
    return planner, requests


def get_last_text(request):
    return request.messages[-1]["content"]


def get_tool_names(request):
    return [tool["function"]["name"] for tool in request.tools]


def test_text_task_is_delegated_until_env_is_done():
    planner, (coordinator_first, _, specialist, specialist_second, coordinator_after_report, next_specialist) = (
        run_planner(
            RoomEnv(),
            make_calls("plan", text="Find the key.", pin=True),
            make_calls("delegate", subtask="Search."),
            "Thought: hm.\nAction: look\nReport: invented",
            "Thought: done.\nReport: a key",
            make_calls("delegate", subtask="Go."),
            "Action: leave",
            support="Keys help.",
        )
    )
    assert (
        get_tool_names(coordinator_first)
        == get_tool_names(coordinator_after_report)
        == [name for name in COORDINATOR_TOOLS if name != "recall"]
    )
    assert get_last_text(coordinator_first).startswith("Guidance from memory:\nKeys help.\n\nGet out.")
    assert [
        len(request.messages)
        for request in (coordinator_first, specialist, specialist_second, coordinator_after_report, next_specialist)
    ] == [2, 2, 4, 2, 2]
    assert specialist.messages[0]["content"].startswith("Room rules.")
    assert not specialist.tools
    assert get_last_text(specialist).endswith("Get out.\n\nSubtask:\nSearch.")
    assert "1. [plan, pinned] Find the key.\n2. [report] Search. -> a key" in get_last_text(coordinator_after_report)
    assert all(
        "Latest observation:\nYou look." in get_last_text(request)
        for request in (coordinator_after_report, next_specialist)
    )
    assert trajectory(planner.transcript) == "Get out.\n> look\nYou look.\n> leave\nYou leave."


def test_tool_task_with_recall_report_and_finish():
    planner, requests = run_planner(
        env := make_search_env(),
        make_calls("recall", query="names"),
        make_calls("delegate", subtask="Look."),
        make_calls("search_pages", query="Ada"),
        "Thought: enough.\nIt is Ada.",
        make_calls("finish", answer=1815),
        recall=True,
    )
    assert list(map(get_tool_names, requests)) == [
        COORDINATOR_TOOLS,
        COORDINATOR_TOOLS,
        ["search_pages"],
        ["search_pages"],
        COORDINATOR_TOOLS,
    ]
    assert "1. [memory] remember names\n2. [report] Look. -> It is Ada." in get_last_text(requests[-1])
    assert env.answer == "1815"
    assert trajectory(planner.transcript) == (
        'Who?\n> {"name": "search_pages", "arguments": {"query": "Ada"}}\nPage on Ada.\n> 1815'
    )


def test_specialist_turn_limit_reports_last_observation():
    replies = make_calls("delegate", subtask="Try."), "sit", "stand", make_calls("finish", answer="give up")
    planner, requests = run_planner(RoomEnv(), *replies, specialist_turns=2)
    assert "Try. -> Out of turns. Last observation: You stand." in get_last_text(requests[-1])
    assert planner.env.actions == ["sit", "stand", "give up"]


def test_env_replaces_context_and_sends_auxiliary_requests():
    planner, requests = run_planner(RoomEnv(), make_calls("delegate", subtask="Rest."), "shout", "sleep", "leave")
    assert planner.env.actions == ["shout", "remember You shout.", "sleep", "leave"]
    assert requests[-1].messages[0] == requests[1].messages[0]
    assert get_last_text(requests[-1]) == "Get out.\n\nLatest observation:\nYou sleep.\n\nSubtask:\nRest."
    assert make_user_message("You shout.") not in planner.transcript


def test_editing_tools_update_visible_notes():
    _, requests = run_planner(
        RoomEnv(),
        *[make_calls("think", text=text) for text in "abc"],
        make_calls("revise", notes=[1], text="A", pin=True),
        make_calls("summarise", notes=[2, 3], text="bc"),
        make_calls("reflect", text="d"),
        make_calls("backtrack", note=5, reason="no"),
        make_calls("finish", answer=""),
        shown=2,
    )
    assert "(1 older not shown)\n4. [revision, pinned] A\n7. [backtrack] no\n" in get_last_text(requests[-1])


@pytest.mark.parametrize(
    ("invalid_reply", "expected_error"),
    [
        ("Hello.", "it called no tool"),
        (make_calls("recall", query="x"), "the tools are think"),
        (make_calls("delegate"), "subtask: Field required"),
        (make_calls("revise", notes=[3], text="x"), "there is no note 3"),
        (make_calls("think", text="x") + make_calls("finish", answer="x"), "Only its first call"),
    ],
)
def test_invalid_call_costs_action_and_reports_error_once(invalid_reply, expected_error):
    planner, requests = run_planner(
        RoomEnv(), invalid_reply, make_calls("think", text="a"), make_calls("think", text="b"), actions=3
    )
    assert [expected_error in get_last_text(request) for request in requests] == [False, True, False]
    assert get_last_text(requests[1]).endswith("Actions left: 2")
    assert not planner.env.actions


WORDS = st.sampled_from(["", "\n", "Action:", "Report:", "Thought:", "<think>", "</think>", "{x}", "\ud800"])
TEXTS = st.lists(WORDS, max_size=3).map("".join)
VALUES = TEXTS | st.integers() | st.floats() | st.none() | st.lists(st.integers(-1, 3), max_size=2)
KEYS = st.sampled_from(["text", "pin", "notes", "note", "reason", "query", "answer", "\ud800"])
CALLS = st.just(make_calls("delegate", subtask="x")[0]) | st.fixed_dictionaries(
    {
        "name": st.sampled_from([*COORDINATOR_TOOLS, "search_pages"]),
        "arguments": st.dictionaries(KEYS, VALUES, max_size=2),
    }
)
REPLIES = st.builds(
    lambda text, calls, malformed: Reply({"role": "assistant", "content": text, "tool_calls": calls}, malformed),
    TEXTS,
    st.lists(CALLS, max_size=2),
    st.sampled_from([(), (), ("not JSON",)]),
)


@seed(0)
@settings(max_examples=80, deadline=None, database=None)
@given(st.sampled_from([RoomEnv, make_search_env]), st.lists(REPLIES, min_size=9, max_size=9))
def test_random_replies_terminate_within_limits(make_env, replies):
    planner = StackPlanner(make_env(), "", StackConfig(active=2, actions=3, specialist_turns=2), enable_recall=True)
    planner.reset()
    assert any(planner.step(reply).done for reply in replies)


def test_replaced_contexts_are_segments_of_one_episode(toy_model, toy_directory, monkeypatch):
    monkeypatch.setattr(batching, "MIN_BUCKET_LENGTH", sampler.PREFILL_CHUNK_SIZE)  # Compile only one prefill shape.
    chat = Chat(load_tokenizer(toy_directory).copy_with_tokens(toy.SPACE.token_strings))
    policy = LocalPolicy(toy_model, chat, Sampling(), Rollout(max_tokens=4))
    episode = run_episode(policy, StackPlanner(SingleTurnEnv("Why?"), "", StackConfig(actions=3), enable_recall=False))
    assert len(episode.trainable_segments) == episode.events["replacements"] == 3
    for remaining_actions, segment in zip((3, 2, 1), episode.segments, strict=True):
        context = chat.tokenizer.decode_escaped(segment.tokens[~segment.loss_mask].tolist())
        assert context.count("Actions left") == context.count(f"Actions left: {remaining_actions}") == 1
