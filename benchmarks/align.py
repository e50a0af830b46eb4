"""SID alignment against a PyTorch loop, on generated queries with the same weights, loss and optimizer.

The baseline is tuned: length-sorted batches, logits only at supervised positions, fused AdamW, compiled layers
if they help, and the fastest of float32, autocast and pure bfloat16 (which has no float32 master weights).
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, linear

from benchmarks import models, synthetic
from benchmarks.arithmetic import estimate_training
from benchmarks.common import (
    SID_SPACE,
    Options,
    Result,
    Timing,
    compare_timings,
    load_training_model,
    track_peak_memory,
)
from jaxmem.agents.alignment import build_alignment_examples
from jaxmem.config import AlignConfig, AlignTasksConfig
from jaxmem.config.loading import load_recipe
from jaxmem.hf.configs import read_decoder_config
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder import Decoder
from jaxmem.ops.batching import pad_sequences
from jaxmem.text.datasets import Query
from jaxmem.train.loop import train_model
from jaxmem.train.sft import SFTTrainer, build_sft_samples
from jaxmem.types import Episode

RECIPE = load_recipe("retrieval")
ALIGN_CONFIG = AlignConfig(normalise="vocabulary", tasks=AlignTasksConfig(experience_to_sid=0, sid_to_experience=0))
# (examples per step, packed rows that hold about as many): GenMem's 48, or enough to saturate a GPU.
STEP_SIZE, LARGE_STEP_SIZE = (48, 10), (240, 50)
STEPS = 3
ENTRY_COUNT, QUERY_COUNT, MEDIAN_QUERY_WORDS = 200, 1000, 18
REPLY_TOKENS = len(SID_SPACE.levels) + 1


def run_benchmarks(options: Options) -> Iterator[Result]:
    for top_layers in [0] if options.lora else [0, RECIPE.train.top_layers]:
        with models.open_sid_model(options, untie=bool(top_layers)) as model_directory:
            yield _run_case(model_directory, top_layers, options)


def _run_case(model_directory: Path, top_layers: int, options: Options) -> Result:
    episodes = _generate_episodes(model_directory)
    batch_size, rows_per_step = LARGE_STEP_SIZE if models.DEVICE == "cuda" and not options.lora else STEP_SIZE
    warmup_episodes, timed_episodes = episodes[:8], episodes[8 : 8 + STEPS * batch_size]

    jaxmem_timings, baseline_timings, reference_metrics = {}, {}, {}
    for precision in options.baseline_precisions:
        baseline = _TorchTrainer(model_directory, precision, top_layers, options.lora)
        reference_metrics[precision] = baseline.train_step(warmup_episodes)
        # The baseline may use a smaller batch if that is faster. Its first compiled pass includes compilation.
        eager_seconds = {size: baseline.time_epoch(timed_episodes, size) for size in (batch_size, batch_size * 2 // 3)}
        best_batch_size = min(eager_seconds, key=eager_seconds.__getitem__)
        baseline_timings[f"PyTorch ({precision})"] = Timing(eager_seconds[best_batch_size], eager_seconds[batch_size])
        if not options.brief:
            for layer in baseline.body.layers:
                layer.compile(dynamic=True)
            first_seconds = baseline.time_epoch(timed_episodes, best_batch_size)
            seconds = baseline.time_epoch(timed_episodes, best_batch_size)
            baseline_timings[f"compiled PyTorch ({precision})"] = Timing(seconds, first_seconds)
        del baseline
        models.release_torch_memory()
    for dtype in options.compute_dtypes:
        get_peak_bytes = track_peak_memory()
        model = load_training_model(model_directory, dtype, options.lora)
        first_step = _train_jaxmem(model, top_layers, rows_per_step, warmup_episodes)[0]
        step_metrics = _train_jaxmem(model, top_layers, rows_per_step, timed_episodes)
        seconds = len(timed_episodes) / _compute_examples_per_second(step_metrics)
        compile_seconds = first_step["seconds"] - step_metrics[0]["seconds"]
        jaxmem_timings[dtype] = Timing(seconds, seconds + compile_seconds, get_peak_bytes())
        if dtype == "float32" and not options.lora:  # adapters are initialized randomly
            np.testing.assert_allclose(
                (first_step["loss"], first_step["gradient_norm"]), reference_metrics[dtype], rtol=1e-3
            )

    config, samples = read_decoder_config(model_directory), build_sft_samples(timed_episodes, {})
    token_count = sum(sample.input_length - sample.prefix_length for sample in samples)
    trained_fraction = top_layers / config.num_layers or 1
    pass_count, update_count = (2, 0) if options.lora else (1 + 2 * trained_fraction, trained_fraction * STEPS)
    mean_length, target_count = token_count / len(timed_episodes), REPLY_TOKENS * len(timed_episodes)
    phases = estimate_training(config, pass_count, update_count, token_count, mean_length, target_count)
    trained_part = f"top {top_layers} layers" if top_layers else "LoRA" if options.lora else "all weights"
    baseline_token_ratio = sum(sample.input_length for sample in samples) / token_count
    return compare_timings(
        "align",
        f"generated queries, {trained_part}",
        jaxmem_timings,
        baseline_timings,
        lambda _: phases,
        (len(timed_episodes), "examples"),
        peer_tokens_to_ours=baseline_token_ratio,
    )


def _generate_episodes(model_directory: Path) -> list[Episode]:
    codes = np.random.default_rng(0).integers(0, SID_SPACE.levels, (ENTRY_COUNT, len(SID_SPACE.levels)))
    sid_codes_by_id = {str(index): tuple(sid_codes) for index, sid_codes in enumerate(codes)}
    texts = synthetic.generate_texts(QUERY_COUNT, 0, MEDIAN_QUERY_WORDS)
    queries = [Query(text, str(index % ENTRY_COUNT)) for index, text in enumerate(texts)]
    config, tokenizer = read_decoder_config(model_directory), load_tokenizer(model_directory)
    return build_alignment_examples(config, tokenizer, [], queries, sid_codes_by_id, RECIPE.model, ALIGN_CONFIG)[0]


def _train_jaxmem(
    model: Decoder, top_layers: int, rows_per_step: int, episodes: list[Episode]
) -> list[dict[str, float]]:
    train_config = RECIPE.train.model_copy(update={"top_layers": top_layers, "microbatch_rows": rows_per_step})
    trainer = SFTTrainer(
        model,
        build_sft_samples(episodes, {}),
        ALIGN_CONFIG,
        train_config,
        num_epochs=1,
        rows_per_step=rows_per_step,
        seed=0,
    )
    step_metrics: list[dict[str, float]] = []
    train_model(model, trainer, train_config, on_metrics=lambda _, metrics: step_metrics.append(metrics))
    return step_metrics


def _compute_examples_per_second(step_metrics: list[dict[str, float]]) -> float:
    """Return examples per second without the last step, a partial batch that is negligible in a real run."""
    return sum(step["examples"] for step in step_metrics[:-1]) / sum(step["seconds"] for step in step_metrics[:-1])


class _TorchTrainer:
    def __init__(self, model_directory: Path, precision: str, top_layers: int, lora_rank: int) -> None:
        model = models.load_torch_training_model(model_directory, precision, lora_rank)
        config = read_decoder_config(model_directory)
        self.body, self.head, self.autocast = model.model, model.lm_head.weight, precision == "autocast"
        self.first_sid_id = config.first_sid_token_id
        self.vocab_size = config.first_sid_token_id + config.sid_vocab_size
        self.sid_rows = None
        self.trainable_params = [weight for weight in model.parameters() if weight.requires_grad]
        if top_layers:
            model.requires_grad_(False)
            self.sid_rows = self.head[self.first_sid_id : self.vocab_size].clone()
            self.trainable_params = [self.sid_rows, *self.body.layers[-top_layers:].parameters(), self.body.norm.weight]
            for weight in self.trainable_params:
                weight.requires_grad_(True)
        self.optimizer = torch.optim.AdamW(
            self.trainable_params, ALIGN_CONFIG.learning_rate, weight_decay=0.0, fused=True
        )

    def train_step(self, episodes: list[Episode]) -> tuple[float, float]:
        sequences = [episode.segments[0].tokens for episode in episodes]
        arrays = pad_sequences(sequences, len(sequences), max(map(len, sequences)))
        tokens, lengths = (torch.tensor(array, device=models.DEVICE).long() for array in arrays)
        target_positions = lengths[:, None] + torch.arange(-REPLY_TOKENS, 0, device=models.DEVICE)
        with torch.autocast(models.DEVICE, torch.bfloat16, enabled=self.autocast):
            # Padding is on the right, so causal attention needs no mask.
            hidden = self.body(tokens[:, :-1], use_cache=False).last_hidden_state
            hidden = hidden.take_along_dim(target_positions[..., None] - 1, dim=1).flatten(0, 1)
            if self.sid_rows is None:
                logits = linear(hidden, self.head)[:, : self.vocab_size]
            else:
                logits = torch.cat([linear(hidden, self.head[: self.first_sid_id]), linear(hidden, self.sid_rows)], 1)
        loss = cross_entropy(logits.float(), tokens.take_along_dim(target_positions, dim=1).flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trainable_params, ALIGN_CONFIG.max_gradient_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), norm.item()

    def time_epoch(self, episodes: list[Episode], batch_size: int) -> float:
        sorted_episodes = sorted(episodes, key=lambda episode: len(episode.segments[0].tokens))
        start = time.perf_counter()
        for start_index in range(0, len(episodes), batch_size):
            self.train_step(sorted_episodes[start_index : start_index + batch_size])
        return time.perf_counter() - start
