"""`jaxmem bank export`, `backup` and `check`. Each is safe while the bank is being served."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxmem.cli.bank import BankPathArgument, open_bank
from jaxmem.memory.integrity import check_integrity


def export_bank(
    path: BankPathArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A new .jsonl file or, for skills, a new directory.")],
    format: Annotated[
        Literal["jsonl", "skills"],
        typer.Option(help="jsonl: the whole bank, for `jaxmem bank import`. skills: one SKILL.md directory per entry."),
    ] = "jsonl",
) -> None:
    """Export the bank as JSON Lines, or as skills for other agent frameworks."""
    from jaxmem.memory.jsonl import export_bank_jsonl
    from jaxmem.memory.skills import write_skills

    with open_bank(path) as bank:
        if format == "skills":
            typer.echo(f"{write_skills(bank, out):,} skills in {out}")
        else:
            export_bank_jsonl(bank, out)
            typer.echo(f"Exported to {out}")


def back_up_bank(
    path: BankPathArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The backup file. It must not exist.")],
) -> None:
    """Write a consistent snapshot of the bank, and check its integrity."""
    with open_bank(path) as bank:
        bank.snapshot(out)
    with open_bank(out) as backup:
        check_integrity(backup, bank.path)
        typer.echo(f"{len(backup):,} entries at revision {backup.revision:,} in {out}")


def check_bank(path: BankPathArgument) -> None:
    """Read the whole bank and check its integrity."""
    with open_bank(path) as bank:
        check_integrity(bank)
        typer.echo(f"{bank.path} is intact: {len(bank):,} entries, {bank.revision:,} writes since the build")
