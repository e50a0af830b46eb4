"""Export of a decoder as a directory that transformers loads."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem.distributed import hosts
from jaxmem.hf.configs import SID_METADATA_FILENAME, SID_METADATA_VERSION, build_export_config
from jaxmem.hf.safetensors_io import MAX_FILE_BYTES, write_tensors
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.lora import merge_lora_weight
from jaxmem.models.param_specs import PROJECTION_NAMES
from jaxmem.ops.quantization import fake_quantize
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.utils.atomic_io import atomic_write, validate_output_directory

_fake_quantize_jit = jax.jit(fake_quantize, static_argnums=(1, 2, 3))


def export_model(
    model: Decoder,
    tokenizer: Tokenizer,
    base_directory: Path,
    output_directory: Path,
    *,
    dtype: str = "float32",
    sid_metadata: Mapping[str, Any] | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write the model atomically, with LoRA adapters merged and quantization applied.

    The configuration is copied from `base_directory`, from which the model was loaded. `sid_metadata` is stored in
    jaxmem.json with the SID space. All hosts must call this function; host 0 writes.
    """
    if hosts.get_process_index():
        for _ in _iter_tensors(model):  # Take part in the collectives that gather each tensor.
            pass
        return
    validate_output_directory(output_directory)
    config = model.config
    files = {
        "config.json": build_export_config(base_directory, config, dtype) | {"eos_token_id": tokenizer.end_of_turn_id},
        "generation_config.json": _build_generation_config(model, tokenizer),
    }
    if config.sid_space:
        files[SID_METADATA_FILENAME] = dict(sid_metadata or {}) | {
            "format": SID_METADATA_VERSION,
            "levels": config.sid_space.levels,
            "fingerprint": config.sid_space.fingerprint,
            "first_token": config.first_sid_token_id,
        }
    with atomic_write(output_directory.resolve()) as temporary_directory:
        temporary_directory.mkdir()
        tensors = ((name, tensor.astype(dtype, copy=False)) for name, tensor in _iter_tensors(model))
        write_tensors(temporary_directory, tensors, max_file_bytes)
        tokenizer.save_pretrained(temporary_directory)
        for name, content in files.items():
            (temporary_directory / name).write_text(json.dumps(content, indent=2) + "\n")
        for path in temporary_directory.glob("*.safetensors"):  # safetensors creates files with mode 0600.
            path.chmod((temporary_directory / "config.json").stat().st_mode)


def merge_embedding_table(config: DecoderConfig, text_rows: Any, sid_rows: Any) -> np.ndarray:
    """Return an embedding table or head in the Hugging Face layout, with the SID rows at their token ids."""
    rows = np.array(hosts.gather_array(text_rows)[: config.vocab_size], np.float32)
    if config.sid_space:
        rows[config.sid_token_slice] = hosts.gather_array(sid_rows)
    return rows


def _iter_tensors(model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the Hugging Face tensors one at a time, so that no device or host holds the whole model."""
    config, params = model.config, model.params
    specs = get_param_specs(config, model.mesh)
    yield specs["embed"].hf_name, merge_embedding_table(config, params["embed"], params.get("sid_embed"))
    for layer in range(config.num_layers):
        for key, spec in specs["layers"].items():
            values = merge_lora_weight(model, key, layer)
            if model.quantizer and model.quantizer.quantize_in_training and key in PROJECTION_NAMES:
                values = _fake_quantize_jit(values, model.quantizer.bits, model.quantizer.group_size, model.dtype)
            host_values = hosts.gather_array(values)
            for expert in np.ndindex(spec.stack_shape[1:]):
                yield spec.hf_name.format(layer, *expert), host_values[expert]
    yield specs["norm"].hf_name, hosts.gather_array(params["norm"])
    if not (config.tie_word_embeddings and config.tie_sid_embeddings):
        yield "lm_head.weight", merge_embedding_table(config, model.text_head, config.sid_space and model.sid_head)


def _build_generation_config(model: Decoder, tokenizer: Tokenizer) -> dict[str, Any]:
    """Omit the base model's sampling settings: a repetition penalty would change the generated SIDs."""
    pad_token_id = tokenizer.hf_tokenizer.pad_token_id
    return {
        "eos_token_id": tokenizer.stop_token_ids,
        "pad_token_id": tokenizer.end_of_turn_id if pad_token_id is None else pad_token_id,
        "suppress_tokens": list(range(tokenizer.vocab_size, model.config.vocab_size)) or None,
    }
