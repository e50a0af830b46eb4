import re

import pytest

from jaxmem import InputError, Rollout, ScriptedPolicy
from jaxmem.genmem.annotator import LLMAnnotator
from jaxmem.genmem.distillation import distill_experiences, merge_text_groups
from jaxmem.rollout.protocols import ContextOverflowError, Reply
from jaxmem.text.datasets import Run


def create_annotator(script):
    return LLMAnnotator(
        ScriptedPolicy(lambda request: script(request.messages[0]["content"].rpartition("\n\n")[0])),
        Rollout(),
    )


class TruncatingPolicy(ScriptedPolicy):
    def _build_reply(self, request):
        return Reply(super()._build_reply(request).message, truncated=True)


def test_distillation_prompt_includes_every_outcome():
    runs = [Run("q", "q", f"loss {n}", False) for n in range(9)] + [
        Run("q", "p", "win", True),
        Run("q", "q", "?", None),
    ]
    prompts = []
    teacher = create_annotator(
        lambda text: prompts.append(text) or "<think>hm</think>For doors.\nPush.\n**Kind:** Skill"
    )
    (experience,) = distill_experiences(teacher, {"id": runs}, 100, [0]).values()
    assert all(f"This run {outcome}:" in prompts[0] for outcome in ("succeeded", "failed", "is unverified"))
    assert (experience.text, experience.description, experience.kind) == ("For doors.\nPush.", "For doors.", "skill")
    assert experience.source_tasks == ("q", "p")


def test_experience_without_success_is_marked_unverified():
    teacher = create_annotator(lambda text: "Push.")
    assert distill_experiences(teacher, {"id": [Run("q", "q", "t", None)]}, 100, [0])["id"].text == "Push.\nUnverified."


def test_large_groups_are_merged_in_chunks():
    def join_entries(text):
        entries = re.findall("<entry>(.*)</entry>", text)
        assert len(entries) <= 8
        return "" if "invalid" in entries else " ".join(entries)

    texts = list(map(str, range(70)))
    assert merge_text_groups(create_annotator(join_entries), [texts, ["a", "b"], [*texts, "invalid"]], [0]) == [
        " ".join(texts),
        "a b",
        None,
    ]
    assert merge_text_groups(
        LLMAnnotator(TruncatingPolicy(lambda request: "half of"), Rollout()), [["a", "b"]], [0]
    ) == [None]


def test_context_overflow_skips_the_group():
    def raise_overflow(text):
        raise ContextOverflowError

    assert merge_text_groups(create_annotator(raise_overflow), [["a", "b"]], [0]) == [None]


def test_unavailable_teacher_raises():
    with pytest.raises(InputError, match="requests to the teacher failed"):
        merge_text_groups(create_annotator(lambda text: 1 / 0), [["a", "b"]], [0])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Score: 3 was my first thought.\n**Score:** 7/10", 0.7),
        ("score 0", 0),
        ("Mostly faithful. Final score: **8.5** out of 10.", 0.85),
        ('{"reason": "fine", "score": 6}', 0.6),
        ("Score (0-10): 9", 0.9),
        ("### Score:\n4", 0.4),
        ("Score - 2", 0.2),
        ("I would give it this score: 5.", 0.5),
        ("Score: 6,5", 0.65),
        ("Score: 4/5", 0.8),
        ("Score: 10", 1),
        ("Score: 2 (the score 9 is for complete answers)", 0.2),
        ("Score: 4\nMaximum score: 10", 0.4),
        ("Score: 4. It would need an example for a score: 10", 0.4),
        ("Score: 9\nOn reflection it is harmful.\nScore: -1", None),
        ("Score: \u22128", None),
        ("Score -4", None),
        ("Score: 6-8", None),
        ("Score: 5%", None),
        ("Score: 1e3", None),
        ("Score: 1,000", None),
        ("Score: 10.5", None),
        ("Score: 85", None),
        ("Score: N", None),
        ("The underscore: 3", None),
        ("It fails to mention the z-score 3 rule.", None),
        ("Fine.", None),
    ],
)
def test_judge_score_is_parsed_or_none(reply, expected):
    assert create_annotator(lambda text: reply).generate_ratings("Judge.", ["subject"]) == [pytest.approx(expected)]


def test_truncated_judge_reply_has_no_score():
    assert LLMAnnotator(TruncatingPolicy(lambda request: "Score: 1"), Rollout()).generate_ratings(
        "Judge.", ["subject"]
    ) == [None]
