"""Creates a run directory from the files of GenMem's PyTorch release."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from jaxmem.artifacts import release_files
from jaxmem.config import Recipe
from jaxmem.distributed.runtime import configure_process
from jaxmem.errors import InputError
from jaxmem.hf.checkpoint_import import import_checkpoint
from jaxmem.memory.bank import Bank
from jaxmem.models.decoder import Decoder
from jaxmem.retrieval.lookup_prompts import (
    DEFAULT_TOOLS,
    TOOL_NAME,
    build_lookup_metadata,
    starts_with_reasoning_or_call,
)
from jaxmem.runs.directory import RunDirectory
from jaxmem.text.datasets import read_experiences
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.utils.atomic_io import atomic_write, validate_output_directory


@dataclass(frozen=True)
class ImportResult:
    """The result of `import_release`.

    Attributes:
        entries: The number of bank entries.
        sources: The number of sources of all entries.
        unmatched: The ids of the given experiences that match no entry. They are not imported.
        needs_prompts: Whether the checkpoint calls `memory_lookup` although `prompts` was not given.
    """

    entries: int
    sources: int
    unmatched: tuple[str, ...]
    needs_prompts: bool = False


def import_release(
    codebook: str | Path,
    bank: str | Path,
    out: str | Path,
    *,
    experiences: str | Path | None = None,
    checkpoint: str | Path | None = None,
    instruction: str = "",
    prompts: str | Path | None = None,
    weight: float | None = None,
) -> ImportResult:
    """Create a run from the files of GenMem's PyTorch release. SIDs are preserved and nothing is embedded.

    Args:
        codebook: A directory with codebook_0.npy, codebook_1.npy and so on: each level's centers as a float matrix.
            Its optional config.json supplies the weight and the embedder. meta.npy is a pickle and is never opened.
        bank: A JSON object from SID to text, or a JSON array of rows. It may be gzipped.
        out: The run directory. It must be new or empty, and is written atomically.
        experiences: JSONL with `sample_id` and `experience_text`, or any table of experiences, to store as the
            entries' sources.
        checkpoint: A Hugging Face directory or hub name, with safetensors and the SID tokens. Search and export
            require it.
        instruction: The checkpoint's system prompt. It overrides the one in `prompts`. With neither, prompts have no
            system turn.
        prompts: The release's configs/prompts.json, with the retriever's system prompt and tool.
        weight: The weight of the cosine term in the codebook distance. Defaults to the value in the codebook's
            config.json, or 0.5.

    Returns:
        The numbers of `entries` and `sources`, the ids of the `unmatched` experiences, and `needs_prompts`.

    Raises:
        InputError: A file is missing or malformed, the files do not match each other, `out` is not empty, or
            `instruction` or `prompts` is given without `checkpoint`.
    """
    configure_process()
    output_directory = RunDirectory(out).path
    validate_output_directory(output_directory, "an import")
    if (instruction or prompts) and checkpoint is None:
        raise InputError("`instruction` and `prompts` require a checkpoint, but `checkpoint` is None")
    system_prompt, tools = release_files.read_retriever_prompts(Path(prompts)) if prompts else ("", [])
    instruction = instruction or system_prompt
    release_codebook = release_files.read_release_codebook(Path(codebook), weight)
    source_experiences = [] if experiences is None else read_experiences(experiences)
    entries = release_files.read_release_entries(Path(bank), release_codebook.space, source_experiences)

    default_recipe = Recipe()
    settings = {
        "codebook": {"levels": release_codebook.space.levels, "weight": release_codebook.weight},
        "search": default_recipe.search.model_dump(),
    }
    if embedder := release_files.read_embedder_settings(Path(codebook)):
        settings["embedder"] = embedder.model_dump(exclude_none=True)
    max_tokens = default_recipe.model.max_query_tokens
    usage: dict[str, Any] = {"instruction": instruction, "max_query_tokens": max_tokens, "whole_vocabulary": True}

    def build_usage(model: Decoder, tokenizer: Tokenizer) -> dict[str, Any]:
        if tools or TOOL_NAME in instruction or starts_with_reasoning_or_call(model, tokenizer, instruction):
            usage["lookup"] = build_lookup_metadata(tools or DEFAULT_TOOLS)
        return usage

    with atomic_write(output_directory.resolve()) as temporary_path:
        temporary_path.mkdir()
        run_directory = RunDirectory(temporary_path)
        if checkpoint is not None:
            import_checkpoint(checkpoint, release_codebook.space, run_directory.hf_directory, build_usage)
        release_codebook.save(run_directory.codebook_path)
        Bank.create(run_directory.bank_path, release_codebook.space, entries).close()
        run_directory.record_import()  # Before config.toml, which the user may edit.
        run_directory.config_path.write_text(tomli_w.dumps(settings))
    source_ids = {source.id for entry in entries for source in entry.sources}
    unmatched = tuple(experience.id for experience in source_experiences if experience.id not in source_ids)
    return ImportResult(len(entries), len(source_ids), unmatched, needs_prompts="lookup" in usage and not tools)
