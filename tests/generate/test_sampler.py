from dataclasses import replace

import numpy as np
import pytest
import torch

import jaxmem
from jaxmem.config import Sampling
from jaxmem.generate import kv_cache, loop, sampler
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.hf.source import load_tokenizer, resolve_model_directory
from jaxmem.sid.trie import Trie
from jaxmem.types import Address, Text
from tests import toy

SAMPLING = Sampling(temperature=0.8)
OCCUPIED = [(0, 1, 2), (3, 0, 0), (3, 2, 1), (4, 3, 1)]
TRIE = Trie.from_codes(toy.SPACE.levels, OCCUPIED)
STOP = list(range(20, 80))  # Many stop tokens, so that reply lengths vary.


def make_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 600, count).tolist()


def get_replies(completions):
    return [completion.segment.tokens[completion.segment.loss_mask].tolist() for completion in completions]


def make_sampler(model, stop=(), **options):
    """Create a sampler with at most 2 groups of 2 slots by default, so that tests share compiled programs.

    For the same reason, `stop` is padded to the length of `STOP` with an id that no token has.
    """
    stop = [*stop, *[-1] * (len(STOP) - len(stop))]
    return Sampler(model, SAMPLING, stop, **{"group": 2, "max_num_seqs": 4, "trie": TRIE} | options)


def assert_logprobs_match(model, completion, temperature=0.8):
    expected = toy.compute_reference_logprobs(model, completion.segment, temperature)
    np.testing.assert_allclose(completion.segment.logprobs, expected, atol=2e-5)


@pytest.fixture
def counters(monkeypatch):
    """Record the prefilled prefix lengths, the number of chunk-prefilled tokens, and the decode steps."""
    counters = {"prefixes": [], "chunk_tokens": 0, "steps": 0}

    def prefill_prefixes(model, tokens, lengths):
        counters["prefixes"] += [length for length in np.asarray(lengths).tolist() if length > 1]
        return kv_cache.prefill_prefixes(model, tokens, lengths)

    def prefill_chunk(model, cache, indices, tokens, *arguments):
        counters["chunk_tokens"] += np.count_nonzero(tokens)
        return kv_cache.prefill_chunk(model, cache, indices, tokens, *arguments)

    def decode(*arguments):
        results = loop.decode(*arguments)
        counters["steps"] += int(np.asarray(results[2].opcode).any(axis=(1, 2)).sum())
        return results

    for function in (prefill_prefixes, prefill_chunk, decode):
        monkeypatch.setattr(sampler, function.__name__, function)
    return counters


@pytest.mark.slow
def test_greedy_decoding_matches_transformers_on_smollm(one_device):
    directory = resolve_model_directory(toy.SMOLLM)
    tokenizer, reference = load_tokenizer(directory), toy.load_reference_model(directory)
    model = jaxmem.load_model(directory, mesh=one_device)
    engine = Sampler(model, Sampling(temperature=0), [tokenizer.end_of_turn_id], group=2)

    def generate_reference(prompt):
        return reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0].tolist()

    questions = ["What is the capital of France?", "Write a story about a robot who learns to paint."]
    prompts = dict(
        enumerate(tokenizer.encode_prompts([[{"role": "user", "content": question}] for question in questions]))
    )
    next_turn = tokenizer.encode_escaped(["\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"])[0]
    for turn in range(2):
        completions = engine.generate_completions(
            {conversation_id: Prompt(prompt, [Text(24)]) for conversation_id, prompt in prompts.items()}
        )
        assert [completions[index].segment.tokens.tolist() for index in prompts] == [
            generate_reference(prompt) for prompt in prompts.values()
        ]
        assert turn or [completions[index].truncated for index in prompts] == [False, True]
        prompts = {
            conversation_id: completions[conversation_id].segment.tokens.tolist() + next_turn
            for conversation_id in prompts
        }


