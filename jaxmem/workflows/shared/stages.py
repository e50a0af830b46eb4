"""The stage definitions and lists of recipe keys that several workflows use.

A setting that cannot change a result is in no list, so it may change when a run resumes. Examples are the mesh,
microbatch size, remat policy, checkpoint interval, timeouts, concurrency limits and server URLs.
"""

from collections.abc import Callable

from jaxmem.config import MemexSettings
from jaxmem.runs.context import RunContext
from jaxmem.runs.manifest import StageResults
from jaxmem.runs.workflow import Stage
from jaxmem.workflows.shared.alignment import run_align_stage
from jaxmem.workflows.shared.bank_building import run_embed_stage
from jaxmem.workflows.shared.export import run_export_stage


def list_section_keys(section: str, keys: str) -> tuple[str, ...]:
    """Prefix each of the space-separated `keys` with `section`."""
    return tuple(f"{section}.{key}" for key in keys.split())


def list_policy_keys(role: str) -> tuple[str, ...]:
    return list_section_keys(role, "script source model temperature max_tokens extra_body")


def make_training_stage[ContextT: RunContext](
    name: str, run_fn: Callable[[ContextT], StageResults], *recipe_keys: str
) -> Stage[ContextT]:
    """Define a stage that saves weights and resumes from checkpoints. It also depends on the recipe section `name`."""
    return Stage(
        run_fn,
        (*recipe_keys, name),
        outputs=lambda run_directory: [run_directory.get_weights_directory(name)],
        temporary_outputs=lambda run_directory: [run_directory.get_train_state_directory(name)],
        is_resumable=True,
    )


EPISODE_KEYS = (
    *("seed", "data.train", "task", "model.source"),
    *list_section_keys("suite", "name max_steps corpus passages products hardened horizon blocks noise key_bytes"),
    *(f"memex.{key}" for key in MemexSettings.model_fields if key != "baselines"),
    *list_section_keys("rollout", "max_turns max_tokens max_context thinking append_only"),
)
DEMONSTRATION_KEYS = (*list_policy_keys("teacher"), "teacher.episodes")

EMBED_STAGE = Stage(
    run_embed_stage,
    ("data.experiences", "embedder"),
    outputs=lambda run_directory: [run_directory.embeddings_path],
    is_resumable=True,
)
ALIGN_KEYS = ("data.train", "data.general", "model", "lora", "quantise", "train.top_layers", "train.row_length")
ALIGN_STAGE = make_training_stage("align", run_align_stage, *ALIGN_KEYS)
EXPORT_STAGE = Stage(
    run_export_stage,
    ("export",),
    outputs=lambda run_directory: [run_directory.hf_directory, run_directory.adapter_directory],
    is_final_output=True,
)
