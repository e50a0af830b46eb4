"""How `d0359d7/` was written. It runs only against a checkout of that commit:

    cd /tmp && PYTHONPATH=CHECKOUT python write_d0359d7.py /tmp/d0359d7

Paths in each config.toml are made relative. The other files are stored as jaxmem wrote them.
"""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import transformers
from jaxmem.memory.lines import write_lines

import jaxmem
from jaxmem.memory.journal import Journal, Played
from tests import toy

ROOT = Path(sys.argv[1])
INPUTS = ROOT / "inputs"
QUERIES = ["the disk is full", "the replica is behind"]

PLUGINS = """import os
import signal


def score_reply(row, messages):
    if row["prompt"] == os.environ.get("INTERRUPT_AT_PROMPT"):
        os.kill(os.getpid(), signal.SIGTERM)
    reply = messages[-1]["content"]
    return {"success": float(reply == row["answer"]), "length": len(reply) / 10}


def write_demonstration(request):
    return "the disk is full" if request.seed % 2 else "restart"


def write_experience(request):
    subject, _, instruction = request.messages[0]["content"].rpartition("\\n\\n")
    if instruction.startswith("Above"):
        return f"For {subject.split('Fix ')[-1][:2]}.\\nRead the log."
    return "restart" if request.messages[-1]["content"].startswith("Fix") else "Check the disk."


def write_plan(request):
    return "restart"


def write_score(request):
    return f"Score: {request.seed % 11}"
"""
RECIPES = {
    "retrieval": """
data = { experiences = "experiences.jsonl", train = "train.jsonl", test = "test.jsonl", \
general = "general.csv" }
model = { source = "decoder", dtype = "float32", max_query_tokens = 16, max_text_tokens = 16 }
embedder = { source = "embedder" }
codebook = { levels = [3, 3] }
train = { row_length = 128, microbatch_rows = 2 }
align = { epochs = 2, rows = 2, learning_rate = 5e-3 }
teach = { replay = 8 }
grpo = { steps = 1, prompts = 2, group = 4 }
search = { dtype = "float32", reranker = "reranker", rerank_depth = 4 }
evaluate = { tuning_steps = 0 }
""",
    "task": """
stages = ["demonstrate", "sft", "grpo", "export"]
data = { train = "tasks.parquet", dev_share = 0 }
model = { source = "decoder", dtype = "float32" }
task = { reward = "plugins.py:score_reply" }
teacher = { script = "plugins.py:write_demonstration", episodes = 8 }
rollout = { max_tokens = 4, lanes = 8 }
train = { row_length = 64, microbatch_rows = 2, remat = false }
sft = { learning_rate = 1e-2, rows = 1 }
grpo = { steps = 5, prompts = 2, group = 4, learning_rate = 1e-2, final_rate = 0.5 }
""",
    "genmem": """
method = "genmem"
stages = [
    "cold_start", "embed", "bank", "align", "demonstrate", "midtrain", "retriever_rl", \
"export", "evolve", "evaluate",
]
model = { source = "decoder", dtype = "float32", max_text_tokens = 16 }
embedder = { source = "embedder" }
codebook = { levels = [3, 3] }
task = { reward = "plugins.py:score_reply" }
teacher = { script = "plugins.py:write_experience", episodes = 8 }
planner = { script = "plugins.py:write_plan", style = "react" }
judge = { script = "plugins.py:write_score" }
cold_start = { attempts = 1, similarity = 1.0 }
rollout = { max_tokens = 8, lanes = 4 }
train = { row_length = 512, microbatch_rows = 1, remat = false }
align = { rows = 1 }
practice = { problems = 4 }
midtrain = { rows = 1, epochs = 20, learning_rate = 2e-2, min_score = 0 }
evolver = { thought_tokens = 0, max_tokens = 16 }
search = { dtype = "float32", reranker = "reranker" }
evolve = { checkpoints = 2, batch = 2, baselines = [] }
evaluate = { ablations = [] }

[retriever]
thought_tokens = 0
max_tokens = 16
beams = 3
keep = 1
lora = { rank = 2 }
grpo = { steps = 1, prompts = 1, group = 4 }

[data]
train = "genmem_train.jsonl"
test = "genmem_test.jsonl"
stream = "genmem_stream.jsonl"
runs = "genmem_runs.jsonl"
experiences = "genmem_experiences.csv"
dev_share = 0
""",
}
BANK_VERSION_1 = """
PRAGMA application_id = 0x4A584D42; PRAGMA user_version = 1; BEGIN;
CREATE TABLE bank (levels TEXT NOT NULL, fingerprint TEXT NOT NULL, revision INTEGER NOT NULL);
INSERT INTO bank VALUES ('[2, 3]', 'abc', 1);
CREATE TABLE entries (address INTEGER PRIMARY KEY, version INTEGER NOT NULL);
INSERT INTO entries VALUES (5, 2);
CREATE TABLE revisions (
    address INTEGER NOT NULL, version INTEGER NOT NULL, has_sources INTEGER NOT NULL,
    time TEXT, note TEXT NOT NULL, text TEXT NOT NULL
);
INSERT INTO revisions VALUES (5, 1, 1, NULL, '', 'merged');
INSERT INTO revisions VALUES (5, 2, 1, '2027-01-02T14:22:58+00:00', 'why', 'edited');
CREATE TABLE sources (position INTEGER PRIMARY KEY, address INTEGER NOT NULL, id TEXT NOT NULL, text TEXT);
INSERT INTO sources VALUES (1, 5, 'z', 'original'), (2, 5, 'y', NULL);
CREATE UNIQUE INDEX revisions_by_address ON revisions (address, version);
CREATE UNIQUE INDEX sources_by_id ON sources (id);
CREATE INDEX sources_by_address ON sources (address);
COMMIT;
"""


