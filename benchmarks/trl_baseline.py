"""Time complete steps of TRL's GRPOTrainer, in a process without JAX so that the peak memory is TRL's alone.

    python -m benchmarks.trl_baseline '{"model": DIRECTORY, "workload": {...}, "steps": 3, "settings": {...}}'

`workload` and `settings` contain the fields of `Workload` and `BaselineConfig`; `lora` is an optional rank.
The last line of output is JSON.
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, Literal

import datasets
import huggingface_hub.constants
import peft
import torch
import transformers
import trl

from benchmarks import workloads
from benchmarks.workloads import Message, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class BaselineConfig:
    # Pure bfloat16 has no float32 master weights, so most updates of 1e-6 are lost to rounding.
    precision: Literal["float32", "autocast", "bfloat16"] = "autocast"
    checkpointing: bool = False
    microbatch: int = 16  # episodes in a forward and backward pass
    fused: bool = True
    # "compiled" is a static cache with CUDA graphs, which TRL disables regardless of its options.
    generation: Literal["dynamic", "static", "compiled", "continuous"] = "dynamic"
    patched: bool = False  # Apply the optimizations of `_patch_trainer`, which TRL has no options for.

    @property
    def display_name(self) -> str:
        return ", ".join([self.precision, self.generation, *["patched"] * self.patched])

    def supports_workload(self, workload: Workload) -> bool:
        return workload.turns == 1 or self.generation != "continuous"


# Ordered by expected speed. A CPU is fastest on small microbatches; a GPU is limited by Python overhead per token.
CONFIGS = {
    "cpu": (
        BaselineConfig("bfloat16", microbatch=2, patched=True),
        BaselineConfig("autocast", microbatch=2, patched=True),
        BaselineConfig("bfloat16", microbatch=2),
        BaselineConfig("autocast", microbatch=2),
    ),
    "cuda": (
        BaselineConfig("bfloat16", generation="compiled"),
        BaselineConfig("autocast", generation="compiled", patched=True),
        BaselineConfig("bfloat16", generation="continuous"),
        BaselineConfig("bfloat16"),
        BaselineConfig("autocast", patched=True),
    ),
}[DEVICE]


def run_steps(
    model: str, workload: Workload, steps: int, baseline_config: BaselineConfig, lora_rank: int
) -> dict[str, Any]:
    if not baseline_config.supports_workload(workload):
        raise SystemExit(f"generation='continuous' requires turns=1. Received: {workload.turns}.")
    if baseline_config.generation == "continuous" and baseline_config.precision == "autocast":
        raise SystemExit("generation='continuous' casts the weights in TRL: use precision='bfloat16', not 'autocast'.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    prompts = [prompt for step in range(steps) for prompt in workloads.make_prompts(workload, tokenizer, step)]
    config = transformers.AutoConfig.from_pretrained(model)
    stop_token_id = config.vocab_size  # TRL requires a stop token, so use an id that cannot be sampled.
    static_cache = None
    if workload.turns > 1 and baseline_config.generation != "dynamic":
        static_cache = transformers.StaticCache(config, workload.prompt_tokens + workload.completion_tokens)
    peft_config = None
    if lora_rank:
        peft_config = peft.LoraConfig(task_type="CAUSAL_LM", **workloads.get_peft_arguments(lora_rank))
    step_timer = _StepTimer()
    with tempfile.TemporaryDirectory() as temporary_directory:
        trainer = _InstrumentedTrainer(
            model,
            _compute_rewards,
            _create_grpo_config(temporary_directory, workload, steps, baseline_config, stop_token_id),
            datasets.Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            callbacks=[step_timer],
            peft_config=peft_config,
            rollout_func=partial(_run_rollouts, workload, static_cache) if workload.turns > 1 else None,
        )
        trainer.eos_token_ids = [stop_token_id]
        if baseline_config.generation == "compiled":
            trainer.generation_config.disable_compile = False
        if baseline_config.patched:
            _patch_trainer(trainer, baseline_config)
        trainer.train()
    peak_bytes = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else workloads.get_peak_resident_bytes()
    return {
        "seconds": step_timer.seconds,
        "generation_seconds": trainer.generation_seconds,
        "trained_tokens": trainer.trained_tokens.tolist(),
        "peak_bytes": peak_bytes,
        "device": DEVICE,
        "versions": {library.__name__: library.__version__ for library in (trl, transformers, torch)},
    }


def _create_grpo_config(
    output_directory: str, workload: Workload, steps: int, baseline_config: BaselineConfig, stop_token_id: int
) -> trl.GRPOConfig:
    microbatch = baseline_config.microbatch
    if workload.episode_count % microbatch:
        raise SystemExit(f"microbatch={microbatch} does not divide the {workload.episode_count} episodes.")
    # Continuous batching would take half of the free memory. Its pages hold 256 tokens.
    pages_per_sequence = (workload.prompt_tokens + workload.reply_tokens) // 256 + 2
    # transformers 5.23 renamed `gradient_checkpointing`.
    has_new_name = hasattr(trl.GRPOConfig, "activation_checkpointing")
    return trl.GRPOConfig(
        output_directory,
        use_cpu=DEVICE == "cpu",
        model_init_kwargs={"dtype": "bfloat16" if baseline_config.precision == "bfloat16" else "float32"},
        bf16=baseline_config.precision == "autocast",
        tf32=DEVICE == "cuda" or None,  # matches JAX's float32 matmul precision on a GPU
        **{"activation_checkpointing" if has_new_name else "gradient_checkpointing": baseline_config.checkpointing},
        # One update per batch of episodes, so TRL also skips its pass for the old log-probabilities.
        max_steps=steps,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=workload.episode_count // microbatch,
        shuffle_dataset=False,
        pad_to_multiple_of=None,  # on an H100 the default pads prompts and replies to 128 tokens each
        num_generations=workload.group,
        max_completion_length=workload.reply_tokens,
        chat_template_kwargs={"enable_thinking": False},
        generation_kwargs={"eos_token_id": stop_token_id, "use_cache": True},
        cache_implementation="static" if baseline_config.generation in ("static", "compiled") else None,
        use_transformers_continuous_batching=baseline_config.generation == "continuous",
        transformers_continuous_batching_config={
            "num_blocks": workload.episode_count * pages_per_sequence,
            "max_batch_tokens": workload.episode_count * workload.prompt_tokens,
        },
        beta=workloads.BETA,
        use_bias_correction_kl=False,
        optim="adamw_torch_fused" if baseline_config.fused else "adamw_torch",
        learning_rate=workloads.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=workloads.MAX_GRADIENT_NORM,
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it waits for the device after every microbatch
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _patch_trainer(trainer: trl.GRPOTrainer, baseline_config: BaselineConfig) -> None:
    # Without Triton, TRL computes logits for prompts and observations too, and then masks them.
    trl.trainer.utils._use_triton = lambda _: True
    if baseline_config.precision == "autocast":
        # Autocast caches bfloat16 weights until its outermost block exits, which would otherwise be every token.
        trainer.model.generate = torch.autocast(DEVICE, torch.bfloat16)(trainer.model.generate)
        # RoPE returns float32 keys, which makes the cache float32. An older static cache raises on them.
        for layer in (transformers.DynamicLayer, transformers.StaticLayer):
            layer.update = partialmethod(_update_in_bfloat16, layer.update)


def _update_in_bfloat16(layer: Any, update: Any, keys: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return update(layer, keys.bfloat16(), *args, **kwargs)


def _compute_rewards(completions: list[list[Message]], **_: Any) -> list[float]:
    return [workloads.compute_reward(completion[0]["content"]) for completion in completions]


def _run_rollouts(
    workload: Workload, cache: transformers.StaticCache | None, prompts: list[list[Message]], trainer: trl.GRPOTrainer
) -> dict[str, Any]:
    """Run multi-turn rollouts. TRL's loop continues only after a valid tool call, and prefills every turn anew."""
    tokenizer = trainer.processing_class
    # The cache persists across turns. A static cache also persists across steps, as CUDA graphs store its address.
    trainer.generation_config.update(return_dict_in_generate=True, cache_implementation=None)
    if cache is not None:
        cache.reset()
    prompt_ids = [workloads.encode_prompt(tokenizer, prompt) for prompt in prompts]
    tokens = torch.tensor(prompt_ids, device=DEVICE)
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        for turn in range(workload.turns):
            if turn:
                replies = tokenizer.batch_decode(tokens[:, -workload.reply_tokens :].tolist())
                messages = [workloads.make_observation(workload, tokenizer, reply) for reply in replies]
                observation_ids = [workloads.encode_observation(tokenizer, message) for message in messages]
                tokens = torch.cat([tokens, tokens.new_tensor(observation_ids)], 1)
            output = model.generate(
                tokens, trainer.generation_config, attention_mask=torch.ones_like(tokens), past_key_values=cache
            )
            tokens, cache = output.sequences, output.past_key_values
    mask = ([1] * workload.reply_tokens + [0] * workload.observation_tokens) * workload.turns
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": tokens[:, workload.prompt_tokens :].tolist(),
        "env_mask": [mask[: workload.completion_tokens]] * len(prompts),
        "logprobs": None,  # only vLLM's correction reads them
    }


class _InstrumentedTrainer(trl.GRPOTrainer):
    """An unmodified trainer that also times generation and counts the tokens in the loss."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.generation_seconds: list[float] = []
        self.trained_tokens = torch.zeros(self.args.max_steps, dtype=torch.long, device=DEVICE)

    def _generate(self, prompts: list[list[Message]]) -> Any:
        start = _get_synchronized_time()
        output = super()._generate(prompts)
        self.generation_seconds.append(_get_synchronized_time() - start)
        return output

    def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        self.trained_tokens[self.state.global_step] += mask.sum()
        return super()._compute_loss(model, inputs)


class _StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = _get_synchronized_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(_get_synchronized_time() - self.start)


def _get_synchronized_time() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports every trainer that is built
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    transformers.logging.disable_progress_bar()
    spec = json.loads(sys.argv[1])
    baseline_config = BaselineConfig(**spec.get("settings", {}))
    print(
        json.dumps(
            run_steps(spec["model"], Workload(**spec["workload"]), spec["steps"], baseline_config, spec.get("lora", 0))
        )
    )


if __name__ == "__main__":
    main()
