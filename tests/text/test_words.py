# ruff: noqa: RUF001
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem.envs.answers import compute_exact_match, compute_token_f1
from jaxmem.envs.passages import Passage, PassageIndex
from jaxmem.retrieval import baselines
from jaxmem.text.words import extract_terms, split_words

# Each case is a query, the text that contains it, and a distractor with similar characters.
SEARCH_CASES = {
    "chinese": ("上海", "他明天去上海出差", "海上有风"),
    "han_extension_b": ("𠮷野", "駅前の𠮷野家", "野球"),
    "half_width_katakana": ("ｻｰﾊﾞｰ", "サーバーを再起動する", "バスを待つ"),
    "korean": ("서버", "서버가 응답하지 않습니다", "버스가 서다"),
    "thai": ("ข้าว", "ฉันชอบกินข้าวผัด", "ข่าวเช้า"),
    "khmer": ("សាលា", "ខ្ញុំទៅសាលារៀន", "លាហើយ"),
    "burmese": ("ကျောင်း", "ကျောင်းသွားမယ်", "ကောင်းတယ်"),
    "hindi": ("दिन", "आज का दिन अच्छा है", "दान दीन"),
    "tamil": ("பால்", "சூடான பால் குடி", "பல்"),
    "arabic": ("كتب", "كَتَبَ الوَلَدُ", "كلب"),
    "hebrew": ("שלום", "שָׁלוֹם עוֹלָם", "חלום"),
    "greek": ("ΟΔΟΣ", "η οδός κλείνει", "ο δρόμος"),
    "turkish": ("İZMİR IŞIK", "izmir ışık", "ankara"),
    "german": ("STRASSE", "die Straße ist gesperrt", "die Trasse"),
    "decomposed": (unicodedata.normalize("NFD", "côté"), "de ce côté", "la cote"),
    "full_width": ("ＤＮＳ", "flush the dns cache", "flush the disk"),
    "soft_hyphen": ("database", "the data\u00adbase is down", "the data is down"),
    "trade_mark": ("postgres", "restart Postgres\u2122 now", "restart nginx"),
}


@pytest.mark.parametrize(("query", "expected", "distractor"), SEARCH_CASES.values(), ids=SEARCH_CASES)
def test_lexical_search_ranks_match_first(query, expected, distractor):
    texts = [distractor, expected]  # A tie selects the distractor.
    assert baselines.build_bm25_search(texts, 1)([query]).tolist() == [[1]]
    assert PassageIndex(Passage("", text) for text in texts).search_passages(query, 1) == [Passage("", expected)]


def test_tfidf_matches_every_script():
    queries, expected, distractors = zip(*SEARCH_CASES.values(), strict=True)
    rows = baselines.build_tfidf_search([*distractors, *expected], 1)(queries)
    assert (rows[:, 0] - len(distractors)).tolist() == list(range(len(queries)))


@settings(derandomize=True, max_examples=200)
@given(st.text(st.characters(categories=["L", "Mn", "Mc", "Nd", "Zs"], exclude_characters="\u0345")))
def test_terms_ignore_case_and_normalization_form(text):
    variants = [unicodedata.normalize(form, text) for form in ("NFC", "NFD", "NFKC", "NFKD")]
    for variant in (*variants, text.upper(), text.lower()):
        assert extract_terms(variant) == extract_terms(text)


@settings(derandomize=True, max_examples=50)
@given(st.text(st.characters(codec="ascii")))
def test_ascii_and_unicode_paths_agree(text):
    assert split_words(text) == extract_terms(text + "\u2026") == re.findall(r"[^\W_]+", text.lower())


@pytest.mark.parametrize(
    ("answer", "reference", "expected_match", "expected_f1"),
    [
        ("「東京」。", "東京", 1, 1),
        ("北京市", "北京", 0, 0.8),
        (unicodedata.normalize("NFD", "São Tomé"), "SÃO TOMÉ", 1, 1),
        ("नई दिल्ली।", "दिल्ली", 0, 2 / 3),
        ("O\u2019Neill", "O'Neill", 1, 1),
    ],
)
def test_answer_scores_in_other_scripts(answer, reference, expected_match, expected_f1):
    assert compute_exact_match(answer, [reference]) == expected_match
    assert compute_token_f1(answer, [reference]) == pytest.approx(expected_f1)
