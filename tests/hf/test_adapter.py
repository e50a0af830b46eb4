import numpy as np
import peft
import pytest
import torch

import jaxmem
from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.generate.beam_search import run_beam_search
from jaxmem.hf.adapter import export_adapter
from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.lora import add_adapters
from jaxmem.models.lora_spec import LoRASpec
from jaxmem.models.sid_tokens import add_sid_tokens
from jaxmem.ops.batching import pad_sequences
from jaxmem.sid.trie import Trie
from jaxmem.train.loop import train_model
from jaxmem.train.sft import SFTTrainer, build_sft_samples
from jaxmem.types import Episode, Segment
from tests import toy

LORA_SPEC = LoRASpec(4, 12.0, ("q", "k", "v", "out", "gate", "up", "down"))
SIDS = [(n % 5, n % 4, n % 3) for n in range(0, 56, 7)]
PROMPTS = [[5, 100 + 30 * n, 17] for n in range(8)]


def overfit_model(model, replies, epochs, copies=1):
    """Use each sample `copies` times per epoch: grain takes 3 ms per index to shuffle 8 samples."""
    episodes = [Episode((Segment.from_turn(*turn),)) for turn in zip(PROMPTS, replies, strict=True)]
    samples = build_sft_samples(episodes * copies, {})
    train_config, optimizer = TrainConfig(row_length=48), OptimizerConfig(learning_rate=2e-2, final_rate=0.2)
    return train_model(
        model,
        SFTTrainer(model, samples, optimizer, train_config, num_epochs=epochs, rows_per_step=1, seed=0),
        train_config,
    )


def compute_peft_logits(base, directory, tokens, vocab_size):
    model = toy.load_reference_model(base)
    model.resize_token_embeddings(vocab_size)
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(model, directory)(torch.tensor(tokens)).logits.numpy()


@pytest.mark.parametrize(
    ("tied", "untie", "spare_rows"),
    [(True, False, 0), pytest.param(True, True, 200, marks=pytest.mark.slow), (False, False, 200)],
)
def test_trained_sids_are_decoded_before_and_after_merged_and_adapter_export(
    tmp_path, one_device, tied, untie, spare_rows
):
    base = toy.save_decoder(tmp_path / "base", "qwen2", tie_word_embeddings=tied, unused_row_count=spare_rows)
    initial_model = add_sid_tokens(jaxmem.load_model(base, mesh=one_device), toy.SPACE, 600, untie=untie)
    replies = (600 + np.array(SIDS) + toy.SPACE.level_offsets).tolist()
    model = overfit_model(add_adapters(initial_model, LORA_SPEC), replies, 8, copies=15)
    for name, weights in initial_model.params.items():
        assert (model.params[name] is weights) or name.startswith("sid_") or name == "layers"
        assert not name.startswith("sid_") or not np.allclose(model.params[name], weights, atol=1e-2)
    toy.assert_trees_close(model.params["layers"], initial_model.params["layers"], 0)

    tokenizer = load_tokenizer(base).copy_with_tokens(toy.SPACE.token_strings)
    export_model(model, tokenizer, base, tmp_path / "merged")
    export_adapter(model, tokenizer, str(base), tmp_path / "adapter")
    trie = Trie.from_flat_indices(toy.SPACE.levels, range(60))
    for search_model in (model, jaxmem.load_model(tmp_path / "merged", mesh=one_device)):
        beams = run_beam_search(search_model, trie, *pad_sequences(PROMPTS, 8, 4), 4)
        assert np.asarray(beams.codes)[:, 0].tolist() == list(map(list, SIDS))
    tokens = np.hstack([PROMPTS, replies])
    peft_logits = compute_peft_logits(base, tmp_path / "adapter", tokens, model.config.vocab_size)
    for logits in (toy.compute_reference_logits(tmp_path / "merged", tokens), peft_logits):
        np.testing.assert_allclose(logits, model.logits(tokens), atol=1e-4)
        assert logits[:, 2:-1].argmax(-1).tolist() == replies


def test_adapters_start_as_identity_and_train_equally_on_eight_devices(
    tmp_path, toy_directory, one_device, eight_devices
):
    tokens, logits = np.array(PROMPTS), []
    for mesh in (one_device, eight_devices):
        base = jaxmem.load_model(toy_directory, mesh=mesh)
        model = add_adapters(base, LoRASpec(2, 5.0, ("v", "down")))
        np.testing.assert_allclose(model.logits(tokens), base.logits(tokens), atol=1e-6)
        logits.append((model := overfit_model(model, PROMPTS, 3)).logits(tokens))
    export_adapter(model, load_tokenizer(toy_directory), str(toy_directory), tmp_path / "adapter")
    assert np.abs(logits[1] - base.logits(tokens)).max() > 0.1
    np.testing.assert_allclose(*logits, atol=1e-4)
    np.testing.assert_allclose(
        compute_peft_logits(toy_directory, tmp_path / "adapter", tokens, 800), logits[0], atol=1e-4
    )
