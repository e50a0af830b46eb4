"""The tokenizer of all lexical matching. Its output is independent of letter case and normalization form."""

import re
import unicodedata
from itertools import pairwise

import regex

# Scripts without spaces between words, and Hangul, whose particles attach to the preceding word.
_UNSPACED = (
    r"[[\p{Line_Break=SA}\p{Line_Break=AK}\p{Han}\p{scx=Hira}\p{scx=Kana}\p{Bopo}\p{Yi}\p{Hang}]"
    r"&&[\p{L}\p{Nl}]]"
)
_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*", regex.V1)
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_SPACED_WORD = rf"{_SPACED}[{_SPACED}\p{{M}}]*"
_WORD = regex.compile(rf"{_SPACED_WORD}|{_CHARACTER.pattern}", regex.V1)
_UNSPACED_RUN = regex.compile(rf"(?:{_CHARACTER.pattern}){{2,}}", regex.V1)
_ASCII_WORD = re.compile(r"[a-z0-9]+")  # Equals _WORD on normalized ASCII text, and is faster.

# Matched in decomposed text: invisible characters except the zero-width space, which separates words; the
# optional vowel marks of Arabic and Hebrew; the tatweel; Greek accents, which capitals omit; and the dot
# that case folding leaves of the Turkish capital I.
_IGNORED = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}--\u200b]|\u0640"
    r"|(?<=[\p{Arabic}\p{Hebrew}\p{Greek}\u0640])\p{Mn}+|(?<=i)\u0307",
    regex.V1,
)


def normalize_text(text: str) -> str:
    """Return `text` case-folded, in NFKC, and without the characters that do not distinguish words."""
    if text.isascii():
        return text.lower()
    # NFKD would append "TM" to the preceding word.
    folded = unicodedata.normalize("NFKD", text.replace("\N{TRADE MARK SIGN}", " ")).casefold()
    return unicodedata.normalize("NFKC", _IGNORED.sub("", folded.replace("\u0131", "i")))


def split_words(text: str) -> list[str]:
    """Return the normalized words. In a script without spaces, each character with its marks is one word.

    >>> split_words("Max_Files: 灯塔")
    ['max', 'files', '灯', '塔']
    """
    return (_ASCII_WORD if text.isascii() else _WORD).findall(normalize_text(text))


def extract_terms(text: str) -> list[str]:
    """Return the search terms: the words, then the character bigrams of scripts without spaces.

    >>> extract_terms("Max_Files: 灯塔")
    ['max', 'files', '灯', '塔', '灯塔']
    """
    if text.isascii():
        return split_words(text)
    normalized = normalize_text(text)
    runs = map(_CHARACTER.findall, _UNSPACED_RUN.findall(normalized))
    return _WORD.findall(normalized) + [first + second for run in runs for first, second in pairwise(run)]


def separate_characters(text: str) -> str:
    """Put spaces around each character of a script without spaces."""
    return _CHARACTER.sub(r" \g<0> ", text)
