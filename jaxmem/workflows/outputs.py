"""The export and the HTML report of a stored run, with the report sections of its workflow."""

from importlib import import_module
from pathlib import Path

from jaxmem.artifacts.report.run_report import write_report
from jaxmem.config.loading import load_recipe
from jaxmem.errors import InputError
from jaxmem.hf.source import read_json
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.report_sections import ReportSections


def export_run(
    run: str | Path,
    out: str | Path,
    dtype: str | None = None,
    *,
    adapter: bool = False,
    role: str = "retriever",
    history: bool = False,
) -> None:
    """Export a run's model, bank and model card as a Hugging Face directory.

    `out` appears only after the export has been reloaded and has reproduced the run's tokens and logits.

    Args:
        run: The directory of a run that has finished its `export` stage, or of an import with a checkpoint.
        out: The output directory. It must be new or empty.
        dtype: "float32" or "bfloat16". Defaults to the dtype of the run's exported model.
        adapter: Export the LoRA adapter in PEFT's format, in float32, instead of the merged model.
        role: The model of a GenMem run to export: "retriever", "evolver", "planner", or "base" for the model under
            their adapters. Only the retriever's export contains the bank.
        history: Include the bank's earlier texts and recorded episodes. By default the export has the current
            texts only, and no data derived from replaced or deleted texts in its codebook and index.

    Raises:
        InputError: The run is unfinished or corrupt, it has no such role or adapter, or `out` is not empty.
        RuntimeError: The reloaded export failed verification. Nothing is written to `out`.
    """
    from jaxmem.artifacts.export import write_export  # Deferred so that report_run does not import the models.

    run_directory = RunDirectory(run)
    sections = _load_report_sections(run_directory)
    write_export(run_directory, Path(out), sections, dtype, adapter=adapter, role=role, history=history)


def report_run(run: str | Path, out: str | Path | None = None, *, history: bool = False) -> Path:
    """Write a run's HTML report, with the current content of its bank.

    Args:
        run: The directory of a run, finished or not.
        out: The output file, ending in .html. Defaults to the run's report.html.
        history: Include replaced and deleted texts, and the episodes that may quote them.

    Returns:
        The path of the report.

    Raises:
        InputError: `run` is not a run directory, one of its files is corrupt, or `out` has another extension.
    """
    directory = RunDirectory(run)
    if not (directory.config_path.exists() or directory.bank_path.exists()):
        raise InputError(f"{run} is not a run: it has no {directory.config_path.name}")
    if out and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"out={str(out)!r}: the file name of a report must end in .html")
    log_paths = directory.logger.paths
    directory.verify_files(directory.metrics_path, directory.bank_path, directory.evolution_directory, *log_paths)
    metrics, sections = read_json(directory.metrics_path, {}), _load_report_sections(directory)
    return write_report(directory, metrics, sections, Path(out) if out else None, history=history)


def _load_report_sections(run_directory: RunDirectory) -> ReportSections:
    """Return the `report_sections` of the run's workflow. The registry is not used: it imports all stages."""
    run_directory.verify_files(run_directory.config_path)
    if not run_directory.config_path.exists():
        return ReportSections()
    recipe = load_recipe(run_directory.config_path, allow_missing_teacher=True)
    return import_module(f"jaxmem.workflows.{recipe.workflow_kind}.report").REPORT_SECTIONS
