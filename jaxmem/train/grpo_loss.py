"""The GRPO loss: a clipped policy gradient with truncated importance sampling and a KL penalty."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxmem.config import GRPOConfig
from jaxmem.models.decoder import Decoder
from jaxmem.train.logprobs import compute_token_logprobs
from jaxmem.train.packing import Batch
from jaxmem.train.step import Metrics


class GRPOBatch(struct.PyTreeNode):
    """A microbatch, with its targets' log-probabilities under the reference policy and the policy that sampled them."""

    batch: Batch
    ref_logprobs: Float[Array, "batch target"] | None  # None without a KL penalty.
    old_logprobs: Float[Array, "batch target"] | None  # None if a step has one update, which is then on-policy.
    num_targets: Float[Array, ""] | float  # In the whole update; the denominator of the metrics.


@dataclass(frozen=True)
class GRPOLoss:
    config: GRPOConfig

    def __call__(self, model: Decoder, inputs: GRPOBatch) -> tuple[Array, Metrics]:
        config, targets = self.config, inputs.batch.targets
        logprobs, entropy = compute_token_logprobs(model, inputs.batch, config.temperature)
        old_logprobs = jax.lax.stop_gradient(logprobs) if inputs.old_logprobs is None else inputs.old_logprobs
        ratio = jnp.exp(logprobs - old_logprobs)
        unclipped = ratio * targets.advantage
        clipped = jnp.clip(ratio, 1 - config.clip, 1 + (config.clip_high or config.clip)) * targets.advantage
        loss = -jnp.where(clipped < unclipped, clipped, unclipped)
        # The sampler and the trainer round differently even with the same weights, especially in bfloat16.
        importance_ratio = jnp.exp(old_logprobs - targets.rollout_logprobs)
        if config.importance_cap:
            loss *= jnp.minimum(importance_ratio, config.importance_cap)
        metrics = {"entropy": entropy, "clip_share": clipped < unclipped, "ratio_error": jnp.abs(importance_ratio - 1)}
        if inputs.ref_logprobs is not None:
            ref_log_ratio = inputs.ref_logprobs - logprobs
            metrics["kl"] = jnp.expm1(ref_log_ratio) - ref_log_ratio
            loss += config.kl * metrics["kl"]
        metrics = jax.tree.map(lambda x: jnp.where(targets.weight != 0, x, 0).sum() / inputs.num_targets, metrics)
        return (targets.weight * loss).sum(), metrics
