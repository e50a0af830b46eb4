"""Reading and writing of Hugging Face's config.json. Settings that are not implemented raise InputError."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypedDict

from jaxmem.errors import InputError, validate_format_version
from jaxmem.hf.safetensors_io import WEIGHTS_FILENAME, WEIGHTS_INDEX_FILENAME, has_distinct_head
from jaxmem.hf.source import read_json
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.models.encoder import EncoderConfig
from jaxmem.models.moe import MoEConfig
from jaxmem.models.rope import ROPE_TYPES, RoPEConfig
from jaxmem.sid.space import SidSpace

DECODER_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# The supported encoder types, with the names of the last two layers of their cross-encoders.
ENCODER_HEAD_NAMES = {
    "bert": ("pooler.dense", "classifier"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}

# Next to config.json in an export. It records the SID space and how to prompt the model for a SID.
SID_METADATA_FILENAME = "jaxmem.json"
SID_METADATA_VERSION = 1

ADAPTER_CONFIG_FILENAME = "adapter_config.json"


class LookupMetadata(TypedDict):
    """The prompt settings of a retriever that reasons and then writes a SID inside a tool call."""

    tools: list[Any]
    max_tokens: int
    fallback_prefix: str


class SidMetadata(TypedDict, total=False):
    """The contents of jaxmem.json."""

    format: int
    levels: list[int]
    fingerprint: str
    first_token: int  # The id of the first SID token.
    instruction: str
    max_query_tokens: int
    whole_vocabulary: bool  # Normalize beam scores over all tokens.
    lookup: LookupMetadata


class ConfigFile(dict[str, Any]):
    """The keys of a JSON object whose values are not null."""

    def __init__(self, path: Path, *, optional: bool = False) -> None:
        self.path, content = path, read_json(path, {} if optional else None)
        if not isinstance(content, dict):
            raise InputError(f"{path}: expected a JSON object")
        super().__init__({key: value for key, value in content.items() if value is not None})

    def __missing__(self, key: str) -> None:
        raise InputError(f"{self.path}: {key} is missing")

    def validate_supported(self, key: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            raise InputError(f"{self.path}: {key} = {value!r} is not supported, only {', '.join(map(repr, supported))}")

    def validate_default(self, key: str, default: Any) -> None:
        """Raise InputError if `key` is set to a value other than `default`."""
        self.validate_supported(key, self.get(key, default), default)


def _read_model_config(directory: Path) -> ConfigFile:
    """Read config.json, and reject settings that no architecture supports."""
    if (adapter_path := directory / ADAPTER_CONFIG_FILENAME).exists():
        raise InputError(
            f"{adapter_path}: loading a PEFT adapter is not supported; merge it with `merge_and_unload()` "
            "and save the model to a new directory"
        )
    hf_config = ConfigFile(directory / "config.json")
    for key in ("quantization_config", "per_layer_config"):
        hf_config.validate_supported(key, hf_config.get(key) or None, None)
    filename = hf_config.get("transformers_weights")
    hf_config.validate_supported("transformers_weights", filename, None, WEIGHTS_FILENAME, WEIGHTS_INDEX_FILENAME)
    return hf_config


def is_decoder(directory: Path) -> bool:
    hf_config = _read_model_config(directory)
    model_type = hf_config["model_type"]
    hf_config.validate_supported("architecture model_type", model_type, *DECODER_ARCHITECTURES, *ENCODER_HEAD_NAMES)
    return model_type in DECODER_ARCHITECTURES


def read_decoder_config(directory: Path) -> DecoderConfig:
    """Read the architecture. As in transformers, a distinct stored head overrides `tie_word_embeddings`."""
    hf_config = _read_model_config(directory)
    model_type = hf_config["model_type"]
    hf_config.validate_supported("architecture model_type", model_type, *DECODER_ARCHITECTURES)
    hf_config.validate_default("hidden_act", "silu")
    hf_config.validate_default("is_causal", True)
    hf_config.validate_default("use_sliding_window", False)
    for layer_type in hf_config.get("layer_types", []):
        hf_config.validate_supported("layer_types", layer_type, "full_attention")
    num_heads = hf_config["num_attention_heads"]
    attention_bias = model_type != "qwen2" and hf_config.get("attention_bias", False)
    moe_config = _read_moe_config(hf_config) if model_type == "qwen3_moe" else None
    declares_tied = hf_config.get("tie_word_embeddings", False)
    overrides_tying = declares_tied and has_distinct_head(directory)
    config = DecoderConfig(
        vocab_size=hf_config["vocab_size"],
        hidden_size=hf_config["hidden_size"],
        intermediate_size=hf_config["moe_intermediate_size" if moe_config else "intermediate_size"],
        num_layers=hf_config["num_hidden_layers"],
        num_heads=num_heads,
        num_kv_heads=hf_config.get("num_key_value_heads", num_heads),
        head_dim=hf_config.get("head_dim", 128 if model_type == "qwen3" else hf_config["hidden_size"] // num_heads),
        rope=_read_rope_config(hf_config),
        norm_epsilon=hf_config.get("rms_norm_eps", 1e-6),
        qkv_bias=attention_bias or model_type == "qwen2",
        out_bias=attention_bias,
        mlp_bias=model_type == "llama" and hf_config.get("mlp_bias", False),
        qk_norm=model_type.startswith("qwen3"),
        moe=moe_config,
        tie_word_embeddings=declares_tied and not overrides_tying,
        overrides_tying=overrides_tying,
    )
    if not (metadata := read_sid_metadata(directory)):
        return config
    space = SidSpace(tuple(metadata["levels"]), metadata["fingerprint"])
    first_token_id, is_tied = metadata["first_token"], config.tie_word_embeddings
    return replace(config, sid_space=space, first_sid_token_id=first_token_id, tie_sid_embeddings=is_tied)


def read_sid_metadata(directory: Path) -> SidMetadata:
    metadata = read_json(directory / SID_METADATA_FILENAME, {})
    if metadata:
        validate_format_version(directory / SID_METADATA_FILENAME, metadata.get("format"), SID_METADATA_VERSION)
    return metadata


def read_encoder_config(directory: Path, *, is_cross_encoder: bool = False) -> EncoderConfig:
    hf_config = _read_model_config(directory)
    model_type = hf_config["model_type"]
    hf_config.validate_supported("architecture model_type", model_type, *ENCODER_HEAD_NAMES)
    hf_config.validate_default("hidden_act", "gelu")
    hf_config.validate_default("position_embedding_type", "absolute")
    for key in ("is_decoder", "is_causal"):
        hf_config.validate_default(key, False)
    if is_cross_encoder:
        num_labels = hf_config.get("num_labels", len(hf_config.get("id2label", ())))
        hf_config.validate_supported("a reranker's number of labels", num_labels, 1)
    return EncoderConfig(
        vocab_size=hf_config["vocab_size"],
        hidden_size=hf_config["hidden_size"],
        intermediate_size=hf_config["intermediate_size"],
        num_layers=hf_config["num_hidden_layers"],
        num_heads=hf_config["num_attention_heads"],
        max_positions=hf_config["max_position_embeddings"],
        type_vocab_size=hf_config.get("type_vocab_size", 2),
        norm_epsilon=hf_config.get("layer_norm_eps", 1e-12),
        position_offset=0 if model_type == "bert" else hf_config.get("pad_token_id", 1) + 1,
        head_names=ENCODER_HEAD_NAMES[model_type] if is_cross_encoder else None,
    )


def build_export_config(base_directory: Path, config: DecoderConfig, dtype: str) -> dict[str, Any]:
    """Return the base model's config.json updated for `config`, readable by transformers 4 and 5."""
    hf_config = _read_model_config(base_directory)
    rope = _read_rope_parameters(hf_config)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    dropped_keys = ("_name_or_path", "auto_map", "transformers_version", "transformers.js_config")
    base_config = {key: value for key, value in read_json(hf_config.path).items() if key not in dropped_keys}
    if "layer_types" in hf_config:
        base_config["layer_types"] = ["full_attention"] * config.num_layers
    return base_config | {
        "num_hidden_layers": config.num_layers,
        "num_key_value_heads": config.num_kv_heads,
        "architectures": [DECODER_ARCHITECTURES[hf_config["model_type"]]],
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_word_embeddings and config.tie_sid_embeddings,
        "dtype": dtype,
        "torch_dtype": dtype,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _read_moe_config(hf_config: ConfigFile) -> MoEConfig:
    hf_config.validate_default("decoder_sparse_step", 1)
    hf_config.validate_default("mlp_only_layers", [])
    num_experts = hf_config.get("num_local_experts") or hf_config["num_experts"]
    return MoEConfig(num_experts, hf_config["num_experts_per_tok"], hf_config.get("norm_topk_prob", False))


def _read_rope_parameters(hf_config: ConfigFile) -> dict[str, Any]:
    parameters = hf_config.get("rope_scaling") or hf_config.get("rope_parameters", {})
    # transformers ignores `attn_factor`. Exports omit it, so that no other loader applies it either.
    parameters = {key: value for key, value in parameters.items() if value is not None and key != "attn_factor"}
    rope_type = parameters.pop("type", "default")
    return {"rope_theta": hf_config.get("rope_theta", 10_000.0), "rope_type": rope_type} | parameters


def _read_rope_config(hf_config: ConfigFile) -> RoPEConfig:
    rope = _read_rope_parameters(hf_config)
    hf_config.validate_supported("RoPE scaling rope_type", rope["rope_type"], *ROPE_TYPES)
    rotary_factor = rope.pop("partial_rotary_factor", hf_config.get("partial_rotary_factor", 1))
    hf_config.validate_supported("partial_rotary_factor", rotary_factor, 1)
    for key in rope:
        hf_config.validate_supported("the RoPE setting", key, *(field.name for field in fields(RoPEConfig)))
    length_key = "original_max_position_embeddings"
    if rope["rope_type"] in ("llama3", "yarn"):
        rope[length_key] = hf_config.get(length_key) or rope.get(length_key) or hf_config["max_position_embeddings"]
    if rope["rope_type"] == "yarn" and "factor" not in rope:
        rope["factor"] = hf_config["max_position_embeddings"] / rope[length_key]
    return RoPEConfig(**{length_key: hf_config.get("max_position_embeddings", 0)} | rope)
