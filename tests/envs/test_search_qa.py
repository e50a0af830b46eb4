import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxmem.envs.passages import Passage, PassageIndex
from jaxmem.errors import InputError
from jaxmem.text.tables import read_rows
from tests.envs.episode_helpers import get_text, make_suite, run_replies, write_rows

SENTENCES = ["Oslo is a city.", "It lies in Norway."]
PARAGRAPH = " ".join(SENTENCES)
QUESTION_ROW = {"question": "Where is Oslo?"}
ANSWERED_ROW = QUESTION_ROW | {"answer": "Norway"}


@pytest.fixture
def corpus(tmp_path):
    passages = [{"title": "Oslo", "text": PARAGRAPH}, {"id": 1, "contents": '"Lima"\nLima is in Peru.'}]
    return write_rows(tmp_path / "corpus.jsonl", *passages)


@pytest.mark.parametrize(
    "paragraphs",
    [
        {"context": [["Oslo", [SENTENCES[0], f" {SENTENCES[1]}"]]]},
        {"context": [["Oslo", SENTENCES]]},
        {"context": f'[["Oslo", ["{PARAGRAPH}"]]]'},
        {"context": {"title": ["Oslo"], "sentences": [SENTENCES]}},
        {"context": {"title": ["Oslo"], "content": [SENTENCES]}},
        {"paragraphs": [{"idx": 0, "title": "Oslo", "paragraph_text": PARAGRAPH, "is_supporting": True}]},
        {"ctxs": [{"title": "Oslo", "text": PARAGRAPH, "hasanswer": True}]},
    ],
)
def test_context_paragraphs_are_deduplicated(tmp_path, paragraphs):
    path = write_rows(tmp_path / "q.jsonl", ANSWERED_ROW | paragraphs, ANSWERED_ROW | paragraphs)
    suite = make_suite("search_qa", path, write_rows(tmp_path / "other.jsonl", {"id": 1, "text": "Oslo"}))
    assert get_text(run_replies(suite.env(suite.rows("dev", path)[0]), "search[oslo]")[1]) == f"[1] Oslo: {PARAGRAPH}"


@pytest.mark.parametrize(
    "record",
    [
        ANSWERED_ROW | {"answer_aliases": ["Norge"]},
        QUESTION_ROW | {"answer": ["Norway", "Norge"]},
        QUESTION_ROW | {"answers": ["Norway", "Norge", ""]},
        QUESTION_ROW | {"golden_answers": ["Norway", "Norge"]},
        QUESTION_ROW | {"answer": {"value": "Norway", "aliases": ["Norge", "Norway"]}},
        {"Data": [{"Question": "Where is Oslo?", "Answer": {"Value": "Norway", "Aliases": ["Norge"]}}]},
    ],
)
def test_answers_and_aliases(tmp_path, corpus, record):
    rows = make_suite("search_qa", corpus=corpus).rows("test", write_rows(tmp_path / "q.json", record))
    assert rows == [{"prompt": "Where is Oslo?", "answer": "Norway", "answers": ["Norway", "Norge"]}]


def test_bamboogle_csv(tmp_path, corpus):
    (tmp_path / "q.csv").write_text('Question,Answer\n"When, exactly?",1905\n')
    (row,) = make_suite("search_qa", corpus=corpus).rows("test", str(tmp_path / "q.csv"))
    assert (row["prompt"], row["answer"]) == ("When, exactly?", "1905")


@pytest.mark.parametrize(
    ("reply", "success", "f1"),
    [("Finish[norway]", 1, 1), ("Norway.", 1, 1), ("So: finish[Norway [sic]] search[x]", 0, 2 / 3)],
)
def test_observations_do_not_depend_on_reference(corpus, reply, success, f1):
    suite = make_suite("search_qa", corpus=corpus)
    correct_env, incorrect_env = (
        suite.env({"prompt": "Where?", "answer": a, "answers": [a]}) for a in ("Norway", "Chad")
    )
    replies = ("search[Peru]", "search[zebra]", "search[]", reply)
    observations = run_replies(correct_env, *replies)
    assert observations == run_replies(incorrect_env, *replies)
    assert list(map(get_text, observations[:4])) == ["Where?", "[1] Lima: Lima is in Peru.", *["Nothing matches."] * 2]
    assert [observation.done for observation in observations] == [False] * 4 + [True]
    assert correct_env.score() == pytest.approx({"success": success, "f1": f1})
    assert incorrect_env.score() == {"success": 0, "f1": 0}
    assert not hasattr(correct_env, "verdict")


