"""Tiny random models in transformers' format, and test data for them."""

import json
import math
import re
import shutil
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import tokenizers
import torch
import transformers

from jaxmem.config.loading import CONFIG_DIRECTORY
from jaxmem.hf.load import load_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.sid_tokens import add_sid_tokens
from jaxmem.sid.space import SidSpace
from jaxmem.types import Segment

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_MODEL_NAMES = ("Qwen2.5-0.5B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-0.6B", "Qwen3-8B", "Qwen3-30B-A3B")
SPACE = SidSpace((5, 4, 3), "toy")
QUICKSTART = CONFIG_DIRECTORY / "quickstart"

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def _train_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator((QUICKSTART / "experiences.jsonl").read_text().splitlines(), trainer)
    return backend.to_str()


def save_tokenizer(directory):
    """Save a tokenizer whose padding token is EOS, which differs from the end-of-turn token."""
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer.from_str(_train_tokenizer()),
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained(directory)
    return len(tokenizer)


def _save_model(model, directory, **options):
    # Biases and norm scales are initialized to 0 and 1, which would hide errors in their use.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory, **options)
    return directory


def save_decoder(directory, family, *, unused_row_count=0, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    defaults = {
        "vocab_size": save_tokenizer(directory) + unused_row_count,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(family, **defaults | settings)
    return _save_model(transformers.AutoModelForCausalLM.from_config(config), directory, max_shard_size=max_shard_size)


def save_moe(directory, **settings):
    experts = {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    }
    return save_decoder(directory, "qwen3_moe", **{"tie_word_embeddings": False} | experts | settings)


def save_qwen(directory, public_data, name, *, experts=False):
    """A real Qwen tokenizer and template on a tiny random model."""
    save = save_moe if experts else partial(save_decoder, family="qwen3")
    save(directory, vocab_size=151_936, hidden_size=8, num_hidden_layers=1)
    for path in [*directory.glob("tokenizer*"), *directory.glob("*.jinja")]:
        path.unlink()
    qwen = public_data / "qwen"
    for path in [*(qwen / "tokenizer").iterdir(), qwen / name / "tokenizer_config.json"]:
        shutil.copyfile(path, directory / path.name)
    return directory


def save_encoder(directory, family, *, is_cross_encoder=False):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=save_tokenizer(directory),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=70,
        initializer_range=0.1,
        num_labels=1,
    )
    model_class = transformers.AutoModelForSequenceClassification if is_cross_encoder else transformers.AutoModel
    return _save_model(model_class.from_config(config), directory)


def load_reference_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def compute_reference_logits(directory, tokens):
    with torch.no_grad():
        return load_reference_model(directory)(torch.tensor(tokens)).logits.numpy()


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def load_sid_model(directory, mesh, space=SPACE, untie=False):
    model = add_sid_tokens(load_model(directory, mesh=mesh), space, load_tokenizer(directory).vocab_size, untie=untie)
    rng = np.random.default_rng(0)
    rows = {
        name: jax.device_put(rng.normal(0, 0.2, x.shape).astype(np.float32), x.sharding)
        for name, x in sorted(model.params.items())
        if name.startswith("sid_")
    }
    return replace(model, params=model.params | rows)


def make_segments(config, lengths, seed=0, prefix_length=4):
    """Return random turns with a shared prefix. The replies cycle through text, a free SID and a constrained SID."""
    rng = np.random.default_rng(seed)
    levels = config.sid_space.levels
    same_level = np.repeat(np.arange(len(levels)), levels) == np.arange(len(levels))[:, None]
    segments = []
    for index, length in enumerate(lengths):
        prompt = [*range(3, 3 + prefix_length), *rng.integers(3, config.text_vocab_size, 1 + index % 5).tolist()]
        sid_tokens = (config.first_sid_token_id + rng.integers(0, levels) + config.sid_space.level_offsets).tolist()
        text = rng.integers(3, config.text_vocab_size, length).tolist()
        allowed = np.vstack([same_level, np.zeros((length, config.sid_vocab_size), bool)])
        replies = [(text, None), (sid_tokens + text, None), (sid_tokens + text, allowed)]
        segments.append(Segment.from_turn(prompt, *replies[index % 3]))
    return segments


def compute_reference_logprobs(model, segment, temperature=1.0, vocab_size=None):
    """Return the targets' log-probabilities from one uncached forward pass, with a float64 softmax."""
    config, targets = model.config, np.flatnonzero(segment.loss_mask)
    padded = np.pad(segment.tokens, (0, -len(segment.tokens) % 64))  # Limits the index of compiled shapes.
    size = vocab_size or config.text_vocab_size + config.sid_vocab_size
    logits = np.float64(model.logits(padded[None]))[0, targets - 1, :size] / temperature
    if segment.allowed is not None and config.sid_space:
        allowed = np.pad(segment.allowed, [(0, 0), (config.first_sid_token_id, 0)])
        logits = np.where(allowed | ~allowed.any(1, keepdims=True), logits, -np.inf)
    return logits[np.arange(len(targets)), segment.tokens[targets]] - np.logaddexp.reduce(logits, axis=1)


def assert_trees_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0, err_msg=jax.tree_util.keystr(path))


def list_array_sizes(program):
    """Return the element count of each distinct array type in a lowered program."""
    return [math.prod(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", program))]
