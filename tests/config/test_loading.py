from pathlib import Path

import pytest

from jaxmem import InputError, load_recipe

GENMEM = 'method = "genmem"\nsuite.name = "gsm8k"\nteacher.url = "u"'


def test_overrides_are_typed_by_their_key():
    recipe = load_recipe("retrieval", ["seed=3", "codebook.levels=[4, 2]", "data.columns.id=2024", "search.reranker="])
    assert (recipe.seed, recipe.codebook.levels, recipe.data.columns.id, recipe.search.reranker) == (
        3,
        (4, 2),
        "2024",
        "",
    )


def test_relative_paths_resolve_against_their_origin(tmp_path, monkeypatch):
    (tmp_path / "recipes" / "model").mkdir(parents=True)
    recipe = tmp_path / "recipes" / "custom.toml"
    recipe.write_text('data.train = "q.csv"\r\nmodel.source = "model"\r\n', encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)
    loaded = load_recipe("recipes/custom.toml", ["data.test=t=1.csv"])
    assert Path(loaded.data.train) == tmp_path / "recipes" / "q.csv"
    assert Path(loaded.model.source) == tmp_path / "recipes" / "model"
    assert Path(loaded.data.test) == tmp_path / "t=1.csv"
    assert loaded.embedder.source == "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("[align]\nepoch = 2", [], r"custom\.toml: unknown key align\.epoch; did you mean align\.epochs"),
        ("", ["data.tarin=x"], r"--set: unknown key data\.tarin; did you mean data\.train"),
        ("", ["align=3"], "unknown key align"),
        ("", ["seed"], "expected key=value"),
        ("", ["align.epochs=0"], r"align\.epochs = 0: .*greater than 0"),
        ("", ["align.learning_rate=nan"], r"align\.learning_rate"),
        ("", ["codebook.levels=[4, 0]"], r"codebook\.levels = \[4, 0\]"),
        ("", ['stages=["embed", "align"]'], "stages must be"),
        ("", ["task.reward=r.py:f", 'stages=["embed", "bank"]'], "stages must be scratch, demonstrate"),
        ("", ["task.reward=r.py:f", 'stages=["export"]'], "stages must be scratch, demonstrate"),
        ("", ["task.reward=r.py:f", 'stages=["demonstrate", "sft"]'], "teacher.script or teacher.url"),
        ("", ["task.system=Hello"], "needs task.env or task.reward"),
        ("", ["lora.rank=4", "train.top_layers=2"], "lora.rank = 4 needs train.top_layers = 0, got 2"),
        ("", ["grpo.prompts=2", "grpo.minibatches=3"], "grpo.minibatches"),
        ("", ["grpo.channels.sid=much"], r"grpo\.channels\.sid = 'much'"),
        ("", ["method=genmem", "teacher.url=u"], "needs suite.name, task.env or task.reward"),
        (GENMEM, ["teacher.script=t.py:f"], "only one of url, script and source"),
        ("", ["scratch.layers=2"], "scratch needs method"),
        ("", ["suite.name=vault", "scratch.layers=2"], "teacher"),
        ("", ["memex.mode=indexed"], "memex needs suite.name"),
        ("", ["suite.name=vault", "memex.threshold=100"], "summary_tokens must be less"),
        ("", ["suite.name=vault", "memex.baselines=['indexed']"], "must not contain indexed"),
        ("", ["suite.name=vault", "suite.horizon=8", "suite.blocks=3"], "suite.horizon >= 12, got 8"),
        ("", ["suite.name=vault", "suite.hardened=true"], "suite.hardened needs"),
        (GENMEM, ["memex.baselines=['bm25']"], "memex.baselines is not available"),
        (GENMEM, ["lora.rank=4"], "set lora and grpo by role"),
        (GENMEM, ["evolver.grpo.channels.sid=1"], "the rewards are process and outcome"),
        (GENMEM, ["scratch.layers=2"], "planner.taught"),
        (GENMEM, ["evolve.drift=true"], "needs generated rows"),
        (GENMEM, ['stages=["cold_start", "bank"]'], "stages must be cold_start"),
        ("seed = ", [], r"custom\.toml: Invalid value"),
    ],
)
def test_invalid_recipe_error_names_key(tmp_path, text, overrides, message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "custom.toml", overrides)


def test_role_override_keeps_other_defaults():
    recipe = load_recipe("genmem-qwen2.5-7b", ["teacher.url=u", "evolver.grpo.channels.process=0.3"])
    assert recipe.evolver.grpo.channels == {"process": 0.3, "outcome": 1}
    assert "planner_rl" not in load_recipe("genmem-qwen2.5-7b", ["teacher.url=u", "planner.url=u"]).stages


def test_unknown_recipe_error_lists_built_in_recipes():
    with pytest.raises(
        InputError,
        match=r"directory, fields, genmem-qwen2\.5-7b, memex-qwen3-30b-a3b, quickstart, retrieval, runbooks",
    ):
        load_recipe("quickstrat")
