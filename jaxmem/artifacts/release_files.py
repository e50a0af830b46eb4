"""Readers for the codebook, bank and prompt files of GenMem's PyTorch release."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmem.config.sections import EmbedderConfig
from jaxmem.errors import InputError
from jaxmem.memory.bank import NewEntry, Source
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.space import Sid, SidSpace
from jaxmem.text.datasets import Experience, normalize_identity
from jaxmem.text.file_readers import read_json_document
from jaxmem.text.json_fields import JsonObject, wrap_json_objects

_LEVEL_FILE_PATTERN = re.compile(r"codebook_\d+\.npy")
DEFAULT_WEIGHT = 0.5  # The release's weight of the cosine term in the codebook distance.


def read_release_codebook(directory: Path, weight: float | None) -> Codebook:
    """Read codebook_N.npy and config.json, never the pickle meta.npy. `weight` overrides config.json."""
    level_count = sum(bool(_LEVEL_FILE_PATTERN.fullmatch(path.name)) for path in directory.glob("*.npy"))
    centers = tuple(_read_centers(directory / f"codebook_{level}.npy") for level in range(max(level_count, 1)))
    config = _read_codebook_config(directory)
    for key, actual in (("codebook_sizes", list(map(len, centers))), ("embedding_dim", centers[0].shape[1])):
        if (expected := config.values.get(key, actual)) != actual:
            raise InputError(f"{config.location}: {key} = {expected!r}, but the codebook_N.npy files have {actual}")
    weight = _get_weight(config) if weight is None else weight
    try:
        codebook = Codebook(centers, weight)
        SidSpace(tuple(map(len, centers)))
    except InputError as error:
        raise InputError(f"{directory}: {error}") from None
    return codebook


def read_embedder_settings(codebook_directory: Path) -> EmbedderConfig | None:
    """Return the embedder that the codebook was fitted with, if its config.json names one."""
    config = _read_codebook_config(codebook_directory).get_object("embedding")
    if not (source := config.get_optional_text("model")):
        return None
    max_tokens = config.values.get("max_length", EmbedderConfig().max_tokens)
    try:
        return EmbedderConfig(source=source, instruction=config.get_typed("instruction", str), max_tokens=max_tokens)
    except ValueError as error:
        raise InputError(f"{config.location}: max_length = {max_tokens!r} is not a valid token count") from error


def read_retriever_prompts(path: Path) -> tuple[str, list[Any]]:
    """Return the retriever's system prompt and tool schemas from the release's prompts.json."""
    prompts = JsonObject(read_json_document(path), str(path))
    if not (tools := prompts.get_object_list("MEMORY_LOOKUP_TOOLS")):
        raise InputError(f"{path}: 'MEMORY_LOOKUP_TOOLS' is missing or empty")
    return prompts.get_required_text("MEMR_SYSTEM_PROMPT"), [tool.values for tool in tools]


def _read_codebook_config(directory: Path) -> JsonObject:
    path = directory / "config.json"
    return JsonObject(read_json_document(path) if path.exists() else {}, str(path))


def _get_weight(config: JsonObject) -> float:
    key = "spherical_weight_per_level"
    weights = config.get_typed(key, list) or [DEFAULT_WEIGHT]
    if not all(isinstance(weight, int | float) and weight == weights[0] for weight in weights):
        raise InputError(f"{config.location}: {key} = {weights!r} is not supported, only one weight for all levels")
    return weights[0]


def _read_centers(path: Path) -> np.ndarray:
    try:
        # open_memmap rejects pickled objects, and a header that declares more data than the file contains.
        centers = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a complete .npy array of numbers; pickles are never read") from error
    if centers.ndim != 2 or centers.dtype.kind != "f":
        raise InputError(f"{path} must be a matrix of floats, not {centers.dtype} {list(centers.shape)}")
    return centers


class _BankRow(NamedTuple):
    location: str  # For error messages.
    sid: Sid
    text: str  # The text of the bank entry.
    source_text: str  # The text of the experience that the row was made from.
    id: str = ""


def read_release_entries(path: Path, space: SidSpace, experiences: Sequence[Experience] = ()) -> list[NewEntry]:
    """Return one entry per SID, with all rows at that SID as its sources.

    A row is matched to the experience with its id or, if it has no id, to the experiences with its text.
    """
    document = read_json_document(path)
    read_rows = _read_array_rows if isinstance(document, list) else _read_object_rows
    if not (rows := list(read_rows(document, path, space))):
        raise InputError(f"{path} has no entries")
    text_by_id = {experience.id: experience.text for experience in experiences}
    row_ids = {row.id for row in rows}
    sources_by_text: defaultdict[str, list[Source]] = defaultdict(list)
    for experience in experiences:
        if experience.id not in row_ids:
            sources_by_text[normalize_identity(experience.text)].append(Source(experience.id, experience.text))

    texts: defaultdict[Sid, dict[str, None]] = defaultdict(dict)
    sources: defaultdict[Sid, list[Source]] = defaultdict(list)
    location_by_id: dict[str, str] = {}
    for row_number, row in enumerate(rows, 1):
        if row.id:
            row_sources = [Source(row.id, text_by_id.get(row.id, row.source_text))]
        else:
            fallback_sources = [Source(f"row-{row_number}", row.source_text)]
            row_sources = sources_by_text.pop(normalize_identity(row.source_text), fallback_sources)
        for source in row_sources:
            if (first_location := location_by_id.setdefault(source.id, row.location)) != row.location:
                raise InputError(f"{row.location}: duplicate id {source.id!r}, first used at {first_location}")
        texts[row.sid][row.text] = None
        sources[row.sid] += row_sources
    return [NewEntry(sid, "\n\n".join(texts[sid]), sources[sid]) for sid in texts]


def _read_object_rows(document: object, path: Path, space: SidSpace) -> Iterator[_BankRow]:
    bank = JsonObject(document, str(path))
    for sid_value in bank.values:
        sid = _parse_sid(space, sid_value, bank.location)
        if text := bank.get_optional_text(sid_value):  # Empty text marks a deleted entry.
            yield _BankRow(f"{path}, key {sid_value!r}", sid, text, text)


def _read_array_rows(document: list[object], path: Path, space: SidSpace) -> Iterator[_BankRow]:
    for row in wrap_json_objects(document, str(path)):
        sid = _read_sid(row, space)
        summary, original = row.get_optional_text("experience_summary"), row.get_optional_text("experience_text")
        if not (summary or original):
            raise InputError(f"{row.location}: there is no 'experience_summary' and no 'experience_text'")
        raw_id = row.values.get("sample_id")
        sample_id = str(raw_id) if isinstance(raw_id, int) else row.get_optional_text("sample_id")
        yield _BankRow(row.location, sid, summary or original, original or summary, sample_id)


def _read_sid(row: JsonObject, space: SidSpace) -> Sid:
    """Parse a row's `sid` from `codes`, `tokens`, or the per-level keys `s1`, `s2`, ... All present must agree."""
    fields = row.get_object("sid")
    # Older banks omit the last level's key.
    level_codes: list[int] = []
    while (code := fields.values.get(f"s{len(level_codes) + 1}")) is not None:
        level_codes.append(code)
    tokens = fields.values.get("tokens")
    token_string = "".join(map(str, tokens)) if isinstance(tokens, list) else fields.get_typed("tokens", str)
    sid_values = [fields.get_typed("codes", list), token_string]
    sids = [_parse_sid(space, sid_value, row.location) for sid_value in sid_values if sid_value]
    if not (sids or level_codes):
        raise InputError(f"{row.location}: 'sid.codes' is missing, and so are 'sid.tokens' and 'sid.s1'")
    sid = sids[0] if sids else _parse_sid(space, level_codes, row.location)
    if any(other != sid for other in sids) or list(sid[: len(level_codes)]) != level_codes:
        raise InputError(f"{row.location}: the keys of 'sid' specify different SIDs: {fields.values!r}")
    return sid


def _parse_sid(space: SidSpace, sid: str | list[int], location: str) -> Sid:
    try:
        return space.parse_sid(sid)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
