"""A decoder truncated to its first layers, plus one layer that mean-pools their hidden states over the prompt.

A text's topic is distributed over all its tokens and is most accessible in the early layers; the last token would need
long training to aggregate it. The pooling layer is an ordinary layer with uniform attention, so the result is still a
standard causal model. It generates SIDs, but can no longer generate text.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.param_specs import Params, get_shardings
from jaxmem.sid.trie import get_token_levels_and_codes

# Scales the value and output projections, so that the mean-pooled state dominates the last token's residual and
# optimizer updates are negligible relative to both matrices.
POOLING_GAIN = 22.0
LAST_CODE_GAIN = 8.0  # Makes the embedding of a SID's last token dominate the mean-pooled state.
CODE_EMBEDDING_SCALE = 0.3  # The code-specific part of a SID embedding, relative to the level-specific part.


def make_pooled_config(config: DecoderConfig, num_kept_layers: int) -> DecoderConfig:
    """Return the config with one KV head per query head, so that the values can carry the whole hidden state."""
    return replace(config, num_layers=min(num_kept_layers, config.num_layers) + 1, num_kv_heads=config.num_heads)


def add_pooling_layer(model: Decoder, num_kept_layers: int, end_of_turn_id: int, seed: int = 0) -> Decoder:
    """Keep the first `num_kept_layers` of a model with untied SID embeddings, and append the pooling layer."""
    base_config, config = model.config, make_pooled_config(model.config, num_kept_layers)

    def append_pooling_weight(name: str, x: Array) -> Array:
        x = x[: config.num_layers - 1]
        if name in ("k", "v", "k_bias", "v_bias"):
            by_head = x.reshape(len(x), base_config.num_kv_heads, base_config.head_dim, *x.shape[2:])
            repeated = jnp.repeat(by_head, base_config.num_heads // base_config.num_kv_heads, axis=1)
            x = repeated.reshape(len(x), -1, *x.shape[2:])
        pooling_weight = jnp.full(x.shape[1:], name.endswith("norm"), x.dtype)
        if name in ("v", "out"):
            pooling_weight = POOLING_GAIN * jnp.eye(x.shape[1], x.shape[2], dtype=x.dtype)
        return jnp.concatenate([x, pooling_weight[None]])

    def build_params(params: Params) -> Params:
        return params | {
            "layers": {name: append_pooling_weight(name, x) for name, x in params["layers"].items()},
            "norm": jnp.ones_like(params["norm"]),
            "sid_embed": _init_sid_embeddings(replace(model, params=params), end_of_turn_id, jax.random.key(seed)),
            "sid_head": jnp.zeros_like(params["sid_head"]),
        }

    shardings = get_shardings(get_param_specs(config, model.mesh), model.mesh)
    return replace(model, config=config, params=jax.jit(build_params, out_shardings=shardings)(model.params))


def set_pooling_projection(model: Decoder, projection: Float[np.ndarray, "hidden hidden"]) -> Decoder:
    """Multiply the final hidden states by `projection`. `model` must come directly from `add_pooling_layer`."""
    values = model.params["layers"]["v"]
    gain = POOLING_GAIN * model.config.hidden_size**0.5
    pooling_weight = gain * np.eye(values.shape[1], values.shape[2], dtype=np.float32) @ projection.T
    values = jax.jit(lambda x, last: x.at[-1].set(last), out_shardings=values.sharding)(values, pooling_weight)
    return replace(model, params=model.params | {"layers": model.params["layers"] | {"v": values}})


def _init_sid_embeddings(model: Decoder, end_of_turn_id: int, key: Array) -> Float[Array, "sid hidden"]:
    """Return SID embeddings at the pooled state's scale, so that a state encodes the next level or end of turn."""
    assert model.config.sid_space is not None
    levels, hidden_size = get_token_levels_and_codes(model.config.sid_space.levels)[0], model.config.hidden_size
    text_head = model.text_head[: model.config.text_vocab_size].astype(jnp.float32)
    text_head -= text_head.mean(0)
    # The hidden state that best separates the end-of-turn logit from the others (a linear discriminant).
    covariance = text_head.T @ text_head
    ridge = 1e-3 * jnp.trace(covariance) / hidden_size * jnp.eye(hidden_size)
    end_of_turn_direction = jnp.linalg.solve(covariance + ridge, text_head[end_of_turn_id])
    level_key, code_key = jax.random.split(key)
    level_embeddings = jax.random.normal(level_key, (levels[-1] + 1, hidden_size))
    last_embedding = LAST_CODE_GAIN * end_of_turn_direction / jnp.sqrt(jnp.square(end_of_turn_direction).mean())
    level_embeddings = level_embeddings.at[-1].set(last_embedding)
    code_embeddings = CODE_EMBEDDING_SCALE * jax.random.normal(code_key, (len(levels), hidden_size))
    return POOLING_GAIN**2 / 2 * (level_embeddings[levels] + code_embeddings)
