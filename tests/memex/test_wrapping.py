import json
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmem.agents.planner import ReActPlanner, StackPlanner, trajectory
from jaxmem.config import MEMEX_MODES, StackConfig
from jaxmem.envs.tasks import RowTask
from jaxmem.envs.tools import ToolEnv, build_tool_schema
from jaxmem.memex.env import MemexTask
from jaxmem.rollout.cast import Cast
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.types import Text
from tests.memex.episode_helpers import (
    BookEnv,
    MemexDriver,
    load_toy_chat,
    make_call,
    make_compress_call,
    make_content_block,
    make_house_env,
    make_read_call,
    make_reply,
    make_scripted_policy,
    make_seeded_settings,
    make_span_block,
    make_user_message,
    run_episode,
    strip_status,
)

MEMORY_TOOLS = ["CompressExperience", "ReadExperience"]


def knock_door():
    """Knock on the door."""


@dataclass
class ScriptedEnv:
    """Returns `observations` in order, regardless of the replies."""

    observations: list
    received: list = field(default_factory=list)

    def reset(self):
        return self.observations[0]

    def step(self, reply):
        self.received.append(reply)
        return self.observations[len(self.received)]


def make_tool_env(*later, **first):
    return ScriptedEnv(
        [Observation([make_user_message("Get in.")], tools=[build_tool_schema(knock_door)], **first), *later]
    )


def get_contents(messages):
    return list(map(strip_status, messages))


@pytest.mark.parametrize(
    ("mode", "tools"),
    [
        ("indexed", MEMORY_TOOLS),
        ("summary_only", MEMORY_TOOLS[:1]),
        ("bm25", [MEMORY_TOOLS[0], "SearchExperience"]),
        ("truncation", []),
        ("full_history", []),
    ],
)
def test_mode_adds_its_tools_to_env_tools(mode, tools):
    driver = MemexDriver(make_house_env(), mode=mode)
    assert driver.send_parts(make_call("look_at", at="a key")) == "You see a key."
    assert driver.tool_names == ["look_at", "move_to", *tools]
    assert bool(driver.status_match) == (driver.context[0]["role"] == "system") == bool(tools)
    driver.send_parts("Found.")
    assert driver.observation.done and driver.env.answer == "Found."


def test_tool_name_collision_raises_error():
    def ReadExperience():
        pass

    with pytest.raises(ValueError, match="named ReadExperience"):
        MemexDriver(ToolEnv([make_user_message("?")], [ReadExperience]))


def test_text_env_receives_only_actions():
    driver = MemexDriver(BookEnv())
    driver.send_parts("next")
    driver.send_parts("stop", make_compress_call(make_content_block("a", "x")))
    driver.send_parts("stop", make_read_call("a"))
    driver.send_parts("stop", malformed=["cut short"])
    driver.send_parts("stop", make_call("stop"))
    assert driver.env.received == ["next"] and not driver.observation.done


CALL_KINDS = st.sampled_from(["look", "move", "read", "miss", "compress", "fail"])


