"""Resolution of a model name to a local directory, and loading of its tokenizer."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import tqdm
from tokenizers.normalizers import BertNormalizer

from jaxmem.errors import InputError
from jaxmem.tokenization.tokenizer import Tokenizer

CONFIG_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHT_FILE_PATTERNS = ["model*.safetensors"]

_ENCODER_TOKENIZERS = {"bert": "BertTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
# Keys of a generation config that force or forbid tokens, or end a reply. The sampler implements none.
_GENERATION_CONSTRAINTS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
)


def resolve_model_directory(source: str | Path, *, download_weights: bool = True) -> Path:
    """Return the local directory of a hub name, a model directory or a run directory, downloading if needed."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / "hf" if (path / "hf").is_dir() else path
    return _download_snapshot(str(source), download_weights)


def list_config_files(directory: Path) -> list[Path]:
    """Return the model's configuration and tokenizer files."""
    patterns = (subdirectory + pattern for pattern in CONFIG_FILE_PATTERNS for subdirectory in ("", "*_Pooling/"))
    return sorted({path for pattern in patterns for path in directory.glob(pattern)})


class _DelayedProgressBar(tqdm):
    """A progress bar that appears after 3 seconds, so that cache hits print nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 3})


@cache
def _download_snapshot(name: str, download_weights: bool) -> Path:
    patterns = CONFIG_FILE_PATTERNS + _WEIGHT_FILE_PATTERNS * download_weights
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=_DelayedProgressBar))
    except (OSError, HFValidationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is neither a directory nor a model on the hub: {reason}") from error


def read_json(path: Path, default: Any = None) -> Any:
    """Parse a JSON file. If it is missing, return `default`, or raise InputError if that is None."""
    if default is not None and not path.exists():
        return default
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Load a model's tokenizer, without downloading its weights.

    Args:
        source: A hub name, a Hugging Face model directory or a run directory.

    Returns:
        The tokenizer, with the EOS token ids of the model's generation config.

    Raises:
        InputError: If the tokenizer cannot be loaded, or the generation config has an unsupported setting.
    """
    directory = resolve_model_directory(source, download_weights=False)
    try:
        tokenizer = Tokenizer(_load_pretrained_tokenizer(directory))
    except (AttributeError, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{directory}: cannot load the tokenizer: {reason}") from error
    tokenizer.eos_token_ids = _read_eos_token_ids(directory, tokenizer.vocab_size)
    return tokenizer


def _load_pretrained_tokenizer(directory: Path) -> Any:
    """Load a tokenizer without AutoTokenizer, which imports torch if it is installed.

    Importing a model-specific tokenizer class takes 0.3 s, so it is done only if it changes the result.
    """
    # Otherwise transformers warns on every command that torch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    config = read_json(directory / "tokenizer_config.json", {})
    default = _ENCODER_TOKENIZERS.get(read_json(directory / "config.json", {}).get("model_type"))
    class_name = (config.get("tokenizer_class") or default or "TokenizersBackend").removesuffix("Fast")
    if (
        not (directory / "tokenizer.json").exists()
        or class_name == "XLMRobertaTokenizer"
        or (class_name == "Qwen2Tokenizer" and config.get("add_prefix_space"))
    ):
        return getattr(transformers, class_name).from_pretrained(directory)
    pretrained = transformers.TokenizersBackend.from_pretrained(directory)
    if class_name == "BertTokenizer":  # It takes these from tokenizer_config.json, not from tokenizer.json.
        pretrained.model_input_names = config.get("model_input_names", ["input_ids", "token_type_ids"])
        pretrained.backend_tokenizer.normalizer = BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
    return pretrained


def _read_eos_token_ids(directory: Path, token_count: int) -> list[int]:
    """Validate the generation config. As in transformers, config.json is used only if there is none."""
    path = directory / "generation_config.json"
    path = path if path.exists() else directory / "config.json"
    config = read_json(path, {})
    # The sampler never generates an id without a token, which is all that an export suppresses.
    config["suppress_tokens"] = [index for index in config.get("suppress_tokens") or [] if index < token_count]
    for key in _GENERATION_CONSTRAINTS:
        if config.get(key):
            raise InputError(f"{path}: {key} = {config[key]!r} is not supported; remove it from a local copy")
    value = config.get("eos_token_id")
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise InputError(f"{path}: eos_token_id must be an integer or a list of integers, not {value!r}")
    return token_ids
