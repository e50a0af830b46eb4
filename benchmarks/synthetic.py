"""Generated benchmark inputs, so that speed benchmarks need no data set and no Qwen download."""

import itertools
import json
import string
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks import workloads
from jaxmem.agents.prompts import ALIGNMENT_INSTRUCTIONS
from jaxmem.models.decoder_config import DecoderConfig

END_OF_TURN = "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", END_OF_TURN]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
UNUSED_EMBEDDING_ROWS = 256  # As in Qwen's checkpoints, the embedding table is larger than the vocabulary.


def generate_texts(count: int, seed: int, median_word_count: int) -> list[str]:
    """Return passages of the bundled prose whose word counts are log-normally distributed."""
    rng, words = np.random.default_rng(seed), workloads.read_corpus_text().split()
    lengths = np.ceil(rng.lognormal(np.log(median_word_count), 0.8, count)).astype(int)
    starts = rng.integers(len(words) - 400, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def save_tokenizer(config: DecoderConfig, output_directory: Path) -> None:
    """Save a byte-level BPE tokenizer that fills the embedding table of `config`.

    It is trained on the benchmarks' text, so a word is one token. Filler tokens complete the vocabulary:
    a random model samples every id, and each id must decode to distinct text for the rewards to differ.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    roles = ["system", "user", "assistant", workloads.SYSTEM_MESSAGE["content"]]
    backend.train_from_iterator([workloads.read_corpus_text(), *ALIGNMENT_INSTRUCTIONS.values(), *roles], trainer)

    serialized = json.loads(backend.to_str())
    vocabulary = serialized["model"]["vocab"]
    fillers = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    while len(vocabulary) < config.vocab_size - UNUSED_EMBEDDING_ROWS:
        vocabulary.setdefault(next(fillers), len(vocabulary))
    transformers.TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(serialized)),
        eos_token=END_OF_TURN,
        pad_token=SPECIAL_TOKENS[0],
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(output_directory)


def create_transformers_config(config: DecoderConfig) -> transformers.PreTrainedConfig:
    """Return the transformers config of a Qwen shape from `KNOWN_MODEL_CONFIGS`."""
    model_type, expert_settings = "qwen3" if config.qk_norm else "qwen2", {}
    if config.moe:
        model_type = "qwen3_moe"
        expert_settings = {
            "num_experts": config.moe.num_experts,
            "num_experts_per_tok": config.moe.num_experts_per_token,
            "moe_intermediate_size": config.intermediate_size,
            "norm_topk_prob": config.moe.normalize_routing_weights,
        }
    return transformers.AutoConfig.for_model(
        model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope.rope_theta},
        tie_word_embeddings=config.tie_word_embeddings,
        eos_token_id=SPECIAL_TOKENS.index(END_OF_TURN),
        dtype="bfloat16",
        **expert_settings,
    )
