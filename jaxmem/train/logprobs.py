"""Log-probabilities of a batch's target tokens, under the same SID constraints as when they were sampled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmem.models.decoder import Decoder, compute_sid_logits, forward
from jaxmem.ops.chunked_logprobs import compute_softmax_stats
from jaxmem.train.packing import Batch


class TokenLogprobs(NamedTuple):
    logprob: Float[Array, "batch target"]
    entropy: Float[Array, "batch target"]  # A metric only; it has no gradient.


def compute_target_states(model: Decoder, batch: Batch) -> Float[Array, "batch target hidden"]:
    """Return the hidden state that predicts each target."""
    hidden = forward(model, batch.tokens, batch.layout)
    return jnp.take_along_axis(hidden, batch.targets.hidden_index[..., None], axis=1)


def compute_token_logprobs(model: Decoder, batch: Batch, temperature: float = 1.0) -> TokenLogprobs:
    """Normalize each target over its allowed SID tokens, or over all tokens if it is unconstrained. Padding gets 0."""
    targets, config = batch.targets, model.config
    hidden = compute_target_states(model, batch) / temperature
    is_target = targets.weight != 0
    is_unconstrained = is_target & ~targets.allowed_mask.any(-1)
    text_stats = compute_softmax_stats(
        hidden,
        model.text_head,
        targets.token,
        is_unconstrained,
        vocab_size=config.text_vocab_size,  # Later rows of the head are padding, or superseded by the SID head.
        mesh=model.mesh,
        dtype=model.dtype,
        platform=model.target_platform,
    )

    # A two-level softmax: the classes are the SID tokens, plus one last class for all text tokens together.
    logits = text_stats.logsumexp[..., None]
    if config.sid_space:
        logits = jnp.concatenate([compute_sid_logits(model, hidden), logits], axis=-1)
    sid_mask = targets.allowed_mask | is_unconstrained[..., None]
    class_mask = jnp.concatenate([sid_mask, (is_unconstrained | ~is_target)[..., None]], axis=-1)
    class_logprobs = jax.nn.log_softmax(jnp.where(class_mask, logits, jnp.finfo(jnp.float32).min))

    is_text = targets.token < config.text_vocab_size
    target_class = jnp.where(is_text, config.sid_vocab_size, targets.token - config.first_sid_token_id)
    logprob = jnp.take_along_axis(class_logprobs, target_class[..., None], axis=-1)[..., 0]
    logprob += jnp.where(is_text, text_stats.target_logit - text_stats.logsumexp, 0)
    entropy = jax.scipy.special.entr(jnp.exp(class_logprobs)).sum(-1)
    entropy += jnp.exp(class_logprobs[..., -1]) * text_stats.entropy
    return TokenLogprobs(jnp.where(is_target, logprob, 0), jax.lax.stop_gradient(jnp.where(is_target, entropy, 0)))
