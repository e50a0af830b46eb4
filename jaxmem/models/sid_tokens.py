"""Adding SID tokens to a decoder's vocabulary."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.sid.space import SidSpace

# New rows are sampled around the mean text row, with this multiple of the text rows' standard deviation. Input rows can
# differ as much as text tokens do; output rows start close to a uniform distribution.
INPUT_INIT_SCALE = 1.0
OUTPUT_INIT_SCALE = 0.02


def set_text_vocab_size(model: Decoder, num_tokens: int) -> Decoder:
    """Record the tokenizer's size, so that unused embedding rows are neither sampled nor trained."""
    config = model.config
    if config.sid_space:
        return model
    return replace(model, config=replace(config, first_sid_token_id=min(num_tokens, config.vocab_size)))


def make_sid_config(config: DecoderConfig, space: SidSpace, first_sid_token_id: int, untie: bool) -> DecoderConfig:
    """Return the config with SID tokens. The vocabulary grows only if it has too few unused rows."""
    vocab_size = max(config.vocab_size, first_sid_token_id + sum(space.levels))
    config = replace(config, vocab_size=vocab_size, sid_space=space, first_sid_token_id=first_sid_token_id)
    return replace(config, tie_sid_embeddings=config.tie_word_embeddings and not untie)


def add_sid_tokens(
    model: Decoder, space: SidSpace, first_sid_token_id: int, *, untie: bool = False, seed: int = 0
) -> Decoder:
    """Add a token for every code of `space`, starting at `first_sid_token_id`. Text embeddings do not change.

    With `untie`, the new tokens get separate input and output embeddings, even in a tied model.
    """
    config = make_sid_config(model.config, space, first_sid_token_id, untie)
    specs = get_param_specs(config, model.mesh)
    input_key, output_key = jax.random.split(jax.random.key(seed))
    init_rows = partial(_sample_rows, text_size=first_sid_token_id, count=config.sid_vocab_size)
    head_name = "sid_embed" if config.tie_sid_embeddings else "sid_head"
    new_params = {head_name: init_rows(model.text_head, output_key, OUTPUT_INIT_SCALE)}
    if not config.tie_sid_embeddings:
        new_params = {"sid_embed": init_rows(model.params["embed"], input_key, INPUT_INIT_SCALE)} | new_params
    for name in sorted({"embed", "head"} & specs.keys()):  # Sorted, so that all hosts use the same order.
        padding = specs[name].array_shape[0] - len(model.params[name])
        new_params[name] = jnp.pad(model.params[name], [(0, padding), (0, 0)])
    sharded_params = {name: jax.device_put(x, specs[name].get_sharding(model.mesh)) for name, x in new_params.items()}
    return replace(model, config=config, params=model.params | sharded_params)


@partial(jax.jit, static_argnames=("text_size", "count"))
def _sample_rows(embeddings: Array, key: Array, scale: float, text_size: int, count: int) -> Array:
    text_rows = embeddings[:text_size].astype(jnp.float32)
    return text_rows.mean(0) + scale * text_rows.std(0) * jax.random.normal(key, (count, text_rows.shape[1]))
