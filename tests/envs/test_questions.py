import csv
from collections import Counter

import pytest

from jaxmem.errors import InputError
from jaxmem.text.tables import read_rows
from tests.envs.episode_helpers import get_text, make_suite, run_replies, write_rows


def make_gpqa_rows(path, questions):
    with path.open("w", newline="") as file:
        incorrect_columns = [f"Incorrect Answer {n}" for n in (1, 2, 3)]
        csv.writer(file).writerows(
            [["Question", "Correct Answer", *incorrect_columns, "High-level domain"], *questions]
        )
    return make_suite("choice").rows("test", str(path))


def score_replies(suite, row, *replies):
    env = suite.env(row)
    assert [observation.done for observation in run_replies(env, *replies)[1:]] == [True] * len(replies)
    assert not hasattr(env, "verdict")
    return env.score()["success"]


def test_gpqa_shuffles_uniformly_and_scores_displayed_letter(tmp_path):
    suite = make_suite("choice")
    questions = [[f'Which, of "these",\nis {n}?', "right\n", "x", "y", "z", "Physics"] for n in range(400)]
    rows, letters = make_gpqa_rows(tmp_path / "a.csv", questions), Counter()
    for row in rows:
        (letter,) = [line[0] for line in get_text(suite.env(row).reset()).splitlines() if line[1:] == ". right"]
        assert [label for label in "ABCD" if score_replies(suite, row, f"Answer: {label}")] == [letter]
        letters[letter] += 1
    assert min(letters[label] for label in "ABCD") > 70
    assert make_gpqa_rows(tmp_path / "b.csv", questions[::-1]) == rows[::-1]
    assert rows[0]["kind"] == "Physics"


def test_observations_do_not_depend_on_reference(tmp_path):
    choices = make_gpqa_rows(tmp_path / "a.csv", [["Which?", *"wxyz", ""], ["Which?", *"zyxw", ""]])
    math_rows = [{"prompt": "How many?", "answer": answer} for answer in "12"]
    for name, rows, reply in (("choice", choices, "w"), ("gsm8k", math_rows, "1")):
        correct_env, incorrect_env = map(make_suite(name).env, rows)
        assert run_replies(correct_env, reply) == run_replies(incorrect_env, reply)
        assert (correct_env.score(), incorrect_env.score()) == ({"success": 1}, {"success": 0})


def test_reasoning_is_not_scored(tmp_path):
    (choice,) = make_gpqa_rows(tmp_path / "a.csv", [["Which?", *"wxyz", ""]])
    letter = "ABCD"[choice["options"].index("w")]
    for name, row, answer in (("choice", choice, letter), ("gsm8k", {"prompt": "?", "answer": "1"}, "1")):
        assert score_replies(make_suite(name), row, f"<think>Answer: {answer}") == 0
        assert score_replies(make_suite(name), row, f"<think>Answer: 7</think>{answer}") == 1


@pytest.mark.parametrize(("answer", "option"), [(1, "0"), ("1", "1"), ("C", "7"), ("2", "7"), (0, "1")])
def test_choices_accept_index_letter_or_text(tmp_path, answer, option):
    suite = make_suite("choice")
    path = write_rows(tmp_path / "q.jsonl", {"question": "Which?", "choices": [1, 0, 7], "answer": answer})
    (row,) = suite.rows("test", path)
    assert get_text(suite.env(row).reset()) == "Which?\n\nA. 1\nB. 0\nC. 7"
    assert row["answer"] == option
    assert (score_replies(suite, row, f"finish[{option}]"), score_replies(suite, row)) == (1, 0)


def test_gsm8k_accepts_reference_solutions(public_data):
    suite, path = make_suite("gsm8k"), public_data / "gsm8k/test.jsonl.gz"
    rows = suite.rows("test", str(path))
    assert len(rows) == 1319
    for row, record in zip(rows, read_rows(path, ["answer"]), strict=True):
        assert row["answer"] == record["answer"].split("#### ")[1].replace(",", "")
        assert score_replies(suite, row, record["answer"]) == 1
        assert score_replies(suite, row, f"Answer: {row['answer']}.5") == score_replies(suite, row) == 0


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        (
            "gsm8k",
            {"problem": "?", "answer": "1"},
            "'question' is missing or blank; found 'problem', 'answer'",
        ),
        ("gsm8k", {"question": "?", "answer": "many"}, "'answer' contains no number"),
        ("gsm8k", {"question": ["?"], "answer": "1"}, "'question' must be text, not list"),
        ("choice", {"question": "?", "choices": "ab", "answer": 0}, "'choices' must be a list"),
        ("choice", {"question": "?", "answer": 0}, "'choices' must list 2 to 26"),
        ("choice", {"question": "?", "choices": ["a", "b"], "answer": 2}, "'answer' must be an index"),
        ("choice", {"question": "?", "Correct Answer": "a"}, "'incorrect_answer_1' is missing"),
    ],
)
def test_invalid_row_error_names_row(tmp_path, name, row, message):
    path = write_rows(tmp_path / "q.jsonl", {"question": "?", "choices": ["a", "b"], "answer": 1}, row)
    with pytest.raises(InputError, match=f"q.jsonl, row 2: {message}"):
        make_suite(name).rows("test", path)
    assert make_suite(name).rows("dev", "") == []