def test_reply_depends_only_on_prompt_and_seed(toy_model, toy_directory, eight_devices):
    texts = [
        make_tokens(40),
        make_tokens(40),
        make_tokens(40),
        make_tokens(1),
        make_tokens(30),
        make_tokens(20, 1),
        make_tokens(20, 1),
    ]
    prompts = [Prompt(text, [Text(20)], seed) for seed, text in enumerate(texts)]
    expected = [make_sampler(toy_model, STOP, group=1).sample([prompt])[0] for prompt in prompts]
    assert len({tuple(reply) for reply in get_replies(expected)}) == len(prompts)
    for completion in expected:
        assert_logprobs_match(toy_model, completion)
    for model, max_num_seqs in [(toy_model, 4), (toy.load_sid_model(toy_directory, eight_devices), 0)]:
        assert get_replies(make_sampler(model, STOP, max_num_seqs=max_num_seqs).sample(prompts[::-1]))[
            ::-1
        ] == get_replies(expected)


def test_reply_ends_at_stop_token_or_max_tokens(toy_model):
    completions = make_sampler(toy_model, STOP).sample([Prompt([5, 6], [Text(8)], seed) for seed in range(32)])
    for completion, reply in zip(completions, get_replies(completions), strict=True):
        assert not set(reply[:-1]) & set(STOP)
        assert completion.truncated == (reply[-1] not in STOP)
        assert len(reply) == 8 or not completion.truncated
    assert {completion.truncated for completion in completions} == {False, True}


def test_logprobs_stay_exact_when_cache_grows(toy_model):
    """Each prompt takes two calls of `prefill_chunk`, and each reply outgrows a cache of 512 positions."""
    prompts = [Prompt([5, *make_tokens(460, seed)], [Text(150)], seed) for seed in range(2)]
    for completion in Sampler(toy_model, SAMPLING, group=2).sample(prompts):
        assert len(completion.segment.logprobs) == 150
        assert_logprobs_match(toy_model, completion)


