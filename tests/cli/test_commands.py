import json
import shutil
import subprocess
import sys

import pytest

import jaxmem
from tests import toy


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("data.experiences", "id,body\na,x\n", "text"),
        ("data.experiences", "id,text\na,x\na,y\n", "duplicate id 'a'"),
        ("data.experiences", "", "empty"),
        ("data.test", "query,experience_id\nx,nobody\n", "unknown experience id 'nobody'"),
        ("data.tests", "", "unknown key data.tests"),
    ],
)
def test_invalid_data_fails_with_one_line_before_any_stage(command, recipe, tmp_path, key, content, message):
    (tmp_path / "bad.csv").write_text(content)
    status, stdout, stderr = command("run", recipe, "--out", tmp_path / "run", "--set", f"{key}={tmp_path}/bad.csv")
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert "bad.csv" in stderr or key in stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.source={gpt2}", "'gpt2' is not supported"),
        ("embedder.source={gpt2}", "'gpt2' is not supported"),
        ("search.reranker={gpt2}", "'gpt2' is not supported"),
        ("model.source=/no/such/directory", "neither a directory"),
        ("codebook.levels=[2, 2]", "levels"),
        ("codebook.levels=[8192, 8192]", "the limit"),
        ("mesh.tensor=3", "does not fit 8 device"),
        ("mesh.tensor=8", "does not divide"),
        ("data.experiences=", "data.experiences is not set"),
    ],
)
def test_invalid_setting_fails_with_one_line_before_any_stage(
    command, recipe, toy_directory, tmp_path, override, message
):
    gpt2_directory = shutil.copytree(toy_directory, tmp_path / "gpt2")
    toy.edit_json(gpt2_directory / "config.json", model_type="gpt2")
    status, stdout, stderr = command(
        "run", recipe, "--out", tmp_path / "run", "--set", override.format(gpt2=gpt2_directory)
    )
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not (tmp_path / "run").exists()


def test_search_prints_one_line_per_query_in_order(command, finished, tmp_path):
    queries = ["slow query " * 40, "lag", "déjà vu <|im_end|>"]
    (tmp_path / "q.csv").write_text("\n".join(["Query", *queries]), encoding="utf-8")
    status, stdout, stderr = command("search", finished, "--queries", tmp_path / "q.csv", "--top", 2, "--json")
    assert (status, "queries are truncated" in stderr) == (0, False)
    generated_stderr = command("search", finished, "--queries", tmp_path / "q.csv", "--mode", "generated")[2]
    assert "1 of 3 queries are truncated" in generated_stderr
    expected = jaxmem.Memory.open(finished).search(queries, top=2)
    assert list(map(json.loads, stdout.splitlines())) == [
        {
            "query": query,
            "hits": [{"sid": hit.sid, "score": hit.score, "text": hit.text, "sources": hit.sources} for hit in hits],
        }
        for query, hits in zip(queries, expected, strict=True)
    ]
    assert expected[1][0].sid in command("search", finished, "lag")[1]


def test_missing_run_or_nonempty_output_exits_2(command, finished, tmp_path):
    assert command("search", tmp_path, "lag")[0] == 2
    assert command("search", finished)[0] == 2
    assert command("export", tmp_path, "--out", tmp_path / "out")[0] == 2
    assert [command("export", finished, "--out", tmp_path / "out")[0] for _ in range(2)] == [0, 2]


def test_run_continues_from_built_bank(command, recipe, tmp_path):
    run_directory = tmp_path / "run"
    status, stdout, _ = command(
        "bank", "build", recipe.parent / "experiences.jsonl", "--recipe", recipe, "--out", run_directory
    )
    assert (status, stdout) == (0, f"10 experiences at 9 SIDs in {run_directory / 'bank.sqlite'}\n")
    settings = ["--set", 'stages=["embed", "bank", "align"]', "--set", "align.max_steps=1"]
    status, _, stderr = command("run", recipe, "--out", run_directory, *settings)
    assert status == 0
    assert "bank: already done" in stderr


@pytest.mark.parametrize(
    ("arguments", "excluded_module"),
    [
        (["--help"], "jax"),
        (["bank", "list", "{run}"], "jax"),
        (["search", "{run}", "lag"], "torch"),
        (["run", "{run}/config.toml", "--out", "{run}"], "torch"),
    ],
)
def test_commands_skip_unneeded_imports(run, arguments, excluded_module):
    arguments = [argument.format(run=run) for argument in arguments]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxmem", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert excluded_module not in imported
