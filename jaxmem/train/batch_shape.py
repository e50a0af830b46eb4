"""Selection of the row length and microbatch size that minimize the cost of a GRPO update.

Short rows make attention cheaper; long rows share more prefixes and need less padding. The selection depends only
on the samples, so a resumed run has the same floating-point rounding as an uninterrupted one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmem.config import TrainConfig
from jaxmem.distributed.sharding import get_axis_size, round_up
from jaxmem.models.decoder import Decoder
from jaxmem.ops.batching import MIN_BUCKET_LENGTH, get_bucket_length, next_power_of_two
from jaxmem.train.packing import PackedSequence, WeightedSample, pack_samples

# Every new shape needs a compilation, so round lengths are preferred. A length costs this fraction more for each
# significant bit after the leading one: 512 has none, 384 has one, and 288 has three.
LENGTH_BIT_PENALTY = 0.1
ATTENTION_COST_FACTOR = 5  # Cost of one query-key dimension, relative to applying one weight to one token.


class PackingPlan(NamedTuple):
    rows: list[PackedSequence]
    microbatch_size: int  # Rows over all devices.
    seq_len: int


def select_batch_shape(samples: Sequence[WeightedSample], model: Decoder, train_config: TrainConfig) -> PackingPlan:
    """Pack `samples` at the lowest estimated cost.

    A microbatch has at most `microbatch_rows * row_length` tokens per device, or a single longer sample.
    """
    config, num_devices = model.config, get_axis_size(model.mesh, "batch")
    params_per_layer = config.active_params_per_layer
    min_length = max(MIN_BUCKET_LENGTH, *(sample.input_length for sample in samples))
    max_length = max(train_config.row_length, get_bucket_length(min_length))
    token_budget = train_config.microbatch_rows * train_config.row_length

    def estimate_token_cost(length: int, num_bits: int) -> float:
        attention_cost = ATTENTION_COST_FACTOR * length * config.num_heads * config.head_dim / params_per_layer
        return (1 + LENGTH_BIT_PENALTY * num_bits) * (1 + attention_cost)

    token_costs = {max_length: estimate_token_cost(max_length, 0)} | {
        length: estimate_token_cost(length, num_bits)
        for num_bits in (3, 2, 1, 0)
        for exponent in range(MIN_BUCKET_LENGTH.bit_length() - 1, max_length.bit_length())
        for length in range(2**exponent, 2 ** (exponent + 1), max(2**exponent >> num_bits, 16))
        if min_length <= length <= max_length
    }
    # A lower bound for any packing: each distinct prefix and suffix once, and no padding.
    min_tokens = sum(map(len, {sample.prefix_key for sample in samples})) // samples[0].segment.tokens.itemsize
    min_tokens += sum({sample.dedup_key: sample.input_length - sample.prefix_length for sample in samples}.values())

    best_plan, best_cost = PackingPlan([], 0, 0), float("inf")
    for length in sorted(token_costs, key=token_costs.__getitem__):
        if min_tokens * token_costs[length] >= best_cost:
            break
        rows = pack_samples(samples, length)
        max_rows_per_device = max(next_power_of_two(token_budget // length + 1) // 2, 1)
        microbatch_size = num_devices * min(max_rows_per_device, next_power_of_two(-(-len(rows) // num_devices)))
        cost = round_up(len(rows), microbatch_size) * length * token_costs[length]
        if cost < best_cost:
            best_plan, best_cost = PackingPlan(rows, microbatch_size, length), cost
    return best_plan
