import pytest

from jaxmem import InputError, load_recipe
from jaxmem.retrieval.corpus import read_corpus
from jaxmem.workflows.shared.task_data import TaskLoader, read_task_splits


def test_overlap_policy_for_source_task_queries(tmp_path):
    tables = {
        "experiences": "id,text,source_tasks\na,Rotate logs.,Disk  FULL\n",
        "train": "query,experience_id\nno space,a\n",
        "test": "query,experience_id\ndisk full,a\nlogs grow,a\n",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)

    def read_test_queries(*overrides):
        recipe = load_recipe("retrieval", [*(f"data.{name}={tmp_path / name}.csv" for name in tables), *overrides])
        return [query.query for query in read_corpus(recipe).test]

    with pytest.raises(InputError, match=r"test\.csv are also source tasks of .*experiences\.csv, such as 'disk full'"):
        read_test_queries()
    assert read_test_queries("data.overlap=drop") == ["logs grow"]
    assert read_test_queries("data.overlap=allow") == ["disk full", "logs grow"]


def test_suite_limits_subsample_by_seed(public_data, tmp_path):
    (tmp_path / "math.toml").write_text('suite.name = "gsm8k"\ndata.limits = { train = 20, test = 5 }')
    tables = [f"data.{split}={public_data}/gsm8k/{split}.jsonl.gz" for split in ("train", "test")]
    recipes = [load_recipe(tmp_path / "math.toml", [*tables, f"seed={seed}"]) for seed in (0, 0, 1)]
    splits, same_seed_splits, other_seed_splits = (read_task_splits(TaskLoader(recipe)) for recipe in recipes)
    assert recipes[0].stages == ("grpo", "export", "evaluate")
    assert splits.row_counts == {"train": 18, "dev": 2, "test": 5, "dropped_as_held_out": 0}
    assert splits == same_seed_splits and splits.test != other_seed_splits.test
