"""Suite tables in the CSV formats that spreadsheets and pandas write."""

import pytest

from jaxmem.config import Suite
from jaxmem.envs.gsm8k import Gsm8kSuite
from jaxmem.envs.multiple_choice import MultipleChoiceSuite
from jaxmem.envs.search_qa import SearchQASuite
from jaxmem.errors import InputError


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(content):
        (tmp_path / "t.csv").write_text(f"\ufeffsep=;\r\nOur questions\r\n;\r\n{content}\r\n", newline="")
        return str(tmp_path / "t.csv")

    return write_csv


def test_csv_lists_and_headers_parse_like_json(write_csv):
    path = write_csv(
        "Question;Answer;Answer Aliases;Context\r\nWhere?;['Paris', 'Lutetia'];['巴黎'];[['France', ['Paris.']]]"
    )
    suite = SearchQASuite(Suite(), [path])
    assert suite.rows("test", path)[0]["answers"] == ["Paris", "Lutetia", "巴黎"]
    assert list(map(str, suite._index.passages)) == ["France: Paris."]


@pytest.mark.parametrize(
    ("suite", "content", "message"),
    [
        (Gsm8kSuite(), "question;answer\r\nHalf of five?;2,5", "several numbers"),
        (Gsm8kSuite(), "question;answer\r\nTen cubed?;1 000", "several numbers"),
        (Gsm8kSuite(), "question;answer;Answer\r\nOne?;1;2", "same name"),
        (MultipleChoiceSuite(), "question;choices;answer\r\nWhich?;[2, 0, 1];1", "an index or an option"),
    ],
)
def test_ambiguous_answer_is_rejected(write_csv, suite, content, message):
    with pytest.raises(InputError, match=f"t.csv, row 1: .*{message}"):
        suite.rows("test", write_csv(content))
