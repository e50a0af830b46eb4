from jaxmem.text.datasets import Experience, Query
from jaxmem.text.synthetic import generate_synthetic_queries

LONG_TEXT = " ".join(f"word{number}" for number in range(200))


def test_generates_only_missing_queries_per_experience():
    experiences = [
        Experience("many", LONG_TEXT),
        Experience("one", LONG_TEXT, "What it is for."),
        Experience("short", "Retry."),
        Experience("unspaced", "磁盘已满时先清理日志然后扩容" * 9),
    ]
    queries = generate_synthetic_queries(experiences, [Query("q", "many")] * 4 + [Query("q", "one")], 3, 0)
    assert [query.experience_id for query in queries] == ["one"] * 2 + ["short"] + ["unspaced"] * 3
    assert (
        queries[0].query == "What it is for."
        and LONG_TEXT.startswith(queries[1].query)
        and queries[2].query == "Retry."
    )
    assert all(query.query in experiences[3].text and len(query.query) <= 28 for query in queries[3:])
    assert generate_synthetic_queries(experiences[3:], [], 3, 0) == queries[3:]
