"""Embedding and reranking of mixed-length texts against sentence-transformers, tokenization included.

The baseline sorts by length, and uses the fastest of several batch sizes, eager or compiled.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks import models
from benchmarks.common import Options, Phase, Result, Timing, compare_timings, measure_function
from benchmarks.synthetic import generate_texts
from jaxmem.config import Recipe
from jaxmem.hf.load import load_embedder, load_reranker

TEXT_COUNTS = (40, 400) if models.DEVICE == "cpu" else (400, 20_000)
BATCH_SIZES = (4, 8, 16, 32) if models.DEVICE == "cpu" else (64, 256, 1024)
MAX_TOKENS = 256


def benchmark_embedding(options: Options) -> Iterator[Result]:
    source = Recipe().embedder.source

    def load_baseline(dtype: str) -> tuple[torch.nn.Module, Callable]:
        model = SentenceTransformer(source, device=models.DEVICE, model_kwargs={"dtype": dtype})
        return model, model.encode

    for count in TEXT_COUNTS:
        yield _run_case("embed", generate_texts(count, 0, 40), partial(load_embedder, source), load_baseline, options)


def benchmark_reranking(options: Options) -> Iterator[Result]:
    source = Recipe().search.reranker

    def load_baseline(dtype: str) -> tuple[torch.nn.Module, Callable]:
        model = CrossEncoder(source, device=models.DEVICE, max_length=MAX_TOKENS, model_kwargs={"dtype": dtype})
        return model, partial(model.predict, activation_fn=torch.nn.Identity())

    for count in TEXT_COUNTS:
        pairs = list(zip(generate_texts(count, 1, 10), generate_texts(count, 2, 40), strict=True))
        yield _run_case("rerank", pairs, partial(load_reranker, source), load_baseline, options)


def _run_case(name: str, inputs: list, load_jaxmem: Callable, load_baseline: Callable, options: Options) -> Result:
    jaxmem_timings = {
        dtype: measure_function(lambda dtype=dtype: partial(load_jaxmem(dtype, MAX_TOKENS), inputs))
        for dtype in options.compute_dtypes
    }
    encoder = load_jaxmem("float32", MAX_TOKENS)
    lengths = np.array([len(token_ids) for token_ids in encoder.tokenizer.encode_inputs(inputs, MAX_TOKENS)])
    order = np.argsort(-lengths)
    sorted_inputs, baseline_timings = [inputs[i] for i in order], dict[str, Timing]()
    for dtype in options.compute_dtypes:
        model, encode = load_baseline(dtype)
        eager_timings = {
            batch_size: measure_function(
                lambda size=batch_size, encode=encode: partial(encode, sorted_inputs, batch_size=size)
            )
            for batch_size in BATCH_SIZES
        }
        batch_size = min(eager_timings, key=lambda batch_size: eager_timings[batch_size].seconds)
        baseline_timings[f"sentence-transformers ({dtype}, batches of {batch_size})"] = eager_timings[batch_size]
        if dtype == "float32":
            np.testing.assert_allclose(jaxmem_timings[dtype].value[order], eager_timings[batch_size].value, atol=1e-3)
        if not options.brief:
            for layer in model.modules():
                if type(layer).__name__.endswith("BertLayer"):
                    layer.compile(dynamic=True)
            run_compiled = partial(encode, sorted_inputs, batch_size=batch_size)
            baseline_timings[f"sentence-transformers ({dtype}, batches of {batch_size}, compiled)"] = measure_function(
                lambda function=run_compiled: function
            )
    config, param_count = encoder.model.config, sum(x.size for x in jax.tree.leaves(encoder.model.params["layers"]))
    flops = 2 * lengths.sum() * param_count + 4 * config.num_layers * config.hidden_size * np.square(lengths).sum()
    case = f"{len(inputs):,} texts of {lengths.min()} to {lengths.max()} tokens, mean {lengths.mean():.0f}"
    return compare_timings(
        name, case, jaxmem_timings, baseline_timings, lambda _: [Phase(float(flops))], (len(inputs), "texts")
    )
