"""Time a sampling workload with llama.cpp's `llama-batched-bench`, if it is on PATH.

Build it for the local processor: a packaged build may not use vector instructions. It runs in bfloat16
on random tokens, and computes logits but does not sample from them.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.common import Timing
from benchmarks.workloads import Workload

PROGRAM = shutil.which("llama-batched-bench")


def measure_sampling(model_directory: Path, workload: Workload) -> Timing:
    sequence_count = workload.episode_count
    flags = {
        "-npp": workload.prompt_tokens,
        "-ntg": workload.reply_tokens,
        "-npl": sequence_count,
        "--ctx-size": sequence_count * (workload.prompt_tokens + workload.reply_tokens),
        "--threads": os.cpu_count(),
        "--output-format": "jsonl",
    }
    runs = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "model.gguf")
        _write_gguf(model_directory, path)
        command = [PROGRAM, "--model", path, "-pps", *(str(x) for pair in flags.items() for x in pair)]
        for cache_flag in ("--kv-unified", "--no-kv-unified"):
            output = subprocess.run([*command, cache_flag], capture_output=True, text=True, check=True).stdout
            runs += [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    # With -pps all sequences share one prompt, whereas the workload has one prompt per group.
    seconds = [workload.prompts * run["t_pp"] + run["t_tg"] for run in runs]
    return Timing(min(seconds), seconds[0])


def _write_gguf(model_directory: Path, path: Path) -> None:
    """Write a GGUF file for timing only: it has no vocabulary, and RoPE pairs are not permuted for llama.cpp."""
    import gguf  # Imported here, so that `sample` runs without gguf where llama.cpp is absent.

    model = models.load_torch_model(model_directory, "bfloat16").cpu()
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim := model.model.layers[0].self_attn.head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in model.requires_grad_(False).named_parameters():
        name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        else:
            bits = weight.view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
