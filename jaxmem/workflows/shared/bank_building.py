"""The stages that embed experiences, fit a codebook and create the bank."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import tensorstore as ts
from jaxtyping import Int

from jaxmem.distributed.preemption import raise_if_preempted
from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.retrieval.corpus import get_experience_prompt
from jaxmem.runs.directory import RunDirectory
from jaxmem.sid.codebook import Codebook, fit_codebook
from jaxmem.sid.collisions import place
from jaxmem.sid.diagnostics import diagnose
from jaxmem.sid.sizing import has_unique_first_codes, make_per_entry_centroids
from jaxmem.sid.space import Sid
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.shared.context import BankContext

EMBEDDING_CHUNK_ROWS = 1024

# Merges each group of texts into one text, or returns None for a group that it could not merge.
MergeFn = Callable[[Sequence[Sequence[str]]], list[str | None]]


class EmbedResults(TypedDict):
    width: int  # The embedding size.
    cut: int  # The number of truncated texts.


class BankResults(TypedDict):
    entries: int
    codebook: Mapping[str, object]  # The result of `diagnose`.


def open_embeddings(path: Path, **options: Any) -> ts.TensorStore:
    return ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}, **options).result()


def open_completed_embeddings(run_directory: RunDirectory) -> ts.TensorStore:
    if run_directory.get_stage_results("embed") is None or not run_directory.has_stage_outputs("embed"):
        raise InputError(f"{run_directory.run_uri} has no embeddings; create them with `jaxmem bank build`")
    return open_embeddings(run_directory.embeddings_path, read=True)


def run_embed_stage(context: BankContext) -> EmbedResults:
    """Embed the experiences. Each chunk is written atomically, so a resumed stage skips the nonzero chunks."""
    embedder, run_directory = context.text_embedder, context.run_directory
    texts = [experience.text for experience in context.bank_corpus.experiences]
    prompt, hidden_size = get_experience_prompt(context.recipe, embedder), embedder.model.config.hidden_size
    shape, layout = [len(texts), hidden_size], ts.ChunkLayout(chunk_shape=[EMBEDDING_CHUNK_ROWS, hidden_size])
    path = run_directory.embeddings_path
    store = open_embeddings(path, open=True, create=True, dtype=ts.float32, shape=shape, chunk_layout=layout)
    truncated_count = 0
    with track_progress("embed", len(texts)) as update_progress:
        for start in range(0, len(texts), EMBEDDING_CHUNK_ROWS):
            raise_if_preempted()
            chunk = texts[start : start + EMBEDDING_CHUNK_ROWS]
            rows = store[start : start + len(chunk)]
            if not rows.read().result().any():
                rows.write(embedder(chunk, prompt)).result()
                run_directory.record_checksums(path)
            truncated_count += embedder.count_truncated(chunk, prompt)
            update_progress(start + len(chunk))
    return {"width": hidden_size, "cut": truncated_count}


def run_bank_stage(
    context: BankContext,
    representative_indices: Int[np.ndarray, " experience"] | None = None,
    merge_fn: MergeFn | None = None,
) -> BankResults:
    """Fit the codebook, assign SIDs and create the bank.

    Experience `i` gets the SID of experience `representative_indices[i]`. Different texts with one SID are merged
    by `merge_fn`, or else concatenated.
    """
    experiences, mesh = context.bank_corpus.experiences, context.device_mesh
    embeddings = open_embeddings(context.run_directory.embeddings_path, read=True)
    codebook = _create_codebook(context, embeddings)
    if representative_indices is None:
        representative_indices = np.arange(len(experiences))
    representative_texts = [experiences[index].text for index in representative_indices]
    sid_codes = place(codebook, embeddings, representative_texts, context.recipe.codebook.collisions, mesh=mesh)
    sid_codes = sid_codes[representative_indices]

    sources_by_sid = defaultdict[Sid, list[Source]](list)
    for experience, codes in zip(experiences, sid_codes.tolist(), strict=True):
        sources_by_sid[tuple(codes)].append(Source(experience.id, experience.text, experience.source_tasks))
    texts_by_sid = {sid: list(dict.fromkeys(s.text for s in sources)) for sid, sources in sources_by_sid.items()}
    collisions = {sid: texts for sid, texts in texts_by_sid.items() if len(texts) > 1}
    merged_texts = dict(zip(collisions, merge_fn(list(collisions.values())), strict=True)) if merge_fn else {}
    entries = (
        NewEntry(sid, merged_texts.get(sid) or "\n\n".join(texts_by_sid[sid]), sources)
        for sid, sources in sources_by_sid.items()
    )
    codebook.save(context.run_directory.codebook_path)
    Bank.create(context.built_bank_path, codebook.space, entries).close()
    return {"entries": len(sources_by_sid), "codebook": diagnose(codebook, embeddings, sid_codes, mesh=mesh)}


def _create_codebook(context: BankContext, embeddings: ts.TensorStore) -> Codebook:
    recipe, corpus, level_sizes = context.recipe, context.bank_corpus, context.level_sizes
    config, mesh = recipe.codebook, context.device_mesh
    if not config.levels and has_unique_first_codes(corpus.unique_text_count, bool(recipe.effective_pool_after)):
        row_by_text = {experience.text: row for row, experience in enumerate(corpus.experiences)}
        unique_embeddings = embeddings[list(row_by_text.values())].read().result()
        return Codebook(make_per_entry_centroids(unique_embeddings, level_sizes), config.weight)
    options: dict[str, Any] = config.model_dump(exclude={"collisions", "levels"}) | {"seed": recipe.seed}
    with track_progress("codebook", len(level_sizes) * config.restarts * config.iterations) as update_progress:
        return fit_codebook(
            embeddings, level_sizes, mesh=mesh, on_progress=lambda count, _: update_progress(count), **options
        )
