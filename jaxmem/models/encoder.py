"""The encoder of BERT and XLM-RoBERTa, and its cross-encoder head."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxmem.distributed.sharding import constrain_sharding
from jaxmem.models.param_specs import (
    Params,
    ParamSpec,
    ParamSpecTree,
    make_linear_specs,
    stack_layer_specs,
    validate_divisible,
)
from jaxmem.ops.attention import AttentionLayout, compute_attention, get_attention_dtype
from jaxmem.ops.layers import apply_projection, layer_norm, scan_layers


@dataclass(frozen=True)
class EncoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    max_positions: int
    type_vocab_size: int
    norm_epsilon: float
    position_offset: int = 0  # RoBERTa's positions start after its padding id.
    head_names: tuple[str, str] | None = None  # The Hugging Face names of a cross-encoder's last two layers.


class Encoder(struct.PyTreeNode):
    params: Params
    config: EncoderConfig = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False, default="float32")


def get_param_specs(config: EncoderConfig, mesh: Mesh) -> ParamSpecTree:
    validate_divisible(mesh, "heads", config.num_heads)
    hidden, mlp_size = config.hidden_size, config.intermediate_size

    def make_norm_specs(key: str, name: str) -> ParamSpecTree:
        scale = ParamSpec(f"{name}.weight", (hidden,), (None,))
        return {key: scale, f"{key}_bias": ParamSpec(f"{name}.bias", (hidden,), (None,))}

    layer = {
        **make_linear_specs("q", "attention.self.query", (hidden, hidden), ("heads", "embed"), True),
        **make_linear_specs("k", "attention.self.key", (hidden, hidden), ("heads", "embed"), True),
        **make_linear_specs("v", "attention.self.value", (hidden, hidden), ("heads", "embed"), True),
        **make_linear_specs("out", "attention.output.dense", (hidden, hidden), ("embed", "heads"), True),
        **make_norm_specs("attention_norm", "attention.output.LayerNorm"),
        **make_linear_specs("up", "intermediate.dense", (mlp_size, hidden), ("mlp", "embed"), True),
        **make_linear_specs("down", "output.dense", (hidden, mlp_size), ("embed", "mlp"), True),
        **make_norm_specs("mlp_norm", "output.LayerNorm"),
    }
    type_shape = (config.type_vocab_size, hidden)
    specs = {
        "embed": ParamSpec("embeddings.word_embeddings.weight", (config.vocab_size, hidden), ("vocab", "embed")),
        "positions": ParamSpec("embeddings.position_embeddings.weight", (config.max_positions, hidden), (None, None)),
        "token_types": ParamSpec("embeddings.token_type_embeddings.weight", type_shape, (None, None)),
        **make_norm_specs("norm", "embeddings.LayerNorm"),
        "layers": stack_layer_specs(layer, "encoder.layer.{}.", config.num_layers),
    }
    if config.head_names:
        specs |= make_linear_specs("pool", config.head_names[0], (hidden, hidden), (None, None), True)
        specs |= make_linear_specs("score", config.head_names[1], (1, hidden), (None, None), True)
    return specs


def forward(
    model: Encoder,
    tokens: Int[Array, "batch seq_len"],
    token_types: Int[Array, "batch seq_len"],
    layout: AttentionLayout,
    output_positions: Int[Array, "batch selected"] | None = None,
) -> Float[Array, "batch seq_len hidden"]:
    """Compute the final hidden states. With `output_positions`, the last layer computes only those."""
    config, params = model.config, model.params
    layout = layout.replace(prefix_segment_ids=layout.segment_ids)  # Bidirectional attention within each text.
    kv_dtype = get_attention_dtype(model.dtype, jax.default_backend())

    def apply_layer(x: Array, weights: Params, select_queries: Callable[[Array], Array] = lambda x: x) -> Array:
        def project_heads(x: Array, name: str) -> Array:
            return apply_projection(x, weights, name, model.dtype).reshape(*x.shape[:2], config.num_heads, -1)

        x = constrain_sharding(x, model.mesh, "batch")
        k, v = (project_heads(x, name).swapaxes(1, 2).astype(kv_dtype) for name in "kv")
        x = select_queries(x)
        attention_output = compute_attention(project_heads(x, "q"), k, v, jax.tree.map(select_queries, layout), layout)
        x += apply_projection(attention_output.reshape(x.shape), weights, "out", model.dtype)
        x = layer_norm(x, weights, "attention_norm", config.norm_epsilon)
        activation = apply_projection(x, weights, "up", model.dtype)
        x += apply_projection(activation * (1 + jax.lax.erf(activation * 0.5**0.5)) / 2, weights, "down", model.dtype)
        return layer_norm(x, weights, "mlp_norm", config.norm_epsilon)

    x = params["embed"][tokens].astype(jnp.float32) + params["token_types"][token_types]
    x += params["positions"][layout.position_ids + config.position_offset]
    x = layer_norm(x, params, "norm", config.norm_epsilon)
    if output_positions is None:
        return scan_layers(apply_layer, x, params["layers"])
    x = scan_layers(apply_layer, x, params["layers"], num_layers=config.num_layers - 1)
    last_layer = {name: stack[-1] for name, stack in params["layers"].items()}
    return apply_layer(x, last_layer, lambda x: jax.vmap(lambda row, positions: row[positions])(x, output_positions))


def compute_relevance_logits(model: Encoder, cls_hidden: Float[Array, "*batch hidden"]) -> Float[Array, "*batch"]:
    """Compute a cross-encoder's logit from the hidden state of a pair's first token."""
    pooled = jnp.tanh(apply_projection(cls_hidden, model.params, "pool", "float32"))
    return apply_projection(pooled, model.params, "score", "float32")[..., 0]
