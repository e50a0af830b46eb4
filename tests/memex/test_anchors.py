import json
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmem.envs.tools import ToolError
from jaxmem.memex.anchors import extract_span
from jaxmem.rollout.protocols import Reply
from tests.memex.episode_helpers import (
    BookEnv,
    MemexDriver,
    load_toy_chat,
    make_call,
    make_compress_call,
    make_content_block,
    make_house_env,
    make_read_call,
    make_seeded_settings,
    make_span_block,
)

MEGABYTE = 2**20


def extract_by_brute_force(text, anchors):
    """Return the earliest span that has the three anchors in order, by trying every slice of `text`."""
    slices = list(combinations(range(len(text) + 1), 2))

    def matches_exactly(substring, anchor):
        return substring == anchor

    def matches_ignoring_whitespace(substring, anchor):
        return substring == substring.strip() and [*filter(str.strip, substring)] == [*filter(str.strip, anchor)]

    for matches in (matches_exactly, matches_ignoring_whitespace):
        starts, mids, ends = ([(i, j) for i, j in slices if matches(text[i:j], a)] for a in anchors)
        if candidates := [(s, m, e) for s in starts for m in mids for e in ends if s[1] <= m[0] and m[1] <= e[0]]:
            start, _, end = min(candidates)
            return text[start[0] : end[1]]
    return None


def try_extract_span(text, anchors):
    try:
        return extract_span(text, anchors)
    except ToolError:
        return None


LETTERS = st.sampled_from("aaabbb. \n\u2003")
ANCHOR = st.lists(LETTERS, min_size=1, max_size=3).map("".join).filter(str.strip)


@make_seeded_settings(300)
@given(st.lists(LETTERS, min_size=10, max_size=24).map("".join), st.tuples(ANCHOR, ANCHOR, ANCHOR))
def test_extract_span_matches_brute_force(text, anchors):
    assert try_extract_span(text, anchors) == extract_by_brute_force(text, anchors)


@pytest.mark.parametrize(
    ("text", "anchors", "expected"),
    [
        ("c b a 1 a c b 2 b c 3 c", "abc", "a 1 a c b 2 b c"),
        (
            "a 1 b c, a1 b c",
            ["a1", "b", "c"],
            "a1 b c",
        ),  # An exact match takes precedence over an earlier whitespace-insensitive one.
        (" def  f():\r\n\treturn 1 \n", ["def f", "( ) :", "return1 "], "def  f():\r\n\treturn 1"),
        ("x (.*) [ \\d y", ["(.*)", "[", "\\d"], "(.*) [ \\d"),
        ("abc", ["ab", "b", "c"], None),
        ("a b c", ["a", " ", "c"], None),
    ],
)
def test_extract_span_examples(text, anchors, expected):
    assert try_extract_span(text, anchors) == expected


@pytest.mark.parametrize(
    ("unit", "anchors"),
    [
        ("a", ["a", "a", "b"]),  # cubic for "a.*?a.*?b"
        ("a ", ["a" * 100_000, "a", "a" * 100_000 + "b"]),  # worse still with "\s*" between the letters
        ("a", ["a", "a", "a" * 200_000 + "b" + "a" * 200_000]),  # quadratic for a naive scan from either end
        (" ", [" " * 100_000 + "b", "b", "b"]),
    ],
    ids=range(4),
)
def test_worst_case_search_terminates(unit, anchors):
    driver = MemexDriver(BookEnv([unit * 2 * MEGABYTE]))
    driver.send_parts("next")
    assert "_anchor is not" in driver.send_parts(make_compress_call(make_span_block("x", *anchors)))


def test_whitespace_insensitive_match_in_large_text():
    text = "a " * MEGABYTE + "b\nc\td"
    assert extract_span(text, ["a" * 1000 + "b", "c", "d"]) == text[-2005:]


WORDS = st.text("0123456789", min_size=1, max_size=4).map("Zq{}".format)


def format_call(tool_call, closing="</tool_call>"):
    return f"<tool_call>{json.dumps(tool_call)}{closing}"


