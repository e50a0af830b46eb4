"""The check, before the first stage, that this host's disk can hold the exported models."""

import shutil
from collections.abc import Collection

from jaxmem.distributed import hosts
from jaxmem.errors import InputError
from jaxmem.runs.context import RunContext
from jaxmem.runs.sync import is_bucket_uri
from jaxmem.workflows.shared.weights import count_params, read_model_config


def validate_export_space(
    context: RunContext, pending_stages: Collection[str], model_count: int = 1, *, evaluates_export: bool = True
) -> None:
    """Raise InputError unless there is space for the `model_count` models that host 0 exports.

    Only files that are certain to be written count, so a run that would fit is never rejected.
    `evaluates_export` says whether the evaluate stage loads the export, which every host must then have.
    """
    recipe, run_directory = context.recipe, context.run_directory
    if (
        "export" not in pending_stages
        or recipe.scratch.layers
        or run_directory.list_files([run_directory.hf_directory])
    ):
        return
    is_remote = is_bucket_uri(run_directory.run_uri)
    if hosts.get_process_index():  # Other hosts store an export only if they download it.
        model_count = int(is_remote and evaluates_export and "evaluate" in pending_stages)
    bytes_per_param = 2 if recipe.export.dtype == "bfloat16" else 4
    required_bytes = model_count * count_params(read_model_config(context), context.device_mesh) * bytes_per_param
    free_bytes = shutil.disk_usage(run_directory.path).free
    if required_bytes > free_bytes:
        remedy = "set XDG_CACHE_HOME to a larger disk" if is_remote else "choose another --out"
        raise InputError(
            f"{run_directory.path}: the export needs {required_bytes / 1e9:,.1f} GB, "
            f"but only {free_bytes / 1e9:,.1f} GB is free; {remedy}"
        )