@pytest.mark.parametrize("mode", ["indexed", "truncation"])
@make_seeded_settings(40)
@given(st.lists(st.tuples(st.lists(CALL_KINDS, min_size=1, max_size=5), st.integers(0, 2)), max_size=4))
def test_mixed_turn_results_match_calls(mode, turns):
    driver, number = MemexDriver(make_house_env(), mode=mode, threshold=60, summary_tokens=20), 0
    driver.send_parts(make_compress_call(*(make_content_block(f"n{k}", f"Block {k}.") for k in range(20))))
    for kinds, malformed_count in turns:
        calls, expected_pairs = [], []
        for index, kind in enumerate(kinds):
            tool_call, result = {
                "look": (make_call("look_at", at=f"{number}"), f"You see {number}."),
                "move": (make_call("move_to", to=f"{number}"), f"You are in {number}."),
                "read": (make_read_call(f"n{number}"), f"Block {number}."),
                "miss": (make_read_call(f"m{number}"), "Error"),
                "compress": (make_compress_call(), "Error"),
                "fail": (make_compress_call(make_span_block("x", "never", "was", "said")), "Error"),
            }[kind]
            calls, number = [*calls, tool_call], number + 1
            if not (mode == "indexed" and kind == "compress" and kind not in kinds[:index]):
                expected_pairs.append((tool_call, result if mode == "indexed" or kind in ("look", "move") else "Error"))
        driver.send_parts(*calls, malformed=["unreadable"] * malformed_count)
        expected = [result for _, result in expected_pairs] + ["Error: unreadable."] * malformed_count
        results = get_contents(driver.context[len(driver.context) - len(expected) :])
        assert all(map(str.startswith, results, expected))
        if expected_pairs:
            assert driver.context[-len(expected) - 1]["tool_calls"] == [tool_call for tool_call, _ in expected_pairs]


def test_unanswered_call_gets_empty_result():
    driver = MemexDriver(make_tool_env(Observation([make_user_message("Nobody comes.")])))
    driver.send_parts(make_compress_call(make_content_block("a", "text")))
    driver.send_parts(make_call("knock_door"), make_read_call("a"))
    assert get_contents(driver.context[-3:]) == ["", "text", "Nobody comes."]


def test_empty_observation_has_status():
    driver = MemexDriver(ScriptedEnv([Observation([make_user_message("Go.")]), Observation()]))
    assert driver.send_parts("next") == "" and driver.working_tokens > 0


FIELDS = ["summary", "db_blocks", "db_index", "db_content", "description", "query", "at", "to"]
FIELDS += ["start_anchor", "mid_anchor", "end_anchor"]
WORDS = st.sampled_from(["", " ", "a", "page", "auto.1", "index.1", "{x}", "{{EXTRACT}}", "\ud800", "\ufdd0"])
TEXTS = WORDS | st.text(max_size=4)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats()
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXTS, SCALARS, max_size=1)
OBJECTS = st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3)
BLOCKS = st.builds(make_content_block, WORDS, VALUES, description=TEXTS) | st.builds(
    make_span_block, WORDS, TEXTS, TEXTS, VALUES
)
NAMES = st.sampled_from([*MEMORY_TOOLS, "SearchExperience", "look_at", "move_to", "delegate"]) | TEXTS
CALLS = st.one_of(
    st.fixed_dictionaries({"name": NAMES, "arguments": OBJECTS}),
    st.builds(make_compress_call, BLOCKS | OBJECTS | VALUES, summary=TEXTS),
    st.builds(make_compress_call, summary=TEXTS),
    st.builds(make_read_call, VALUES),
    st.builds(make_call, st.sampled_from(["SearchExperience", "recall"]), query=TEXTS),
    st.builds(make_call, st.just("delegate"), subtask=TEXTS),
)
MARKERS = st.sampled_from(["<tool_call>", "</tool_call>", "<think>", "</think>", "<|im_end|>", "Action:", "{"])
TAGGED = (CALLS | VALUES).map(lambda value: f"<tool_call>{json.dumps(value)}</tool_call>")
RAW_OUTPUTS = st.lists(MARKERS | TAGGED | st.text(max_size=5), max_size=4).map("".join)
# Raw text from a local model, or a reply parsed by a server.
TURNS = RAW_OUTPUTS | st.builds(
    lambda text, calls, malformed: make_reply(text, *calls, malformed=malformed),
    TEXTS,
    st.lists(CALLS, max_size=3),
    st.lists(TEXTS, max_size=1),
)
ENVS = {
    "text": BookEnv,
    "tools": make_house_env,
    "stack": lambda: StackPlanner(make_house_env(), "", StackConfig(), enable_recall=False),
}


