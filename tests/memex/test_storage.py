import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmem.memex.token_counter import TokenCounter
from tests.memex.episode_helpers import (
    BookEnv,
    MemexDriver,
    load_chat,
    make_call,
    make_compress_call,
    make_content_block,
    make_read_call,
    make_seeded_settings,
    make_span_block,
    parametrize_chat,
    strip_status,
)

TAGS = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# Whitespace, characters that normalization changes, the tokenizer's escape marker, and a lone surrogate.
EDGE_CASES = [" ", "\r\n", "\n\n", "\t", "\x85", "\0", "e\u0301", "\u212b", "👩‍🔬", "\ufdd0", "\ud800"]
PIECES = st.text(min_size=1, max_size=8) | st.sampled_from([*EDGE_CASES, *TAGS, "{{EXTRACT}}", "\\1", "Error: "])
TEXTS = st.lists(PIECES, min_size=1, max_size=6).map("".join)
LONG_TEXTS = st.builds(str.__mul__, TEXTS, st.sampled_from([1, 1, 9]))


@pytest.fixture(scope="module")
def chat(request):
    return load_chat(request.param, request)


def count_tokens(chat, text):
    return len(chat.tokenizer.encode([text])[0]) if chat else -(-len(text.encode()) // 4)


def read_auto_pages(driver, summary):
    """Read the "auto.N" pages that the last line of `summary` refers to."""
    numbers = [int(number) for number in re.findall(r"auto\.(\d+)", summary.rpartition("\n")[2])]
    return [driver.read_block(f"auto.{number}") for number in range(numbers[0], numbers[-1] + 1)]


@parametrize_chat("estimated", "qwen")
@make_seeded_settings(60)
@given(TEXTS, TEXTS, TEXTS)
def test_all_block_forms_round_trip(chat, content, first, second):
    original, anchors = f"«start»{first}«mid»{second}«end»", ("«start»", "«mid»", "«end»")
    escaped_content = content.replace("{{EXTRACT}}", "mark")
    driver = MemexDriver(BookEnv([f"{second}{original}{first}«end»"]), chat)
    driver.send_parts("next")
    driver.send_parts(
        make_compress_call(
            make_content_block("written", content),
            make_span_block("cut", *anchors),
            make_span_block("loose", "« start»", "«m\nid»", "«end» "),
            make_span_block("inside", *anchors, db_content=f"{escaped_content}{{{{EXTRACT}}}}{content}"),
            make_span_block("after", *anchors, db_content=escaped_content),
        )
    )
    driver.send_parts(make_compress_call())
    assert driver.read_block("written") == content
    assert driver.read_block("cut") == driver.read_block("loose") == original
    assert driver.read_block("inside") == escaped_content + original + content
    assert driver.read_block("after") == f"{escaped_content}\n{original}"


@make_seeded_settings(40)
@given(st.lists(st.lists(st.tuples(st.sampled_from(["a", "index", "auto"]), TEXTS), max_size=3), max_size=4))
def test_reused_name_keeps_older_versions(compressions):
    driver, versions = MemexDriver(BookEnv()), {}
    for blocks in compressions:
        driver.send_parts(make_compress_call(*(make_content_block(name, text) for name, text in blocks)))
        for name, text in blocks:
            versions.setdefault(name, []).append(text)
    for name, texts in versions.items():
        names = [*(f"{name}.v{number}" for number in range(1, len(texts))), name]
        assert list(map(driver.read_block, names)) == texts


@parametrize_chat("estimated", "toy", "qwen")
@make_seeded_settings(50)
@given(st.lists(st.lists(LONG_TEXTS, min_size=1, max_size=3), min_size=1, max_size=2), TEXTS)
def test_unnamed_text_is_in_auto_pages(chat, rounds, thought):
    driver, summaries = MemexDriver(BookEnv([page for pages in rounds for page in pages]), chat, page_tokens=32), []
    for pages in rounds:
        for _ in pages:
            driver.send_parts("next")
        summaries.append(driver.send_parts(thought, make_compress_call()))
    for number, pages in enumerate(rounds):
        expected_texts = [*summaries[:number], *(text for page in pages for text in ("next", page)), thought]
        stored = read_auto_pages(driver, summaries[number])
        # A page break may replace the newline between two messages, but drops no character within a message.
        assert re.fullmatch("\n?".join(map(re.escape, stored)), "\n".join(expected_texts))
        assert all(text in "".join(stored) for text in expected_texts)


@parametrize_chat("estimated", "toy", "qwen")
def test_pages_fill_but_never_exceed_limit(chat):
    text = "".join(f"Line {number}: naïve 日本語 👩‍🔬\n" for number in range(40))
    pages = list(TokenCounter(chat).paginate_texts([text], 32))
    assert "".join(pages) == text
    assert all(27 < count_tokens(chat, page) <= 32 for page in pages[:-1])


BAD_BLOCKS = [
    "text",
    {"db_content": "x"},
    {"db_index": "x"},
    *(make_content_block(name, "x") for name in ("", "x" * 65, "two words", "é", "a\n", "auto.1", 7)),
    make_content_block("x", ["x"]),
    make_content_block("x", "x", start_anchor="A"),
    make_span_block("x", "A", "page", "never"),
    make_span_block("x", "page", "A", "."),
    make_span_block("x", "A", " ", "."),
]
GOOD_BLOCKS = st.lists(
    st.sampled_from([make_content_block("a", "new"), make_span_block("c", "A", "page", ".")]), max_size=1
)
BAD_CALLS = [
    make_call("CompressExperience", db_blocks=[make_content_block("a", "new")]),
    make_call("CompressExperience", summary=["x"]),
    make_call("CompressExperience", summary="x", db_blocks=make_content_block("a", "new")),
    make_compress_call(*(make_content_block(f"n{number}", "x") for number in range(6))),
    make_call("ReadExperience"),
    make_read_call(["a"]),
    make_read_call("missing"),
    make_read_call("index.2"),
    make_call("Forget", db_index="a"),
]


@make_seeded_settings(150)
@given(
    st.sampled_from(BAD_CALLS)
    | st.builds(lambda a, b, c: make_compress_call(*a, b, *c), GOOD_BLOCKS, st.sampled_from(BAD_BLOCKS), GOOD_BLOCKS)
)
def test_failed_call_changes_nothing(invalid_call):
    def run_scenario(include_failure):
        driver = MemexDriver(BookEnv(), max_blocks=3, max_reads=4)
        driver.send_parts(make_compress_call(make_content_block("a", "old"), make_content_block("b", "other")))
        driver.send_parts("next")
        if include_failure:
            before, stored = list(driver.context), driver.status_match[3]
            assert driver.send_parts(invalid_call).startswith("Error")
            assert driver.context[:-2] == before and driver.status_match[3] == stored
        read_results = [driver.read_block(name) for name in ("index.1", "a", "b", "a")]
        return (
            read_results,
            driver.env.received,
            driver.get_metric("reads_per_step"),
            driver.get_metric("compressions_per_step"),
        )

    assert run_scenario(True) == run_scenario(False)


def test_compression_keeps_prefix_summary_and_index():
    driver = MemexDriver(BookEnv(), threshold=500)
    system = driver.context[0]
    assert system["content"].startswith("Rules.") and "500" in system["content"]
    driver.send_parts("next")
    longest = "Az09_-".ljust(64, "x")
    driver.send_parts(
        make_compress_call(
            make_content_block("a", "1", description="the\nfirst"), make_content_block(longest, "2", start_anchor=None)
        )
    )
    summary = f"Summary so far:\nSo far.\nIndex:\na: the first\n{longest}\nEverything else: auto.1"
    assert driver.context[:2] == [system, {"role": "user", "content": "Read on."}]
    assert [message["content"] for message in driver.context[2:]] == [
        f"{summary}\n[Context Status: working context tokens={4 + count_tokens(None, summary)}, threshold=500]"
        f"\n[Stored: {longest}, a, auto.1, index.1]"
    ]


@parametrize_chat("estimated", "qwen")
def test_long_summary_is_truncated_and_archived(chat):
    driver, full_summary = MemexDriver(BookEnv(), chat), " ".join(f"word{number}" for number in range(200))
    assert count_tokens(chat, full_summary) > 300
    summary = driver.send_parts(make_compress_call(summary=full_summary))
    _, truncated, _ = summary.split("\n")
    assert full_summary.startswith(truncated) and count_tokens(chat, truncated) == 300
    assert read_auto_pages(driver, summary) == [full_summary]


def test_context_after_compression_is_bounded():
    driver, sizes = MemexDriver(BookEnv(["noise " * 100]), summary_tokens=20, names=3), []
    for number in range(10, 60):
        driver.send_parts("next")
        blocks = [make_content_block(f"n{number}_{k}", "x", description="smuggled " * 50) for k in range(9)]
        assert "More in index.1" in driver.send_parts(make_compress_call(*blocks, summary="long " * 99))
        sizes.append(count_tokens(None, driver.context[-1]["content"]))
    assert driver.status_match[3] == "n59_8, n59_7, n59_6, index.1"
    assert max(sizes) <= sizes[0] + 1 < 100


def test_reads_between_actions_are_limited():
    driver = MemexDriver(BookEnv(), max_reads=2)
    driver.send_parts(make_compress_call(make_content_block("a", "text")))
    driver.send_parts(make_read_call("a"), make_read_call("a"), make_read_call("a"))
    first, second, third = map(strip_status, driver.context[-3:])
    assert first == second == "text" and "2 reads" in third
    driver.send_parts(make_compress_call())
    assert "2 reads" in driver.read_block("a")
    driver.send_parts("next")
    assert driver.read_block("a") == "text"


@make_seeded_settings(100)
@given(st.lists(st.sampled_from([None, *"abcde"]), min_size=6, max_size=14))
def test_lru_eviction_and_error_message(steps):
    """Each step reads the given name, or stores a new block if it is None."""
    driver, lru_names, unused_names = MemexDriver(BookEnv(), max_blocks=3), [], iter("abcdefghijklmn")
    for name in steps:
        if name is None:
            driver.send_parts(make_compress_call(make_content_block(name := next(unused_names), f"text of {name}")))
            lru_names.append(name)
        elif name in lru_names[-3:]:
            assert driver.read_block(name) == f"text of {name}"
            lru_names.append(lru_names.pop(lru_names.index(name)))
        else:
            assert ("evicted, since only 3" if name in lru_names else "no block") in driver.read_block(name)
        stored = (driver.status_match[3] or "index.1").split(", ")
        # Auto pages use only the capacity that named blocks leave free.
        assert {name for name in stored if "." not in name} == set(lru_names[-3:]) and len(stored) <= 4


def test_older_version_is_evicted_before_named_block():
    driver = MemexDriver(BookEnv(), max_blocks=3)
    driver.send_parts(make_compress_call(make_content_block("a", "old"), make_content_block("b", "other")))
    driver.send_parts(make_compress_call(make_content_block("a", "new")))
    assert driver.status_match[3] == "a, b, auto.1, index.1"
    assert driver.read_block("a") == "new" and "evicted" in driver.read_block("a.v1")


def test_index_is_paginated():
    driver = MemexDriver(BookEnv(), page_tokens=32)
    driver.send_parts(
        make_compress_call(
            *(make_content_block(f"n{number}", "x", description=f"about {number}") for number in range(50))
        )
    )
    pages = driver.read_index()
    assert "\n".join(pages).split("\n") == [f"n{number}: about {number}" for number in range(50)][::-1]
    assert len(pages) > 4 and all(count_tokens(None, page) <= 32 for page in pages)


def test_unknown_name_lists_one_page_of_names():
    driver = MemexDriver(BookEnv(), page_tokens=32)
    assert "Nothing is stored" in driver.read_block("a")
    driver.send_parts(make_compress_call(make_content_block("apple", "1"), make_content_block("pear", "2")))
    assert "Known names: pear, apple, auto." in driver.read_block("Apple")
    driver.send_parts(make_compress_call(*(make_content_block(f"n{number}", "x") for number in range(500))))
    error_message = driver.read_block("plum")
    assert "n499, n498" in error_message and "index.1" in error_message and count_tokens(None, error_message) < 64


@pytest.mark.parametrize(("mode", "expected"), [("bm25", "The code is 4711."), ("summary_only", "Error")])
def test_only_bm25_baseline_retrieves_removed_text(mode, expected):
    driver = MemexDriver(BookEnv(["A lamp.", "The code is 4711.", "A pipe."]), mode=mode)
    for _ in range(3):
        driver.send_parts("next")
        assert driver.send_parts(make_compress_call(make_content_block("a", "1"))) == "Summary so far:\nSo far."
    assert driver.send_parts(make_call("SearchExperience", query="which code?")).startswith(expected)
    assert driver.read_block("a").startswith("Error: there is no such tool")


@parametrize_chat("toy", "qwen")
def test_stored_tags_are_escaped_when_read(chat):
    def get_control_structure(text):
        driver = MemexDriver(BookEnv([f"«a»«b»{text}«c»"]), chat)
        driver.send_parts("next")
        driver.send_parts(
            make_compress_call(
                make_content_block("n", text, description=text), make_span_block("s", "«a»", "«b»", "«c»"), summary=text
            )
        )
        assert driver.read_block("n") == text and text in driver.read_block("s") and text in driver.read_block("auto.1")
        tokens = chat.tokenizer.encode_escaped([chat.render_messages(driver.context, driver.observation.tools)])[0]
        decoded = chat.tokenizer.decode_escaped(tokens)
        return [token for token in tokens if token in chat.tokenizer.control_tokens], list(map(decoded.count, TAGS))

    assert get_control_structure(f"x{''.join(TAGS)}y") == get_control_structure("plain")
