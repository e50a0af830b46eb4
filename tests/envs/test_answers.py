import gzip
import json
from decimal import Decimal

import pytest

from jaxmem.envs.answers import (
    compute_exact_match,
    compute_token_f1,
    extract_final_number,
    extract_option_index,
)


@pytest.mark.parametrize(
    ("answer", "references", "expected_match", "expected_f1"),
    [
        ("The  Eiffel Tower!", ["eiffel tower"], 1, 1),
        ("Barack Hussein Obama", ["Barack Obama"], 0, 0.8),  # precision 2/3, recall 1
        ("new new york", ["New York City"], 0, 2 / 3),  # Overlap uses the minimum count of each word.
        ("New York", ["NYC", "New York City", "York"], 0, 0.8),
        ("U.S.", ["America", "US"], 1, 1),
        ("theatre", ["atre"], 0, 0),
        ("Yes.", ["yes"], 1, 1),
        ("yes it is", ["yes"], 0, 0),
        ("no", ["No Doubt"], 0, 0),
        ("", ["The The"], 0, 0),
    ],
)
def test_exact_match_and_f1_examples(answer, references, expected_match, expected_f1):
    assert compute_exact_match(answer, references) == expected_match
    assert compute_token_f1(answer, references) == pytest.approx(expected_f1)


def test_scores_match_fireact_records(public_data):
    with gzip.open(public_data / "trajectories/fireact_hotpotqa_gpt35.json.gz") as file:
        runs = [run for run in json.load(file).values() if "pred" in run]
    assert sum(0 < run["f1"] < 1 for run in runs) > 50
    for run in runs:
        assert compute_exact_match(run["pred"], [run["gt"]]) == run["em"]
        assert compute_token_f1(run["pred"], [run["gt"]]) == pytest.approx(run["f1"])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("9 * 2 = 18\n#### 18", "18"),
        ("She has $1,250.50.", "1250.5"),
        ("Answer: 18 dollars for 9 eggs", "18"),
        ("The answer is 3. No, the answer is 4 after 2 days", "4"),
        (r"So \boxed{\$12{,}000} in 3 years", "12000"),
        (r"\boxed{1\,234\,567}", "1234567"),
        (r"The total is $48,\!000$.", "48000"),
        (r"\boxed{-2\;750{.}25}", "-2750.25"),
        (r"\boxed{70\ 000 \text{ dollars}}", "70000"),
        ("It weighs 12\N{NARROW NO-BREAK SPACE}400 kg.", "12400"),
        ("Answer: 1 250 000", "1250000"),
        ("He buys 3 100-gram bars, or 3 100", "100"),
        (r"\boxed{4\,\text{km}} in 30 minutes", "4"),
        ("The answer is 5 100-dollar bills", "5"),
        (r"\boxed{\frac{3}{4}}", "0.75"),
        (r"\boxed{-\dfrac{36}{2}}", "-18"),
        ("It fell to -$5", "-5"),
        ("16-3", "3"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("It costs 7, so that is what the answer is.", "7"),
        ("I do not know.", None),
    ],
)
def test_extract_final_number(reply, expected):
    assert extract_final_number(reply) == (expected and Decimal(expected))


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("c", "C"),
        ("**(B)**", "B"),
        ("A is wrong, as is (C).\n**Answer:** D", "D"),
        ("The answer is A because C is too heavy.", "A"),
        ("Answer: B. On reflection, the answer is option (c), not D", "C"),
        ("The answer is a noble gas, so B", "B"),
        (r"$\boxed{\text{D}}$ rather than A.", "D"),
        ("C. Unlike D, it is stable", "C"),
        ("I would pick option B over D", "B"),
        ("vitamin C", "D"),
        ("A molecule boils at 20 °C", None),
        ("Answer: E", None),
        ("", None),
    ],
)
def test_extract_option_index(reply, letter):
    option_index = extract_option_index(reply, ["iron", "neon", "salt", "vitamin C"])
    assert option_index == (letter and "ABCD".index(letter))
