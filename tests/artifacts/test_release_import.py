import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import jaxmem
from jaxmem.cli import app
from jaxmem.errors import InputError
from jaxmem.memory.bank import Source
from jaxmem.retrieval.lookup_prompts import FALLBACK_PREFIX
from jaxmem.runs.directory import RunDirectory
from jaxmem.sid.space import SidSpace
from tests import snippets, toy

SPACE = SidSpace((5, 4, 3))
CENTERS = [np.random.default_rng(size).normal(size=(size, 6)).astype(np.float32) for size in SPACE.levels]
SID_CODES = [(0, 0, 0), (0, 0, 2), (0, 3, 1), (1, 1, 1), (2, 0, 1), (2, 2, 0), (4, 3, 2)]
TEXTS = {SPACE.spell(sid): f"text {index}" for index, sid in enumerate(SID_CODES)}
SHUFFLED_TOKENS = [*SPACE.token_strings[:5:-1], "<between>", *SPACE.token_strings[5::-1], "<after>"]
QUERY = "the disk is full"


def write_json(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def create_row(codes, **fields):
    return {"sid": {"codes": codes}, **fields}


def save_checkpoint(directory, added_tokens, spare_rows=20, **settings):
    toy.save_decoder(directory, "qwen3", unused_row_count=spare_rows, num_hidden_layers=1, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(added_tokens, special_tokens=True)
    tokenizer.save_pretrained(directory)
    return directory


def score_all_sids(directory, messages, reply="", **options):
    """Return each SID's log-probability in transformers after `messages` and `reply`, best first."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
    prompt += tokenizer.encode(reply, add_special_tokens=False)
    sids = np.array([tokenizer.encode(sid, add_special_tokens=False) for sid in TEXTS])
    logits = toy.compute_reference_logits(directory, [prompt + sid for sid in sids.tolist()])[:, len(prompt) - 1 : -1]
    logprobs = np.take_along_axis(torch.tensor(logits).log_softmax(-1).numpy(), sids[..., None], -1)
    return sorted(zip(TEXTS, logprobs.sum((1, 2)), strict=True), key=lambda pair: -pair[1])


def assert_rankings_match(actual, expected):
    assert [sid for sid, _ in actual] == [sid for sid, _ in expected]
    np.testing.assert_allclose([score for _, score in actual], [score for _, score in expected], atol=1e-4)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def import_arguments(tmp_path):
    """Keyword arguments for import_release."""
    (directory := tmp_path / "codebook").mkdir()
    for level, centers in enumerate(CENTERS):
        np.save(directory / f"codebook_{level}.npy", centers)
    (directory / "meta.npy").write_text("any reader would fail on this")
    return {"codebook": directory, "bank": write_json(tmp_path / "bank.json", TEXTS), "out": tmp_path / "run"}


def assert_import_fails(import_arguments, message, **options):
    with pytest.raises(InputError, match=message):
        jaxmem.import_release(**import_arguments | options)
    assert not list(import_arguments["out"].parent.glob("*run*"))


def test_cli_imports_checkpoint_with_shuffled_tokens(import_arguments, tmp_path):
    # The last added token is a stop token, and its id moves.
    source = save_checkpoint(tmp_path / "model", SHUFFLED_TOKENS, tie_word_embeddings=False, eos_token_id=613)
    options = [part for name, path in import_arguments.items() for part in (f"--{name}", path)]
    run, export_directory = import_arguments["out"], tmp_path / "copy"
    assert "7 SIDs" in run_command("bank", "import", *options, "--checkpoint", source, "--instruction", "Find it.")
    assert [line.split("\t")[0] for line in run_command("bank", "list", run).splitlines()] == list(TEXTS)

    settings = run / "config.toml"
    settings.write_text(settings.read_text().replace('"auto"', '"float32"'))
    messages = [{"role": "system", "content": "Find it."}, {"role": "user", "content": QUERY}]
    hits = json.loads(run_command("search", run, QUERY, "--mode", "generated", "--top", 9, "--json"))["hits"]
    assert_rankings_match([(hit["sid"], hit["score"]) for hit in hits], score_all_sids(source, messages))

    run_command("export", run, "--out", export_directory)
    assert_rankings_match(score_all_sids(export_directory, messages), score_all_sids(source, messages))
    namespace = snippets.run_snippet(
        export_directory / "README.md",
        directory=export_directory,
        replacements=[('"the replica is behind", 5', f"{QUERY!r}, 9")],
    )
    assert_rankings_match([hit[:2] for hit in namespace["hits"]], score_all_sids(source, messages))
    assert json.loads((export_directory / "jaxmem.json").read_text())["whole_vocabulary"]
    stop_token_ids = json.loads((export_directory / "generation_config.json").read_text())["eos_token_id"]
    assert "<after>" in transformers.AutoTokenizer.from_pretrained(export_directory).convert_ids_to_tokens(
        stop_token_ids
    )
    with pytest.raises(InputError, match="a jaxmem export already"):
        jaxmem.import_release(**import_arguments | {"out": tmp_path / "again"}, checkpoint=export_directory)


def test_tied_bfloat16_checkpoint_on_eight_devices(import_arguments, tmp_path, eight_devices):
    source = save_checkpoint(tmp_path / "model", SPACE.token_strings, spare_rows=len(SPACE.token_strings))
    toy.load_reference_model(source).to(torch.bfloat16).save_pretrained(source)
    jaxmem.import_release(**import_arguments, checkpoint=source)
    config = json.loads((import_arguments["out"] / "hf/config.json").read_text())
    assert (config["dtype"], config["tie_word_embeddings"]) == ("bfloat16", True)
    with jaxmem.Memory.open(import_arguments["out"], dtype="float32", mesh=eight_devices) as memory:
        (hits,) = memory.search([QUERY], top=8, beams=8, mode="generated")
    assert_rankings_match(
        [(hit.sid, hit.score) for hit in hits], score_all_sids(source, [{"role": "user", "content": QUERY}])
    )


@pytest.mark.slow
def test_qwen_tokenizer_is_renumbered(import_arguments, tmp_path, public_data):
    source = toy.save_qwen(tmp_path / "model", public_data, "Qwen3-0.6B")
    # The format of added tokens in transformers 4.
    added_tokens = json.loads((source / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    first_id = max(map(int, added_tokens)) + 1
    added_tokens |= {
        str(first_id + offset): {"content": token, "special": True} for offset, token in enumerate(SHUFFLED_TOKENS)
    }
    toy.edit_json(source / "tokenizer_config.json", added_tokens_decoder=added_tokens)
    jaxmem.import_release(**import_arguments, checkpoint=source)
    (ids,) = jaxmem.load_tokenizer(import_arguments["out"]).encode_escaped(
        ["<between><after>" + "".join(SPACE.token_strings)]
    )
    assert ids == list(range(first_id, first_id + len(SHUFFLED_TOKENS)))


@pytest.mark.parametrize(
    ("added_tokens", "spare_rows", "message"),
    [
        (SPACE.token_strings[:-1], 20, "no added token <SID_L3_2>"),
        ([*SPACE.token_strings, "<SID_L4_0>"], 20, "<SID_L4_0> is outside the codebook's levels"),
        (SPACE.token_strings, 3, "612 tokens, but only 603 model rows"),
    ],
)
def test_mismatched_checkpoint_is_rejected(import_arguments, tmp_path, added_tokens, spare_rows, message):
    assert_import_fails(
        import_arguments, message, checkpoint=save_checkpoint(tmp_path / "model", added_tokens, spare_rows)
    )


def test_rows_with_one_sid_keep_all_sources(import_arguments, tmp_path):
    rows = [
        create_row([1, 2, 0], sample_id=7, experience_summary="short", experience_text="long"),
        create_row([1, 2, 0], sample_id="b", experience_summary="short"),
        create_row([1, 2, 0], experience_text="Other"),
        create_row([0, 0, 0], experience_text="alone"),
    ]
    experience_texts = {"b": "all of b", "c": "other", "d": "unused"}
    lines = [json.dumps({"sample_id": name, "experience_text": text}) for name, text in experience_texts.items()]
    write_json(import_arguments["bank"], rows)
    result = jaxmem.import_release(**import_arguments, experiences=write_json(tmp_path / "e.jsonl", "\n".join(lines)))
    assert (result.entries, result.sources, result.unmatched) == (2, 4, ("d",))
    with jaxmem.Bank.open(import_arguments["out"] / "bank.sqlite") as bank:
        assert bank.get((1, 2, 0)).text == "short\n\nOther"
        assert bank.sources((1, 2, 0)) == [Source("7", "long"), Source("b", "all of b"), Source("c", "other")]
        assert bank.get((0, 0, 0)).sources == ("row-4",)


def test_import_preserves_codebook_and_blocks_overwrite(import_arguments):
    write_json(import_arguments["bank"], TEXTS | {SPACE.spell((3, 3, 0)): ""})
    assert jaxmem.import_release(**import_arguments, weight=0).entries == len(TEXTS)
    run = RunDirectory(import_arguments["out"])
    with jaxmem.Bank.open(run.bank_path) as bank:
        assert bank.space == jaxmem.Codebook.load(run.codebook_path).space == jaxmem.Codebook(CENTERS, 0).space
    with pytest.raises(InputError, match="an import never overwrites files"):
        jaxmem.import_release(**import_arguments)
    with pytest.raises(InputError, match="neither a run"), run.acquire_lock():
        pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"<SID_L1_9><SID_L2_0><SID_L3_0>": "x"}, "bank.json: '<SID_L1_9>.* is not a SID"),
        ({SPACE.spell((0, 0, 0)): ["x"]}, "must be text"),
        ('{"a": "x", "a": "y"}', "the key 'a' appears twice"),
        ([], "has no entries"),
        ([create_row([0, 0], experience_text="x")], r"row 1: \[0, 0\] is not a SID"),
        ([{"experience_text": "x"}], "row 1: 'sid.codes' is missing"),
        ([{"sid": {"s1": 0, "s2": 1}, "experience_text": "x"}], r"row 1: \[0, 1\] is not a SID"),
        ([{"sid": {"s1": 1, "codes": [0, 0, 0]}, "experience_text": "x"}], "row 1: .* different SIDs"),
        ([create_row([0, 0, 0])], "row 1: there is no 'experience_summary'"),
        ([create_row([0, 0, 0], experience_text="x", sample_id=1)] * 2, "row 2: duplicate id '1'"),
    ],
)
def test_invalid_bank_is_rejected(import_arguments, content, message):
    write_json(import_arguments["bank"], content)
    assert_import_fails(import_arguments, message)


@pytest.mark.parametrize(
    ("centers", "message"),
    [
        (np.array([{"a": 1}]), "codebook_1.npy .* pickles are never read"),
        (np.zeros(4), "codebook_1.npy must be a matrix of floats"),
        (np.zeros((4, 5)), "one dimension"),
        (np.full((4, 6), np.nan), "level 2 contains NaN"),
    ],
)
def test_invalid_centers_are_rejected(import_arguments, centers, message):
    np.save(import_arguments["codebook"] / "codebook_1.npy", centers)
    assert_import_fails(import_arguments, message)


def test_missing_files_are_rejected(import_arguments):
    assert_import_fails(import_arguments, "require a checkpoint", instruction="Find it.")
    level = import_arguments["codebook"] / "codebook_1.npy"
    level.write_bytes(level.read_bytes()[:-4])
    assert_import_fails(import_arguments, "codebook_1.npy is not a complete")
    level.unlink()
    assert_import_fails(import_arguments, "codebook_1.npy cannot be read")
    shutil.rmtree(import_arguments["codebook"])
    assert_import_fails(import_arguments, "codebook_0.npy cannot be read")


def test_all_sid_formats_are_imported(import_arguments):
    sids = {
        (4, 0, 2): {"s1": 4, "s2": 0, "s3": 2, "tokens": "<SID_L1_4><SID_L2_0><SID_L3_2>"},
        (0, 3, 0): {"s1": 0, "s2": 3, "s3": 0},
        (2, 1, 1): {"s1": 2, "s2": 1, "tokens": "<SID_L1_2><SID_L2_1><SID_L3_1>"},
        (1, 1, 2): {"s1": 1, "s2": 1, "codes": [1, 1, 2]},
    }
    write_json(
        import_arguments["bank"], [{"sid": sid, "experience_summary": str(codes)} for codes, sid in sids.items()]
    )
    jaxmem.import_release(**import_arguments)
    with jaxmem.Bank.open(import_arguments["out"] / "bank.sqlite") as bank:
        assert {entry.codes: entry.text for entry in bank.entries()} == {codes: str(codes) for codes in sids}


@pytest.mark.parametrize(("options", "expected"), [({}, 0.25), ({"weight": 1.0}, 1.0)])
def test_codebook_config_sets_weight_and_embedder(import_arguments, options, expected):
    config = {
        "codebook_sizes": [5, 4, 3],
        "embedding_dim": 6,
        "spherical_weight_per_level": [0.25] * 3,
        "embedding": {"model": "acme/embedder", "instruction": "Embed: ", "max_length": 300},
    }
    write_json(import_arguments["codebook"] / "config.json", config)
    jaxmem.import_release(**import_arguments, **options)
    assert jaxmem.Codebook.load(import_arguments["out"] / "codebook.safetensors").weight == expected
    embedder = jaxmem.load_recipe(import_arguments["out"] / "config.toml").embedder
    assert (embedder.source, embedder.instruction, embedder.max_tokens) == ("acme/embedder", "Embed: ", 300)


@pytest.mark.parametrize(
    "config", [{"codebook_sizes": [5, 4, 3, 8]}, {"embedding_dim": 1024}, {"spherical_weight_per_level": [0.5, 0.5, 0]}]
)
def test_inconsistent_codebook_config_is_rejected(import_arguments, config):
    write_json(import_arguments["codebook"] / "config.json", config)
    assert_import_fails(import_arguments, f"config.json: {next(iter(config))}")


LOOKUP_REPLY = ["<think>", "?", "</think>", "<tool_call>", "{"]


def save_lookup_checkpoint(directory, last_token):
    """Save a model whose greedy reply is LOOKUP_REPLY and `last_token`. Its scores depend on the prompt."""
    tags = [token for token in LOOKUP_REPLY if token.startswith("<")]
    save_checkpoint(directory, [*SPACE.token_strings, *tags], tie_word_embeddings=False)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(directory), toy.load_reference_model(directory)
    tokenizer.chat_template = "{{ tools | tojson }}{{ enable_thinking }}" + toy.CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    token_ids = tokenizer.encode("".join(["\n", *LOOKUP_REPLY, last_token]))
    with torch.no_grad():
        for axis, (token_id, next_id) in enumerate(itertools.pairwise(token_ids)):
            model.model.embed_tokens.weight[token_id, axis] = 5
            model.lm_head.weight[next_id, axis] = 2
    model.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("last_token", "expected_reply"),
    [("<SID_L1_2>", "".join(LOOKUP_REPLY)), pytest.param("<|im_end|>", FALLBACK_PREFIX, marks=pytest.mark.slow)],
    ids=["sid", "no_sid"],
)
def test_release_retriever_is_ranked_inside_its_tool_call(
    import_arguments, tmp_path, one_device, last_token, expected_reply
):
    source = save_lookup_checkpoint(tmp_path / "model", last_token)
    tools = [{"type": "function", "function": {"name": "memory_lookup", "description": "As <SID_L1_0>."}}]
    prompts = {"MEMR_SYSTEM_PROMPT": "Use <think> first.", "MEMORY_LOOKUP_TOOLS": tools}
    result = jaxmem.import_release(
        **import_arguments, checkpoint=source, prompts=write_json(tmp_path / "prompts.json", prompts)
    )
    assert not result.needs_prompts
    with jaxmem.Memory.open(import_arguments["out"], dtype="float32", mesh=one_device) as memory:
        (hits,) = memory.search([QUERY], top=8, beams=8, mode="generated")
    messages = [
        {"role": "system", "content": "Use <think> first."},
        {"role": "user", "content": f"<query> {QUERY} </query>"},
    ]
    expected = score_all_sids(source, messages, expected_reply, tools=tools, enable_thinking=True)
    assert_rankings_match([(hit.sid, hit.score) for hit in hits], expected)


@pytest.mark.slow
def test_lookup_retriever_is_detected_without_prompts_and_exports(import_arguments, tmp_path):
    source = save_lookup_checkpoint(tmp_path / "model", "<SID_L1_4>")
    assert jaxmem.import_release(**import_arguments, checkpoint=source).needs_prompts
    jaxmem.export_run(import_arguments["out"], export := tmp_path / "export")
    with jaxmem.Memory.open(export, dtype="float32") as memory:
        (hits,) = memory.search([QUERY], top=9, mode="generated")
    assert hits[0].sid == SPACE.spell((4, 3, 2))
    swaps = [('"the replica is behind", 5', f"{QUERY!r}, 9")]
    namespace = snippets.run_snippet(export / "README.md", directory=export, replacements=swaps)
    assert_rankings_match([hit[:2] for hit in namespace["hits"]], [(hit.sid, hit.score) for hit in hits])