def test_group_prefills_prompt_once(toy_model, counters):
    make_sampler(toy_model).sample([Prompt(make_tokens(40, index // 2), [Text(6)], index) for index in range(4)])
    assert counters == {"prefixes": [39, 39], "chunk_tokens": 0, "steps": 6}


def test_finished_groups_are_refilled(toy_model, counters):
    limits = [40] * 2 + [4] * 20
    prompts = [Prompt(make_tokens(9, index // 2), [Text(limit)]) for index, limit in enumerate(limits)]
    assert list(map(len, get_replies(make_sampler(toy_model).sample(prompts)))) == limits
    assert counters["steps"] == 40


@pytest.mark.parametrize(("reused_length", "chunk_tokens"), [(45, 12), (42, 11), (10, 11), (0, 11)])
def test_next_turn_reuses_cached_common_prefix(toy_model, counters, reused_length, chunk_tokens):
    engine = make_sampler(toy_model)
    first = engine.generate_completions(
        {index: Prompt(make_tokens(40, index // 2), [Text(5)], index) for index in range(4)}
    )
    context = first[1].segment.tokens.tolist()[:reused_length] + make_tokens(12, 7)
    second = engine.generate_completions({1: Prompt(context, [Text(5)]), 0: Prompt(first[0].segment.tokens, [Text(9)])})
    assert (counters["prefixes"], counters["chunk_tokens"]) == ([39, 39], chunk_tokens)
    assert_logprobs_match(toy_model, second[0])
    assert_logprobs_match(toy_model, second[1])


def test_default_group_count_fits_memory_budget(toy_model, counters, monkeypatch):
    monkeypatch.setattr(
        sampler, "get_kv_cache_budget", lambda mesh: 3 * (64 + 64) * kv_cache.get_kv_bytes_per_token(toy_model)
    )
    Sampler(toy_model, SAMPLING).sample([Prompt(make_tokens(60, index), [Text(60)]) for index in range(6)])
    assert counters["steps"] == 2 * 60


def test_template_mixes_text_sids_and_forced_tokens(toy_model):
    template = [Text(3), 7, 8, Address(), 9, Address(occupied=False), Text(2)]
    completions = Sampler(toy_model, SAMPLING, group=8, trie=TRIE).sample(
        [Prompt([5, 6], template, seed) for seed in range(24)]
    )
    for completion in completions:
        segment, (occupied_sid, any_sid) = completion.segment, completion.addresses
        assert segment.loss_mask.tolist() == [0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1]
        assert segment.tokens[[5, 6, 10]].tolist() == [7, 8, 9]
        sid_tokens = 600 + np.array([occupied_sid, any_sid]) + toy.SPACE.level_offsets
        assert segment.tokens[[[7, 8, 9], [11, 12, 13]]].tolist() == sid_tokens.tolist()
        assert segment.allowed.sum(1).tolist() == [0, 0, 0, 3, 1 + (occupied_sid[0] == 3), 1, 5, 4, 3, 0, 0]
        assert_logprobs_match(toy_model, completion)
    assert {completion.addresses[0] for completion in completions} <= set(OCCUPIED)
    assert {completion.addresses[1] for completion in completions} - set(OCCUPIED)


def test_until_token_advances_template_and_stop_token_ends_it(toy_model):
    engine = make_sampler(toy_model, group=1)
    (unconstrained,) = get_replies(engine.sample([Prompt([5, 6], [Text(9)])]))
    (switched,) = engine.sample([Prompt([5, 6], [Text(9, until=unconstrained[3]), Address()])])
    assert get_replies([switched])[0][:-3] == unconstrained[: unconstrained.index(unconstrained[3]) + 1]
    assert switched.addresses[0] in OCCUPIED
    (stopped,) = make_sampler(toy_model, [unconstrained[1]], group=1).sample([Prompt([5, 6], [Text(9), Address()])])
    assert (get_replies([stopped]), stopped.addresses) == ([unconstrained[:2]], ())


def test_vocabulary_padding_is_never_sampled(toy_model):
    uniform = replace(toy_model, params=toy_model.params | {"norm": 0 * toy_model.params["norm"]})
    completions = make_sampler(uniform).sample([Prompt([5], [Text(60)], seed) for seed in range(16)])
    assert 600 <= np.max(get_replies(completions)) < 612 < toy_model.config.vocab_size


def test_bfloat16_logprobs_are_close_to_float32(toy_model):
    (completions,) = Sampler(replace(toy_model, dtype="bfloat16"), SAMPLING).sample(
        [Prompt(make_tokens(30), [Text(30)])]
    )
    assert (
        0
        < np.abs(
            completions.segment.logprobs - toy.compute_reference_logprobs(toy_model, completions.segment, 0.8)
        ).max()
        < 0.05
    )


def test_empty_trie_raises(toy_model):
    with pytest.raises(FloatingPointError, match="contains no SID"):
        Sampler(toy_model, SAMPLING, trie=Trie.from_flat_indices(toy.SPACE.levels, [])).sample(
            [Prompt([5], [Address()])]
        )


def test_long_turn_does_not_block_short_turns(toy_model, counters, monkeypatch):
    """Each of eight conversations has one long turn, each at a different turn index."""
    monkeypatch.setattr(sampler, "MIN_CACHE_CAPACITY", 128)  # A growing cache would compile every program twice.

    def run_conversations(conversation_ids):
        engine = Sampler(toy_model, SAMPLING, group=4)
        histories, turn = {index: [5, 6] for index in conversation_ids}, dict.fromkeys(conversation_ids, 0)
        while prompts := {
            index: Prompt(histories[index], [Text(60 if turn_index == index + 1 else 2)], index)
            for index, turn_index in turn.items()
            if turn_index < 9
        }:
            for conversation_id, completion in engine.generate_completions(prompts).items():
                assert_logprobs_match(toy_model, completion)
                histories[conversation_id], turn[conversation_id] = (
                    [*completion.segment.tokens.tolist(), 7, 8],
                    turn[conversation_id] + 1,
                )
        return histories

    batched = run_conversations(range(8))
    assert counters["steps"] < 8 * 60 / 2
    assert [batched[index] for index in (0, 5)] == [run_conversations([index])[index] for index in (0, 5)]


def test_new_weights_seeds_and_trie_do_not_recompile(toy_model, compiled):
    for seed in range(3):
        model = replace(toy_model, params=toy_model.params | {"norm": toy_model.params["norm"] * (1 + seed)})
        trie = Trie.from_codes(toy.SPACE.levels, OCCUPIED[seed:])
        engine = make_sampler(model, STOP, group=1, max_num_seqs=1, trie=trie)
        engine.sample([Prompt(make_tokens(20 + seed), [Address(), Text(9 + seed)], seed + index) for index in range(2)])
    assert (compiled.count("prefill_prefixes"), compiled.count("decode")) == (1, 1)
