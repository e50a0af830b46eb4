"""Fixtures of a toy retrieval recipe and its finished run, which all test workers share."""

import json
import shutil

import pytest
from filelock import FileLock

import jaxmem
from tests import toy

RECIPE = """
data = {{ experiences = "experiences.jsonl", train = "train.jsonl", test = "test.jsonl" }}
model = {{ source = "{model}", dtype = "float32", max_query_tokens = 24, max_text_tokens = 24 }}
embedder = {{ source = "embedder" }}
codebook = {{ levels = [3, 3, 2] }}
mesh = {{ fsdp = -1, tensor = 2 }}
train = {{ row_length = 96, microbatch_rows = 2, checkpoint_every = 4, remat = false }}
align = {{ epochs = 4, rows = 8, learning_rate = 5e-3, fit_head = 100, normalise = "trie" }}
grpo = {{ steps = 8, prompts = 4, learning_rate = 1e-4 }}
search = {{ dtype = "float32", reranker = "reranker", rerank_depth = 4 }}
evaluate = {{ tuning_steps = 2 }}
"""


def write_recipe(directory, model_directory):
    directory.mkdir(exist_ok=True)
    toy.save_encoder(directory / "embedder", "bert")
    toy.save_encoder(directory / "reranker", "xlm-roberta", is_cross_encoder=True)
    tables = {
        name: [json.loads(line) for line in (toy.QUICKSTART / f"{name}.jsonl").read_text().splitlines()]
        for name in ("experiences", "train", "test")
    }
    experiences = tables.pop("experiences")[:9]
    ids = {experience["id"] for experience in experiences}
    tables = {name: [row for row in rows if row["experience_id"] in ids] for name, rows in tables.items()}
    tables["experiences"] = [*experiences, experiences[0] | {"id": "copy"}]
    tables["train"].append(tables["test"][0] | {"query": tables["test"][0]["query"].upper()})
    for name, rows in tables.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "toy.toml").write_text(RECIPE.format(model=model_directory))


@pytest.fixture(scope="session")
def recipe(shared_directory, toy_directory):
    """The path of a toy retrieval recipe: nine experiences and a duplicate, on an fsdp x tensor mesh."""
    path = shared_directory / "retrieval-recipe" / "toy.toml"
    with FileLock(shared_directory / "retrieval-recipe.lock"):
        if not path.exists():
            write_recipe(path.parent, toy_directory)
    return path


@pytest.fixture(scope="session")
def finished(recipe, shared_directory, tmp_path_factory):
    """A finished, read-only run. Tests that modify a run use the `run` fixture, which is a copy."""
    original = shared_directory / "retrieval-run"
    with FileLock(shared_directory / "retrieval-run.lock"):
        if not (original / "report.html").exists():
            jaxmem.run_recipe(jaxmem.load_recipe(recipe), original)
    # One copy per worker, since even a reader creates and deletes SQLite's temporary files.
    return shutil.copytree(original, tmp_path_factory.mktemp("finished") / "run")


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")
