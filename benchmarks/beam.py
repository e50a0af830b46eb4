"""SID beam search against transformers' `generate` with the same constraint, from token ids to SIDs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks import models
from benchmarks.arithmetic import estimate_forward
from benchmarks.common import (
    SID_SPACE,
    Options,
    Phase,
    Result,
    Timing,
    compare_timings,
    load_single_device_model,
    measure_function,
)
from jaxmem.generate.beam_search import run_beam_search
from jaxmem.hf.configs import read_decoder_config
from jaxmem.models.decoder import Decoder
from jaxmem.sid.trie import Trie

BeamResult = tuple[np.ndarray, np.ndarray]  # SID token ids, and scores


def run_benchmarks(options: Options) -> Iterator[Result]:
    with models.open_sid_model(options) as model_directory:
        yield _run_case(model_directory, options, num_beams=50, prompt_length=128, sid_count=30_000)
        yield _run_case(model_directory, options, num_beams=5, prompt_length=40, sid_count=500)


def _run_case(model_directory: Path, options: Options, num_beams: int, prompt_length: int, sid_count: int) -> Result:
    config = read_decoder_config(model_directory)
    first_sid_id = config.first_sid_token_id
    rng = np.random.default_rng(0)
    prompt = rng.integers(100, first_sid_id - 100, (1, prompt_length))
    flat_indices = rng.choice(SID_SPACE.num_sids, sid_count, replace=False)
    trie = jax.device_put(Trie.from_flat_indices(SID_SPACE.levels, flat_indices))
    next_tokens: defaultdict[tuple, set] = defaultdict(set)
    sid_codes = np.transpose(np.unravel_index(flat_indices, SID_SPACE.levels))
    for tokens in (sid_codes + SID_SPACE.level_offsets + first_sid_id).tolist():
        for level, token in enumerate(tokens):
            next_tokens[tuple(tokens[:level])].add(token)
    allowed_tokens = {prefix: sorted(tokens) for prefix, tokens in next_tokens.items()}

    def measure_search(search_fn: Callable, load_fn: Callable, constraint: object, dtype: str) -> Timing:
        return measure_function(
            lambda: partial(search_fn, load_fn(model_directory, dtype), constraint, prompt, num_beams)
        )

    jaxmem_timings = {
        dtype: measure_search(_search_jaxmem, load_single_device_model, trie, dtype) for dtype in options.compute_dtypes
    }
    baseline_timings = {
        f"generate ({dtype})": measure_search(_search_transformers, models.load_torch_model, allowed_tokens, dtype)
        for dtype in options.compute_dtypes
    }
    if "float32" in jaxmem_timings:
        actual, expected = jaxmem_timings["float32"].value, baseline_timings["generate (float32)"].value
        # Beams whose scores differ by a rounding error may be ordered differently.
        np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)
        scores = dict(zip(map(tuple, expected[0]), expected[1], strict=True))
        np.testing.assert_allclose(actual[1], [scores[tuple(tokens)] for tokens in actual[0]], atol=1e-3)

    def estimate_phases(dtype: str) -> list[Phase]:
        """Count the prefill, and at each level the returned prefixes that have more than one continuation."""
        prefixes_by_level = (
            {tuple(sid[:depth]) for sid in jaxmem_timings[dtype].value[0].tolist()}
            for depth in range(1, len(SID_SPACE.levels))
        )
        counts = [sum(len(allowed_tokens[prefix]) > 1 for prefix in prefixes) for prefixes in prefixes_by_level]
        return [estimate_forward(config, dtype, count, prompt_length) for count in (prompt_length, *counts) if count]

    return compare_timings(
        "beam",
        f"{num_beams} beams, {prompt_length}-token prompt, {sid_count:,} addresses",
        jaxmem_timings,
        baseline_timings,
        estimate_phases,
    )


def _search_jaxmem(model: Decoder, trie: Trie, prompt: np.ndarray, num_beams: int) -> BeamResult:
    output = jax.device_get(run_beam_search(model, trie, prompt, np.array([prompt.shape[1]]), num_beams))
    return output.codes[0] + SID_SPACE.level_offsets + model.config.first_sid_token_id, output.total_logprobs[0]


@torch.inference_mode()
def _search_transformers(
    model: torch.nn.Module, allowed_tokens: dict[tuple, list[int]], prompt: np.ndarray, num_beams: int
) -> BeamResult:
    prompt_length = prompt.shape[1]
    output = model.generate(
        torch.tensor(prompt, device=models.DEVICE),
        num_beams=num_beams,
        num_return_sequences=num_beams,
        max_new_tokens=len(SID_SPACE.levels),
        prefix_allowed_tokens_fn=lambda _, ids: allowed_tokens.get(
            tuple(ids[prompt_length:].tolist()), allowed_tokens[()]
        ),
        renormalize_logits=True,
        length_penalty=0.0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, prompt_length:].cpu().numpy(), output.sequences_scores.float().cpu().numpy()
