"""`jaxmem doctor`: checks of the kernels, sampling and training on the local devices, with random weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmem.capacity.model_configs import KNOWN_MODEL_CONFIGS
from jaxmem.capacity.roofline import compute_mfu
from jaxmem.capacity.workloads import build_workloads
from jaxmem.config import OptimizerConfig, Recipe, Sampling, TrainConfig
from jaxmem.config.hardware import find_chip_spec
from jaxmem.distributed import hosts
from jaxmem.distributed.runtime import configure_process, resolve_compute_dtype
from jaxmem.distributed.sharding import get_axis_size, get_named_sharding, make_mesh, shard_host_array
from jaxmem.generate.sampler import Prompt, Sampler
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig, get_param_specs
from jaxmem.models.moe import MoEConfig, moe_block
from jaxmem.models.param_specs import init_random_params
from jaxmem.ops.attention import AttentionLayout, compute_attention
from jaxmem.ops.attention_backends import KernelConfig, compute_self_attention
from jaxmem.train.logprobs import compute_token_logprobs
from jaxmem.train.loop import train_model
from jaxmem.train.packing import WeightedSample, collate_batch, pack_samples
from jaxmem.train.sft import SFTTrainer
from jaxmem.types import Segment, Text

CPU_TEST_CONFIG = DecoderConfig(1024, 256, 512, 2, 4, 2, 64, qk_norm=True)
NUM_TRAIN_STEPS = 6  # The first two compile and warm up.
KERNEL_TEST_SEQ_LEN = 2500  # Spans several blocks of each kernel, and is a multiple of no block size.
# bfloat16 has 8 significant bits, so a correct kernel has a relative error of about 0.003. A wrong mask gives over 0.1.
MAX_KERNEL_ERROR = 0.02
MAX_RATIO_ERROR = 0.1

_CheckOutcome = tuple[bool, dict[str, Any]]  # Whether the check passed, and its metrics.


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. The field names are keys in the output of `jaxmem doctor --json`."""

    name: str
    passed: bool
    figures: dict[str, Any] = field(default_factory=dict)


def run_device_checks(recipe: Recipe | None = None) -> Iterator[CheckResult]:
    """Run all checks, with the model, mesh and longest row of `recipe` if given. An exception fails only its check."""
    configure_process()
    hosts.initialize_distributed()
    mesh = make_mesh(**recipe.mesh.model_dump()) if recipe else make_mesh()
    device = mesh.devices.flat[0]
    on_cpu = device.platform == "cpu"
    if recipe:
        workload = max(build_workloads(recipe), key=lambda workload: workload.seq_len)
        config, seq_len, quantizer = workload.config, workload.seq_len, workload.quantizer
        train_config = recipe.train
    else:
        config, seq_len = (CPU_TEST_CONFIG, 256) if on_cpu else (KNOWN_MODEL_CONFIGS["Qwen3-0.6B"], 4096)
        quantizer, train_config = None, TrainConfig(microbatch_rows=2)
    specs = get_param_specs(config, mesh)
    if quantizer:
        quantizer.validate_group_size(specs["layers"])
    dtype = resolve_compute_dtype(recipe.model.dtype if recipe else "auto")
    model = Decoder(init_random_params(specs, mesh), config, mesh, dtype, train_config.remat, quantizer)
    device_info = {"kind": device.device_kind, "devices": mesh.size, "hosts": hosts.get_process_count()}
    yield CheckResult("devices", True, device_info | {"jax": jax.__version__} | dict(mesh.shape))

    kernel_configs = [KernelConfig()]
    if on_cpu:  # A CPU has neither fused attention kernel, but can emulate both.
        kernel_configs = [KernelConfig(target_platform=platform, emulated=True) for platform in ("tpu", "gpu")]
    checks: dict[str, Callable[[], _CheckOutcome]] = {}
    for kernels in kernel_configs:
        backend = kernels.select_attention_backend(mesh, "bfloat16", KERNEL_TEST_SEQ_LEN, config.head_dim)
        checks[f"attention, {backend}" + (" (emulated)" if on_cpu else "")] = partial(_check_attention, model, kernels)
    checks["experts"] = partial(_check_moe, mesh, kernel_configs[0].get_platform(mesh))
    checks["sampler"] = partial(_check_sampler, model)
    checks["training"] = partial(_check_training, model, train_config.model_copy(update={"row_length": seq_len}))
    for name, run_check in checks.items():
        try:
            yield CheckResult(name, *run_check())
        except Exception as error:
            yield CheckResult(name, False, {"error": " ".join(f"{type(error).__name__}: {error}".split())[:600]})


