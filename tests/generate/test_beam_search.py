from dataclasses import replace

import numpy as np
import pytest

from jaxmem.config import Sampling
from jaxmem.distributed.sharding import shard_host_array
from jaxmem.generate.beam_search import generate_ranked_sids, run_beam_search
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.ops.batching import pad_sequences
from jaxmem.sid.space import SidSpace
from jaxmem.sid.trie import Trie
from jaxmem.types import Address
from tests import toy

PROMPT = [5, 90, 17, 411, 3]
LEVELS = toy.SPACE.levels
MAX_SID_COUNT = 40  # The batch size of `compute_reference_scores`.


def make_random_trie(count, seed=0, space=toy.SPACE):
    flat_indices = np.random.default_rng(seed).choice(space.num_sids, count, replace=False)
    return Trie.from_flat_indices(space.levels, flat_indices), [
        tuple(map(int, np.unravel_index(i, space.levels))) for i in flat_indices
    ]


def compute_reference_scores(model, sids, temperature=1.0):
    """Score every prefix of every SID, with one uncached forward pass per SID."""
    level_starts = model.config.first_sid_token_id + np.array(model.config.sid_space.level_offsets)
    sequences = [PROMPT + (level_starts + sid).tolist() for sid in sids]
    token_ids, _ = pad_sequences(sequences, MAX_SID_COUNT, len(sequences[0]))  # One compiled shape.
    logits = np.float64(model.logits(token_ids))[: len(sids)] / temperature
    scores = {(): 0.0}
    for sid, sid_logits in zip(sids, logits[:, len(PROMPT) - 1 :], strict=True):
        for level, code in enumerate(sid):
            siblings = list({other[level] for other in sids if other[:level] == sid[:level]})
            logprob = sid_logits[level, level_starts[level] + code] - np.logaddexp.reduce(
                sid_logits[level, level_starts[level] + siblings]
            )
            scores[sid[: level + 1]] = scores[sid[:level]] + logprob
    return scores


def run_search(model, trie, num_beams, prompts=(PROMPT,), batch_size=1, seq_len=8):
    results = run_beam_search(
        model, trie, *shard_host_array(pad_sequences(prompts, batch_size, seq_len), model.mesh, "batch"), num_beams
    )
    pairs = zip(np.asarray(results.codes)[0].tolist(), np.asarray(results.total_logprobs)[0].tolist(), strict=True)
    return [(tuple(sid), score) for sid, score in pairs if score > -np.inf]


def assert_same_ranking(results, expected):
    assert [sid for sid, _ in results] == [sid for sid, _ in expected]
    np.testing.assert_allclose([score for _, score in results], [score for _, score in expected], atol=1e-5)


@pytest.mark.parametrize("num_beams", [1, 4, 50])
@pytest.mark.parametrize("count", [1, 3, 7, MAX_SID_COUNT])
def test_beams_match_reference_search(toy_model, count, num_beams):
    trie, sids = make_random_trie(count, seed=count)
    scores, expected = compute_reference_scores(toy_model, sids), [()]
    for _ in LEVELS:
        expected = sorted(
            (prefix for prefix in scores if prefix and prefix[:-1] in expected), key=lambda prefix: -scores[prefix]
        )[:num_beams]
    assert len(expected) == min(count, num_beams)
    assert_same_ranking(run_search(toy_model, trie, num_beams), [(sid, scores[sid]) for sid in expected])


@pytest.mark.parametrize("depth", [1, 2])
def test_shallow_trie_returns_best_prefixes(toy_model, depth):
    sids = make_random_trie(9)[1]
    scores = compute_reference_scores(toy_model, sids)
    prefixes = sorted((prefix for prefix in scores if len(prefix) == depth), key=lambda prefix: -scores[prefix])
    trie = Trie.from_codes(LEVELS[:depth], [sid[:depth] for sid in sids])
    _, results = generate_ranked_sids(toy_model, trie, [[7], PROMPT], 12)
    assert_same_ranking(results, [(prefix, scores[prefix]) for prefix in prefixes])


def test_single_level_sid_space(toy_directory, one_device):
    space = SidSpace((9,))
    model, (trie, sids) = toy.load_sid_model(toy_directory, one_device, space), make_random_trie(6, space=space)
    scores = compute_reference_scores(model, sids)
    assert_same_ranking(
        run_search(model, trie, 8), sorted(((sid, scores[sid]) for sid in sids), key=lambda pair: -pair[1])
    )


def test_empty_trie_returns_no_beams(toy_model):
    assert run_search(toy_model, make_random_trie(0)[0], 50) == []


def test_ties_produce_no_duplicates(toy_model):
    tied_model = replace(toy_model, params=toy_model.params | {"sid_embed": 0 * toy_model.params["sid_embed"]})
    results = run_search(tied_model, make_random_trie(60)[0], 50)
    assert len({score for _, score in results}) == 1
    assert len({sid for sid, _ in results}) == 50


def test_results_are_independent_of_batch_padding_and_mesh(toy_model, toy_directory, eight_devices):
    trie = make_random_trie(12)[0]
    expected = run_search(toy_model, trie, 4)
    prompts = (PROMPT, list(range(10, 40)), [7])
    assert_same_ranking(run_search(toy_model, trie, 4, prompts, batch_size=4, seq_len=32), expected)
    assert_same_ranking(
        run_search(toy.load_sid_model(toy_directory, eight_devices), trie, 4, prompts, batch_size=4, seq_len=32),
        expected,
    )


def test_samples_follow_renormalized_distribution(toy_model):
    trie, sids = make_random_trie(9)
    scores = compute_reference_scores(toy_model, sids, temperature=1.5)
    sampler = Sampler(toy_model, Sampling(temperature=1.5), group=100, max_num_seqs=1000, trie=trie)
    completions = sampler.sample([Prompt(PROMPT, [Address()], seed) for seed in range(4000)])
    sampled_sids = [completion.addresses[0] for completion in completions]
    np.testing.assert_allclose(
        [completion.segment.logprobs.sum() for completion in completions],
        [scores[sid] for sid in sampled_sids],
        atol=1e-5,
    )
    frequencies = [sampled_sids.count(sid) / len(sampled_sids) for sid in sids]
    np.testing.assert_allclose(frequencies, [np.exp(scores[sid]) for sid in sids], atol=0.025)


def test_trie_change_does_not_recompile(toy_model, compiled):
    assert [len(run_search(toy_model, make_random_trie(count)[0], 50)) for count in (2, 30, 0)] == [2, 30, 0]
    assert compiled.count("run_beam_search") == 1
