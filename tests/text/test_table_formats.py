"""Tables as Excel and pandas save them, ambiguous tables, and the limits on size and nesting."""

import csv
import gzip
import json
import math
import zipfile

import pandas as pd
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxmem.config.loading import load_recipe
from jaxmem.errors import InputError
from jaxmem.genmem.task_instance import TaskInstance, validate_no_overlap
from jaxmem.text import file_readers
from jaxmem.text.datasets import Experience, read_experiences, read_queries, read_query_texts
from jaxmem.text.tables import parse_list_cell, read_rows
from jaxmem.workflows.shared.task_data import TaskLoader, read_task_splits

PANDAS_WRITERS = {".csv": "to_csv", ".json": "to_json", ".parquet": "to_parquet", ".xlsx": "to_excel"}


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write_file


def save_frame(frame, path):
    getattr(frame, PANDAS_WRITERS[path.suffix])(path)
    return path


def write_workbook(path, sheets, hidden=()):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows, 1):
                sheet.write_row(row_index, 1, row)
            if name in hidden:
                sheet.hide()
    return path


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Die Größe prüfen: höchstens 25 °C für 10 €"),
        ("cp1252", "It\u2019s the “café” plan, billed every month…"),
        ("cp1252", "Price £5"),
        ("cp1250", "Zrestartuj usługę i sprawdź dziennik"),
        ("cp1251", "Перезапустите службу, проверьте журнал"),
        ("cp932", "サービスを再起動してログを確認する"),
        ("gbk", "重启服务并检查日志"),
        ("cp949", "서비스를 다시 시작하세요"),
        ("utf-16", "再起動, naïve 😀"),
    ],
)
def test_windows_encodings_are_decoded(write_file, encoding, text):
    table = write_file("table.txt", f"id\ttext\r\nrestart\t{text}\r\n", encoding)
    assert read_experiences(table) == [Experience("restart", text)]
    queries = ["Check the replica"] * 200 + [text]
    assert read_query_texts(write_file("queries.txt", "\r\n".join(queries), encoding)) == queries


@pytest.mark.parametrize("text", ["crème brûlée", "重启服务器"])
def test_mixed_encodings_are_rejected(tmp_path, text):
    (path := tmp_path / "t.csv").write_bytes(f"id,text\na,{text}\n".encode() + "b,café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"t\.csv: the file mixes UTF-8"):
        read_experiences(path)


def test_overlap_is_independent_of_normalization_form(write_file):
    train = write_file("train.csv", "prompt\nCaf\u00e9 hours\nBus fares\n")
    test = write_file("test.csv", "prompt\ncafe\u0301 hours\n")
    overrides = [f"data.train={train}", f"data.test={test}", "data.dev_share=0"]
    recipe = load_recipe(write_file("recipe.toml", 'task.reward = "module:reward"'), overrides)
    assert read_task_splits(TaskLoader(recipe)).train == [{"prompt": "Bus fares"}]
    source_tasks = ["caf\u00e9 hours"]
    with pytest.raises(InputError, match="1 of the tasks"):
        validate_no_overlap(
            [TaskInstance.from_row({"prompt": "Cafe\u0301 hours"}, "prompt")], source_tasks, "test", "train"
        )


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text(st.characters(codec="utf-8") | st.characters(max_codepoint=32)))
@example("+ZeVnLIqe- ~{<:Ky~} \x1b$B$3$s\x1b(B")
@example('<meta charset="windows-1251"> Ã©')
@example("a\0" * 40)
@example("x" * 300_000 + "é")
def test_valid_utf8_is_decoded_as_utf8(text):
    from jaxmem.text.charsets import decode_text

    for prefix in ("BM", "%PDF-", "id,"):
        assert decode_text((prefix + text).encode(), "table.csv") == prefix + text


