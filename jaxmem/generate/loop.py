"""The on-device decode loop. Each sequence slot executes a program: its response template, compiled to instructions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxmem.config import Sampling
from jaxmem.distributed.sharding import constrain_sharding
from jaxmem.generate.kv_cache import SharedPrefixKVCache, constrain_cache_sharding, forward_with_cache
from jaxmem.generate.token_sampling import VOCAB_BLOCK_SIZE, sample_token
from jaxmem.models.decoder import Decoder, compute_sid_logits
from jaxmem.ops.layers import apply_linear, prevent_hoisting
from jaxmem.sid.trie import Trie, get_token_levels_and_codes
from jaxmem.types import Address, Text

# The operand of OP_TEXT is the token that ends the text (or -1), of OP_FORCED the token to emit, and of the two SID
# opcodes the SID level. Only OP_TEXT emits more than one token. `opcode >= OP_OCCUPIED_SID` tests for a SID opcode.
OP_IDLE, OP_TEXT, OP_FORCED, OP_OCCUPIED_SID, OP_ANY_SID = range(5)

MAX_DECODE_STEPS = 128  # Per call of `decode`.
MIN_DECODE_STEPS = 8  # Before `decode` returns because few slots are active, so that short replies finish together.


class Instruction(NamedTuple):
    opcode: int
    operand: int
    max_tokens: int = 1


def compile_template(template: Sequence[Text | Address | int], num_levels: int) -> list[Instruction]:
    """Compile a response template whose strings are already token ids, for SIDs of `num_levels` levels."""
    program: list[Instruction] = []
    for part in template:
        if isinstance(part, Text):
            program.append(Instruction(OP_TEXT, -1 if part.until is None else int(part.until), part.max_tokens))
        elif isinstance(part, Address):
            opcode = OP_OCCUPIED_SID if part.occupied else OP_ANY_SID
            program += [Instruction(opcode, level) for level in range(num_levels)]
        else:
            program.append(Instruction(OP_FORCED, part))
    return program


class DecodeState(struct.PyTreeNode):
    """The state of every sequence slot. Between calls of `decode`, the host holds it as NumPy arrays."""

    program: Int[Any, "group slot instruction 3"]  # The last instruction is always OP_IDLE.
    seed: Int[Any, "group slot"]
    last_token: Int[Any, "group slot"]  # The next model input; not yet in the KV cache.
    prefix_length: Int[Any, "group slot"]  # Tokens of the group's prefix that this sequence uses.
    suffix_length: Int[Any, "group slot"]
    instruction_index: Int[Any, "group slot"]
    num_generated: Int[Any, "group slot"]  # Tokens emitted by the current instruction.
    trie_node: Int[Any, "group slot"]


class DecodeOutput(struct.PyTreeNode):
    opcode: Int[Array, "step group slot"]
    token: Int[Array, "step group slot"]
    logprob: Float[Array, "step group slot"]
    allowed_mask: Bool[Array, "step group slot sid"]


@partial(jax.jit, static_argnames=("sampling", "with_text"), donate_argnames="cache")
def decode(
    model: Decoder,
    trie: Trie | None,
    cache: SharedPrefixKVCache,
    state: DecodeState,
    stop_token_ids: Int[Array, " token"],
    exit_counts: Int[Array, " 2"],
    sampling: Sampling,
    with_text: bool,
) -> tuple[SharedPrefixKVCache, DecodeState, DecodeOutput]:
    """Decode for up to MAX_DECODE_STEPS steps.

    The loop exits early when a suffix cache is full, or when the number of active groups or of active slots falls to
    its entry in `exit_counts`. If `with_text` is False, no program may contain OP_TEXT, and text logits are skipped.
    """

    def should_continue(carry: tuple) -> Array:
        step, cache, state, _ = carry
        is_active = _get_current_instruction(state)[0] != OP_IDLE
        is_full = is_active & (state.suffix_length >= cache.suffix[0].shape[-2])
        has_enough_groups = is_active.any(1).sum() > exit_counts[0]
        has_enough_work = has_enough_groups & ((is_active.sum() > exit_counts[1]) | (step < MIN_DECODE_STEPS))
        return (step < MAX_DECODE_STEPS) & has_enough_work & ~is_full.any()

    def decode_step(carry: tuple) -> tuple:
        step, cache, state, outputs = carry
        is_active = _get_current_instruction(state)[0][..., None] != OP_IDLE
        step, step_model = prevent_hoisting(step, model)
        hidden, cache = forward_with_cache(
            step_model, cache, state.last_token[..., None], state.prefix_length, state.suffix_length, is_active
        )
        output = _sample_next_tokens(step_model, trie, state, hidden[:, :, 0], sampling, with_text)
        outputs = jax.tree.map(lambda buffer, value: buffer.at[step].set(value), outputs, output)
        return step + 1, cache, _advance_state(model, state, output.token, stop_token_ids), outputs

    shape = (MAX_DECODE_STEPS, *state.last_token.shape)
    zeros = jnp.zeros(shape, jnp.int32)
    outputs = DecodeOutput(zeros, zeros, jnp.zeros(shape), jnp.zeros((*shape, model.config.sid_vocab_size), bool))
    _, cache, state, outputs = jax.lax.while_loop(should_continue, decode_step, (0, cache, state, outputs))
    # Replicated, because every host must make the same scheduling decisions.
    state, outputs = jax.tree.map(lambda x: constrain_sharding(x, model.mesh), (state, outputs))
    return constrain_cache_sharding(model, cache), state, outputs


def _get_current_instruction(state: DecodeState) -> tuple[Array, ...]:
    """Return (opcode, operand, max_tokens), each of shape [group, slot]."""
    instruction = jnp.take_along_axis(state.program, state.instruction_index[..., None, None], axis=2)
    return jnp.unstack(instruction[:, :, 0], axis=-1)


def _sample_next_tokens(
    model: Decoder, trie: Trie | None, state: DecodeState, hidden: Array, sampling: Sampling, with_text: bool
) -> DecodeOutput:
    """Return one step's output, sampled from the concatenated text and SID logits."""
    config = model.config
    opcode, operand, _ = _get_current_instruction(state)
    is_constrained = opcode[..., None] >= OP_OCCUPIED_SID
    allowed_mask = jnp.zeros((*opcode.shape, 0), bool)
    logit_parts, num_text_logits = [], 0
    if with_text or not config.sid_space:
        num_text_logits = len(model.text_head)
        text_mask = ~is_constrained & (jnp.arange(num_text_logits) < config.text_vocab_size)
        logit_parts.append(jnp.where(text_mask, apply_linear(hidden, model.text_head, model.dtype), -jnp.inf))
    if config.sid_space:
        allowed_mask = is_constrained & (get_token_levels_and_codes(config.sid_space.levels)[0] == operand[..., None])
        if trie is not None:
            level = jnp.where(opcode == OP_OCCUPIED_SID, operand, 0)
            leaf_counts = jax.vmap(jax.vmap(trie.get_child_leaf_counts))(level, state.trie_node)
            allowed_mask &= (leaf_counts > 0) | (opcode[..., None] == OP_ANY_SID)
        sid_logits = jnp.where(allowed_mask | ~is_constrained, compute_sid_logits(model, hidden), -jnp.inf)
        padding = [(0, 0), (0, 0), (0, -config.sid_vocab_size % VOCAB_BLOCK_SIZE)]
        logit_parts.append(jnp.pad(sid_logits, padding, constant_values=-jnp.inf))

    @jax.vmap
    @jax.vmap
    def sample_slots(logits: Array, seed: Array, position: Array) -> tuple[Array, Array]:
        return sample_token(logits, jax.random.fold_in(jax.random.key(seed), position), sampling)

    logits = constrain_sharding(jnp.concatenate(logit_parts, axis=-1), model.mesh, "batch")
    index, logprob = sample_slots(logits, state.seed, state.prefix_length + state.suffix_length)
    token = jnp.where(index < num_text_logits, index, index - num_text_logits + config.first_sid_token_id)
    return DecodeOutput(opcode, jnp.where(opcode == OP_FORCED, operand, token), logprob, allowed_mask)