# Model outputs that precede the retry, as functions of the quoted anchors and the compression call.
PREVIOUS_OUTPUTS = {
    "nothing": lambda quoted, compress_call: None,
    "the same call": lambda quoted, compress_call: quoted + format_call(compress_call),
    "that call beside an action": lambda quoted, compress_call: (
        format_call(make_call("move_to", to="hall")) + format_call(compress_call)
    ),
    "that call after one that works": lambda quoted, compress_call: (
        format_call(make_compress_call()) + format_call(compress_call)
    ),
    "a call that lacks them": lambda quoted, compress_call: quoted + format_call(make_compress_call({"db_index": "x"})),
    "an unclosed call": lambda quoted, compress_call: quoted + format_call(compress_call, ""),
    "invalid JSON": lambda quoted, compress_call: quoted + format_call(compress_call, "}</tool_call>"),
    "a misnamed call": lambda quoted, compress_call: format_call(compress_call | {"name": "compress_experience"}),
    "a call without tags": lambda quoted, compress_call: json.dumps(compress_call) + format_call(make_read_call("x")),
    "a call inside reasoning": lambda quoted, compress_call: (
        f"<think>{format_call(compress_call)}</think>{format_call(make_read_call('x'))}"
    ),
}


@pytest.mark.parametrize("previous_output", PREVIOUS_OUTPUTS)
@make_seeded_settings(4)
@given(st.sampled_from([BookEnv, make_house_env]), st.tuples(WORDS, WORDS, WORDS))
def test_invented_anchors_fail(previous_output, make_env, anchors):
    driver, quoted, compress_call = (
        MemexDriver(make_env()),
        " ".join(anchors),
        make_compress_call(make_span_block("x", *anchors)),
    )
    if output := PREVIOUS_OUTPUTS[previous_output](quoted, compress_call):
        driver.send_reply(Reply(*load_toy_chat().parse_reply(output, True)))
    assert "start_anchor is not in the conversation" in driver.send_parts(f"I will store {quoted}.", compress_call)
    assert driver.read_block("x").startswith("Error")


def test_invented_anchors_fail_after_reading_archived_call():
    driver, invalid_call = MemexDriver(BookEnv()), make_compress_call(make_span_block("x", "SECRET", "is", "9999"))
    driver.send_parts(invalid_call)
    driver.send_parts(make_compress_call())
    assert "SECRET" in driver.read_block("auto.1")
    assert "start_anchor is not in the conversation" in driver.send_parts(invalid_call)


@pytest.mark.parametrize(
    "anchors",
    [("Ru", "le", "s."), ("[Context", "Status", "]"), ("Error", "block", "changed"), ("Zq", "is", "bad")],
    ids=["system prompt", "status", "tool error", "parse error"],
)
def test_system_prompt_and_memex_messages_are_not_searched(anchors):
    driver = MemexDriver(BookEnv())
    driver.send_parts("next")
    driver.send_parts(make_read_call("x"), malformed=["Zq is bad"])
    assert "start_anchor is not" in driver.send_parts(make_compress_call(make_span_block("x", *anchors)))


def test_spans_match_task_agent_and_env_text():
    driver = MemexDriver(make_house_env())
    driver.send_parts("My plan is good.", make_call("look_at", at="a red door"))
    driver.send_parts(
        make_compress_call(
            make_span_block("task", "Find", "the", "key"),
            make_span_block("plan", "My", "plan", "good"),
            make_span_block("result", "You", "see", "door."),
        )
    )
    expected = ["Find the key", "My plan is good", "You see a red door."]
    assert [driver.read_block(name) for name in ("task", "plan", "result")] == expected


@pytest.mark.parametrize("text", ["The disk 7 is full", "Error: disk 7 is full"])
def test_compressed_text_is_searchable_only_after_read(text):
    driver, compress_call = MemexDriver(BookEnv()), make_compress_call(make_span_block("part", "disk", "7", "full"))
    driver.send_parts(make_compress_call(make_content_block("log", text)))
    assert driver.send_parts(compress_call).startswith("Error")
    driver.read_block("log")
    driver.send_parts(compress_call)
    assert driver.read_block("part") == "disk 7 is full"
