"""The configuration files of sentence-transformers. Settings that are not implemented raise InputError."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import InputError
from jaxmem.hf.configs import ConfigFile
from jaxmem.hf.source import load_tokenizer, read_json
from jaxmem.models.text_encoders import POOLING_MODES
from jaxmem.tokenization.tokenizer import Tokenizer

# Older names of pooling modes. The divisor of a mean does not affect a normalized vector.
_POOLING_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "mean_sqrt_len_tokens": "mean"}
# The keyword arguments that the Transformer module forwards to transformers, under new and old names.
_FORWARDED_KWARGS = ("model_kwargs", "processor_kwargs", "config_kwargs", "model_args", "tokenizer_args", "config_args")
# The forwarded arguments that affect only precision or speed.
_IGNORED_KWARGS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side"}


class SentenceConfig(NamedTuple):
    tokenizer: Tokenizer
    max_tokens: int
    pooling: str = ""
    query_prompt: str = ""
    document_prompt: str = ""


def read_embedder_config(directory: Path) -> SentenceConfig:
    modules = _read_modules(directory, "Transformer", "Pooling", "Normalize")
    model_config = ConfigFile(directory / "config.json")
    if "Pooling" in modules:
        pooling = _read_pooling(directory / modules["Pooling"] / "config.json")
    else:
        pooling = "lasttoken" if model_config.get("architectures", [""])[0].endswith("ForCausalLM") else "mean"

    config = ConfigFile(directory / "config_sentence_transformers.json", optional=True)
    config.validate_default("model_type", "SentenceTransformer")
    if config.get("truncate_dim", model_config["hidden_size"]) < model_config["hidden_size"]:
        config.validate_supported("truncate_dim", config["truncate_dim"], None)
    prompts = [config.get("prompts", {}).get(name) or "" for name in ("query", "document")]
    if not any(prompts):
        prompts = [_get_default_prompt(config)] * 2

    tokenizer, max_tokens = _load_transformer_module(directory, "feature-extraction", "last_hidden_state")
    for prompt in prompts:
        if tokenizer.escape_control_tokens(prompt) != prompt:
            raise InputError(f"{config.path}: prompts with a special token are not supported: {prompt!r}")
    return SentenceConfig(tokenizer, max_tokens, pooling, *prompts)


def read_reranker_config(directory: Path) -> SentenceConfig:
    _read_modules(directory, "Transformer")
    config = ConfigFile(directory / "config_sentence_transformers.json", optional=True)
    if _get_default_prompt(config):
        config.validate_supported("a reranker's default_prompt_name", config["default_prompt_name"], None)
    return SentenceConfig(*_load_transformer_module(directory, "sequence-classification", "logits"))


def _read_modules(directory: Path, *supported: str) -> dict[str, str]:
    """Return the subdirectory of each module in modules.json, by class name."""
    path, modules = directory / "modules.json", {}
    for module in read_json(path, []):
        name = module["type"].rpartition(".")[2]
        if name not in supported or not module["type"].startswith("sentence_transformers."):
            raise InputError(f"{path}: the module {module['type']} is not supported")
        if name == "Transformer" and Path(module["path"]).parts:
            raise InputError(f"{path}: a Transformer module at path {module['path']!r} is not supported")
        modules[name] = module["path"]
    return modules


def _read_pooling(path: Path) -> str:
    config = ConfigFile(path)
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = config.get("pooling_mode", flags or "mean")
    pooling = "+".join(_POOLING_NAMES.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes))
    config.validate_supported("pooling_mode", pooling, *POOLING_MODES)
    config.validate_default("include_prompt", True)
    return pooling


def _get_default_prompt(config: ConfigFile) -> str:
    return config.get("prompts", {}).get(config.get("default_prompt_name")) or ""


def _load_transformer_module(directory: Path, task: str, output_name: str) -> tuple[Tokenizer, int]:
    """Return the tokenizer and the input length limit that sentence_bert_config.json specifies."""
    paths = (directory / f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
    path = next(filter(Path.exists, paths), directory / "sentence_bert_config.json")
    config = ConfigFile(path, optional=True)
    config.validate_default("transformer_task", task)
    modalities = {"text": {"method": "forward", "method_output_name": output_name}}
    config.validate_default("modality_config", modalities)
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        config.validate_supported(key, config.get(key) or None, None)
    max_tokens: Any = config.get("max_seq_length")
    for group in _FORWARDED_KWARGS:
        for key, value in config.get(group, {}).items():
            if key == "model_max_length":
                max_tokens = value
            elif key not in _IGNORED_KWARGS:
                config.validate_supported(f"{group}.{key}", value, None)
    tokenizer = load_tokenizer(directory)
    if config.get("do_lower_case"):
        tokenizer = tokenizer.with_lowercasing()
    return tokenizer, max_tokens or tokenizer.hf_tokenizer.model_max_length
