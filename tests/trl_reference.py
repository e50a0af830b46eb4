"""TRL's GRPO loss on one fixed batch, as a reference for jaxmem's."""

import tempfile
from unittest import mock

import datasets
import torch
import trl
from trl.trainer.utils import pad


def compute_trl_loss(
    model_directory,
    prompts,
    completions,
    advantages,
    *,
    old_logprobs,
    sampled_logprobs,
    reference_logprobs,
    loss_type,
    beta,
    epsilon,
    epsilon_high,
    temperature,
    importance_cap,
    max_completion_length,
):
    """Return the float32 loss and its gradients by Hugging Face name. A tied head's is included in the embedding's.

    `advantages` has one value per completion, and each `*_logprobs` has one value per completion token.
    If `old_logprobs` is None, the old policy is the current policy. If `sampled_logprobs` is None, no importance
    sampling correction is applied.
    """
    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
    ):
        config = trl.GRPOConfig(
            output_directory,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            report_to="none",
            loss_type=loss_type,
            beta=beta,
            use_bias_correction_kl=False,
            epsilon=epsilon,
            epsilon_high=epsilon_high,
            temperature=temperature,
            vllm_importance_sampling_mode="token_truncate",
            vllm_importance_sampling_clip_max=importance_cap,
            max_completion_length=max_completion_length,
        )
        placeholder_dataset = datasets.Dataset.from_dict({"prompt": [""]})
        trainer = trl.GRPOTrainer(str(model_directory), lambda **_: [], config, placeholder_dataset)
    # TRL applies the correction only to vLLM samples. Setting the flag after construction does not require vLLM.
    trainer.use_vllm = sampled_logprobs is not None
    trainer.current_gradient_accumulation_steps = 1  # as `train` would set it

    batch = {
        "prompt_ids": _pad_rows(prompts, torch.long, "left"),
        "prompt_mask": _pad_rows([[1] * len(row) for row in prompts], torch.long, "left"),
        "completion_ids": _pad_rows(completions, torch.long),
        "completion_mask": _pad_rows([[1] * len(row) for row in completions], torch.long),
        "advantages": torch.tensor([float(advantage) for advantage in advantages]),
        "num_items_in_batch": torch.tensor(sum(map(len, completions))),
    }
    for name, rows in {"old": old_logprobs, "sampling": sampled_logprobs, "ref": reference_logprobs}.items():
        if rows is not None:
            batch[f"{name}_per_token_logps"] = _pad_rows(rows, torch.float32)
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in trainer.model.named_parameters()}


def _pad_rows(rows, dtype, side="right"):
    return pad([torch.tensor(row, dtype=dtype) for row in rows], padding_side=side)