def _advance_state(model: Decoder, state: DecodeState, token: Array, stop_token_ids: Array) -> DecodeState:
    opcode, operand, max_tokens = _get_current_instruction(state)
    is_active, ends_text = opcode != OP_IDLE, (opcode == OP_TEXT) & (token == operand)
    ends_reply = (opcode == OP_TEXT) & ~ends_text & (token[..., None] == stop_token_ids).any(-1)
    ends_instruction = is_active & (ends_text | (state.num_generated + 1 >= max_tokens))
    node = state.trie_node
    if space := model.config.sid_space:
        sid_index = token - model.config.first_sid_token_id
        level, code = (jnp.asarray(table)[sid_index] for table in get_token_levels_and_codes(space.levels))
        child_node = node * jnp.array(space.levels)[level] + code
        node = jnp.where((opcode >= OP_OCCUPIED_SID) & (level + 1 < len(space.levels)), child_node, 0)
    return state.replace(
        last_token=jnp.where(is_active, token, state.last_token),
        suffix_length=state.suffix_length + is_active,
        instruction_index=jnp.where(ends_reply, state.program.shape[2] - 1, state.instruction_index + ends_instruction),
        num_generated=jnp.where(ends_instruction, 0, state.num_generated + is_active),
        trie_node=node,
    )
