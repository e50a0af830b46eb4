"""Model weights shared by jaxmem and the baselines. `python -m benchmarks.models SHAPE DIR` saves random ones."""

import gc
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import peft
import torch
import transformers

from benchmarks import synthetic, workloads
from benchmarks.common import SID_SPACE, Options, load_single_device_model
from jaxmem.capacity.model_configs import KNOWN_MODEL_CONFIGS
from jaxmem.hf.configs import SID_METADATA_FILENAME, SID_METADATA_VERSION, read_decoder_config
from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer, resolve_model_directory
from jaxmem.models.sid_tokens import add_sid_tokens

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"

WORKLOADS = workloads.WORKLOADS + (workloads.FULL_BATCH,) * (DEVICE == "cuda")

transformers.logging.disable_progress_bar()


@contextmanager
def open_base_model(options: Options) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.random:
            yield save_random_model(options.random, Path(temporary_directory))
        else:
            yield resolve_model_directory(options.model)


@contextmanager
def open_sid_model(options: Options, *, untie: bool = False) -> Iterator[Path]:
    """Yield the directory of an export with added SID tokens."""
    with tempfile.TemporaryDirectory() as temporary_directory, open_base_model(options) as base_directory:
        tokenizer, export_directory = load_tokenizer(base_directory), Path(temporary_directory, "sid")
        sid_tokenizer = tokenizer.copy_with_tokens(SID_SPACE.token_strings)
        if options.brief and not untie and sid_tokenizer.vocab_size <= read_decoder_config(base_directory).vocab_size:
            # Use the unused embedding rows as SID rows, which avoids copying the weights.
            export_directory.mkdir()
            sid_tokenizer.save_pretrained(export_directory)
            for path in (base_directory / "config.json", *base_directory.glob("model*.safetensors*")):
                (export_directory / path.name).symlink_to(path.resolve())
            metadata = {"levels": SID_SPACE.levels, "fingerprint": "", "first_token": tokenizer.vocab_size}
            (export_directory / SID_METADATA_FILENAME).write_text(
                json.dumps({"format": SID_METADATA_VERSION} | metadata)
            )
        else:
            model = add_sid_tokens(
                load_single_device_model(base_directory, "float32"), SID_SPACE, tokenizer.vocab_size, untie=untie
            )
            export_model(model, sid_tokenizer, base_directory, export_directory)
            del model
        yield export_directory


def load_torch_model(model_directory: Path, dtype: str, lora_rank: int = 0) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype, device_map=DEVICE)
    if lora_rank:
        peft.inject_adapter_in_model(peft.LoraConfig(**workloads.get_peft_arguments(lora_rank)), model)
    return model


def load_torch_training_model(model_directory: Path, precision: str, lora_rank: int) -> torch.nn.Module:
    """Load float32 weights, unless `precision` is pure bfloat16."""
    return load_torch_model(model_directory, "bfloat16" if precision == "bfloat16" else "float32", lora_rank).train()


def release_torch_memory() -> None:
    """Free PyTorch's memory. Large baselines run first, since PyTorch releases GPU memory and JAX does not."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def save_random_model(shape: str, output_directory: Path) -> Path:
    """Save random weights of a shape in `KNOWN_MODEL_CONFIGS`, with a generated tokenizer."""
    config = KNOWN_MODEL_CONFIGS[shape.removesuffix("-Instruct")]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(synthetic.create_transformers_config(config))
    model.save_pretrained(output_directory)
    synthetic.save_tokenizer(config, output_directory)
    return output_directory


if __name__ == "__main__":
    save_random_model(sys.argv[1], Path(sys.argv[2]))
