"""Conversion of a checkpoint that already has SID tokens to a jaxmem export.

jaxmem requires the SID tokens to be last, ordered by level. If a checkpoint orders them differently, its added tokens
are renumbered and the rows of its embedding and head are permuted, so that every token keeps its logit.
"""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem.distributed.sharding import make_mesh
from jaxmem.errors import InputError
from jaxmem.hf.export import export_model
from jaxmem.hf.load import load_model, validate_decoder_checkpoint
from jaxmem.hf.safetensors_io import SafetensorsReader
from jaxmem.hf.source import load_tokenizer, read_json, resolve_model_directory
from jaxmem.models.decoder import Decoder
from jaxmem.models.sid_tokens import make_sid_config
from jaxmem.sid.space import SidSpace
from jaxmem.tokenization.tokenizer import Tokenizer

_SID_TOKEN = re.compile(r"<SID_L\d+_\d+>")


def import_checkpoint(
    source: str | Path,
    space: SidSpace,
    output_directory: Path,
    build_sid_metadata: Callable[[Decoder, Tokenizer], Mapping[str, Any]],
) -> None:
    """Write the export atomically, in the checkpoint's precision. The checkpoint is validated before loading.

    `build_sid_metadata` receives the checkpoint's model and tokenizer, and returns the content of jaxmem.json.
    """
    # There is at most one forward pass, so the weights need no accelerator.
    mesh = make_mesh(devices=jax.local_devices(backend="cpu")[:1])
    tokenizer = load_tokenizer(source)
    order = _compute_token_order(tokenizer, space, source)
    config, directory = validate_decoder_checkpoint(source, mesh), resolve_model_directory(source)
    if config.sid_space:
        raise InputError(f"{source} is a jaxmem export already, with a codebook and a bank of its own")
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"{source}: there are {tokenizer.vocab_size:,} tokens, but only {config.vocab_size:,} model rows"
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        base_directory = Path(temporary_directory)
        _renumber_config_files(directory, tokenizer, {old: new for new, old in enumerate(order)}, base_directory)
        model = load_model(directory, SafetensorsReader(directory).lossless_dtype, mesh)
        sid_metadata = build_sid_metadata(model, tokenizer)
        model = _renumber_rows(model, order, space)
        tokenizer = load_tokenizer(base_directory)
        export_model(model, tokenizer, base_directory, output_directory, dtype=model.dtype, sid_metadata=sid_metadata)


def _compute_token_order(tokenizer: Tokenizer, space: SidSpace, source: str | Path) -> list[int]:
    """Return the checkpoint's token ids in the new order: text tokens first, then SID tokens by level and code."""
    sid_token_ids = {text: token for token, text in tokenizer.control_tokens.items() if _SID_TOKEN.fullmatch(text)}
    levels = list(space.levels)
    if missing := [token_string for token_string in space.token_strings if token_string not in sid_token_ids]:
        raise InputError(f"{source}: the tokenizer has no added token {missing[0]}, which levels {levels} need")
    if extra := sorted(sid_token_ids.keys() - set(space.token_strings)):
        raise InputError(f"{source}: the token {extra[0]} is outside the codebook's levels {levels}")
    sid_order = [sid_token_ids[token_string] for token_string in space.token_strings]
    order = sorted(set(range(tokenizer.vocab_size)) - set(sid_order)) + sid_order
    base_vocab_size = tokenizer.hf_tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False)
    if order[:base_vocab_size] != list(range(base_vocab_size)):
        raise InputError(f"{source}: the SID tokens are inside the ordinary vocabulary, not added after it")
    return order


def _renumber_config_files(
    directory: Path, tokenizer: Tokenizer, new_ids: dict[int, int], output_directory: Path
) -> None:
    """Write the tokenizer and the config files with their token ids renumbered."""

    def renumber_ids(ids: Any) -> Any:
        return list(map(renumber_ids, ids)) if isinstance(ids, list) else new_ids.get(ids, ids)

    for name in ("config.json", "generation_config.json"):
        if not (directory / name).exists():
            continue
        config = read_json(directory / name)
        config |= {key: renumber_ids(ids) for key, ids in config.items() if key.endswith("_token_id")}
        (output_directory / name).write_text(json.dumps(config))

    tokenizer.save_pretrained(output_directory)
    tokenizer_spec = read_json(output_directory / "tokenizer.json")
    config = read_json(output_directory / "tokenizer_config.json")
    added = [token | {"id": new_ids[token["id"]]} for token in tokenizer_spec["added_tokens"]]
    tokenizer_spec["added_tokens"] = sorted(added, key=lambda token: token["id"])
    config.pop("added_tokens_decoder", None)  # It duplicates the old token ids.
    (output_directory / "tokenizer.json").write_text(json.dumps(tokenizer_spec))
    (output_directory / "tokenizer_config.json").write_text(json.dumps(config))


def _renumber_rows(model: Decoder, order: list[int], space: SidSpace) -> Decoder:
    first_sid_token_id, params = len(order) - sum(space.levels), dict(model.params)
    for name in {"embed", "head"} & params.keys():
        rows = np.array(params[name])
        rows[: len(order)] = rows[order]
        params |= {name: rows, f"sid_{name}": rows[first_sid_token_id : len(order)]}
    return replace(model, params=params, config=make_sid_config(model.config, space, first_sid_token_id, untie=False))
