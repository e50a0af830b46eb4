"""Exports a run as a Hugging Face directory, which is reloaded and verified before it is moved into place."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import tomli_w

from jaxmem.artifacts.model_card import BankSummary, render_model_card
from jaxmem.artifacts.redaction import build_export_index, redact_codebook
from jaxmem.config import Recipe
from jaxmem.config.loading import load_recipe
from jaxmem.distributed.runtime import configure_process
from jaxmem.errors import InputError
from jaxmem.hf.configs import read_sid_metadata
from jaxmem.hf.export import export_model
from jaxmem.hf.load import load_model
from jaxmem.hf.source import list_config_files, load_tokenizer, read_json
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.memory.changes import hash_contents
from jaxmem.memory.integrity import check_integrity
from jaxmem.models.decoder import Decoder
from jaxmem.retrieval.index import SearchIndex
from jaxmem.retrieval.memory import Memory
from jaxmem.runs.directory import ExportDirectory, RunDirectory
from jaxmem.runs.manifest import StageRecord
from jaxmem.runs.report_sections import ReportSections
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.space import SidSpace
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.types import Message
from jaxmem.utils.atomic_io import atomic_write, validate_output_directory

EXPORTABLE_ROLES = ("retriever", "evolver", "planner", "base")
VERIFICATION_PROMPT = "Which memory helps? <|im_end|> \u00e9\u6570 007"


class _ModelOutput(NamedTuple):
    """A tokenizer's and a model's output for VERIFICATION_PROMPT."""

    token_ids: list[int]
    logits: np.ndarray


def write_export(
    run_directory: RunDirectory,
    output_directory: Path,
    sections: ReportSections,
    dtype: str | None,
    *,
    adapter: bool,
    role: str,
    history: bool,
) -> None:
    """Implement `jaxmem.export_run`, which documents the parameters."""
    configure_process()
    run_directory.validate_exists(run_directory.hf_directory / "config.json")
    run_directory.validate_search_format()
    roles = [name for name in EXPORTABLE_ROLES if run_directory.get_model_directory(name).exists()]
    if role not in roles:
        raise InputError(f"{run_directory.path} has no model for the role {role!r}, only for {', '.join(roles)}")
    validate_output_directory(output_directory)
    output_directory = output_directory.resolve()
    model_directory = run_directory.get_adapter_directory(role) if adapter else run_directory.get_model_directory(role)
    search_paths = run_directory.codebook_path, run_directory.index_path, run_directory.fusion_path
    run_directory.verify_files(model_directory, run_directory.bank_path, *search_paths, run_directory.metrics_path)
    if adapter:
        if not model_directory.exists():
            raise InputError(f"{run_directory.path} has no adapter: it was not trained with lora.rank > 0")
        if dtype not in (None, "float32"):
            raise InputError(f"dtype={dtype!r}: an adapter is always exported in float32")
        with atomic_write(output_directory) as temporary_path:
            shutil.copytree(model_directory, temporary_path)
            ExportDirectory(temporary_path).record_checksums(temporary_path)
        return

    recipe = load_recipe(run_directory.validate_exists(run_directory.config_path))
    with atomic_write(output_directory) as temporary_path, ExitStack() as stack:
        # Every role's model records the fingerprint of the exported codebook.
        codebook = None
        if run_directory.bank_path.exists():
            with Bank.open(run_directory.bank_path) as live_bank:
                bank = stack.enter_context(live_bank.open_snapshot(output_directory))
            check_integrity(bank, run_directory.bank_path)
            codebook = _load_codebook(run_directory, model_directory, bank)
            codebook = codebook if history else redact_codebook(codebook, bank)
        dtype = dtype or read_json(model_directory / "config.json")["dtype"]
        dtype, expected = _write_model(model_directory, temporary_path, dtype, codebook.space if codebook else None)
        export, bank_summary = ExportDirectory(temporary_path), None
        if role == "retriever" and codebook is not None:
            bank_summary = _write_memory(run_directory, recipe, export, bank, codebook, history)
            with Memory(export, dtype) as memory:
                _verify_model(expected, memory.model, memory.tokenizer, temporary_path)
                _verify_search(memory, export)
        else:
            _verify_model(expected, load_model(temporary_path, dtype), load_tokenizer(temporary_path), temporary_path)
        export.record_checksums(temporary_path)  # Before the model card is written, since the user may edit it.
        base_model = recipe.planner.source if role == "planner" and recipe.planner.source else recipe.model.source
        # An imported run has no stages, and its model.source is only the default.
        is_hub_model = run_directory.read_manifest() and not Path(base_model).is_absolute()
        model_card = render_model_card(
            output_directory.name,
            read_json(run_directory.metrics_path, {}),
            sections,
            bank_summary,
            workflow_kind=recipe.workflow_kind,
            role=role,
            base_model=base_model if is_hub_model else "",
            dtype=dtype,
            pool_after=recipe.effective_pool_after,
            usage=read_sid_metadata(temporary_path),
        )
        (temporary_path / "README.md").write_text(model_card, encoding="utf-8")


def _load_codebook(run_directory: RunDirectory, model_directory: Path, bank: Bank) -> Codebook:
    """Load the run's codebook. Raise InputError unless the model and the bank have its fingerprint."""
    codebook = Codebook.load(run_directory.codebook_path)
    bank.space.validate_compatible(codebook.space, "the run's codebook")
    if sid_metadata := read_sid_metadata(model_directory):
        model_space = SidSpace(tuple(sid_metadata["levels"]), sid_metadata["fingerprint"])
        model_space.validate_compatible(bank.space, f"the bank {run_directory.bank_path}")
    return codebook


