"""Published tokenizers, loaded once per process: each load of a Qwen vocabulary takes about a second."""

import shutil
from functools import cache, cached_property

import transformers

from jaxmem.hf.source import load_tokenizer, resolve_model_directory
from tests import toy

QWEN_NAMES = ["Qwen2.5-0.5B-Instruct", "Qwen3-0.6B"]
NAMES = [*QWEN_NAMES, "SmolLM2"]


class RealTokenizer:
    """One directory as jaxmem and transformers load it. Tests share both objects and must not mutate them."""

    def __init__(self, directory):
        self.directory = directory

    @cached_property
    def jaxmem_tokenizer(self):
        return load_tokenizer(self.directory)

    @cached_property
    def reference_tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.directory)


def get_real_tokenizer(request, name):
    """`request` is pytest's fixture. Only `QWEN_NAMES` need the `public_data` fixture."""
    if name not in QWEN_NAMES:
        return _locate_smollm()
    base_directory = request.getfixturevalue("tmp_path_factory").getbasetemp()
    return _copy_qwen(request.getfixturevalue("public_data") / "qwen", base_directory, name)


@cache
def _locate_smollm():
    return RealTokenizer(resolve_model_directory(toy.SMOLLM, download_weights=False))


@cache
def _copy_qwen(source, base_directory, name):
    directory = base_directory / f"tokenizer-{name}"
    directory.mkdir()
    for path in [*(source / "tokenizer").iterdir(), *(source / name).iterdir()]:
        shutil.copyfile(path, directory / path.name)
    return RealTokenizer(directory)