def test_search_is_read_only_and_reasoning_is_ignored(corpus):
    env = make_suite("search_qa", corpus=corpus).env({"prompt": "?", "answers": ["Peru"]})
    _, result, _ = run_replies(env, "<think>finish[Chad]?</think>search[Lima]", "<think>search[Peru]?</think>\nPeru")
    assert (get_text(result), result.changed) == ("[1] Lima: Lima is in Peru.", False)
    assert env.score()["success"] == 1


def test_step_limit(corpus):
    env = make_suite("search_qa", corpus=corpus, max_steps=2).env({"prompt": "?", "answers": ["Norway"]})
    _, warning, last = run_replies(env, "search[Norway]", "search[Norway]")
    assert "last search" in get_text(warning)
    assert (warning.done, last.done, env.score()) == (False, True, {"success": 0, "f1": 0})


def test_concurrent_ranking_matches_bm25_formula():
    rng = random.Random(0)
    words = [f"w{n}" for n in range(30)]
    texts = [rng.choices(words, range(1, 31), k=rng.randint(3, 40)) for _ in range(60)]
    index, mean_length = (
        PassageIndex(Passage("", " ".join(document)) for document in texts),
        sum(map(len, texts)) / len(texts),
    )

    def compute_bm25(query, passage):
        total = 0
        for word in query:
            document_frequency, term_frequency = sum(word in document for document in texts), passage.count(word)
            idf = math.log(1 + (len(texts) - document_frequency + 0.5) / (document_frequency + 0.5))
            total += idf * term_frequency / (term_frequency + 0.9 * (0.6 + 0.4 * len(passage) / mean_length))
        return total

    queries = [rng.sample(words, 3) for _ in range(32)]
    with ThreadPoolExecutor(16) as executor:
        results = executor.map(lambda query: index.search_passages(" ".join(query), 4), queries)
    for query, passages in zip(queries, results, strict=True):
        expected = sorted((compute_bm25(query, document) for document in texts), reverse=True)[:4]
        assert [compute_bm25(query, passage.text.split()) for passage in passages] == pytest.approx(expected, rel=1e-5)


def test_public_datasets(public_data):
    hotpot, nq = public_data / "hotpotqa/dev_500.jsonl.gz", public_data / "search_qa/nq-open-oracle.jsonl.gz"
    suite = make_suite("search_qa", hotpot, nq)
    hit_count = 0
    for row, record in zip(suite.rows("dev", str(hotpot)), read_rows(hotpot, []), strict=True):
        result_text = get_text(run_replies(suite.env(row), f"search[{row['prompt']}]")[1])
        hit_count += any(f"] {title}: " in result_text for title, _ in record["supporting_facts"])
    assert hit_count > 450
    assert len(suite.rows("dev", str(nq))) == 2655
    kinds = Counter(row["kind"] for row in suite.rows("test", str(public_data / "search_qa/test.jsonl.gz")))
    assert sorted(kinds.values()) == [125, 512, 512, 512, 512, 512]


def test_invalid_input_raises_input_error(tmp_path, corpus):
    path = write_rows(tmp_path / "q.jsonl", ANSWERED_ROW, QUESTION_ROW)
    with pytest.raises(InputError, match=r"nothing to search.*q\.jsonl; set suite\.corpus"):
        make_suite("search_qa", path)
    with pytest.raises(InputError, match=r"q\.jsonl, row 1: 'text' is missing"):
        make_suite("search_qa", corpus=path)
    with pytest.raises(InputError, match=r"q\.jsonl, row 2: there is no 'answer'"):
        make_suite("search_qa", corpus=corpus).rows("dev", path)
    with pytest.raises(InputError, match="row 1: 'ctxs' must list paragraphs"):
        make_suite("search_qa", write_rows(tmp_path / "p.jsonl", ANSWERED_ROW | {"ctxs": [3]}))
