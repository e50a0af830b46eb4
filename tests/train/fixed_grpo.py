"""GRPO on fixed episodes, then sampling, in the calling process or as one of several hosts."""

import os
import signal
from dataclasses import replace

import jax
import numpy as np

from jaxmem.config import GRPOConfig, Sampling, TrainConfig
from jaxmem.distributed.sharding import get_named_sharding, make_mesh
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.hf.load import load_model
from jaxmem.train.checkpoints import CheckpointManager
from jaxmem.train.grpo import GRPOTrainer
from jaxmem.train.loop import train_model
from jaxmem.types import Episode, Rollouts, Segment, Text
from tests import multi_host


def make_rollouts(step, policy):
    rng = np.random.default_rng(step)

    def make_episode(prompt, length):
        segment = Segment.from_turn(prompt, rng.integers(3, 600, length).tolist())
        return Episode((replace(segment, logprobs=rng.normal(-6.5, 0.3, length)),), {"r": rng.random()})

    prompts = rng.integers(3, 600, (6, 11)).tolist()
    return Rollouts([[make_episode(prompt, length) for length in (1, 4, 19, 9)] for prompt in prompts])


def train_and_sample(model_directory, output_directory, mesh, kill_step=None):
    """Return the weights, per-step metrics and sampled tokens. The process gets SIGKILL at `kill_step`."""
    model = load_model(model_directory, mesh=mesh)
    grpo = GRPOConfig(steps=4, prompts=6, minibatches=2, learning_rate=1e-4, warmup=0)
    settings = TrainConfig(row_length=48, microbatch_rows=1, checkpoint_every=1)
    steps = []

    def record_metrics(step, metrics):
        steps.append((step, metrics["loss"], metrics["gradient_norm"]))
        if step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    with CheckpointManager(output_directory / "state", None) as checkpoints:
        model = train_model(
            model, GRPOTrainer(model, make_rollouts, grpo, settings, 20), settings, checkpoints, record_metrics
        )
    completions = Sampler(model, Sampling(), group=2).sample(
        [Prompt([5, 6, seed], [Text(5)], seed) for seed in range(6)]
    )
    replicated = jax.jit(lambda params: params, out_shardings=get_named_sharding(model.mesh))(model.params)
    weights = np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(replicated))])
    return {"weights": weights, "steps": steps, "tokens": [completion.segment.tokens for completion in completions]}


def run_host(model_directory, output_directory, kill_step):
    """One of two hosts. It initializes JAX itself, as a library user may. Host 0 writes result.npz."""
    address = os.environ["JAX_COORDINATOR_ADDRESS"]
    jax.distributed.initialize(address, 2, multi_host.get_host_index(), cluster_detection_method="deactivate")
    result = train_and_sample(model_directory, output_directory, make_mesh(fsdp=2, tensor=2), kill_step)
    if jax.process_index() == 0:
        np.savez(output_directory / "result", **result)
