"""Export of a decoder's LoRA adapters and SID embeddings as a directory that PEFT loads onto the base model."""

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from jaxmem.distributed import hosts
from jaxmem.hf.configs import ADAPTER_CONFIG_FILENAME
from jaxmem.hf.export import merge_embedding_table
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.utils.atomic_io import atomic_write, validate_output_directory


def export_adapter(model: Decoder, tokenizer: Tokenizer, base_name: str, output_directory: Path) -> None:
    """Write the adapter atomically. `base_name` is the base model's hub name or directory.

    All hosts must call this function; host 0 writes.
    """
    config, lora_spec = model.config, model.config.lora
    assert lora_spec is not None
    specs = get_param_specs(config, model.mesh)
    adapter_config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora_spec.rank,
        "lora_alpha": lora_spec.alpha,
        "target_modules": [specs["layers"][target].hf_name.split(".")[-2] for target in lora_spec.targets],
        "inference_mode": True,
    }
    tensors = {
        spec.hf_name.format(layer): matrix
        for key, spec in specs["lora"].items()
        for layer, matrix in enumerate(hosts.gather_array(model.params["lora"][key]))
    }
    if config.sid_space:
        modules = {"model.embed_tokens": ("embed", model.params["sid_embed"])}
        if not config.tie_sid_embeddings:
            modules["lm_head"] = ("embed" if config.tie_word_embeddings else "head", model.sid_head)
        names = [module.rpartition(".")[2] for module in modules]
        if (config.tie_word_embeddings or config.overrides_tying) == config.tie_sid_embeddings:
            token_ids = list(range(config.first_sid_token_id, config.first_sid_token_id + config.sid_vocab_size))
            adapter_config["trainable_token_indices"] = dict.fromkeys(names, token_ids)
            for module, (_, rows) in modules.items():
                tensors[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = hosts.gather_array(rows)
        else:  # PEFT would tie the new rows according to the base's config.json, so save the full tables.
            adapter_config["modules_to_save"] = names
            for module, (text_key, rows) in modules.items():
                table = merge_embedding_table(config, model.params[text_key], rows)
                tensors[f"base_model.model.{module}.weight"] = table
    if hosts.get_process_index():
        return
    validate_output_directory(output_directory)
    with atomic_write(output_directory.resolve()) as temporary_directory:
        temporary_directory.mkdir()
        (temporary_directory / "adapter_model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))
        (temporary_directory / ADAPTER_CONFIG_FILENAME).write_text(json.dumps(adapter_config, indent=2) + "\n")
        tokenizer.save_pretrained(temporary_directory)
