"""Answer extraction from replies, and comparison with reference answers."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

import regex

from jaxmem.text.words import normalize_text, separate_characters

_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")
_EXACT_ONLY_ANSWERS = {"yes", "no", "noanswer"}
# A minus after a digit or parenthesis is subtraction. A comma is part of a number only before three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
# Thousands separators other than a bare comma: LaTeX's {,} and spacing commands, thin spaces, apostrophes.
_THOUSANDS_SEPARATOR = re.compile(
    r"(?<=\d)(?:(?:\{,\}|,)?(?:\\[,!;: ]|\\thinspace\b|~|[\u00a0\u2009\u202f]) ?"
    r"|\{,\} ?|\\text\{,\}|['\u2019])(?=\d{3}(?!\d))"
)
# Plain spaces also separate distinct numbers, so they group digits only in a marked answer.
_SPACED_NUMBER = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3})+(?![\d,]|-\w)")
_LATEX_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{([1-9]\d*)\}")
_ANSWER_MARKER = re.compile(r"####|\\boxed|\banswer\s*(?:is\b|:)", re.IGNORECASE)
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|[*_`$]")
# A standalone capital letter, except "A" or "I" as the first word of a phrase.
_CAPITAL = r"(?![AI] (?!is\b|because\b|since\b)[a-z])([A-Z])(?![\w'-])"
# Patterns for the letter of the selected option, from most to least reliable.
_OPTION_LETTER_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"^\W*([A-Za-z])\W*$",
        r"(?i:\banswer\b(?: is| would be)?|\\boxed)[\s:=({\[]*(?i:option |choice )?[({\[]*"
        rf"(?:{_CAPITAL}|([a-z])(?=[)}}\]]|\.?\s*$))",
        r"^\(?([A-Z])[.):](?:\s|$)",
        r"(?:\(|\b(?i:option|choice) )([A-Z])(?![\w'-])",
        rf"(?<![\w'°-]){_CAPITAL}",
    )
]


def normalize_answer(text: str) -> str:
    """Remove case, punctuation, articles and extra space. On ASCII text this is SQuAD's normalization.

    As in MLQA, all Unicode punctuation is removed and each character of a script without spaces is a token.
    """
    separated = separate_characters(_PUNCTUATION.sub("", normalize_text(text)))
    return " ".join(regex.sub(r"\b(?:a|an|the)\b", " ", separated).split())


def compute_exact_match(answer: str, references: Sequence[str]) -> float:
    """Return 1.0 if `answer` equals a reference after normalization, and 0.0 otherwise.

    A blank answer never matches, even a reference such as "The The" that normalizes to an empty string.
    """
    return float(bool(answer.strip()) and normalize_answer(answer) in map(normalize_answer, references))


def compute_token_f1(answer: str, references: Sequence[str]) -> float:
    """Return the maximum token F1 over `references`. As in HotpotQA, "yes" and "no" get no partial credit."""
    return max(_compute_pair_f1(normalize_answer(answer), normalize_answer(reference)) for reference in references)


def _compute_pair_f1(answer: str, reference: str) -> float:
    if answer != reference and {answer, reference} & _EXACT_ONLY_ANSWERS:
        return 0.0
    answer_counts, reference_counts = Counter(answer.split()), Counter(reference.split())
    overlap = (answer_counts & reference_counts).total()
    return 2 * overlap / (answer_counts.total() + reference_counts.total()) if overlap else 0.0


def extract_final_number(text: str) -> Decimal | None:
    """Return the first number after the last "####", "\\boxed" or "answer is", or else the last number in `text`."""
    cleaned = re.sub(r"\\?\$", "", text).replace("{.}", ".").replace("\N{MINUS SIGN}", "-")
    cleaned = _THOUSANDS_SEPARATOR.sub(",", cleaned)
    cleaned = _LATEX_FRACTION.sub(lambda match: f"{Decimal(match[1]) / Decimal(match[2]):f}", cleaned)
    _, *marked_parts = _ANSWER_MARKER.split(cleaned)
    marked_parts = [_SPACED_NUMBER.sub(lambda match: match[0].replace(" ", ","), part) for part in marked_parts]
    numbers = [match[0] for part in marked_parts if (match := _NUMBER.search(part))] or _NUMBER.findall(cleaned)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def extract_option_index(text: str, options: Sequence[str]) -> int | None:
    """Return the index of the option that `text` repeats or selects by letter. The last valid letter wins."""
    letters, cleaned = string.ascii_uppercase[: len(options)], _MARKUP.sub("", text).strip()
    if text.strip() in options and text.strip() not in letters:
        return options.index(text.strip())
    for pattern in _OPTION_LETTER_PATTERNS:
        candidates = [match[match.lastindex or 0].upper() for match in pattern.finditer(cleaned)]
        if valid_letters := [letter for letter in candidates if letter in letters]:
            return letters.index(valid_letters[-1])
    return None
