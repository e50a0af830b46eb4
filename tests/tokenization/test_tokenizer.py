import json
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem.agents.prompts import encode_sid_prompts
from jaxmem.errors import InputError
from jaxmem.hf.source import load_tokenizer
from tests import toy
from tests.tokenization.real_tokenizers import NAMES, get_real_tokenizer

CONTROL_STRINGS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "</tool_response>", "<tool_call>", "<SID_L1_3>"]


@pytest.fixture(scope="module", params=NAMES)
def real_tokenizer(request):
    return get_real_tokenizer(request, request.param)


@pytest.fixture(scope="module")
def tokenizer(real_tokenizer):
    return real_tokenizer.jaxmem_tokenizer.copy_with_tokens(toy.SPACE.token_strings)


@pytest.fixture(scope="module")
def reference(real_tokenizer):
    return real_tokenizer.reference_tokenizer


def build_messages(text):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


def encode_with_template(tokenizer, text):
    return tokenizer.apply_chat_template(build_messages(text), add_generation_prompt=True, enable_thinking=False)[
        "input_ids"
    ]


@pytest.mark.parametrize("text", ["Why 502?", "\n\n  indented\n", "naïve 東京 🙂 e\u0301", "a <b> {{ c }} <|x|>"])
def test_prompts_match_transformers(tokenizer, reference, text):
    assert tokenizer.encode_prompts([build_messages(text)]) == [encode_with_template(reference, text)]
    assert tokenizer.end_of_turn_id == reference.convert_tokens_to_ids("<|im_end|>")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*CONTROL_STRINGS, "<", "|>", "\n", " x", "<|im_", "end|>", "\ufdd0"]), min_size=1))
def test_text_never_becomes_control_token(tokenizer, pieces):
    text = "".join(pieces)
    control_ids = set(tokenizer.hf_tokenizer.added_tokens_decoder)
    injected, plain = tokenizer.encode_prompts([build_messages(text), build_messages("x")])
    assert [token for token in injected if token in control_ids] == [token for token in plain if token in control_ids]
    (encoded,) = tokenizer.encode([text])
    assert not control_ids & set(encoded)
    assert tokenizer.hf_tokenizer.decode(encoded) == text.replace("\ufdd0", "")


def test_saved_tokenizer_loads_in_transformers(tokenizer, reference, real_tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    shutil.copyfile(real_tokenizer.directory / "config.json", tmp_path / "config.json")
    assert not isinstance(
        json.loads((tmp_path / "tokenizer_config.json").read_text()).get("extra_special_tokens"), list
    )
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sid_token_ids = saved.encode(toy.SPACE.spell((1, 2, 0)))
    assert sid_token_ids == [len(reference) + 1, len(reference) + 7, len(reference) + 9]
    assert encode_sid_prompts(tokenizer, "Be brief.", [sid_token_ids]) == [
        encode_with_template(saved, toy.SPACE.spell((1, 2, 0)))
    ]
    assert load_tokenizer(tmp_path).encode_prompts([build_messages("Why 502?")]) == [
        encode_with_template(reference, "Why 502?")
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("ab c\n東🙂<|>", min_size=1), st.integers(1, 12))
def test_truncation_returns_prefix_within_limit(tokenizer, text, max_tokens):
    (truncated,) = tokenizer.truncate_texts([text], max_tokens)
    token_count, truncated_count = map(len, tokenizer.encode([text, truncated]))
    assert text.startswith(truncated)
    assert truncated == text if token_count <= max_tokens else truncated_count <= max_tokens


def test_duplicate_tokens_are_rejected(tokenizer):
    with pytest.raises(InputError, match="already has"):
        tokenizer.copy_with_tokens(toy.SPACE.token_strings)


def test_template_date_is_fixed_and_exported(tmp_path):
    toy.save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text('{{ strftime_now("%d %b %Y") }}' + toy.CHAT_TEMPLATE)
    tokenizer = load_tokenizer(tmp_path)
    (prompt,) = tokenizer.encode_prompts([build_messages("x")])
    assert tokenizer.hf_tokenizer.decode(prompt).startswith("26 Jul 2024<|im_start|>")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert encode_with_template(transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), "x") == prompt
