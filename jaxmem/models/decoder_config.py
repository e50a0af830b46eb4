"""A decoder's architecture, and the parameter specs derived from it."""

from dataclasses import dataclass, field

from jax.sharding import Mesh

from jaxmem.distributed.sharding import get_axis_size
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.moe import MoEConfig
from jaxmem.models.param_specs import ParamSpec, ParamSpecTree, make_linear_specs, stack_layer_specs, validate_divisible
from jaxmem.models.rope import RoPEConfig
from jaxmem.sid.space import SidSpace


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int  # Rows of the Hugging Face embedding table, which may exceed the number of tokens.
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RoPEConfig = field(default_factory=RoPEConfig)
    norm_epsilon: float = 1e-6
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_word_embeddings: bool = True
    overrides_tying: bool = False  # config.json ties the head, but the checkpoint stores a distinct one.
    moe: MoEConfig | None = None  # Each expert has `intermediate_size`.
    # SID tokens follow the last text token. Their embeddings are separate parameters, so that they can be trained and
    # projected onto without the text vocabulary. They have a separate head unless tied.
    sid_space: SidSpace | None = None
    first_sid_token_id: int = 0  # The number of text tokens, or 0 if unknown. Always set with `sid_space`.
    tie_sid_embeddings: bool = True
    lora: LoRASpec | None = None

    @property
    def text_vocab_size(self) -> int:
        """The number of embedding rows that belong to text tokens."""
        return self.first_sid_token_id or self.vocab_size

    @property
    def active_params_per_layer(self) -> int:
        """The number of a layer's matrix parameters that one token uses."""
        mlp_size = 3 * self.intermediate_size * (self.moe.num_experts_per_token if self.moe else 1)
        return self.hidden_size * (mlp_size + 2 * (self.num_heads + self.num_kv_heads) * self.head_dim)

    @property
    def sid_vocab_size(self) -> int:
        return sum(self.sid_space.levels) if self.sid_space else 0

    @property
    def sid_token_slice(self) -> slice:
        return slice(self.first_sid_token_id, self.first_sid_token_id + self.sid_vocab_size)


def get_kv_head_axis(config: DecoderConfig, mesh: Mesh) -> str | None:
    """Return the logical axis of the KV heads, or None to replicate them if the tensor axis is larger."""
    return None if get_axis_size(mesh, "kv_heads") > config.num_kv_heads else "kv_heads"


def get_param_specs(config: DecoderConfig, mesh: Mesh) -> ParamSpecTree:
    kv_axis = get_kv_head_axis(config, mesh)
    validate_divisible(mesh, "heads", config.num_heads)
    if kv_axis:
        validate_divisible(mesh, kv_axis, config.num_kv_heads)
    hidden, mlp_size = config.hidden_size, config.intermediate_size
    q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    layer = {
        "attention_norm": ParamSpec("input_layernorm.weight", (hidden,), (None,)),
        **make_linear_specs("q", "self_attn.q_proj", (q_size, hidden), ("heads", "embed"), config.qkv_bias),
        **make_linear_specs("k", "self_attn.k_proj", (kv_size, hidden), (kv_axis, "embed"), config.qkv_bias),
        **make_linear_specs("v", "self_attn.v_proj", (kv_size, hidden), (kv_axis, "embed"), config.qkv_bias),
        **make_linear_specs("out", "self_attn.o_proj", (hidden, q_size), ("embed", "heads"), config.out_bias),
        "mlp_norm": ParamSpec("post_attention_layernorm.weight", (hidden,), (None,)),
        **make_linear_specs("gate", "mlp.gate_proj", (mlp_size, hidden), ("mlp", "embed"), config.mlp_bias),
        **make_linear_specs("up", "mlp.up_proj", (mlp_size, hidden), ("mlp", "embed"), config.mlp_bias),
        **make_linear_specs("down", "mlp.down_proj", (hidden, mlp_size), ("embed", "mlp"), config.mlp_bias),
    }
    if config.moe:
        layer |= config.moe.get_param_specs(hidden, mlp_size)
    if config.qk_norm:
        layer["q_norm"] = ParamSpec("self_attn.q_norm.weight", (config.head_dim,), (None,))
        layer["k_norm"] = ParamSpec("self_attn.k_norm.weight", (config.head_dim,), (None,))
    specs: ParamSpecTree = {
        "embed": ParamSpec("model.embed_tokens.weight", (config.vocab_size, hidden), ("vocab", "embed")),
        "layers": stack_layer_specs(layer, "model.layers.{}.", config.num_layers),
        "norm": ParamSpec("model.norm.weight", (hidden,), (None,)),
    }
    if config.lora:
        specs["lora"] = config.lora.get_param_specs(specs["layers"])
    if not config.tie_word_embeddings:
        specs["head"] = ParamSpec("lm_head.weight", (config.vocab_size, hidden), ("vocab", "embed"))
    if config.sid_space:
        specs["sid_embed"] = ParamSpec("model.embed_tokens.weight", (config.sid_vocab_size, hidden), (None, "embed"))
        if not config.tie_sid_embeddings:
            specs["sid_head"] = ParamSpec("lm_head.weight", (config.sid_vocab_size, hidden), (None, "embed"))
    return specs