def _write_model(
    model_directory: Path, output_directory: Path, dtype: str, space: SidSpace | None
) -> tuple[str, _ModelOutput]:
    """Write the model. Return its dtype and its output, so that it can be freed before verification."""
    model, tokenizer = load_model(model_directory, dtype), load_tokenizer(model_directory)
    if space and model.config.sid_space:
        model = replace(model, config=replace(model.config, sid_space=space))
    sid_metadata = read_sid_metadata(model_directory)
    export_model(model, tokenizer, model_directory, output_directory, dtype=model.dtype, sid_metadata=sid_metadata)
    return model.dtype, _compute_model_output(model, tokenizer)


def _write_memory(
    run_directory: RunDirectory, recipe: Recipe, export: ExportDirectory, bank: Bank, codebook: Codebook, history: bool
) -> BankSummary:
    """Write the files that `Memory` needs besides the model. `bank` must be a snapshot."""
    if history:
        bank.snapshot(export.bank_path)
    else:
        current_entries = (
            NewEntry(entry.codes, entry.text, [Source(name, entry.text) for name in entry.sources])
            for entry in bank.entries()
        )
        Bank.create(export.bank_path, codebook.space, current_entries).close()
        if run_directory.index_path.exists():
            build_export_index(run_directory, recipe, bank).save_to_file(export.index_path, codebook.space.fingerprint)
    codebook.save(export.codebook_path)
    # safetensors creates files that only the owner can read.
    export.codebook_path.chmod((export.path / "config.json").stat().st_mode)
    for path in [run_directory.fusion_path, run_directory.index_path] if history else [run_directory.fusion_path]:
        if path.exists():
            shutil.copyfile(path, export.path / path.name)
    _write_settings(run_directory, recipe, export)
    # This record has no inputs, since no stage runs in an export. push_export reads it.
    export.update_manifest("export", cast(StageRecord, {"results": {"history": history}}))
    return BankSummary(len(bank), bank.revision, hash_contents(bank), history, run_directory.index_path.exists())


def _write_settings(run_directory: RunDirectory, recipe: Recipe, export: ExportDirectory) -> None:
    """Write only the search settings, and copy local models. Other keys name the user's files and servers."""
    settings = recipe.model_dump(include={"embedder": True, "search": True, "evaluate": {"beams"}}, exclude_none=True)
    for section, key, name in (("embedder", "source", "embedder"), ("search", "reranker", "reranker")):
        if (model_directory := Path(settings[section][key])).is_absolute():
            (export.path / name).mkdir()
            for path in (*list_config_files(model_directory), *model_directory.glob("model*.safetensors")):
                (target_path := export.path / name / path.relative_to(model_directory)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target_path)
            settings[section][key] = name
    export.config_path.write_text(tomli_w.dumps(settings), encoding="utf-8")

    manifest = run_directory.read_manifest()
    if recipe.workflow_kind == "retrieval" and "bank" in manifest:
        inputs = {"embedder.source": manifest["bank"]["inputs"]["embedder.source"]}
        export.update_manifest("bank", {"inputs": inputs, "results": {}})


def _compute_model_output(model: Decoder, tokenizer: Tokenizer) -> _ModelOutput:
    (token_ids,) = tokenizer.encode_prompts([[Message(role="user", content=VERIFICATION_PROMPT)]])
    if space := model.config.sid_space:
        token_ids += tokenizer.encode_escaped([space.spell([size - 1 for size in space.levels])])[0]
    return _ModelOutput(token_ids, np.asarray(model.logits(np.array([token_ids]))))


def _verify_model(expected: _ModelOutput, model: Decoder, tokenizer: Tokenizer, directory: Path) -> None:
    token_ids, logits = _compute_model_output(model, tokenizer)
    stop_token_ids = read_json(directory / "generation_config.json")["eos_token_id"]
    checks = {
        "its tokenizer returns different token ids": token_ids != expected.token_ids,
        "its model returns different logits": not np.array_equal(logits, expected.logits),
        "its logits contain NaN": np.isnan(logits).any(),
        "its eos_token_id lacks the end-of-turn token": tokenizer.end_of_turn_id not in stop_token_ids,
    }
    if errors := [error for error, has_failed in checks.items() if has_failed]:
        raise RuntimeError(f"the export failed verification and was discarded: {' and '.join(errors)}")


def _verify_search(memory: Memory, export: ExportDirectory) -> None:
    check_integrity(memory.bank)
    memory.bank.space.validate_compatible(Codebook.load(export.codebook_path).space, "the export's codebook")
    if memory.is_indexed:
        SearchIndex.load_from_file(export.index_path, memory.bank)
    for entry in islice(memory.bank.entries(), 1):
        if not memory.search([entry.text], mode="generated")[0]:
            raise RuntimeError("the export failed verification and was discarded: a search returns no hits")