@pytest.mark.parametrize("suffix", PANDAS_WRITERS)
@pytest.mark.parametrize("index", [[0, 1, 2], [12, 3, 7], ["x", "y", "z"]])
def test_pandas_defaults_round_trip(tmp_path, suffix, index):
    columns = {"id": [10, 2, 33], "text": ['a/b, "c"', "line\nbreak", "007"], "kind": ["fact", None, "é"]}
    frame = pd.DataFrame(columns | {"source_tasks": [["it's", "b"], [], ["c"]]}, index)
    assert read_experiences(save_frame(frame, tmp_path / f"experiences{suffix}")) == [
        Experience("10", 'a/b, "c"', None, "fact", ("it's", "b")),
        Experience("2", "line\nbreak"),
        Experience("33", "007", None, "é", ("c",)),
    ]
    path = save_frame(frame[["text"]], tmp_path / f"tasks{suffix}")
    required = ["text"] if suffix == ".json" and "x" in index else []
    assert read_rows(path, required) == [{"text": text} for text in columns["text"]]


@pytest.mark.parametrize("suffix", PANDAS_WRITERS)
def test_train_test_overlap_is_dropped_in_any_format(tmp_path, write_file, suffix):
    frame = pd.DataFrame({"goal": list("abcde"), "size": [1, 2, 3, None, 5], "hard": True, "tags": [["x"]] * 5})
    train = save_frame(frame.iloc[[4, 0, 3, 1, 2]].assign(**{"Unnamed: 0": 9}), tmp_path / f"train{suffix}")
    rows = [{"Goal": goal, "size": size, "hard": True, "tags": ["x"]} for goal, size in ("b2", "c4")]
    rows.append({"Goal": "d", "hard": True, "tags": ["x"]})
    test = write_file("test.jsonl", "\n".join(map(json.dumps, rows)))
    overrides = [f"data.train={train}", f"data.test={test}", "data.dev_share=0"]
    recipe = load_recipe(write_file("recipe.toml", 'task.env = "module:Env"'), overrides)
    assert [row["goal"] for row in read_task_splits(TaskLoader(recipe)).train] == ["e", "a", "c"]


def test_query_ids_match_after_spreadsheet_reformatting(write_file):
    path = write_file("queries.csv", "query,experience_id\na,7.0\nb,8\nc, x \nd,e\u0301\ne,9.0\n")
    queries = read_queries(path, ["7", "8.0", "x", "é", "9", "9.0"])
    assert [query.experience_id for query in queries] == ["7", "8.0", "x", "é", "9.0"]
    with pytest.raises(InputError, match=r"unknown experience id '7\.0'"):
        read_queries(path, ["007", "70"])


def test_query_texts_skip_excel_header(write_file):
    path = write_file("queries.txt", "Query\tnote\r\ndisk, full\told\r\n", "utf-16")
    assert read_query_texts(path) == ["disk, full"]


def test_workbook_sheet_is_selected_by_its_columns(tmp_path):
    table = [["Runbooks"], [], ["ID", "Text", "Cost"], [1, 2.5, "=NA()", "note"], [], ["02", "b"]]
    sheets = {"Notes": [["Read me"]], "Data": table, "Old": table}
    path = write_workbook(tmp_path / "one.xlsx", sheets, hidden=["Old"])
    assert read_experiences(path) == [Experience("1", "2.5"), Experience("02", "b")]
    with pytest.raises(InputError, match=r"\['Data', 'Old'\] could each be the table"):
        read_experiences(write_workbook(tmp_path / "two.xlsx", sheets))


def test_workbook_notes_are_ignored_without_required_columns(tmp_path):
    sheets = {"Data": [["goal", "n"], ["x", 1]], "Notes": [["Read me"], ["Draft"]]}
    assert read_rows(write_workbook(tmp_path / "t.xlsx", sheets), []) == [{"goal": "x", "n": "1"}]


