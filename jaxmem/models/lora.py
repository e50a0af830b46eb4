"""Adding LoRA adapters to a decoder, and merging them into its weights."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import get_param_specs
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.param_specs import ParamSpec
from jaxmem.ops.layers import einsum_f32


def add_adapters(model: Decoder, lora_spec: LoRASpec, seed: int = 0) -> Decoder:
    """Add adapters, initialized as in PEFT. Each B starts at zero, so the model's outputs do not change."""
    config = replace(model.config, lora=lora_spec)
    specs = get_param_specs(config, model.mesh)["lora"]

    def init_matrix(index: int, key: str, spec: ParamSpec) -> Array:
        bound = spec.shape[1] ** -0.5 * key.endswith("_a")
        sample_uniform = partial(jax.random.uniform, shape=spec.array_shape, minval=-bound, maxval=bound)
        rng_key = jax.random.fold_in(jax.random.key(seed), index)
        return jax.jit(sample_uniform, out_shardings=spec.get_sharding(model.mesh))(rng_key)

    lora = {key: init_matrix(index, key, spec) for index, (key, spec) in enumerate(specs.items())}
    return replace(model, config=config, params=model.params | {"lora": lora})


def merge_lora_weight(model: Decoder, key: str, layer: int) -> Array:
    """Return one layer's weight `key`, with its adapter merged in if it has one."""
    weight, lora_spec = model.params["layers"][key][layer], model.config.lora
    if not lora_spec or key not in lora_spec.targets:
        return weight
    a, b = (model.params["lora"][f"{key}_{side}"][layer] for side in "ab")
    return _add_low_rank_product(weight, a, b * (lora_spec.alpha / lora_spec.rank))


@jax.jit
def _add_low_rank_product(weight: Array, a: Array, b: Array) -> Array:
    return weight.astype(jnp.float32) + einsum_f32("or,ri->oi", b, a)