def write_rows(name, rows):
    (INPUTS / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_inputs():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    toy.save_decoder(INPUTS / "decoder", "qwen3", num_key_value_heads=1, **sizes)
    for name, kind in (
        ("embedder", transformers.AutoModel),
        ("reranker", transformers.AutoModelForSequenceClassification),
    ):
        config = transformers.BertConfig(
            vocab_size=toy.save_tokenizer(INPUTS / name),
            max_position_embeddings=32,
            initializer_range=0.3,
            num_labels=1,
            **sizes,
        )
        kind.from_config(config).save_pretrained(INPUTS / name)
    (INPUTS / "plugins.py").write_text(PLUGINS)
    for name, recipe in RECIPES.items():
        (INPUTS / f"{name}.toml").write_text(recipe.lstrip())

    experiences = read_rows(toy.QUICKSTART / "experiences.jsonl")[:5]
    ids = {experience["id"] for experience in experiences}
    quoted = {"id": "007", "text": 'Don\'t "rm" C:\\caf\u00e9\n\u6570\u200b', "kind": "fact"}
    write_rows("experiences", [*experiences, quoted | {"source_tasks": ["Old task"]}])
    for split in ("train", "test"):
        rows = [row for row in read_rows(toy.QUICKSTART / f"{split}.jsonl") if row["experience_id"] in ids]
        write_rows(split, [rows[0] | {"trajectory": "ls\ndf"}, *rows[2::2]])
    (INPUTS / "general.csv").write_text("prompt,text\nHello,Good day.\n,Plain text.\n")

    duckdb.sql(
        """SELECT 'Say ' || n AS prompt, 'restart' AS answer, n, n / 3 AS fraction, n % 2 = 0 AS is_even,
        DATE '2026-01-02' AS day, TIMESTAMP '2026-01-02 03:04:05' AS created, 1.50 AS price,
        [n, NULL] AS items, {'name': 'it''s'} AS record FROM range(8) AS numbers(n)"""
    ).write_parquet(str(INPUTS / "tasks.parquet"))

    tables = {"train": "Aa Bb Cc Dd", "test": "Ii Jj", "stream": "Kk Ll Mm Nn", "later": "Oo Pp Qq Rr"}
    for split, names in tables.items():
        rows = ({"prompt": f"Fix {name}", "answer": "restart", "tags": [1, 2.5, None]} for name in names.split())
        write_rows(f"genmem_{split}", rows)
    write_rows("genmem_runs", [{"prompt": "Fix Ee", "trajectory": "restart", "success": True}])
    (INPUTS / "genmem_experiences.csv").write_text("id,text,kind,source_tasks\nlog,Read the log.,skill,Fix Zz\n")


def run_recipe(name, output_directory):
    jaxmem.run_recipe(jaxmem.load_recipe(INPUTS / f"{name}.toml"), output_directory)


def write_expected(name, **values):
    (ROOT / "expected" / f"{name}.json").write_text(json.dumps(values, indent=1) + "\n")


def dump_bank(path, name):
    with jaxmem.Bank.open(path) as bank:
        write_lines(bank, ROOT / "expected" / f"{name}.jsonl")


def search_run(run_directory):
    with jaxmem.Memory.open(run_directory) as memory:
        return {
            mode: {
                query: [asdict(hit) for hit in hits]
                for query, hits in zip(QUERIES, memory.search(QUERIES, top=9, mode=mode), strict=True)
            }
            for mode in ("generated", "default")
        }


def write_retrieval_run():
    run_recipe("retrieval", run_directory := ROOT / "retrieval")
    with jaxmem.Memory.open(run_directory) as memory:
        bank = memory.bank
        revised, deleted, reverted = list(bank.entries())[:3]
        bank.put(revised.sid, "Rotate the logs.", note="shorter")
        bank.put(reverted.sid, "A mistake.")
        bank.revert(reverted.sid, 1)
        memory.add({"added": "Promote the replica."})
        bank.put(deleted.sid, "", note="outdated")
    run_recipe("retrieval", run_directory)
    dump_bank(run_directory / "bank.sqlite", "retrieval_bank")
    write_expected("retrieval", search=search_run(run_directory))


def write_task_run(temporary_directory):
    run_recipe("task", temporary_directory / "uninterrupted")
    events = read_rows(temporary_directory / "uninterrupted" / "events.jsonl")
    keys = ("step", "loss", "kl", "entropy", "reward/length")
    steps = [{key: event[key] for key in keys} for event in events if event["stage"] == "grpo" and "step" in event]
    write_expected("task", steps=steps)
    weights = temporary_directory / "uninterrupted" / "hf" / "model.safetensors"
    shutil.copyfile(weights, ROOT / "expected" / "task_weights.safetensors")

    # The demonstrate stage also calls the reward, so it runs before the interrupt is enabled.
    recipe = jaxmem.load_recipe(INPUTS / "task.toml", ['stages=["demonstrate", "sft"]'])
    jaxmem.run_recipe(recipe, ROOT / "task")
    os.environ["INTERRUPT_AT_PROMPT"] = "Say 1"  # First sampled in step 4.
    with suppress(SystemExit):
        run_recipe("task", ROOT / "task")
    del os.environ["INTERRUPT_AT_PROMPT"]


def write_genmem_run(temporary_directory):
    run_recipe("genmem", run_directory := ROOT / "genmem")
    with jaxmem.Bank.open(run_directory / "bank.sqlite") as bank:
        journal, codes = Journal(bank), bank.find("log").codes
        for position in range(6):  # Three successes, a rewrite, three failures and an automatic revert.
            reads, success = [(codes, bank.version(codes))], position < 3
            episode = Played("served", position, "fix yy", "Fix Yy", "restart", "", reads, float(success), success)
            journal.record(episode, (codes, "Delete the log.") if position == 2 else None)
        assert journal.revert_if_harmful(codes, 0.05)
    run_recipe("genmem", run_directory)

    later = INPUTS / "genmem_later.jsonl"
    uninterrupted = shutil.copytree(run_directory, temporary_directory / "genmem")
    jaxmem.evolve_run(uninterrupted, later)
    dump_bank(uninterrupted / "bank.sqlite", "genmem_bank_after_evolve")
    dump_bank(run_directory / "bank.sqlite", "genmem_bank")
    write_expected("genmem", search=search_run(run_directory))


def write_banks():
    for name in ("version_1", "migrated"):
        with closing(sqlite3.connect(ROOT / f"bank_{name}.sqlite")) as connection:
            connection.executescript(BANK_VERSION_1)
    dump_bank(ROOT / "bank_version_1.sqlite", "bank_version_1")
    with jaxmem.Bank.open(ROOT / "bank_migrated.sqlite") as bank:
        episode = Played("online", 0, "task", "query", "steps", "hint", [((1, 2), 2)], 1.0, True)
        Journal(bank).record(episode, ((1, 2), "learned"))
    dump_bank(ROOT / "bank_migrated.sqlite", "bank_migrated")


if __name__ == "__main__":
    print(jaxmem.__file__)
    (ROOT / "expected").mkdir(parents=True)
    write_inputs()
    write_banks()
    with TemporaryDirectory() as directory:
        write_task_run(Path(directory))
        write_genmem_run(Path(directory))
    write_retrieval_run()
    for path in ROOT.glob("*/config.toml"):
        path.write_text(path.read_text().replace(str(INPUTS), "../inputs"))
