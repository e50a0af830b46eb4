"""`jaxmem sweep`."""

import json
from statistics import fmean
from typing import Annotated

import typer

from jaxmem.errors import InputError

METRIC_COLUMNS = {
    "leaf_occupancy": "Occupancy",
    "reconstruction_error": "Error",
    "icr": "ICR",
    "collisions": "Collisions",
}


def sweep_codebooks(
    run: Annotated[str, typer.Argument(help="A run whose embed stage has finished, as after `jaxmem bank build`.")],
    levels: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="A codebook's level sizes. May be repeated. Defaults to five shapes that suit the bank's size.",
        ),
    ] = None,
    weight: Annotated[
        list[float] | None,
        typer.Option(min=0, max=1, help="The distance's cosine weight. May be repeated. Defaults to 0, 0.5 and 1."),
    ] = None,
    restarts: Annotated[int, typer.Option(min=1, help="The number of k-means restarts per level.")] = 3,
    seed: Annotated[int, typer.Option(min=0, help="The random seed of k-means.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print all metrics, one JSON object per codebook.")] = False,
) -> None:
    """Compare codebooks of several shapes and distances on a run's embeddings. The run is not changed."""
    from jaxmem.artifacts.report.summary import print_tables
    from jaxmem.distributed.runtime import configure_process
    from jaxmem.runs.directory import RunDirectory
    from jaxmem.runs.report_sections import Metrics, MetricsTable
    from jaxmem.sid import sweep
    from jaxmem.workflows.shared.bank_building import open_completed_embeddings

    shapes, weights = list(map(_parse_level_sizes, levels or ())), weight or [0.0, 0.5, 1.0]
    configure_process()
    vectors = open_completed_embeddings(RunDirectory(run))
    shapes = shapes or sweep.get_sweep_shapes(vectors.shape[0])
    results: list[Metrics] = []
    for result in sweep.sweep_codebooks(vectors, shapes, weights, restarts=restarts, seed=seed):
        results.append(result)
        if as_json:
            typer.echo(json.dumps(result))
    if not as_json:
        rows = {f"{row['levels']}, {row['weight']}": [row[key] for key in METRIC_COLUMNS] for row in results}
        for cosine_weight in weights:
            rows[f"mean, {cosine_weight}"] = [
                fmean(result[key] for result in results if result["weight"] == cosine_weight) for key in METRIC_COLUMNS
            ]
        title = f"{vectors.shape[0]:,} vectors"
        print_tables([MetricsTable(title, list(METRIC_COLUMNS.values()), rows, "Levels, weight")])


def _parse_level_sizes(option: str) -> tuple[int, ...]:
    from jaxmem.sid.space import SidSpace

    sizes = option.strip("[]()").replace(",", " ").split()
    if not all(map(str.isdecimal, sizes)):
        raise InputError(f"--levels {option}: expected integers, such as 48,16,8,8")
    return SidSpace(tuple(map(int, sizes))).levels