def test_workbook_error_cell_is_rejected(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "table.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["id", "text"])
        sheet.write(1, 0, "a")
        sheet.write_formula(1, 1, "=-restart", None, "#NAME?")
    with pytest.raises(InputError, match=r"row 2: 'text' contains the spreadsheet error #NAME\?"):
        read_experiences(path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", "sep=|\na;b|c\n1;2|3\n", [{"a;b": "1;2", "c": "3"}]),
        ("t.csv", "size, in cm;n\n4;5\n", [{"size, in cm": "4", "n": "5"}]),
        ("t.csv", "```csv\ngoal ,n \nx,1\n```\n", [{"goal": "x", "n": "1"}]),
        ("t.csv", ",goal\n0,x\n1,\n", [{"goal": "x"}]),
        ("t.jsonl", '{"low": -Infinity, "high": [Infinity]}', [{"low": -math.inf, "high": [math.inf]}]),
    ],
)
def test_task_rows_are_parsed(write_file, name, content, expected):
    assert read_rows(write_file(name, content), []) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a,b;c\n1,2;3\n", "line 1: the separator could be ',' or ';'"),
        ("t.csv", "goal,mass\n-,(kg)\nx,2\n", "line 2: this looks like a row of units"),
        ("t.json", '{"a": {"goal": "x"}, "b": {"goal": "y"}}', "the keys .* could name columns or rows"),
        ("t.tsv", 'a\tb\tc\n1\t"x\ty\n2\tsize 5"\tz\n', 'line 2: a value starts with "'),
        ("t.jsonl", '{"a": 1}\n{"a": {"b": 1, "b": 2}}', "line 2: the key 'b' appears twice"),
        ("t.csv", "goal,n\nx,2\ny,3.5\nTOTAL:,5.5\n", "line 4: this looks like a totals row"),
        ("t.csv", "goal;n\nx;1.000,5\ny;2\nSumme;1.002,5\nMittel;501\n", "line 4: this looks like a totals"),
        ("t.csv", "goal,kind,n\nx,a,2\ny,b,9\nGrand Total,,5.5\n", "line 4: this looks like a totals row"),
        ("t.csv", "goal,n\nx,2\ny,9\nTotal (2 rows),11\n", "line 4: this looks like a totals row"),
        ("t.csv", "goal,n\nx,a\ny,b\nTotal,2 tasks\n", "line 4: this looks like a totals row"),
        ("t.jsonl", '{"a": ' + "[" * 100 + "]" * 100 + "}", "line 1: .* limit of 100 levels"),
        ("t.json", '{"a":' * 300_000, "line 1: .* limit of 100 levels"),
        ("t.jsonl", '{"a": 1}\n{"a": -' + "9" * 5000 + "}", "line 2: an integer exceeds"),
        ("t.csv", "a," * 100_000 + "\n1,2\n", "line 1: the header exceeds 100,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_oversized_table_is_rejected(write_file, name, content, message):
    with pytest.raises(InputError, match=f"{name}[,:] {message}"):
        read_rows(write_file(name, content), [])


def test_valid_rows_are_not_flagged_as_ambiguous(write_file):
    rows = [["goal", "n"], ["x", "all:\n\tmake"], ["y", "2"], ["Total", "41"], ["Sum", "to add"]]
    with (path := write_file("t.tsv", "")).open("w", newline="", encoding="utf-16") as file:
        csv.writer(file, "excel-tab").writerows(rows)
    assert [list(row.values()) for row in read_rows(path, [])] == rows[1:]
    row = {"start": {"x": 1}, "goal": {"x": 2}}
    assert read_rows(write_file("t.jsonl", json.dumps(row)), []) == [row]


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(file_readers, "EXPANSION_ALLOWANCE_BYTES", 2**20)
    content = b"id,text\na," + b"b" * 2**21
    (tmp_path / "t.csv").write_bytes(content)
    assert len(read_experiences(tmp_path / "t.csv")) == 1
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", content)
    for name in ("t.csv.gz", "t.xlsx"):
        with pytest.raises(InputError, match="exceeds the size limit of 1 MiB"):
            read_experiences(tmp_path / name)


def test_deeply_nested_recipe_is_rejected(write_file):
    with pytest.raises(InputError, match=r"recipe\.toml"):
        load_recipe(write_file("recipe.toml", "seed = " + "{a = " * 3000 + "1" + "}" * 3000))


def test_numpy_array_cell_is_parsed():
    items = ["it's", 'a "b"', "c, d\n" * 30, "e"]
    assert parse_list_cell(str(pd.Series(items).to_numpy(object))) == items


def test_parquet_tool_structs_drop_null_fields(tmp_path):
    def build_row(name, argument):
        schema = {"type": "object", "properties": {name: argument}}
        call = {"function": {"name": "f", "arguments": {name: "1"}}}
        history = [{"content": "Hello"}, {"content": None, "tool_calls": [call]}]
        return {"info": {"note": None, "tools": [{"input_schema": schema}]}, "history": history}

    rows = [build_row("path", {"type": "string"}), build_row("mode", {"type": "string", "enum": ["r"]})]
    assert read_rows(save_frame(pd.DataFrame(rows), tmp_path / "t.parquet"), []) == rows