@pytest.mark.parametrize("mode", MEMEX_MODES)
@make_seeded_settings(100)
@given(st.sampled_from(list(ENVS)), st.booleans(), st.lists(TURNS, min_size=3, max_size=6))
def test_random_replies_keep_context_valid(mode, env, use_tokenizer, turns):
    chat, limits = load_toy_chat(), {"threshold": 40, "summary_tokens": 3, "page_tokens": 32, "max_blocks": 4}
    driver = MemexDriver(ENVS[env](), chat if use_tokenizer else None, mode=mode, **limits)
    for turn in turns:
        driver.send_reply(Reply(*chat.parse_reply(turn, bool(driver.tool_names))) if isinstance(turn, str) else turn)
        if driver.observation.done:
            break
        assert bool(driver.status_match) == (mode not in ("full_history", "truncation"))
    assert all(0 <= driver.get_metric(f"{name}_penalty") <= 1 for name in ("context", "repeat", "format"))


@make_seeded_settings(40)
@given(st.lists(st.lists(st.integers(0, 150), min_size=1, max_size=3), min_size=3, max_size=10))
def test_truncation_keeps_newest_complete_turns(turns):
    def estimate_tokens(turn):
        """Estimate the token count: 4 bytes per token, plus 4 tokens per message."""
        calls = "\n".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in turn[0]["tool_calls"])
        return sum(4 + -(-len(text) // 4) for text in [calls, *get_contents(turn[1:])])

    driver, expected_turns = MemexDriver(make_house_env(), mode="truncation", threshold=200, summary_tokens=1), []
    excess = 0
    for lengths in turns:
        excess += max(
            sum(map(estimate_tokens, expected_turns)) - 200, 0
        )  # Only a single turn can exceed the threshold.
        driver.send_reply(sent_reply := make_reply(*(make_call("look_at", at="x" * length) for length in lengths)))
        expected_turns.append(
            [sent_reply.message, *({"role": "tool", "content": f"You see {'x' * n}."} for n in lengths)]
        )
        while len(expected_turns) > 1 and sum(map(estimate_tokens, expected_turns)) > 200:
            del expected_turns[0]
        assert driver.context == [
            make_user_message("Find the key."),
            *(message for turn in expected_turns for message in turn),
        ]
    assert driver.get_metric("context_penalty") == pytest.approx(excess / (200 * len(turns)))


def test_env_replaces_context():
    later = Observation([{"role": "system", "content": "New rules."}, make_user_message("Level 2.")], replace=True)
    driver = MemexDriver(
        ScriptedEnv([Observation([make_user_message("Level 1.")]), Observation([make_user_message("A coin.")]), later])
    )
    instructions = driver.context[0]["content"]
    driver.send_parts(make_compress_call(make_content_block("a", "kept")))
    driver.send_parts("look")
    driver.send_parts("climb")
    assert get_contents(driver.context) == [f"New rules.\n\n{instructions}", "Level 2."] and driver.working_tokens == 0
    assert driver.read_block("a") == "kept" and driver.read_block("auto.1").endswith("look\nA coin.\nclimb")
    driver.send_parts(make_compress_call())
    assert driver.context[1] == make_user_message("Level 2.") and len(driver.context) == 3


def test_auxiliary_requests_pass_through_without_penalty():
    def run_scenario(*auxiliary_requests):
        env = ScriptedEnv(
            [
                Observation([make_user_message("Go.")]),
                *auxiliary_requests,
                Observation([make_user_message("Done.")]),
                Observation(done=True),
            ]
        )
        (policy, requests), (judge, judge_requests) = (
            make_scripted_policy("ask", "stop"),
            make_scripted_policy([make_compress_call()]),
        )
        task = MemexTask(RowTask([{}], lambda row: env, lambda row, messages: len(messages)))
        episode = run_episode(Cast(policy, {"judge": judge}), task)
        return (requests, episode.rewards, episode.measures), judge_requests, env

    outcome, (judge_requests,), env = run_scenario(Observation([make_user_message("Fair?")], aside="judge"))
    assert (judge_requests.messages, judge_requests.tools) == ((make_user_message("Fair?"),), ())
    assert env.received[1].calls == [make_compress_call()]
    assert outcome == run_scenario()[0]


@pytest.mark.parametrize(("form", "penalty"), [((), 1 / 2), (("Name: ", Text(4)), 0)])
def test_template_passes_through_without_format_penalty(form, penalty):
    driver = MemexDriver(make_tool_env(Observation([make_user_message("Hello.")]), form=form))
    driver.send_parts(make_compress_call())
    assert driver.observation.form == form
    driver.send_reply(sent_reply := replace(make_reply("Name: Ada"), addresses=((1, 2),)))
    assert driver.env.received == [sent_reply] and driver.observation.form == ()
    assert driver.get_metric("format_penalty") == penalty


def test_react_keeps_support_after_compression():
    driver = MemexDriver(ReActPlanner(book := BookEnv(), "Skim."))
    driver.send_parts("Thought: hm.\nAction: next")
    driver.send_parts(make_compress_call())
    system, task, _ = get_contents(driver.context)
    assert "Action:" in system and "CompressExperience" in system and "Skim." in task
    driver.send_parts("Action: stop")
    assert driver.observation.done and book.received == ["next", "stop"]


def test_stack_planner_roles_share_archive():
    driver = MemexDriver(StackPlanner(env := make_house_env(), "", StackConfig(), enable_recall=False))
    driver.send_parts(make_call("delegate", subtask="Look."))
    assert driver.tool_names == ["look_at", "move_to", *MEMORY_TOOLS]
    driver.send_parts(make_call("look_at", at="key 47"))
    driver.send_parts(make_compress_call(make_span_block("key", "You see", "key", "47")))
    assert "Subtask:\nLook." in driver.context[1]["content"]
    driver.send_parts("It is stored.")
    assert "finish" in driver.tool_names and "look_at" not in driver.tool_names
    assert driver.read_block("key") == "You see key 47"
    driver.send_parts(make_call("finish", answer="47"))
    assert driver.observation.done and env.answer == "47" and driver.get_metric("format_penalty") == 0


def test_reward_function_sees_no_memory_calls():
    def get_transcript(*turns):
        scored_messages = []
        task = RowTask([{}], lambda row: make_house_env(), lambda row, messages: scored_messages.extend(messages))
        run_episode(make_scripted_policy(*turns)[0], MemexTask(task) if len(turns) > 3 else task)
        return scored_messages

    look, move = make_call("look_at", at="desk"), make_call("move_to", to="hall")
    expected = get_transcript([look], [move], "Found.")
    assert (
        get_transcript(
            [look],
            [make_compress_call(make_content_block("a", "x"))],
            [make_read_call("a"), move, make_compress_call()],
            "Found.",
        )
        == expected
    )
    assert trajectory(expected).endswith("You are in hall.\n> Found.")


def test_env_reply_omits_memory_calls():
    output = "".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in (make_read_call("a"), make_call("knock_door")))
    driver = MemexDriver(make_tool_env(Observation([{"role": "tool", "content": "Who?"}])))
    driver.send_reply(Reply(*load_toy_chat().parse_reply(output + "<tool_call>", True)))
    assert driver.env.received == [make_reply(make_call("knock_door"))]


def test_env_metrics_and_close_are_forwarded():
    class InstrumentedEnv(BookEnv):
        def measures(self):
            return {"pages": len(self.received)}

        def close(self):
            self.received.append("closed")

    book = InstrumentedEnv()
    task = MemexTask(RowTask([{}], lambda row: book))
    episode = run_episode(ScriptedPolicy(lambda request: "next"), task, max_turns=3)
    assert episode.measures["pages"] == episode.measures["steps"] == 3 and book.received[-1] == "closed"
