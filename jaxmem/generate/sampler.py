"""The sampler's host-side scheduler: it assigns conversations to sequence slots, and launches prefill and decode.

Its decisions depend only on the prompts and the sampled tokens, so all hosts make the same ones.
See `kv_cache` for prefix groups and sequence slots, and `loop` for programs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxmem.config import Sampling
from jaxmem.distributed.sharding import get_axis_size, round_up, shard_host_array
from jaxmem.generate.inference_params import prepare_sampling_model
from jaxmem.generate.kv_cache import (
    MIN_CACHE_CAPACITY,
    CacheShape,
    SharedPrefixKVCache,
    get_kv_bytes_per_token,
    insert_prefix,
    prefill_chunk,
    prefill_prefixes,
    resize_cache,
)
from jaxmem.generate.loop import (
    OP_FORCED,
    OP_IDLE,
    OP_OCCUPIED_SID,
    OP_TEXT,
    DecodeState,
    Instruction,
    compile_template,
    decode,
)
from jaxmem.models.decoder import Decoder
from jaxmem.ops.batching import (
    batch_by_device,
    get_batch_token_budget,
    get_bucket_length,
    get_default_max_num_seqs,
    get_kv_cache_budget,
    next_power_of_two,
    pad_sequences,
)
from jaxmem.sid.trie import Trie, get_token_levels_and_codes
from jaxmem.types import Address, Segment, Text, get_common_prefix_length

PREFILL_CHUNK_SIZE = 256  # Tokens per slot and call, which bounds the size of the attention logits.
REFILL_DIVISOR = 8  # If prompts are queued, decoding pauses to admit them once 1/8 of the groups have finished.
MIN_COMPLETIONS_PER_CALL = 4  # Multi-turn decoding pauses only if it can return at least this many completions.


@dataclass(frozen=True)
class Prompt:
    """A generation request for `Sampler`.

    Args:
        tokens: Token ids of the conversation so far.
        form: The response template, a sequence of `Text` (free text), `Address` (one SID) and token ids to force.
        seed: Random seed of the reply.
    """

    tokens: Sequence[int] | np.ndarray
    form: Sequence[Text | Address | int]
    seed: int = 0


class Completion(NamedTuple):
    """The reply to one `Prompt`.

    Attributes:
        segment: The prompt and reply tokens, with the sampling log-probabilities. Forced tokens have no loss.
        truncated: Whether the reply ended because its last `Text` reached `max_tokens`.
        addresses: The codes of each SID that an `Address` generated.
    """

    segment: Segment
    truncated: bool
    addresses: tuple[tuple[int, ...], ...]


@dataclass
class _Conversation:
    group_index: int
    slot_index: int
    tokens: np.ndarray  # The first `prefix_length + suffix_length` of these are in the KV cache.
    program: list[Instruction] = field(default_factory=list)  # Empty between turns.
    outputs: list[tuple[np.ndarray, ...]] = field(default_factory=list)  # DecodeOutput's fields, per `decode` call.

    @property
    def cache_index(self) -> tuple[int, int]:
        return self.group_index, self.slot_index


class Sampler:
    """Continuous-batching generation on token ids, for one set of weights.

    Conversations with a common prefix form a group, whose prefix is computed and cached once. A conversation keeps
    its sequence slot and KV cache until it is released, and a fully released group is refilled from the queued
    prompts. A reply depends only on its prompt and seed, up to floating-point rounding.

    Args:
        model: The model to sample from.
        sampling: Temperature, top-k and top-p. Temperature 0 is greedy. Top-k is applied before top-p, and the
            returned log-probabilities are those before either.
        stop: Token ids that end a reply.
        group: Sequence slots per prefix group, usually the number of replies per prompt.
        max_num_seqs: Maximum conversations per device. With 0, the platform's default, reduced so that the first
            prompts and their replies fit into a fifth of the device's memory (2 GiB on a CPU).
        trie: The SIDs that `Address(occupied=True)` may generate.
    """

    def __init__(
        self,
        model: Decoder,
        sampling: Sampling,
        stop: Sequence[int] = (),
        *,
        group: int = 1,
        max_num_seqs: int = 0,
        trie: Trie | None = None,
    ) -> None:
        self._model = prepare_sampling_model(model)
        self._sampling, self._trie = sampling, trie
        self._stop_token_ids = np.array(stop, np.int32)
        self._num_devices = get_axis_size(model.mesh, "batch")
        self._max_groups = max((max_num_seqs or get_default_max_num_seqs()) // group, 1) * self._num_devices
        self._limit_by_memory = not max_num_seqs
        self._shape = CacheShape(0, group, 0, 0)
        self._cache: SharedPrefixKVCache | None = None
        self._state = DecodeState(np.zeros((0, group, 2, 3), np.int32), *np.zeros((7, 0, group), np.int32))
        self._conversations: dict[int, _Conversation] = {}
        self._is_multi_turn = False  # Set once any conversation requests a second reply.

    def sample(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """Generate one reply per prompt, and release its KV cache.

        Args:
            prompts: The requests. Identical token sequences share a prefix group.

        Returns:
            One completion per prompt, in order, with the fields `segment`, `truncated` and `addresses`.

        Raises:
            ValueError: If a prompt or its template is empty, or an `Address` lacks the SID tokens or trie it needs.
            FloatingPointError: If the model's logits are not finite, or the trie is empty.
        """
        # Negative ids cannot collide with those that callers pass to `generate_completions`.
        pending = {-1 - index: prompt for index, prompt in enumerate(prompts)}
        completions = {}
        while pending:
            for conversation_id, completion in self.generate_completions(pending).items():
                completions[conversation_id] = completion
                self.release_conversation(conversation_id)
                del pending[conversation_id]
        return [completions[-1 - index] for index in range(len(prompts))]

    def generate_completions(self, prompts: Mapping[int, Prompt]) -> dict[int, Completion]:
        """Generate until at least one reply is complete, and keep the KV cache for later turns.

        Args:
            prompts: Requests by conversation id. Pass unfinished requests again in the next call.

        Returns:
            The finished replies by conversation id.

        Raises:
            RuntimeError: If all groups belong to conversations that are neither in `prompts` nor released.
        """
        self._is_multi_turn |= bool(self._select_idle(prompts))
        has_queue = self._admit_requests({id_: p for id_, p in prompts.items() if id_ not in self._conversations})
        self._start_turns(self._select_idle(prompts))
        running = {id_: conversation for id_, conversation in self._conversations.items() if conversation.program}
        if not running:
            raise RuntimeError(
                f"No prompt can be scheduled: {len(self._conversations)} idle conversations occupy all prefix groups. "
                "Continue them or call release_conversation."
            )
        exit_groups = exit_slots = 0
        if has_queue:
            num_running_groups = len({conversation.group_index for conversation in running.values()})
            exit_groups = max(num_running_groups - max(self._shape.num_groups // REFILL_DIVISOR, 1), 0)
        if self._is_multi_turn:  # Return once half are done, so that a few long replies do not block the next turns.
            exit_slots = max(min(len(running) // 2, len(running) - MIN_COMPLETIONS_PER_CALL), 0)
        while (is_active := self._get_active_mask()).any(1).sum() > exit_groups and is_active.sum() > exit_slots:
            self._run_decode(list(running.values()), (exit_groups, exit_slots))
        if not self._is_multi_turn:  # Return only whole groups, which can then be refilled.
            is_active = is_active | is_active.any(1, keepdims=True)
        finished_ids = [id_ for id_, conversation in running.items() if not is_active[conversation.cache_index]]
        return {id_: self._finish_turn(running[id_]) for id_ in finished_ids}

    def release_conversation(self, conversation_id: int) -> None:
        """Free a conversation's sequence slot.

        Args:
            conversation_id: An id passed to `generate_completions`. Unknown ids are ignored.
        """
        if conversation := self._conversations.pop(conversation_id, None):
            self._state.program[conversation.cache_index] = OP_IDLE
        if not self._conversations:  # Free the device memory for the samplers of other roles.
            self._cache = None

    def compile_program(self, prompt: Prompt) -> list[Instruction]:
        """Validate a prompt and compile its response template.

        Args:
            prompt: The request to check.

        Returns:
            The instructions for the decode loop.

        Raises:
            ValueError: If this sampler cannot generate a reply to `prompt`.
        """
        space, template = self._model.config.sid_space, prompt.form
        program = compile_template(template, len(space.levels) if space else 0)
        if not space and any(isinstance(part, Address) for part in template):
            raise ValueError(f"An Address requires a model with SID tokens; received form={template}")
        if self._trie is None and any(instruction.opcode == OP_OCCUPIED_SID for instruction in program):
            raise ValueError(f"Address(occupied=True) requires a trie; received trie=None and form={template}")
        if not (len(prompt.tokens) and program) or min(instruction.max_tokens for instruction in program) < 1:
            raise ValueError(
                "A prompt requires tokens and a non-empty form in which every max_tokens is positive; "
                f"received {len(prompt.tokens)} tokens and form={template}"
            )
        return program

    def _select_idle(self, prompts: Mapping[int, Prompt]) -> dict[int, Prompt]:
        """Return the prompts of conversations that have a slot but no turn in progress."""
        conversations = self._conversations
        return {id_: p for id_, p in prompts.items() if id_ in conversations and not conversations[id_].program}

    def _admit_requests(self, prompts: Mapping[int, Prompt]) -> bool:
        """Assign free groups to new conversations and prefill their prefixes. Return whether any remain queued."""
        used_groups = {conversation.group_index for conversation in self._conversations.values()}
        free_groups = [group for group in range(self._max_groups) if group not in used_groups]
        if not (prompts and free_groups):
            return bool(prompts)
        id_groups = _group_prompts(prompts, self._shape.group_size)
        prompt_groups = [[prompts[id_] for id_ in ids] for ids in id_groups[: len(free_groups)]]
        prefixes = list(map(_get_shared_prefix, prompt_groups))
        if self._limit_by_memory and not self._shape.num_groups:
            self._max_groups = min(self._max_groups, self._count_groups_in_budget(prompt_groups, prefixes))
        prefixes = prefixes[: self._max_groups]
        groups, lengths = free_groups[: len(prefixes)], list(map(len, prefixes))
        self._ensure_capacity(num_groups=groups[-1] + 1, prefix_length=get_bucket_length(max(lengths)))
        self._cache = self._cache or resize_cache(self._model, None, self._shape)
        for group, ids, prefix in zip(groups, id_groups, prefixes, strict=False):
            self._conversations |= {id_: _Conversation(group, slot, prefix) for slot, id_ in enumerate(ids)}
            self._state.prefix_length[group], self._state.suffix_length[group] = len(prefix), 0
        for index_by_row, local_indices, seq_len in self._batch_groups(groups, lengths, get_batch_token_budget()):
            batch_size = len(local_indices)
            rows = [prefixes[index_by_row[row]].tolist() if row in index_by_row else [0] for row in range(batch_size)]
            host_inputs = (local_indices, *pad_sequences(rows, batch_size, seq_len))
            indices, *inputs = shard_host_array(host_inputs, self._model.mesh, "batch")
            self._cache = insert_prefix(self._model, self._cache, indices, prefill_prefixes(self._model, *inputs))
        return len(id_groups) > len(groups)

    def _count_groups_in_budget(self, prompt_groups: Sequence[Sequence[Prompt]], prefixes: Sequence[np.ndarray]) -> int:
        """Return how many groups like these, with maximum-length replies, fit into the KV cache's memory budget."""
        max_suffix_length = max(
            len(prompt.tokens) - len(prefix) + sum(step.max_tokens for step in self.compile_program(prompt))
            for prompts, prefix in zip(prompt_groups, prefixes, strict=True)
            for prompt in prompts
        )
        prefix_capacity = next_power_of_two(max(map(len, prefixes)))
        group_capacity = prefix_capacity + self._shape.group_size * next_power_of_two(max_suffix_length - 1)
        group_bytes = group_capacity * get_kv_bytes_per_token(self._model)
        return max(get_kv_cache_budget(self._model.mesh) // group_bytes, 1) * self._num_devices

    def _start_turns(self, prompts: Mapping[int, Prompt]) -> None:
        """Load the programs and prefill the prompts. Each slot reuses the cached tokens that its prompt starts with."""
        for conversation_id, prompt in prompts.items():
            conversation, tokens = self._conversations[conversation_id], np.asarray(prompt.tokens, np.int32)
            program = conversation.program = self.compile_program(prompt)
            self._ensure_capacity(program_length=len(program) + 1)
            state, index = self._state, conversation.cache_index
            cached_tokens = conversation.tokens[: state.prefix_length[index] + state.suffix_length[index]]
            reused_length = get_common_prefix_length(cached_tokens, tokens[:-1])
            state.prefix_length[index] = min(state.prefix_length[index], reused_length)
            state.suffix_length[index] = reused_length - state.prefix_length[index]
            state.instruction_index[index] = state.num_generated[index] = state.trie_node[index] = 0
            state.program[index] = OP_IDLE
            state.program[index][: len(program)] = program
            state.seed[index], state.last_token[index], conversation.tokens = prompt.seed, tokens[-1], tokens
        while self._prefill_next_chunks([self._conversations[id_] for id_ in prompts]):
            pass

    def _prefill_next_chunks(self, conversations: Sequence[_Conversation]) -> bool:
        """Prefill one chunk of each prompt, excluding its last token. Return whether any tokens were prefilled."""
        chunks = defaultdict[int, dict[int, np.ndarray]](dict)  # By group, then by slot.
        for conversation in conversations:
            group, slot = conversation.cache_index
            prefix_length = self._state.prefix_length[group, slot]
            uncached_tokens = conversation.tokens[prefix_length + self._state.suffix_length[group, slot] : -1]
            if len(uncached_tokens):
                chunks[group][slot] = uncached_tokens[:PREFILL_CHUNK_SIZE]
                self._ensure_capacity(suffix_length=len(conversation.tokens) - prefix_length)
        groups, state, group_size = list(chunks), self._state, self._shape.group_size
        lengths = [max(map(len, chunks[group].values())) for group in groups]
        token_budget = get_batch_token_budget() // group_size
        for index_by_row, local_indices, seq_len in self._batch_groups(groups, lengths, token_budget):
            tokens = np.zeros((len(local_indices), group_size, seq_len), np.int32)
            prefix_lengths, suffix_lengths = np.zeros((2, *tokens.shape[:2]), np.int32)
            token_mask = np.zeros(tokens.shape, bool)
            for row, index in index_by_row.items():
                group = groups[index]
                prefix_lengths[row], suffix_lengths[row] = state.prefix_length[group], state.suffix_length[group]
                for slot, chunk in chunks[group].items():
                    tokens[row, slot, : len(chunk)], token_mask[row, slot, : len(chunk)] = chunk, True
                    state.suffix_length[group, slot] += len(chunk)
            inputs = (local_indices, tokens, prefix_lengths, suffix_lengths, token_mask)
            self._cache = prefill_chunk(self._model, self._cache, *shard_host_array(inputs, self._model.mesh, "batch"))
        return bool(groups)

    def _run_decode(self, conversations: Sequence[_Conversation], exit_counts: tuple[int, int]) -> None:
        self._ensure_capacity(suffix_length=self._state.suffix_length[self._get_active_mask()].max() + 1)
        # Groups are numbered round-robin over devices, but a device's shard is a contiguous range of the array.
        device_order = np.arange(self._shape.num_groups).reshape(-1, self._num_devices).T.ravel()
        inverse_order = np.argsort(device_order)
        state = shard_host_array(jax.tree.map(itemgetter(device_order), self._state), self._model.mesh, "batch")
        with_text = any(step.opcode == OP_TEXT for conversation in conversations for step in conversation.program)
        options = self._stop_token_ids, np.array(exit_counts, np.int32), self._sampling, with_text
        self._cache, *results = decode(self._model, self._trie, self._cache, state, *options)
        state, outputs = jax.device_get(results)
        self._state = jax.tree.map(itemgetter(inverse_order), state)
        output_arrays = jax.tree.leaves(outputs)
        for conversation in conversations:
            row, slot = inverse_order[conversation.group_index], conversation.slot_index
            steps = np.flatnonzero(outputs.opcode[:, row, slot] != OP_IDLE)
            conversation.outputs.append(tuple(array[steps, row, slot] for array in output_arrays))

    def _finish_turn(self, conversation: _Conversation) -> Completion:
        config = self._model.config
        opcodes, reply, logprobs, allowed_mask = map(np.concatenate, zip(*conversation.outputs, strict=True))
        is_sampled = opcodes != OP_FORCED
        if not np.isfinite(logprobs[is_sampled]).all():
            raise FloatingPointError("Sampling failed: the model's logits are not finite, or the trie contains no SID")
        loss_mask = np.concatenate([np.zeros(len(conversation.tokens), bool), is_sampled])
        end_token_ids = [*self._stop_token_ids, conversation.program[-1].operand]
        truncated = opcodes[-1] == OP_TEXT and reply[-1] not in end_token_ids
        conversation.tokens = np.concatenate([conversation.tokens, reply])
        conversation.program, conversation.outputs = [], []
        sids: list[list[int]] = []
        if space := config.sid_space:
            sid_tokens = reply[opcodes >= OP_OCCUPIED_SID] - config.first_sid_token_id
            sids = get_token_levels_and_codes(space.levels)[1][sid_tokens].reshape(-1, len(space.levels)).tolist()
        segment = Segment(conversation.tokens, loss_mask, allowed_mask[is_sampled], logprobs[is_sampled])
        return Completion(segment, bool(truncated), tuple(map(tuple, sids)))

    def _get_active_mask(self) -> np.ndarray:
        opcodes = self._state.program[..., 0]
        return np.take_along_axis(opcodes, self._state.instruction_index[..., None], axis=2)[..., 0] != OP_IDLE

    def _batch_groups(
        self, groups: Sequence[int], lengths: Sequence[int], token_budget: int
    ) -> Iterator[tuple[dict[int, int], np.ndarray, int]]:
        """Yield ({batch row: index into `groups`}, each row's local group index, seq_len) for each batch."""
        num_devices = self._num_devices
        devices = [group % num_devices for group in groups]
        for index_by_row, batch_size, seq_len in batch_by_device(lengths, devices, token_budget, num_devices):
            local_indices = np.full(batch_size, self._shape.num_groups, np.int32)  # Out of range for padding rows.
            local_indices[list(index_by_row)] = [groups[index] // num_devices for index in index_by_row.values()]
            yield index_by_row, local_indices, seq_len

    def _ensure_capacity(
        self, num_groups: int = 0, prefix_length: int = 0, suffix_length: int = 0, program_length: int = 0
    ) -> None:
        """Grow the cache and the state to powers of two, so that memory follows usage and few shapes are compiled."""
        old, program_capacity = self._shape, self._state.program.shape[2]
        fits_tokens = prefix_length <= old.prefix_capacity and suffix_length <= old.suffix_capacity
        if num_groups <= old.num_groups and fits_tokens and program_length <= program_capacity:
            return
        rounded_groups = min(round_up(next_power_of_two(num_groups), self._num_devices), self._max_groups)
        num_groups = rounded_groups if num_groups > old.num_groups else old.num_groups
        prefix_capacity = next_power_of_two(max(prefix_length, old.prefix_capacity, MIN_CACHE_CAPACITY))
        suffix_capacity = next_power_of_two(max(int(suffix_length), old.suffix_capacity, MIN_CACHE_CAPACITY))
        self._shape = CacheShape(num_groups, old.group_size, prefix_capacity, suffix_capacity)
        if self._shape != old:
            self._cache = resize_cache(self._model, self._cache, self._shape)
        group_padding = (0, num_groups - old.num_groups)
        program_padding = (0, next_power_of_two(max(program_length, program_capacity)) - program_capacity)
        state = jax.tree.map(lambda x: np.pad(x, [group_padding] + [(0, 0)] * (x.ndim - 1)), self._state)
        self._state = state.replace(program=np.pad(state.program, [(0, 0), (0, 0), program_padding, (0, 0)]))


def _get_shared_prefix(prompts: Sequence[Prompt]) -> np.ndarray:
    """Return the common prefix of `prompts`, excluding each one's last token, which is the first decode input."""
    tokens = [np.asarray(prompt.tokens, np.int32) for prompt in prompts]
    return tokens[0][: min(get_common_prefix_length(tokens[0], other[:-1]) for other in tokens)]


def _group_prompts(prompts: Mapping[int, Prompt], group_size: int) -> list[list[int]]:
    """Partition conversation ids into groups: identical prompts together, then all unique prompts together."""
    ids_by_tokens = defaultdict[bytes, list[int]](list)
    for conversation_id, prompt in prompts.items():
        ids_by_tokens[np.asarray(prompt.tokens, np.int32).tobytes()].append(conversation_id)
    clusters = [ids for ids in ids_by_tokens.values() if len(ids) > 1]
    clusters.append([ids[0] for ids in ids_by_tokens.values() if len(ids) == 1])
    return [ids[start : start + group_size] for ids in clusters for start in range(0, len(ids), group_size)]
