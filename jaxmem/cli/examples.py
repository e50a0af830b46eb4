"""The usage examples at the end of each command's help."""

import typer

EXAMPLE_SID = "'<SID_L1_5><SID_L2_3>'"
COMMAND_EXAMPLES = {
    "run": (
        "quickstart --out runs/quickstart",
        "retrieval --check --set data.experiences=notes.csv",
        "retrieval --out runs/mine --set data.experiences=notes.csv",
    ),
    "plan": ("genmem-qwen2.5-7b --hardware v5p-128",),
    "doctor": ("genmem-qwen2.5-7b --hardware a100-8",),
    "extras": ("-- run runbooks --out gs://BUCKET/runbooks",),
    "search": ('runs/mine "the replica is behind"', "runs/mine --queries queries.csv --json"),
    "serve": ("runs/mine --port 8000", "runs/mine --mcp"),
    "export": ("runs/mine --out my-memory", "runs/mine --out my-memory --push my-team/my-memory"),
    "report": ("runs/mine",),
    "evolve": ("runs/runbooks --stream tasks.jsonl",),
    "eval": ("runs/runbooks --ablations tfidf,dense",),
    "sweep": ("runs/mine",),
    "horizons": ("runs/vault --out sweep --steps 48,100,200",),
    "convert": ("skillrl skills.json --out experiences.jsonl",),
    "bank list": ("runs/mine --limit 10",),
    "bank get": (f"runs/mine {EXAMPLE_SID}",),
    "bank put": (f'runs/mine {EXAMPLE_SID} "Drain it first." --expected-version 1',),
    "bank history": (f"runs/mine {EXAMPLE_SID}",),
    "bank revert": (f"runs/mine {EXAMPLE_SID} 1",),
    "bank episode": ("runs/runbooks 12",),
    "bank stats": ("runs/runbooks --json",),
    "bank build": ("notes.csv --out runs/mine",),
    "bank add": ("runs/mine more.csv",),
    "bank import": ("bank.jsonl --out bank.sqlite", "--codebook codebook --bank bank.json --out runs/imported"),
    "bank export": ("runs/mine --out bank.jsonl", "runs/mine --format skills --out skills"),
    "bank backup": ("runs/mine --out monday.sqlite",),
    "bank check": ("runs/mine",),
}


def add_examples(app: typer.Typer, prefix: str = "") -> None:
    for command in app.registered_commands:
        name = f"{prefix}{command.name}"
        examples = [f"jaxmem {name} {arguments}" for arguments in COMMAND_EXAMPLES[name]]
        command.epilog = "\n\n".join(["Examples:", *examples])
    for subgroup in app.registered_groups:
        assert subgroup.typer_instance is not None
        add_examples(subgroup.typer_instance, f"{subgroup.name} ")
