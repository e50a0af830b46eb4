import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import duckdb
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxmem.errors import InputError
from jaxmem.text.tables import parse_list_cell, read_rows, read_table

EXPECTED_ROWS = [("007", "a, b"), ("2024-01-02", "日本語")]

CELLS = st.text(st.characters(codec="utf-8") | st.sampled_from(",;|\t\r\n\"'\\# "), min_size=1).filter(str.strip)
TABLES = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5)
deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def read_content(name, content, required=("id", "text"), optional=()):
    data = content.encode() if isinstance(content, str) else content
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / name
        path.write_bytes(data)
        return [row.values for row in read_table(path, required, optional)]


def build_parquet(query):
    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as connection:
        connection.sql(query).write_parquet(f"{directory}/t.parquet")
        return Path(directory, "t.parquet").read_bytes()


@deterministic_settings
@given(TABLES, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_csv_round_trip(rows, separator, quoting):
    # A quoted TSV value that contains a tab and a line break can be ambiguous, and is then rejected.
    assume(separator != "\t" or "\t" not in "".join(map("".join, rows)))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting).writerows([("id", "text"), *rows])
    assert read_content("t.csv", buffer.getvalue()) == rows


@deterministic_settings
@given(TABLES, st.booleans())
def test_json_round_trip(rows, ensure_ascii):
    objects = [{"text": text, "id": name} for name, text in rows]
    assert read_content("t.json", json.dumps(objects, indent=1, ensure_ascii=ensure_ascii)) == rows
    assert read_content("t.jsonl", "\n".join(json.dumps(row, ensure_ascii=ensure_ascii) for row in objects)) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", '\ufeffid,text\r\n007,"a, b"\n2024-01-02,日本語'),
        ("t.csv", " ID ;Text \r007;a, b\r2024-01-02;日本語\r"),
        ("t.csv", 'Our runbooks,\n\nid,text,\n\n007,"a, b",\n,,\n  \n2024-01-02,日本語,,\n'),
        ("t.csv", 'id, text\n007, "a, b"\n2024-01-02, 日本語\n'),
        ("t.csv", ',text,id\n0,"a, b",007\n1,日本語,2024-01-02\n'),
        ("T.TSV.GZ", gzip.compress("id\ttext\n007\ta, b\n2024-01-02\t日本語\n".encode(), mtime=0)),
        ("t.json", '\ufeff{"ID":"007","text":"a, b","tags":[1]}\r\n\r\n{"id":"2024-01-02","text":"日本語"}'),
    ],
    ids=["bom", "semicolons", "title and empty rows", "padded", "index column", "gzip", "lines in .json"],
)
def test_common_file_variants(name, content):
    assert read_content(name, content) == EXPECTED_ROWS


def test_json_numbers_keep_source_text():
    content = '{"id": 7, "text": 1.10, "note": NaN}\n{"id": 1e3, "text": true, "note": null}'
    assert read_content("t.jsonl", content, optional=["note"]) == [("7", "1.10", ""), ("1e3", "true", "")]


def test_parquet_values_become_text():
    data = build_parquet("SELECT 7 AS ID, '007' AS text, 'NaN'::DOUBLE AS note, [1] AS tags")
    assert read_content("t.parquet.gz", gzip.compress(data), optional=["note"]) == [("7", "007", "")]
    with pytest.raises(InputError, match="row 1: 'tags' holds a list"):
        read_content("t.parquet", data, ["tags"])


def test_parquet_path_is_not_a_glob_or_partition(tmp_path):
    directory = tmp_path / "id=wrong"
    directory.mkdir()
    (directory / "it's a.parquet").write_bytes(build_parquet("SELECT 'decoy' AS id"))
    (directory / "it's [a].parquet").write_bytes(build_parquet("SELECT 'right' AS id"))
    assert read_table(directory / "it's [a].parquet", ["id"]) == [("row 1", ("right",))]


