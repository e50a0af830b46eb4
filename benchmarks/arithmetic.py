"""The minimum FLOPs and memory traffic of decoder workloads, which determine a case's roofline time."""

import numpy as np

from benchmarks.common import Phase
from jaxmem.capacity.roofline import count_layer_flops, count_logits_flops
from jaxmem.models.decoder_config import DecoderConfig

ADAMW_ACCESSES_PER_PARAM = 7


def estimate_forward(
    config: DecoderConfig, dtype: str, token_count: float, context_length: float, logits_count: float = 0
) -> Phase:
    """Estimate one pass in which each token attends to `context_length` tokens and `logits_count` have logits."""
    flops = token_count * count_layer_flops(config, context_length) + logits_count * count_logits_flops(config)
    param_count = config.num_layers * config.active_params_per_layer
    if logits_count:
        param_count += config.vocab_size * config.hidden_size
    return Phase(flops, param_count * np.dtype(dtype).itemsize)


def estimate_sampling(
    config: DecoderConfig, dtype: str, prompt_count: int, group_size: int, prompt_length: int, reply_length: int
) -> list[Phase]:
    """Estimate one prefill of the prompts, and one decode step per reply token."""
    batch_size = prompt_count * group_size
    prefill = estimate_forward(config, dtype, prompt_count * prompt_length, prompt_length / 2)
    context_lengths = range(prompt_length, prompt_length + reply_length)
    return [prefill, *(estimate_forward(config, dtype, batch_size, length, batch_size) for length in context_lengths)]


def estimate_training(
    config: DecoderConfig,
    pass_count: float,
    update_count: float,
    token_count: float,
    context_length: float,
    logits_count: float,
) -> list[Phase]:
    """Estimate the FLOPs of `pass_count` forward passes, and `update_count` AdamW updates of all weights."""
    flops, param_bytes = estimate_forward(config, "float32", token_count, context_length, logits_count)
    return [Phase(pass_count * flops), Phase(0, ADAMW_ACCESSES_PER_PARAM * update_count * param_bytes)]
