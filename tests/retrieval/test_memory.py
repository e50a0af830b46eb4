import numpy as np
import pytest
import transformers

import jaxmem
from jaxmem.runs.directory import RunDirectory
from jaxmem.sid.space import SidSpace
from tests import toy

QUERY = "the replica is behind"


def test_run_and_export_load_same_model(finished, tmp_path):
    jaxmem.export_run(finished, tmp_path / "out")
    tokens = np.array([[5, 600, 17, 607]])
    expected = toy.compute_reference_logits(tmp_path / "out", tokens)
    np.testing.assert_allclose(jaxmem.load_model(finished).logits(tokens), expected, atol=1e-4)
    assert (tmp_path / "out" / "jaxmem.json").read_text() == (finished / "hf" / "jaxmem.json").read_text()


def test_default_mode_without_index_adds_rerank_logits(recipe, run):
    run_directory = RunDirectory(run)
    run_directory.index_path.unlink()
    run_directory.update_manifest("index", None)
    memory = jaxmem.Memory.open(run)
    (generated,), (default,) = (memory.search([QUERY], top=9, mode=mode) for mode in ("generated", "default"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(recipe.parent / "reranker")
    tokenizer = transformers.TokenizersBackend.from_pretrained(recipe.parent / "reranker")
    options = {"truncation": True, "max_length": 68, "return_token_type_ids": True, "return_tensors": "pt"}
    logits = [model(**tokenizer(QUERY, hit.text, **options)).logits.item() for hit in generated[:4]]
    logits += [min(logits)] * 5  # Hits beyond the rerank depth.
    expected = {hit.sid: hit.score + logit for hit, logit in zip(generated, logits, strict=True)}
    assert [hit.sid for hit in default] == sorted(expected, key=expected.get, reverse=True)
    assert {hit.sid: hit.score for hit in default} == pytest.approx(expected, abs=1e-4)


def test_searches_see_writes_without_recompiling(run, compiled):
    memory = jaxmem.Memory.open(run)
    (hits_before,) = memory.search([QUERY], top=50, mode="generated")
    assert len(hits_before) == 9
    with jaxmem.Bank.open(run / "bank.sqlite") as bank:
        unused_sid = next(sid for sid in np.ndindex(3, 3, 2) if sid not in bank)
        bank.put(unused_sid, "New.")
        bank.put(hits_before[0].sid, "")
        bank.put(hits_before[1].sid, "Rewritten.")
        (hits_after,) = memory.search([QUERY], top=50, mode="generated")
        assert {hit.sid: hit.text for hit in hits_after} == {entry.sid: entry.text for entry in bank.entries()}
        for hit in hits_after:
            bank.put(hit.sid, "")
    assert memory.search([QUERY], top=50) == [[]]
    assert compiled.count("run_beam_search") == 1


def test_search_ignores_generation_config_and_batch(run):
    (expected,) = jaxmem.Memory.open(run).search([QUERY], mode="generated")
    RunDirectory(run).discard_checksums(run / "hf" / "generation_config.json")
    toy.edit_json(run / "hf" / "generation_config.json", do_sample=True, temperature=5.0, repetition_penalty=3.0)
    _, hits, _ = jaxmem.Memory.open(run).search(["x " * 500, QUERY, "disk full on a node"], mode="generated")
    assert [hit.sid for hit in hits] == [hit.sid for hit in expected]
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-4)


def test_bank_with_other_codebook_is_rejected(run):
    (run / "bank.sqlite").unlink()
    jaxmem.Bank.create(run / "bank.sqlite", SidSpace((3, 3, 2), "other")).close()
    with pytest.raises(jaxmem.InputError, match="another codebook"):
        jaxmem.Memory.open(run)


@pytest.mark.parametrize(
    "arguments",
    [
        {"queries": QUERY},
        {"queries": [" "]},
        {"queries": ["\udcff"]},
        {"top": 0},
        {"beams": 10**6},
        {"mode": "best"},
        {"min_probability": 2},
    ],
)
def test_invalid_arguments_are_rejected(finished, arguments):
    with pytest.raises(jaxmem.InputError):
        jaxmem.Memory.open(finished).search(**{"queries": [QUERY]} | arguments)
