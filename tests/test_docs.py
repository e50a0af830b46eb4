"""Checks that the manual's commands parse, its links resolve and its snippets run.

Snippets that need a trained run, a server or an environment are tested beside those features.
"""

import re
import shlex

import numpy as np
import pytest
import typer

import jaxmem
from jaxmem.cli import app
from jaxmem.cli.examples import COMMAND_EXAMPLES
from jaxmem.config.loading import CONFIG_DIRECTORY
from jaxmem.rollout.teachers import ScriptedPolicy
from tests import snippets
from tests.snippets import DOCS

ROOT = DOCS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
GRPO_GUIDE = DOCS / "guides/train-with-grpo.md"


def extract_commands(page):
    """Return the arguments of each jaxmem command in the page's bash blocks, except synopses with optional parts."""
    code = "".join(re.findall(r"(?s)```bash\n(.*?)```", page.read_text())).replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:\.venv/bin/)?jaxmem (.*)", code)
    return [line for line in lines if not re.search(r" ([\[(]|\.\.\.)", line.partition("#")[0])]


def extract_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def extract_links(page):
    """Return (path, anchor) for each relative link in the page."""
    links = re.findall(r"\]\((?!http)([\w/.-]*)(?:#([\w-]+))?\)", page.read_text())
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in links]


MANUAL_COMMANDS = {command for page in PAGES for command in extract_commands(page)}
HELP_COMMANDS = {f"{name} {example}" for name, examples in COMMAND_EXAMPLES.items() for example in examples}


@pytest.mark.parametrize("line", sorted(MANUAL_COMMANDS | HELP_COMMANDS))
def test_command_parses_and_recipe_accepts_overrides(line):
    command, arguments = typer.main.get_command(app), shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    params = command.make_context("jaxmem", arguments).params
    if params.get("recipe") and (CONFIG_DIRECTORY / f"{params['recipe']}.toml").exists():
        assert jaxmem.load_recipe(params["recipe"], params["overrides"] or (), allow_missing_teacher=True).stages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in extract_links(page):
        assert path.exists(), path
        assert not anchor or anchor in extract_anchors(path), (path, anchor)


def test_readme_links_to_every_page():
    linked_paths = {path for path, _ in extract_links(ROOT / "README.md")}
    assert [page for page in PAGES[1:] if page.resolve() not in linked_paths] == []


def test_bank_snippets(tmp_path):
    page = DOCS / "guides/manage-a-bank.md"
    snippets.run_snippet(page, directory=tmp_path)
    with jaxmem.Bank.open(tmp_path / "bank.sqlite") as bank:
        assert snippets.run_snippet(page, 1, namespace={"bank": bank})["after"].text((5, 3)) == "Try this instead."
        snippets.run_snippet(page, 2, namespace={"bank": bank})
        assert (bank.get((5, 3)).text, bank.version((5, 3))) == ("Drain the queue first.", 4)


def test_data_snippet(tmp_path):
    (tmp_path / "experiences.csv").write_text("id,body\n007,Rotate the logs.\n")
    (tmp_path / "train.jsonl").write_text('{"query": "disk full", "experience_id": "007"}')
    (tmp_path / "runs.jsonl").write_text('{"prompt": "disk full", "trajectory": "> rotate"}')
    namespace = snippets.run_snippet(DOCS / "reference/data-formats.md", directory=tmp_path)
    assert [len(namespace[name]) for name in ("experiences", "train", "dev", "runs")] == [1, 1, 0, 1]


def test_codebook_snippet(tmp_path):
    inputs = {"x": np.random.default_rng(0).normal(size=(60, 4)), "texts": list(map(str, range(60)))}
    swaps = [("48, 16, 8, 8", "8, 8")]
    namespace = snippets.run_snippet(
        DOCS / "concepts/codebook.md", directory=tmp_path, replacements=swaps, namespace=inputs
    )
    assert len(np.unique(namespace["sid_codes"], axis=0)) == 60
    assert jaxmem.Codebook.load(tmp_path / "codebook.safetensors").space == namespace["codebook"].space


def load_guess_env_class():
    return snippets.run_snippet(GRPO_GUIDE, 1)["Guess"]


def test_environment_snippet():
    task = jaxmem.RowTask([{"digit": 7}, {"digit": 3}], load_guess_env_class())
    rollouts = jaxmem.roll_out(ScriptedPolicy(lambda _: "7"), task, [0, 1], jaxmem.Rollout(max_turns=2))
    assert [episode.rewards for episode in rollouts.episodes] == [{"success": 1}, {"success": 0}]


def test_judge_snippet(monkeypatch):
    monkeypatch.setattr(jaxmem, "RemotePolicy", lambda _: ScriptedPolicy(lambda _: "Yes."))
    assert snippets.run_snippet(GRPO_GUIDE, 2, namespace={"jaxmem": jaxmem, "question": "Is it?"})["verdict"] == "Yes."


def test_planner_snippets():
    page, env_class = DOCS / "concepts/planners.md", load_guess_env_class()
    inputs = {"env": env_class({"digit": 7}), "support": "Say 7."}
    observation = snippets.run_snippet(page, namespace=inputs)["planner"].reset()
    assert "Say 7." in str(observation.messages)

    requests = []
    policy = ScriptedPolicy(lambda request: requests.append(request) or "7")
    task = jaxmem.RowTask([{"digit": 7}], env_class)
    snippets.run_snippet(
        page, 1, namespace={"planner_policy": policy, "memory_policy": policy, "task": task, "problems": [0]}
    )
    assert len(requests) == 1


def test_memex_snippet(monkeypatch):
    def read_page_then_answer(request):
        message = request.messages[-1]
        return message["content"] if message["role"] == "tool" else [{"name": "manual", "arguments": {"page": 2}}]

    monkeypatch.setattr(jaxmem, "RemotePolicy", lambda _: ScriptedPolicy(read_page_then_answer))
    assert snippets.run_snippet(DOCS / "guides/use-memex.md")["episode"].rewards["reward"] == 1
