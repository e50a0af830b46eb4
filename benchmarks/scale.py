"""Run the `retrieval` recipe on a large synthetic bank: `python -m benchmarks.scale ENTRIES OUT`.

Texts are random words from one topic, and a stub embedder sums one random vector per word. The model is real
but trains for only a few steps: this measures time and memory, not retrieval quality.
"""

import argparse
import json
import resource
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import jaxmem
from benchmarks.common import time_calls
from jaxmem.ops.linear_classifier import l2_normalize
from jaxmem.runs.directory import RunDirectory

EMBEDDING_DIM, VOCAB_SIZE, WORDS_PER_TOPIC, WORDS_PER_TEXT, QUERY_COUNT = 384, 50_000, 100, 24, 256
SHORT_RUN_OVERRIDES = ["align.max_examples=40", "align.max_steps=2", "search.reranker="]


class StubEmbedder:
    query_prompt = document_prompt = ""
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=EMBEDDING_DIM))

    def __init__(self, *args: object) -> None:
        rng = np.random.default_rng(0)
        topics = np.repeat(
            rng.standard_normal((VOCAB_SIZE // WORDS_PER_TOPIC, EMBEDDING_DIM), np.float32), WORDS_PER_TOPIC, axis=0
        )
        self._word_vectors = rng.standard_normal((VOCAB_SIZE, EMBEDDING_DIM), np.float32) + 0.3 * topics

    def __call__(self, texts: Sequence[str], prompt: str = "") -> np.ndarray:
        sums = [self._word_vectors[[int(word[1:]) for word in text.split()]].sum(0) for text in texts]
        return l2_normalize(np.reshape(sums, (-1, EMBEDDING_DIM)))

    def count_truncated(self, texts: Sequence[str], prompt: str = "") -> int:
        return 0


def write_experiences(path: Path, count: int) -> list[tuple[str, str]]:
    """Write `count` experiences. Return (query, experience id) pairs; a query is half of an entry's words."""
    rng, queries = np.random.default_rng(0), []
    with path.open("w") as file:
        for index in range(count):
            first_word_id = rng.integers(VOCAB_SIZE // WORDS_PER_TOPIC) * WORDS_PER_TOPIC
            words = [f"w{first_word_id + offset}" for offset in rng.integers(WORDS_PER_TOPIC, size=WORDS_PER_TEXT)]
            file.write(json.dumps({"id": str(index), "text": " ".join(words)}) + "\n")
            if index % (count // QUERY_COUNT) == 0:
                queries.append((" ".join(words[::2]), str(index)))
    return queries[:QUERY_COUNT]


def measure_scale(entry_count: int, output_directory: Path) -> dict[str, object]:
    output_directory.mkdir(parents=True)
    queries, expected_ids = zip(*write_experiences(output_directory / "experiences.jsonl", entry_count), strict=True)
    overrides = [
        f"data.experiences={output_directory / 'experiences.jsonl'}",
        'stages=["embed", "bank", "align", "export"]',
    ]
    recipe = jaxmem.load_recipe("retrieval", overrides + SHORT_RUN_OVERRIDES)
    run_directory = RunDirectory(output_directory / "run")
    seconds = {}
    seconds["run"], metrics = time_calls(lambda: jaxmem.run_recipe(recipe, run_directory.path))
    seconds |= {
        event["stage"]: event["seconds"] for event in run_directory.logger.read_events() if event.get("finished")
    }
    with jaxmem.Memory.open(run_directory.path) as memory:
        seconds["first search"], _ = time_calls(lambda: memory.search(queries[:1]))
        seconds["one search"], _ = time_calls(lambda: memory.search(queries[:1]))
        seconds[f"{QUERY_COUNT} generated"], _ = time_calls(lambda: memory.search(queries, mode="generated"))
        seconds[f"{QUERY_COUNT} default"], results = time_calls(lambda: memory.search(queries))
        memory.bank.put(results[0][-1].sid, "w1 w2 w3")
        seconds["one search after a write"], _ = time_calls(lambda: memory.search(queries[:1]))
    return {
        "entries": metrics["bank"]["entries"],
        "levels": metrics["bank"]["codebook"]["levels"],
        "default hit@1": np.mean(
            [hits[0].sources == [expected_id] for hits, expected_id in zip(results, expected_ids, strict=True)]
        ),
        "seconds": {name: round(value, 1) for name, value in seconds.items()},
        "peak GB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", type=int)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    with (
        patch("jaxmem.workflows.shared.context.load_embedder", StubEmbedder),
        patch("jaxmem.retrieval.insertion.load_embedder", StubEmbedder),
    ):
        print(json.dumps(measure_scale(arguments.entries, arguments.out)))
