"""`jaxmem search`."""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

import jaxmem
from jaxmem.cli.terminal import escape_control_characters
from jaxmem.errors import InputError


def search_memory(
    run: Annotated[str, typer.Argument(help="The directory of a finished run or of an export.")],
    query: Annotated[str | None, typer.Argument(help="The query. Omit it with --queries.")] = None,
    queries: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of queries, or a .txt file with one query per line.")
    ] = None,
    column: Annotated[str, typer.Option(help="The query column of the --queries table.")] = "query",
    top: Annotated[int, typer.Option(help="The maximum number of hits per query.")] = 5,
    beams: Annotated[int, typer.Option(help="The beam width of the SID beam search.")] = 50,
    mode: Annotated[
        Literal["default", "generated"],
        typer.Option(help="generated: the model's beam search alone. default: fused with search by content."),
    ] = "default",
    min_probability: Annotated[
        float, typer.Option(help="Omit hits whose probability of being the correct entry is below this.")
    ] = 0.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per query.")] = False,
) -> None:
    """Search the bank for a query, or for each query in a file."""
    from jaxmem.distributed.runtime import configure_process
    from jaxmem.retrieval.memory import QUERY_BATCH_SIZE
    from jaxmem.text.datasets import read_query_texts

    if query is not None and queries is None:
        texts = [query]
    elif query is None and queries is not None:
        texts = read_query_texts(queries, column)
    else:
        raise InputError("give either a QUERY or --queries FILE")

    configure_process()
    with jaxmem.Memory.open(run) as memory:
        memory.validate_search_arguments(texts, top, beams, mode, min_probability)
        if mode == "generated" and (truncated_count := memory.count_truncated(texts)):
            warning = f"{truncated_count} of {len(texts)} queries are truncated to model.max_query_tokens tokens"
            typer.echo(warning, err=True)
        for start in range(0, len(texts), QUERY_BATCH_SIZE):
            batch = texts[start : start + QUERY_BATCH_SIZE]
            batch_hits = memory.search(batch, top, beams, mode, min_probability=min_probability)
            for text, hits in zip(batch, batch_hits, strict=True):
                record = {"query": text, "hits": [asdict(hit) for hit in hits]}
                typer.echo(json.dumps(record) if as_json else escape_control_characters(_format_hits(text, hits)))


def _format_hits(query: str, hits: list["jaxmem.Hit"]) -> str:
    lines = [query] if hits else [query, "  Nothing relevant."]
    for rank, hit in enumerate(hits, 1):
        lines.append(f"{rank:>3}. {hit.score:7.2f}  {hit.sid}  {', '.join(hit.sources)}")
        lines.append(textwrap.indent(hit.text, " " * 5))
    return "\n".join(lines) + "\n"