def _check_attention(model: Decoder, kernels: KernelConfig) -> _CheckOutcome:
    """Compare the fused kernel in bfloat16 with reference attention in float32, on packed rows with shared prefixes."""
    config, mesh, rng = model.config, model.mesh, np.random.default_rng(0)
    seq_len, batch_size = KERNEL_TEST_SEQ_LEN // (5 if kernels.emulated else 1), get_axis_size(mesh, "batch")
    samples = []
    for prefix in _make_random_tokens(rng, (3, seq_len // 7)) * 4 * batch_size:
        reply = _make_random_tokens(rng, rng.integers(2, seq_len // 4))
        samples.append(WeightedSample(Segment.from_turn(prefix, reply), 1, len(prefix)))
    batch = collate_batch(pack_samples(samples, seq_len)[:batch_size], batch_size, seq_len, 0)
    q_shape = (batch_size, seq_len, config.num_heads, config.head_dim)
    kv_shape = (batch_size, config.num_kv_heads, seq_len, config.head_dim)

    def run_fused(layout: AttentionLayout, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        k, v = k.astype(jnp.bfloat16), v.astype(jnp.bfloat16)
        return compute_self_attention(q, k, v, layout, kernels, mesh) * layout.token_mask[..., None, None]

    def run_reference(layout: AttentionLayout, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return compute_attention(q, k, v, layout, layout) * layout.token_mask[..., None, None]

    qkv = [_make_random_array(mesh, seed, shape) for seed, shape in enumerate((q_shape, kv_shape, kv_shape))]
    return _compare_with_reference(run_fused, run_reference, shard_host_array(batch.layout, mesh, "batch"), *qkv)


def _check_moe(mesh: Mesh, platform: str) -> _CheckOutcome:
    """Compare the platform's grouped matmul in bfloat16 with a loop over the experts in float32."""
    moe_config, batch_size = MoEConfig(4 * get_axis_size(mesh, "experts"), 2), get_axis_size(mesh, "batch")
    hidden_size, intermediate_size = math.lcm(256, get_axis_size(mesh, "embed")), 128 * get_axis_size(mesh, "mlp")
    specs = moe_config.get_param_specs(hidden_size, intermediate_size)
    params = init_random_params({name: replace(spec, num_layers=1) for name, spec in specs.items()}, mesh)

    def run_block(dtype: str, platform: str, token_mask: jax.Array, x: jax.Array, params: dict) -> jax.Array:
        return moe_block(x, token_mask, jax.tree.map(lambda stack: stack[0], params), moe_config, mesh, dtype, platform)

    token_mask = shard_host_array(np.ones((batch_size, 200), bool), mesh, "batch")
    inputs = _make_random_array(mesh, 0, (batch_size, 200, hidden_size))
    kernel_fn, reference_fn = partial(run_block, "bfloat16", platform), partial(run_block, "float32", "cpu")
    return _compare_with_reference(kernel_fn, reference_fn, token_mask, inputs, params)


def _check_sampler(model: Decoder) -> _CheckOutcome:
    """Compare the sampler's token probabilities with the trainer's. This also detects differences in MoE routing."""
    batch_size, group_size, prompt_length, row_length = get_axis_size(model.mesh, "batch"), 4, 160, 256
    prompt_tokens = _make_random_tokens(np.random.default_rng(0), (batch_size, prompt_length))
    prompts = [Prompt(tokens, [Text(16)], seed) for tokens in prompt_tokens for seed in range(group_size)]
    completions = Sampler(model, Sampling(), group=group_size).sample(prompts)
    samples = [WeightedSample(completion.segment, 1, prompt_length) for completion in completions]
    batch = collate_batch(pack_samples(samples, row_length), batch_size, row_length, model.config.sid_vocab_size)
    logprobs, _ = jax.jit(compute_token_logprobs)(model, shard_host_array(batch, model.mesh, "batch"))
    errors = np.abs(np.expm1(hosts.gather_array(logprobs) - batch.targets.rollout_logprobs))[batch.targets.weight > 0]
    metrics = {"ratio_error": float(errors.mean()), "largest": float(errors.max())}
    expects_mismatch = model.quantizer and not model.quantizer.quantize_in_training  # Only the sampler is quantized.
    return metrics["ratio_error"] < (math.inf if expects_mismatch else MAX_RATIO_ERROR), metrics


def _check_training(model: Decoder, config: TrainConfig) -> _CheckOutcome:
    """Time SFT steps on full rows. The data uses few distinct tokens, so the loss must decrease immediately."""
    seq_len, batch_size = config.row_length, config.microbatch_rows * get_axis_size(model.mesh, "batch")
    sequences = _make_random_tokens(np.random.default_rng(0), (batch_size, seq_len))
    samples = [WeightedSample(Segment.from_turn([0], tokens), 1) for tokens in sequences]
    adamw = OptimizerConfig(learning_rate=1e-4, warmup=0, final_rate=1)
    trainer = SFTTrainer(model, samples, adamw, config, num_epochs=NUM_TRAIN_STEPS, rows_per_step=batch_size, seed=0)
    steps: list[dict[str, float]] = []
    train_model(model, trainer, config, on_metrics=lambda _, metrics: steps.append(metrics), donate=True)

    throughput = float(np.median([step["tokens_per_second_per_chip"] for step in steps[2:]]))
    metrics: dict[str, Any] = {"row_length": seq_len, "first_loss": steps[0]["loss"], "last_loss": steps[-1]["loss"]}
    metrics |= {"first_step_seconds": steps[0]["seconds"], "tokens_per_second_per_chip": throughput}
    device, has_adapters = model.mesh.local_devices[0], bool(model.config.lora)
    if chip := find_chip_spec(device.device_kind):
        metrics["share_of_peak"] = compute_mfu(model.config, seq_len, throughput, chip, has_adapters=has_adapters)
    if stats := device.memory_stats():
        metrics["peak_gib"] = stats["peak_bytes_in_use"] / 2**30
    return metrics["last_loss"] < metrics["first_loss"] and not any(step["skipped"] for step in steps), metrics


def _compare_with_reference(kernel_fn: Callable, reference_fn: Callable, mask: Any, *inputs: Any) -> _CheckOutcome:
    """Measure the relative error of `kernel_fn(mask, *inputs)`, and the largest among the gradients of `inputs`."""

    @jax.jit
    def compute_errors(mask: Any, *inputs: Any) -> list[jax.Array]:
        output, kernel_vjp = jax.vjp(partial(kernel_fn, mask), *inputs)
        expected, reference_vjp = jax.vjp(partial(reference_fn, mask), *inputs)
        actual_leaves = jax.tree.leaves((output, kernel_vjp(expected)))
        pairs = zip(actual_leaves, jax.tree.leaves((expected, reference_vjp(expected))), strict=True)
        return [jnp.sqrt(jnp.square(a - b).sum() / jnp.square(b).sum()) for a, b in pairs]

    errors = [float(hosts.gather_array(error)) for error in compute_errors(mask, *inputs)]
    passed = all(error < MAX_KERNEL_ERROR for error in errors)
    return passed, {"forward_error": errors[0], "backward_error": float(np.max(errors[1:]))}


def _make_random_array(mesh: Mesh, seed: int, shape: tuple[int, ...]) -> jax.Array:
    sample_normal = jax.jit(partial(jax.random.normal, shape=shape), out_shardings=get_named_sharding(mesh, "batch"))
    return sample_normal(jax.random.key(seed))


def _make_random_tokens(rng: np.random.Generator, shape: Any) -> list:
    return rng.integers(0, 100, shape).tolist()
