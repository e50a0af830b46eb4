"""Adding experiences to a bank after it was built."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jaxmem.config import Recipe
from jaxmem.config.loading import load_recipe
from jaxmem.distributed.runtime import configure_process
from jaxmem.errors import InputError
from jaxmem.hf.load import load_embedder
from jaxmem.memory.bank import Bank, Entry, Source
from jaxmem.models.text_encoders import Embedder
from jaxmem.retrieval.corpus import get_experience_prompt, read_input_experiences
from jaxmem.runs.directory import RunDirectory, open_run_or_export
from jaxmem.runs.hashing import hash_model
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.collisions import assign_unused_sids
from jaxmem.text.datasets import Experience


def load_run_embedder(run_directory: RunDirectory, recipe: Recipe) -> Embedder:
    """Load the embedder that produced the run's codebook and index, verifying its hash."""
    if recipe.workflow_kind != "retrieval" or run_directory.get_stage_results("bank") is None:
        raise InputError(
            f"{run_directory.run_uri}: experiences can be added only to a bank built by a retrieval run; use `bank put`"
        )
    source = recipe.embedder.source
    if hash_model(source) != run_directory.read_manifest()["bank"]["inputs"]["embedder.source"]:
        raise InputError(
            f"{run_directory.config_path}: embedder.source = {source!r} is no longer the model that built this bank"
        )
    return load_embedder(source, recipe.embedder.dtype, recipe.embedder.max_tokens)


def load_codebook(run_directory: RunDirectory, bank: Bank) -> Codebook:
    codebook = Codebook.load(run_directory.validate_exists(run_directory.codebook_path))
    bank.space.validate_compatible(codebook.space, str(run_directory.codebook_path))
    return codebook


def add_experiences_from_table(run: str | Path, table: str | Path) -> list[Entry]:
    """Add the experiences in `table`, which must use the column names of the run's recipe."""
    configure_process()
    run_directory = open_run_or_export(run)
    recipe = load_recipe(run_directory.validate_exists(run_directory.config_path))
    experiences = read_input_experiences(recipe, table)
    with Bank.open(run_directory.bank_path) as bank:
        return add_experiences(run_directory, bank, recipe, load_run_embedder(run_directory, recipe), experiences)


def add_experiences(
    run_directory: RunDirectory, bank: Bank, recipe: Recipe, embedder: Embedder, experiences: Sequence[Experience]
) -> list[Entry]:
    """Atomically add one entry per distinct text, each at a SID that was never used. Other entries keep theirs."""
    codebook = load_codebook(run_directory, bank)
    existing_ids, sources_by_text = set(bank.get_source_sids()), defaultdict[str, list[Source]](list)
    for experience in experiences:
        if experience.id in existing_ids:
            raise InputError(f"{bank.path} already has the experience {experience.id!r}; use `bank put` to edit it")
        sources_by_text[experience.text].append(Source(experience.id, experience.text, experience.source_tasks))
    vectors = embedder(list(sources_by_text), get_experience_prompt(recipe, embedder))
    with bank.transaction():
        sids = assign_unused_sids(codebook, vectors, bank.get_used_flat_indices()).tolist()
        new_entries = zip(sids, sources_by_text.values(), strict=True)
        return [bank.add(sid, sources, note="added") for sid, sources in new_entries]