def test_long_value_is_preserved():
    assert read_content("t.csv", f"id,text\na,{'x' * 3_000_000}\n") == [("a", "x" * 3_000_000)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "id,text\n,\n", "has no rows"),
        ("t.csv", "id;body\na;b\n", "line 1: there is no column 'text'; found 'id', 'body'"),
        ("t.csv", "id,text,text\na,b,c\n", "'text' appears 2 times"),
        ("t.csv", 'id,text\na,"b\nb"\n\nc, \n', "line 5: 'text' is blank"),
        ("t.csv", "id,text\na,b\nc,d,e\nf,g,h\n", "line 3: 3 value"),
        ("t.csv", "id,text,note\na,b,c\nd,e\n", "line 3: 2 value"),
        ("t.csv", 'id,text\na,"b\nc,d\n', "line 2: a quoted value does not end"),
        ("t.csv", "a,b\nid,text\nc,d\n", "line 1: this looks like data"),
        ("t.csv", "id,text\na,b\nid,text\n", "line 3: the header is repeated"),
        ("t.csv", "id,text\na,b\n\ufeffID,Text\n", "line 3: the header is repeated"),
        ("t.csv", "id,text\na,日本語".encode()[:-1], "byte 16 is not valid utf-8"),
        ("t.csv.gz", gzip.compress(b"id,text\na,b\n", mtime=0)[:-4], "not a complete gzip file"),
        ("t.jsonl", '{"id":"a","text":"b"}\n\n{"id":\n{"id":"c"}\n', "line 3: not valid JSON"),
        ("t.jsonl", '{"id":"a","text":"b"}\n{"id":"c"}\n', "line 2: there is no column 'text'"),
        ("t.jsonl", '{"id":"a","id":"b","text":"c"}', "'id' appears 2 times"),
        ("t.jsonl", '{"id":["a"],"text":"b"}', "'id' holds a list"),
        ("t.jsonl", '{"id":"a","text":"\\ud83d"}', "surrogate"),
        ("t.json", '[{"id":"a","text":"b"}, "c"]', "row 2: each row must be a JSON object"),
        ("t.json", '[\n{"id":"a","text":"b"},\n{oops}]', "line 3: not valid JSON"),
        ("t.parquet", "id,text\na,b\n", "not a complete Parquet file"),
        ("t.xlsx", "PK", "is not a complete, unencrypted .xlsx"),
        ("t.pdf", "%PDF", "is not a .jsonl"),
    ],
)
def test_invalid_file_error_is_one_line_with_name(name, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        read_content(name, content)
    assert name in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_missing_file_error_names_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv cannot be read"):
        read_table(tmp_path / "absent.csv", ["id"])


@pytest.mark.parametrize("required", [[], ["question"]])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_read_rows_returns_all_columns(tmp_path, separator, required):
    (tmp_path / "t.csv").write_text(f"question{separator}id\r\n\r\nWhy?{separator}007\r\n", encoding="utf-8-sig")
    assert read_rows(tmp_path / "t.csv", required) == [{"question": "Why?", "id": "007"}]


def test_read_rows_preserves_native_types(tmp_path):
    row = {"answer": 7, "choices": [1.5, 2.0], "meta": {"hard": True}}
    (tmp_path / "t.jsonl").write_text(json.dumps({"Question": "Why?"} | row))
    duckdb.read_json(str(tmp_path / "t.jsonl")).write_parquet(str(tmp_path / "t.parquet"))
    for name in ("t.jsonl", "t.parquet"):
        assert read_rows(tmp_path / name, ["question"]) == [{"question": "Why?"} | row]


@pytest.mark.parametrize("required", [["query"], []])
@pytest.mark.parametrize("preamble", ["", ";\n", "sep=;\n", "Query;\n\n", "Saved on Monday;\n;\n"])
def test_lines_above_header_are_skipped(tmp_path, required, preamble):
    (tmp_path / "t.csv").write_text(f"{preamble}id;query\n007;disk, full\n")
    assert read_rows(tmp_path / "t.csv", required) == [{"id": "007", "query": "disk, full"}]


@pytest.mark.parametrize(
    ("content", "required", "message"),
    [
        ("a\nb\nquery\nc\n", ["query"], "line 2: this looks like data"),
        ("query,answer,answer\na,b,c\n", ["query"], "'answer' appears 2 times"),
        ("Title\ngoal,answer\na,b\n", [], "if line 1 is a title"),
    ],
)
def test_read_rows_rejects_ambiguous_header(tmp_path, content, required, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "t.csv", required)


def test_parse_list_cell():
    assert parse_list_cell('["a", "b"]') == parse_list_cell("['a', 'b']") == ["a", "b"]
    assert parse_list_cell("[sic] x [1]") == "[sic] x [1]"
