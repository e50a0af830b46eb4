"""Loads a recipe's initial model, and saves and restores its weights between stages."""

import math
from dataclasses import replace
from typing import TypedDict

import jax
from jax.sharding import Mesh

from jaxmem.config import LoRAConfig
from jaxmem.distributed.runtime import resolve_compute_dtype
from jaxmem.errors import InputError
from jaxmem.hf.configs import read_decoder_config
from jaxmem.hf.load import load_model
from jaxmem.hf.scratch import HEAD_DIM
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.lora import add_adapters
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.param_specs import make_abstract_params
from jaxmem.models.pooling import add_pooling_layer, make_pooled_config
from jaxmem.models.quantization import Quantizer
from jaxmem.models.sid_tokens import add_sid_tokens, make_sid_config, set_text_vocab_size
from jaxmem.runs.context import RunContext
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.step import combine_params, partition_params


class ScratchResults(TypedDict):
    weights: int  # The parameter count of a model from scratch.


def read_model_config(context: RunContext) -> DecoderConfig:
    """Return the trained model's config without SID tokens. It is available before any stage has run."""
    scratch, pool_after = context.recipe.scratch, context.recipe.effective_pool_after
    if scratch.layers:
        size, num_heads = scratch.width, scratch.width // HEAD_DIM
        return DecoderConfig(scratch.vocabulary, size, 2 * size, scratch.layers, num_heads, num_heads, HEAD_DIM)
    config = read_decoder_config(context.base_model_directory)
    return make_pooled_config(config, pool_after) if pool_after else config


def count_params(config: DecoderConfig, mesh: Mesh) -> int:
    return sum(math.prod(spec.stack_shape + spec.shape) for spec in jax.tree.leaves(get_param_specs(config, mesh)))


def load_initial_model(context: RunContext, *, full_precision: bool = False) -> Decoder:
    """Load the model that training starts from. A frozen LoRA base has the compute dtype unless `full_precision`."""
    recipe = context.recipe
    param_dtype = recipe.model.dtype if recipe.lora.rank and not full_precision else "float32"
    model = load_model(context.base_model_directory, param_dtype, context.device_mesh)
    if context.sid_space:
        text_vocab_size, untie = context.text_tokenizer.vocab_size, _needs_untied_embeddings(context)
        model = add_sid_tokens(model, context.sid_space, text_vocab_size, untie=untie, seed=recipe.seed)
    if pool_after := recipe.effective_pool_after:
        model = add_pooling_layer(model, pool_after, context.model_tokenizer.end_of_turn_id, recipe.seed)
    return apply_training_config(context, maybe_add_adapters(model, recipe.lora, recipe.seed))


def maybe_add_adapters(model: Decoder, lora: LoRAConfig, seed: int) -> Decoder:
    return add_adapters(model, LoRASpec.from_config(lora, bool(model.config.moe)), seed) if lora.rank else model


def save_weights(context: RunContext, stage: str, model: Decoder, step: int) -> None:
    """Save all parameters or, with LoRA, only the trainable ones. The run's manifest records their checksums."""
    directory = context.run_directory.get_weights_directory(stage)
    context.run_directory.remove_paths(directory)
    params = partition_params(model, 0, copy=False)[0] if model.config.lora else model.params
    uri = context.run_directory.get_canonical_uri(directory)
    with CheckpointManager(uri, model.config.sid_space, checksums=False) as checkpoints:
        checkpoints.save_checkpoint(step, params)


def load_weights(context: RunContext, stage: str | None, *, full_precision: bool = False) -> Decoder:
    """Load the model that a training stage produced, or the initial model if `stage` is None."""
    recipe = context.recipe
    if stage is None:
        return load_initial_model(context)
    if recipe.lora.rank:
        return restore_stage_weights(context, stage, load_initial_model(context, full_precision=full_precision))
    config = read_decoder_config(context.base_model_directory)
    if context.sid_space:
        text_vocab_size = context.text_tokenizer.vocab_size
        config = make_sid_config(config, context.sid_space, text_vocab_size, _needs_untied_embeddings(context))
    if recipe.effective_pool_after:
        config = make_pooled_config(config, recipe.effective_pool_after)
    empty_model = apply_training_config(context, Decoder({}, config, context.device_mesh))
    return restore_stage_weights(context, stage, empty_model)


def restore_stage_weights(context: RunContext, stage: str, model: Decoder) -> Decoder:
    """Return `model` with the parameters that `stage` saved: the adapters and SID embeddings, or else all."""
    run_directory, mesh = context.run_directory, context.device_mesh
    directory = run_directory.get_weights_directory(stage)
    uri = run_directory.get_canonical_uri(directory)
    if not run_directory.list_files([directory]):
        raise InputError(f"{uri} is missing; `jaxmem run` trains it again")
    run_directory.verify_files(directory)
    with CheckpointManager(uri, model.config.sid_space) as checkpoints:
        if model.config.lora:
            return combine_params(model, checkpoints.restore_latest(partition_params(model, 0, copy=False)[0]))
        abstract_params = make_abstract_params(get_param_specs(model.config, mesh), mesh)
        return replace(model, params=checkpoints.restore_latest(abstract_params))


def _needs_untied_embeddings(context: RunContext) -> bool:
    """Return whether the output embeddings change alone: the SID head is fitted, or the lower layers are frozen."""
    return bool(context.recipe.align.normalise != "vocabulary" or context.recipe.train.top_layers)


def apply_training_config(context: RunContext, model: Decoder, text_vocab_size: int = 0) -> Decoder:
    """Set the compute dtype, remat policy and quantizer. `text_vocab_size` defaults to that of the base model."""
    recipe = context.recipe
    model = set_text_vocab_size(model, text_vocab_size or context.text_tokenizer.vocab_size)
    quantizer = Quantizer.from_config(recipe.quantise) if recipe.quantise.training else None
    dtype = resolve_compute_dtype(recipe.model.dtype)
    return replace(model, dtype=dtype, remat=recipe.train.remat, quantizer=quantizer)
