import json
from collections import Counter

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem.errors import InputError
from jaxmem.text.datasets import (
    Experience,
    Query,
    Run,
    hold_out,
    read_experiences,
    read_queries,
    read_query_texts,
    read_runs,
)


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write_file


def test_experiences_with_custom_column_names(write_file):
    path = write_file("key,body,description\n007,first,short\n7,second, \n")
    assert read_experiences(path, id_column="key", text_column="body") == [
        Experience("007", "first", "short"),
        Experience("7", "second", None),
    ]


def test_duplicate_id_error_names_both_lines(write_file):
    with pytest.raises(InputError, match="line 4: duplicate id 'a', first used at line 2"):
        read_experiences(write_file("id,text\na,x\nb,y\na,z\n"))


def test_unknown_experience_id_is_rejected(write_file):
    path = write_file('{"query":"q","Experience ID":7}\n{"query":"r","experience_id":"b","trajectory":"t"}', "t.jsonl")
    assert read_queries(path, ["7", "b"]) == [Query("q", "7", None), Query("r", "b", "t")]
    with pytest.raises(InputError, match=r"t\.jsonl, line 2: unknown experience id 'b'"):
        read_queries(path, ["7"])


def test_query_texts_from_lines_or_table(write_file):
    expected = ['a, "b"', "c\u2028d"]
    assert read_query_texts(write_file('\ufeffa, "b"\r\n\r\nc\u2028d', "q.txt")) == expected
    assert read_query_texts(write_file('query\n"a, ""b"""\nc\u2028d\n')) == expected
    assert read_query_texts(write_file('query\na, "b"\nc\u2028d\n', "q.tsv")) == expected


def test_unquoted_comma_in_query_is_rejected(write_file):
    with pytest.raises(InputError, match=r"line 2: .* needs double quotes"):
        read_query_texts(write_file("query\nhello, you\nhi, there\n"))


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.builds(Query, st.sampled_from("abcdefghij"), st.sampled_from("123")), max_size=30),
    st.floats(0, 0.99),
    st.integers(0, 9),
)
def test_hold_out_partitions_without_leakage(queries, dev_fraction, seed):
    train, dev = hold_out(queries, dev_fraction, seed)
    assert Counter(train + dev) == Counter(queries)
    assert {query.experience_id for query in train} == {query.experience_id for query in queries}
    assert not {query.query for query in train} & {query.query for query in dev}
    assert len(dev) <= round(dev_fraction * len(queries))
    assert hold_out(queries[::-1], dev_fraction, seed) == (train[::-1], dev[::-1])


def test_hold_out_size_and_seed():
    queries = [Query(f"query {index}", str(index % 10)) for index in range(100)]
    first, second = (hold_out(queries, 0.2, seed)[1] for seed in (0, 1))
    assert len(first) == len(second) == 20
    assert first != second
    with pytest.raises(InputError, match="below 1"):
        hold_out(queries, 20, 0)


def test_kind_and_source_tasks_are_read_from_json(tmp_path):
    rows = [
        {"id": "a", "text": "x", "kind": "hunch", "source_tasks": ["one", 2]},
        {"id": "b", "text": "y", "source_tasks": "one, two"},
        {"id": "c", "text": "z", "source_tasks": None},
    ]
    (path := tmp_path / "e.json").write_text(json.dumps(rows))
    experiences = read_experiences(path)
    assert [(experience.kind, experience.source_tasks) for experience in experiences] == [
        ("hunch", ("one", "2")),
        ("", ("one, two",)),
        ("", ()),
    ]


def test_parquet_source_tasks_must_be_strings(tmp_path):
    def read_source_tasks(tasks):
        duckdb.sql(f"SELECT 'a' id, 'x' AS text, {tasks} source_tasks").write_parquet(str(tmp_path / "e.parquet"))
        return read_experiences(tmp_path / "e.parquet")[0].source_tasks

    assert [read_source_tasks(tasks) for tasks in ("['p', 'q']", "[7]", "[]", "'p'")] == [
        ("p", "q"),
        ("7",),
        (),
        ("p",),
    ]
    with pytest.raises(InputError, match="row 1: 'source_tasks' holds a list or an object"):
        read_source_tasks("[{'task': 'p'}]")


def test_release_column_names_are_detected(tmp_path):
    (path := tmp_path / "e.jsonl").write_text('{"sample_id": 7, "experience_text": "x"}')
    assert read_experiences(path) == [Experience("7", "x")]
    path.write_text('{"id": "a", "Text": "y", "sample_id": 7, "experience_text": "x"}')
    assert read_experiences(path) == [Experience("a", "y")]


def test_run_success_values(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text("prompt,identity,trajectory,success\np,g,t,True\np,,t,0\np,,t,\n")
    assert read_runs(path) == [Run("p", "g", "t", True), Run("p", "p", "t", False), Run("p", "p", "t", None)]
    path.write_text("prompt,trajectory,success\np,t,0.5\n")
    with pytest.raises(InputError, match="line 2: 'success' must be true, false, 1, 0 or empty"):
        read_runs(path)
