import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxmem
from jaxmem.config import Optimiser, Train
from jaxmem.errors import InputError
from jaxmem.hf import export
from jaxmem.hf.export import export_model
from jaxmem.hf.source import load_tokenizer
from jaxmem.models.sid_tokens import add_sid_tokens
from jaxmem.sid.space import SidSpace
from jaxmem.train.loop import train
from jaxmem.train.supervised import Supervised, weigh
from jaxmem.types import Episode, Segment
from tests import toy


def trained(model, segments, epochs=2, top_layers=0):
    settings = Train(row_length=64, top_layers=top_layers)
    samples = weigh([Episode((segment,)) for segment in segments], {})
    optimiser = Optimiser(learning_rate=1e-2, weight_decay=0.1)
    return train(
        model, Supervised(model, samples, optimiser, settings, epochs=epochs, rows=2, seed=0), settings
    )


def write(model, base, out, **options):
    tokenizer = load_tokenizer(base)
    tokenizer = tokenizer.with_tokens(model.config.space.tokens) if model.config.space else tokenizer
    export_model(model, tokenizer, base, out, **options)
    return out


@pytest.mark.parametrize(("tied", "untie"), [(True, False), (True, True), (False, False)])
def test_a_trained_export_gives_the_same_logits_everywhere(tmp_path, one_device, tied, untie):
    # The first case has the configuration of `toy_model`, whose training step other tests compile too.
    family, spare_rows = ("qwen3", 200) if tied and not untie else ("llama", 0)
    base = toy.save_decoder(tmp_path / "base", family, tie_word_embeddings=tied, spare_rows=spare_rows)
    model = toy.with_sids(base, one_device, untie=untie)
    model = trained(model, toy.segments(model.config, [3, 9, 4, 6]), top_layers=untie)
    out = write(model, base, tmp_path / "out")

    tokens = np.array([[5, 600, 17, 611, 605, 2]])
    np.testing.assert_allclose(toy.reference_logits(out, tokens), model.logits(tokens), atol=1e-4)
    np.testing.assert_allclose(
        jaxmem.load_model(out, mesh=one_device).logits(tokens), model.logits(tokens), atol=1e-6
    )
    flag = json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    assert flag == ("lm_head.weight" not in load_file(out / "model.safetensors")) == (tied and not untie)
    spelled = transformers.AutoTokenizer.from_pretrained(out).encode(toy.SPACE.spell((4, 0, 2)))
    assert spelled == [604, 605, 611]


@pytest.mark.parametrize(("space", "rows"), [(toy.SPACE, 800), (SidSpace((500, 500)), 1600)])
def test_new_tokens_leave_the_old_rows_and_spare_rows_alone(tmp_path, toy_folder, one_device, space, rows):
    old = load_file(toy_folder / "model.safetensors")["model.embed_tokens.weight"]
    old[600:] = 0  # as padding often is
    base = toy.save_decoder(tmp_path / "base", "qwen3", spare_rows=200)
    save_file(
        load_file(base / "model.safetensors") | {"model.embed_tokens.weight": old}, base / "model.safetensors"
    )
    model = add_sid_tokens(jaxmem.load_model(base, mesh=one_device), space, 600)
    end = 600 + sum(space.levels)

    new = load_file(write(model, base, tmp_path / "new") / "model.safetensors")["model.embed_tokens.weight"]
    assert len(new) == rows
    assert new[:600].tobytes() == old[:600].tobytes()
    assert len(np.unique(new[600:end], axis=0)) == sum(space.levels)

    out = write(trained(model, toy.segments(model.config, [3, 9, 4, 6])), base, tmp_path / "trained")
    after = load_file(out / "model.safetensors")["model.embed_tokens.weight"]
    assert (after[:end] != new[:end]).any(axis=1).all()
    assert not after[end:].any()
    suppressed = transformers.GenerationConfig.from_pretrained(out).suppress_tokens
    assert (suppressed or []) == list(range(end, rows))


def test_a_sharded_export_lists_exactly_what_it_wrote(tmp_path, toy_folder, eight_devices):
    model = toy.with_sids(toy_folder, eight_devices)
    out = write(model, toy_folder, tmp_path / "out", max_file_bytes=40_000)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    files = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    assert len(files) > 2
    assert sorted(index["weight_map"].items()) == sorted(
        (name, file) for file in files for name in files[file]
    )
    assert index["metadata"]["total_size"] == sum(x.nbytes for file in files.values() for x in file.values())
    tokens = np.array([[5, 600, 17]])
    np.testing.assert_allclose(toy.reference_logits(out, tokens), model.logits(tokens), atol=1e-4)


def test_a_bfloat16_export_holds_the_rounded_weights(tmp_path, toy_folder, toy_model):
    out = write(toy_model, toy_folder, tmp_path / "out", dtype="bfloat16")
    weight = transformers.AutoModelForCausalLM.from_pretrained(out).model.layers[1].mlp.up_proj.weight
    assert weight.equal(torch.tensor(np.asarray(toy_model.params["layers"]["up"][1])).bfloat16())


def test_plain_generate_stops_at_the_end_of_a_turn(tmp_path, toy_folder, toy_model):
    tokenizer = load_tokenizer(toy_folder)
    messages = [{"role": "user", "content": "Which address?"}]
    reply = [601, 606, 610, tokenizer.end_of_turn]
    model = trained(toy_model, [Segment.of_turn(tokenizer.prompts([messages])[0], reply)], epochs=300)
    out = write(model, toy_folder, tmp_path / "out")

    inputs = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    generated = toy.reference(out).generate(**inputs, max_new_tokens=20)
    assert generated[0, inputs["input_ids"].shape[1] :].tolist() == reply


def test_an_export_replaces_nothing(tmp_path, toy_folder, toy_model):
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(jaxmem.InputError, match="already exists"):
            write(toy_model, toy_folder, taken)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_export_leaves_nothing(tmp_path, toy_folder, toy_model, monkeypatch):
    def fill_the_disk(folder, *_):
        (folder / "part-0").write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "write_tensors", fill_the_disk)
    with pytest.raises(InputError, match="out could not be written: No space"):
        write(toy_model, toy_folder, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_is_read_and_written_in_both_layouts(tmp_path, one_device, scaling, old_layout):
    rope = scaling | {"rope_theta": 5e4}
    base = toy.save_decoder(
        tmp_path / "base", "llama", num_hidden_layers=1, head_dim=16, rope_parameters=dict(rope)
    )
    tokens = np.random.default_rng(0).integers(0, 600, (1, 1100))
    expected = toy.reference_logits(base, tokens)
    old = {"rope_theta": 5e4, "rope_scaling": None if scaling["rope_type"] == "default" else scaling}
    if old_layout:
        toy.edit_json(base / "config.json", drop=["rope_parameters"], **old)

    model = jaxmem.load_model(base, mesh=one_device)
    np.testing.assert_allclose(model.logits(tokens), expected, atol=1e-4)
    out = write(model, base, tmp_path / "out")
    assert (old | {"rope_parameters": rope}).items() <= json.loads((out / "config.json").read_text()).items()
    np.testing.assert_allclose(toy.reference_logits(out, tokens), expected, atol=1e-6)
