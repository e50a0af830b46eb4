"""`jaxmem bank import` and `jaxmem convert`."""

from pathlib import Path
from typing import Annotated

import typer

import jaxmem
from jaxmem.cli.terminal import escape_control_characters
from jaxmem.errors import InputError


def import_bank(
    out: Annotated[
        str,
        typer.Option(metavar="PATH", help="With FILE, a new bank file. For a release, a new or empty run directory."),
    ],
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A JSON Lines file from `jaxmem bank export`.")
    ] = None,
    codebook: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The release's directory with codebook_0.npy, codebook_1.npy and so on."),
    ] = None,
    bank: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The release's bank, optionally gzipped: JSON rows, or text by SID."),
    ] = None,
    experiences: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Experiences to store as the entries' sources: JSONL with sample_id and experience_text, "
            "or any table of experiences.",
        ),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="A Hugging Face directory or hub name, with safetensors and the SID tokens. "
            "Search and export require it.",
        ),
    ] = None,
    instruction: Annotated[
        str,
        typer.Option(help="The checkpoint's system prompt. Defaults to the one in --prompts, or to no system turn."),
    ] = "",
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The release's configs/prompts.json, for the retriever's prompt."),
    ] = None,
    weight: Annotated[
        float | None,
        typer.Option(help="The codebook distance's cosine weight. Defaults to that in its config.json, or 0.5."),
    ] = None,
) -> None:
    """Create a bank from a JSON Lines export, or a run from the files of GenMem's PyTorch release."""
    if file and not (codebook or bank or experiences or checkpoint or instruction or prompts):
        from jaxmem.memory.jsonl import import_bank_jsonl

        bank_path = Path(out, "bank.sqlite") if Path(out).is_dir() else Path(out)
        import_bank_jsonl(file, bank_path)
        typer.echo(f"Imported to {bank_path}")
        return
    if file or not (codebook and bank):
        raise InputError("give either a FILE that `jaxmem bank export` wrote, or --codebook and --bank")
    result = jaxmem.import_release(
        codebook,
        bank,
        out,
        experiences=experiences,
        checkpoint=checkpoint,
        instruction=instruction,
        prompts=prompts,
        weight=weight,
    )
    typer.echo(f"{result.sources:,} sources at {result.entries:,} SIDs in {Path(out) / 'bank.sqlite'}")
    if result.unmatched:
        count, first_id = len(result.unmatched), escape_control_characters(result.unmatched[0])
        typer.echo(f"Experiences that match no entry were not imported: {count:,}, such as {first_id}", err=True)
    if result.needs_prompts:
        typer.echo(
            "The checkpoint calls memory_lookup. To search with the exact prompt of its training, import "
            "it with --prompts and the release's configs/prompts.json",
            err=True,
        )
    if checkpoint is None:
        typer.echo("Without --checkpoint the run has no model to search with or to export", err=True)


def convert_files(
    format: Annotated[
        str, typer.Argument(help="The input format: skillrl (experiences), knowagent or fireact (recorded runs).")
    ],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The input files.")],
    out: Annotated[Path, typer.Option(metavar="OUT.jsonl", help="The output file. It must not exist.")],
) -> None:
    """Convert another project's skills, memories or trajectories to a JSON Lines table."""
    typer.echo(f"{jaxmem.convert(format, files, out):,} rows in {out}")
