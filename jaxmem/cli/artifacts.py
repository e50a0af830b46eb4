"""`jaxmem export` and `jaxmem report`."""

from pathlib import Path
from typing import Annotated

import typer

import jaxmem
from jaxmem.errors import InputError


def export_run(
    run: Annotated[str, typer.Argument(help="The directory of a finished run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory. It must be new or empty.")],
    dtype: Annotated[str | None, typer.Option(help="float32 or bfloat16. Defaults to the run's dtype.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Export the unmerged LoRA adapter, for PEFT.")] = False,
    role: Annotated[
        str, typer.Option(help="The GenMem model to export: retriever, evolver, planner, or base (without adapters).")
    ] = "retriever",
    history: Annotated[bool, typer.Option("--history", help="Include earlier texts and recorded episodes.")] = False,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload the export to this Hugging Face repository.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Allow --push to a public repository, and create a new one as public.")
    ] = False,
) -> None:
    """Export a run's model, bank and model card as a Hugging Face directory, and verify it."""
    from jaxmem.artifacts.hub import validate_push_target

    if public and not push:
        raise InputError("--public needs --push OWNER/NAME")
    if push:
        validate_push_target(push, public)
    jaxmem.export_run(run, out, dtype, adapter=adapter, role=role, history=history)
    typer.echo(f"Exported to {out}")
    if push:
        typer.echo(f"Pushed to {jaxmem.push_export(out, push, public=public)}")


def report_run(
    run: Annotated[str, typer.Argument(help="The directory of a run, finished or not.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The output .html file. Defaults to the run's report.html.")
    ] = None,
    history: Annotated[
        bool,
        typer.Option("--history", help="Include replaced and deleted texts, and the episodes that may quote them."),
    ] = False,
) -> None:
    """Write a run's HTML report, with the current content of its bank."""
    typer.echo(f"Report: {jaxmem.report_run(run, out, history=history)}")
