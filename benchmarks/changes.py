"""Retrieval quality after the bank changes: `python -m benchmarks.changes growth|rewrites DIRECTORY`.

`growth` trains on four fifths of ToolE's tools, adds the rest, and aligns the model on them.
`rewrites` replaces every text in a copy of a finished ToolE run.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import jaxmem
from benchmarks.common import SMOLLM, time_calls
from jaxmem.evaluate.metrics import compute_hit_rates
from jaxmem.utils.selection import shuffle_by_hash

Row = dict[str, str]

APPENDED_NOTE = (
    "\nLesson from the last attempt: confirm what the user wants first, check the answer against a second "
    "source, and if the call times out, wait and try once more."
)


def get_toole_directory() -> Path:
    directory = Path(os.environ.get("JAXMEM_DATA", ""), "toole")
    if not directory.is_dir():
        raise SystemExit(f"{directory} does not exist: set JAXMEM_DATA as docs/benchmarks.md describes.")
    return directory


def measure_growth(output_directory: Path, split: str) -> dict[str, Any]:
    tables = {name: _read_toole_rows(name) for name in dict.fromkeys(("experiences", "train", "dev", split))}
    ids = shuffle_by_hash([row["id"] for row in tables["experiences"]], 0)
    added_ids = set(ids[: round(len(ids) / 5)])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        initial_rows = (row for row in rows if row.get("experience_id", row.get("id")) not in added_ids)
        (output_directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in initial_rows))

    def evaluate_recipe(data_directory: Path, *extra_overrides: str) -> dict[str, Any]:
        overrides = [f"data.{name}={data_directory / name}.jsonl" for name in tables]
        recipe = jaxmem.load_recipe("retrieval", [*overrides, *extra_overrides])
        return jaxmem.run_recipe(recipe, output_directory / "run")["evaluate"][split]

    before = evaluate_recipe(output_directory, "evaluate.tuning_steps=0")
    with jaxmem.Memory.open(output_directory / "run") as memory:
        memory.add({row["id"]: row["text"] for row in tables["experiences"] if row["id"] in added_ids})
        query_rows = [row for row in tables[split] if row["experience_id"] in added_ids]
        immediate_hit_rates = _score_hits(memory.search([row["query"] for row in query_rows]), query_rows)
    seconds, after = time_calls(lambda: evaluate_recipe(get_toole_directory()))
    return {
        "added, dense": after["added"]["methods"]["dense"],
        "added, default at once": immediate_hit_rates,
        "added, generated after teaching": after["added"]["methods"]["generated"],
        "added, default after teaching": after["added"]["methods"]["default"],
        "older, generated before": before["methods"]["generated"],
        "older, generated after": after["built"]["methods"]["generated"],
        "older, default before": before["methods"]["default"],
        "older, default after": after["built"]["methods"]["default"],
        "teaching run, seconds": seconds,
    }


def measure_rewrites(run_directory: Path, split: str) -> dict[str, Any]:
    query_rows = _read_toole_rows(split)
    queries = [row["query"] for row in query_rows]
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_copy = shutil.copytree(
            run_directory, Path(temporary_directory, "run"), ignore=shutil.ignore_patterns("checkpoints")
        )
        with jaxmem.Memory.open(run_copy) as memory:
            entries = list(memory.bank.entries())
            vectors = memory.embedding_model(queries, memory.embedding_model.query_prompt)
            source_ids = dict(zip(memory.bank.addresses(), (entry.sources for entry in entries), strict=True))
            texts, results, original_results = [entry.text for entry in entries], {}, None
            text_versions = {
                "as built": texts,
                "a note added": [text + APPENDED_NOTE for text in texts],
                "reworded": _paraphrase_texts(texts),
            }
            for name, version_texts in text_versions.items():
                for entry, text in zip(entries, version_texts, strict=True):
                    memory.bank.put(entry.sid, text)
                generated = [
                    [(hit.sid, hit.score) for hit in hits] for hits in memory.search(queries, 50, mode="generated")
                ]
                dense = memory.search_index.search_top_k("dense", {"dense": vectors}, 5).tolist()
                original_results = original_results or (generated, dense)
                pairs = list(zip(dense, original_results[1], strict=True))
                results[name] = {
                    "generated identical": generated == original_results[0],
                    "dense, first hit changed": fmean(current[0] != original[0] for current, original in pairs),
                    "dense, first five kept": fmean(len({*current} & {*original}) / 5 for current, original in pairs),
                    "dense": _score_rankings(
                        ([source_ids[flat_index] for flat_index in row] for row in dense), query_rows
                    ),
                }
    return results


def _paraphrase_texts(texts: list[str]) -> list[str]:
    model, chat = jaxmem.load_model(SMOLLM, "auto"), jaxmem.Chat(jaxmem.load_tokenizer(SMOLLM))
    rollout_config = jaxmem.Rollout(max_tokens=48)
    policy = jaxmem.LocalPolicy(model, chat, jaxmem.Sampling(temperature=0.7), rollout_config)
    rows = [{"prompt": f"Say in one sentence, in other words, what this tool does.\n\n{text}"} for text in texts]
    task = jaxmem.RowTask(
        rows, lambda row: jaxmem.ToolEnv([{"role": "user", "content": row["prompt"]}], []), lambda *_: 0
    )
    episodes = jaxmem.roll_out(policy, task, range(len(rows)), rollout_config).episodes
    return [episode.messages[-1]["content"].strip() or text for episode, text in zip(episodes, texts, strict=True)]


def _read_toole_rows(name: str) -> list[Row]:
    return list(map(json.loads, (get_toole_directory() / f"{name}.jsonl").read_bytes().splitlines()))


def _score_hits(search_results: list[list[jaxmem.Hit]], query_rows: list[Row]) -> dict[str, float]:
    return _score_rankings(([hit.sources for hit in hits] for hits in search_results), query_rows)


def _score_rankings(rankings: Any, query_rows: list[Row]) -> dict[str, float]:
    rates = compute_hit_rates(rankings, [row["experience_id"] for row in query_rows])
    return {name: rates[name] for name in ("hit@1", "hit@5")}


if __name__ == "__main__":
    cases = {"growth": measure_growth, "rewrites": measure_rewrites}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    arguments = parser.parse_args()
    print(json.dumps(cases[arguments.case](arguments.directory, arguments.split), indent=1))
