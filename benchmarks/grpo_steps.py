"""Time complete jaxmem GRPO steps, in a process without PyTorch so that the peak memory is jaxmem's alone.

The input and output formats are those of `benchmarks.trl_baseline`.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from benchmarks import workloads
from benchmarks.common import load_training_model
from benchmarks.workloads import Workload
from jaxmem.config import GRPOConfig, Rollout, TrainConfig
from jaxmem.distributed.runtime import resolve_compute_dtype
from jaxmem.envs.tasks import RowTask
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.decoder import Decoder
from jaxmem.models.sid_tokens import set_text_vocab_size
from jaxmem.rollout.grpo_rollouts import GRPORolloutFn
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.train.grpo import GRPOTrainer
from jaxmem.train.loop import train_model


@dataclass
class FixedTurnEnv:
    workload: Workload
    tokenizer: Any
    initial_messages: list[Any]
    turn_count: int = 0

    def reset(self) -> Observation:
        return Observation(self.initial_messages)

    def step(self, reply: Reply) -> Observation:
        self.turn_count += 1
        if self.turn_count == self.workload.turns:
            return Observation(done=True)
        return Observation([workloads.make_observation(self.workload, self.tokenizer, reply.text)])


def run_steps(
    model: Decoder, tokenizer: Tokenizer, workload: Workload, steps: int, train_config: TrainConfig
) -> dict[str, Any]:
    model = set_text_vocab_size(model, tokenizer.vocab_size)
    model = replace(model, remat=train_config.remat)
    task = RowTask(
        [
            {"messages": prompt}
            for step in range(steps)
            for prompt in workloads.make_prompts(workload, tokenizer.hf_tokenizer, step)
        ],
        lambda row: FixedTurnEnv(workload, tokenizer.hf_tokenizer, row["messages"]),
        lambda row, messages: workloads.compute_reward(messages[-1]["content"]),
    )
    grpo_config = GRPOConfig(
        steps=steps,
        prompts=workload.prompts,
        group=workload.group,
        kl=workloads.BETA,
        learning_rate=workloads.LEARNING_RATE,
        max_gradient_norm=workloads.MAX_GRADIENT_NORM,
        normalise="token",
    )
    # The baseline's conversations are also append-only.
    rollout_config = Rollout(max_tokens=workload.reply_tokens, append_only=True)
    rollout_fn = GRPORolloutFn(task, Chat(tokenizer), grpo_config, rollout_config, seed=0, stop_token_ids=())
    trainer = GRPOTrainer(model, rollout_fn, grpo_config, train_config, rollout_config.max_tokens)
    step_metrics: list[dict[str, float]] = []
    train_model(model, trainer, train_config, on_metrics=lambda _, metrics: step_metrics.append(metrics), donate=True)
    for step in step_metrics:
        assert not (step["unscored"] or step["skipped"]) and step["gradient_norm"] > 0, step
    memory_stats = jax.devices()[0].memory_stats()
    return {
        "seconds": [step["seconds"] for step in step_metrics],
        "trained_tokens": [round(step["length/sampled"] * workload.episode_count) for step in step_metrics],
        "peak_bytes": memory_stats["peak_bytes_in_use"] if memory_stats else workloads.get_peak_resident_bytes(),
        "last_step": {
            key: value for key, value in step_metrics[-1].items() if key.startswith(("seconds/", "tokens", "ratio"))
        },
    }


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    workload, train_config = Workload(**spec["workload"]), TrainConfig(**spec["settings"])
    model = load_training_model(Path(spec["model"]), resolve_compute_dtype("auto"), spec.get("lora", 0))
    print(json.dumps(run_steps(model, load_tokenizer(spec["model"]), workload, spec["steps"], train_config)))
