"""Creation of a small, randomly initialized Qwen3 model with a new tokenizer, as a Hugging Face directory."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from jaxmem.config import ScratchConfig
from jaxmem.distributed.sharding import make_mesh
from jaxmem.hf.configs import read_decoder_config
from jaxmem.hf.safetensors_io import write_tensors
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.tokenization.phrases import PRETOKENIZE_PATTERN
from jaxmem.utils.atomic_io import atomic_write

HEAD_DIM = 32
END_TOKEN = "<|end|>"
SPECIAL_TOKENS = [END_TOKEN, "<|system|>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TURN_PATTERN = re.compile(r"<\|(\w+)\|>(.*?)<\|end\|>", re.DOTALL)  # Matches a turn of CHAT_TEMPLATE.


def write_scratch_model(
    output_directory: Path,
    texts: Iterable[str],
    config: ScratchConfig,
    seed: int,
    phrases: Sequence[str] = (),
    use_copy_init: bool = False,
) -> int:
    """Write the model, with a byte-level BPE tokenizer trained on `texts`, and return its parameter count.

    Each of `phrases` becomes one additional token; if several match at a position, the first is used. `use_copy_init`
    initializes attention to copy the attended token.
    """
    tokenizer = _train_tokenizer(texts, config.vocabulary, phrases)
    num_heads = config.width // HEAD_DIM
    files = {
        "tokenizer_config.json": {"eos_token": END_TOKEN, "pad_token": END_TOKEN, "chat_template": CHAT_TEMPLATE},
        "config.json": {
            "model_type": "qwen3",
            "vocab_size": tokenizer.get_vocab_size(),
            "hidden_size": config.width,
            "intermediate_size": 2 * config.width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_heads,
            "head_dim": HEAD_DIM,
            "tie_word_embeddings": True,
        },
    }
    with atomic_write(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        tokenizer.save(str(temporary_directory / "tokenizer.json"))
        for name, content in files.items():
            (temporary_directory / name).write_text(json.dumps(content, indent=2) + "\n")
        tensors = dict(_init_random_tensors(temporary_directory, seed))
        tensors = _apply_copy_init(tensors) if use_copy_init else tensors
        write_tensors(temporary_directory, tensors.items())
    return sum(tensor.size for tensor in tensors.values())


def _train_tokenizer(texts: Iterable[str], vocab_size: int, phrases: Sequence[str]) -> Tokenizer:
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split_pattern = "|".join([*map(re.escape, phrases), PRETOKENIZE_PATTERN])
    tokenizer = Tokenizer(models.BPE())
    splitter = pre_tokenizers.Split(Regex(split_pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if phrases:  # Exclude the phrases from training, so that they use no merges.
        phrase_set = set(phrases)
        texts = (piece for text in texts for piece in re.findall(split_pattern, text) if piece not in phrase_set)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    spec = json.loads(tokenizer.to_str())
    vocabulary, spec["model"]["ignore_merges"] = spec["model"]["vocab"], bool(phrases)
    for phrase in phrases:
        vocabulary.setdefault(byte_level.pre_tokenize_str(phrase)[0][0], len(vocabulary))
    return Tokenizer.from_str(json.dumps(spec))


def _init_random_tensors(directory: Path, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    rng, specs = np.random.default_rng(seed), get_param_specs(read_decoder_config(directory), make_mesh(-1, 1))
    for param_spec in (specs["embed"], *specs["layers"].values(), specs["norm"]):
        for layer in range(param_spec.num_layers or 1):
            # Half the variance-preserving scale, so that each layer initially adds little to the residual.
            matrix = rng.normal(0, 0.5 * param_spec.shape[-1] ** -0.5, param_spec.shape)
            values = matrix if len(param_spec.shape) > 1 else np.ones(param_spec.shape)
            yield param_spec.hf_name.format(layer), values.astype(np.float32)


def _apply_copy_init(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Make each output projection the transpose of an orthogonal value projection, so that attention copies.

    With independent value and output matrices, learning to copy takes several times as many steps.
    """
    for name in [name for name in tensors if name.endswith("v_proj.weight")]:
        values = 0.5 * np.linalg.qr(tensors[name])[0]
        tensors[name], tensors[name.replace("v_proj", "o_proj")] = values, values.T.copy()
    return tensors
