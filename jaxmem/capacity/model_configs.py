"""The architecture of a recipe's model. The papers' Qwen models and their smaller variants need no download."""

from dataclasses import replace

from jaxmem.config import LoRAConfig, Recipe
from jaxmem.errors import InputError
from jaxmem.hf.configs import read_decoder_config
from jaxmem.hf.source import resolve_model_directory
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.moe import MoEConfig
from jaxmem.models.pooling import make_pooled_config
from jaxmem.models.rope import RoPEConfig
from jaxmem.models.sid_tokens import make_sid_config
from jaxmem.sid.sizing import MAX_UNIQUE_FIRST_CODES, select_level_sizes
from jaxmem.sid.space import SidSpace

_ROPE = RoPEConfig(1e6)
_QWEN2 = DecoderConfig(151_936, 896, 4864, 24, 14, 2, 64, _ROPE, qkv_bias=True)
_QWEN3 = DecoderConfig(151_936, 1024, 3072, 28, 16, 8, 128, _ROPE, qk_norm=True)
_QWEN3_UNTIED = replace(_QWEN3, num_heads=32, tie_word_embeddings=False)
KNOWN_MODEL_CONFIGS = {
    "Qwen2.5-0.5B": _QWEN2,
    "Qwen2.5-7B": DecoderConfig(152_064, 3584, 18_944, 28, 28, 4, 128, _ROPE, qkv_bias=True, tie_word_embeddings=False),
    "Qwen3-0.6B": _QWEN3,
    "Qwen3-8B": replace(_QWEN3_UNTIED, hidden_size=4096, intermediate_size=12_288, num_layers=36),
    "Qwen3-30B-A3B": replace(
        _QWEN3_UNTIED, hidden_size=2048, intermediate_size=768, num_layers=48, num_kv_heads=4, moe=MoEConfig(128, 8)
    ),
}


def get_decoder_config(source: str) -> DecoderConfig:
    name = source.removeprefix("Qwen/").removesuffix("-Instruct")
    return KNOWN_MODEL_CONFIGS.get(name) or read_decoder_config(resolve_model_directory(source, download_weights=False))


def get_planned_levels(recipe: Recipe) -> tuple[int, ...]:
    """Return the SID level sizes. Planning reads no data, so data-dependent sizes take their maximum."""
    return recipe.codebook.levels or select_level_sizes(MAX_UNIQUE_FIRST_CODES, bool(recipe.effective_pool_after))


def build_trained_config(recipe: Recipe, lora: LoRAConfig, source: str = "") -> DecoderConfig:
    """Return the architecture as trained: with LoRA adapters and, unless `source` overrides the model, SID tokens."""
    if not (source or recipe.model.source):
        raise InputError(
            f"scratch.layers = {recipe.scratch.layers}: the size of a model trained from scratch is unknown "
            "until its tokenizer is trained"
        )
    config = get_decoder_config(source or recipe.model.source)
    if recipe.effective_pool_after:
        config = make_pooled_config(config, recipe.effective_pool_after)
    if recipe.workflow_kind != "task" and not source:
        space = SidSpace(get_planned_levels(recipe))
        config = make_sid_config(config, space, config.vocab_size - sum(space.levels), untie=True)
    return replace(config, lora=LoRASpec.from_config(lora, bool(config.moe)) if lora.rank else None)
