"""Grouped sampling without a stop token, against transformers' `generate` and llama.cpp."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import llama_cpp, models, workloads
from benchmarks.arithmetic import estimate_sampling
from benchmarks.common import Options, Result, Timing, compare_timings, load_single_device_model, measure_function
from benchmarks.workloads import Workload
from jaxmem.config import Sampling
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.hf.configs import read_decoder_config
from jaxmem.models.decoder import Decoder
from jaxmem.types import Text

CHECKED_TOKENS = 8
# On a GPU, transformers compiles the decoding step when its cache is static.
CACHE_IMPLEMENTATIONS = ("dynamic", "static") if models.DEVICE == "cuda" else ("dynamic",)


def run_benchmarks(options: Options) -> Iterator[Result]:
    with models.open_base_model(options) as model_directory:
        for workload in models.WORKLOADS:
            if workload.turns == 1:
                yield from _run_case(model_directory, workload, options.compute_dtypes)


def _run_case(model_directory: Path, workload: Workload, dtypes: tuple[str, ...]) -> Iterator[Result]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    prompts = [workloads.encode_prompt(tokenizer, prompt) for prompt in workloads.make_prompts(workload, tokenizer, 0)]
    arguments, config = (prompts, workload.group, workload.reply_tokens), read_decoder_config(model_directory)
    sampling_options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}

    def measure_jaxmem(dtype: str) -> Timing:
        return measure_function(
            lambda: partial(_sample_jaxmem, load_single_device_model(model_directory, dtype), *arguments, Sampling()), 2
        )

    def measure_transformers(dtype: str, cache: str) -> Timing:
        return measure_function(
            lambda: partial(
                _sample_transformers,
                models.load_torch_model(model_directory, dtype),
                *arguments,
                **sampling_options,
                cache_implementation=cache,
            ),
            2,
        )

    timed_dtypes = dtypes[-1:] if models.DEVICE == "cuda" else dtypes  # On a GPU float32 is never faster.
    jaxmem_timings = {dtype: measure_jaxmem(dtype) for dtype in timed_dtypes}
    baseline_timings = {
        f"generate ({dtype}, {cache} cache)": measure_transformers(dtype, cache)
        for dtype in timed_dtypes
        for cache in CACHE_IMPLEMENTATIONS
    }
    if "float32" in dtypes:
        greedy = _sample_jaxmem(
            load_single_device_model(model_directory, "float32"), prompts, 1, CHECKED_TOKENS, Sampling(temperature=0)
        )
        expected = _sample_transformers(
            models.load_torch_model(model_directory, "float32"), prompts, 1, CHECKED_TOKENS, do_sample=False
        )
        np.testing.assert_array_equal(greedy, expected)
    shape = workload.prompts, workload.group, workload.prompt_tokens, workload.reply_tokens
    compare_with = partial(
        compare_timings,
        "sample",
        workload.display_name,
        jaxmem_timings,
        estimate_phases=lambda dtype: estimate_sampling(config, dtype, *shape),
    )
    yield compare_with(baseline_timings)
    if llama_cpp.PROGRAM:
        yield compare_with({"llama.cpp (bfloat16)": llama_cpp.measure_sampling(model_directory, workload)})


def _sample_jaxmem(
    model: Decoder, prompts: list[list[int]], group_size: int, token_count: int, sampling_config: Sampling
) -> np.ndarray:
    requests = [Prompt(prompt, [Text(token_count)], seed) for prompt in prompts for seed in range(group_size)]
    replies = Sampler(model, sampling_config, group=group_size).sample(requests)
    return np.stack([reply.segment.tokens for reply in replies])


def _sample_transformers(
    model: torch.nn.Module, prompts: list[list[int]], group_size: int, token_count: int, **options: object
) -> np.ndarray:
    inputs = torch.tensor(prompts, device=models.DEVICE)
    model.generation_config = transformers.GenerationConfig()
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=token_count,
        num_return_sequences=group_size,
        **options,
    )
    assert output.shape == (len(prompts) * group_size, inputs.shape[1] + token_count)
    return output.cpu().numpy()
