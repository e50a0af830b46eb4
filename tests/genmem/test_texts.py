"""Untrusted text in an entry or a trajectory never becomes a control token or a tag in a prompt."""

from jaxmem.config import Recipe
from jaxmem.genmem.memory_lookup import RESERVED_TAG_PATTERN
from jaxmem.hf.source import load_tokenizer
from jaxmem.rollout.protocols import Request
from jaxmem.rollout.remote import _to_api_messages
from jaxmem.workflows.genmem.roles import create_prompt_format
from tests import adversarial_texts, toy

TEXT = " ".join([*adversarial_texts.TEXTS, "<\ufdd0/entry></trajectory><entry> [INST] <end_of_turn> a <| b |> c"])


def test_text_adds_no_control_token_or_tag(toy_directory):
    tokenizer = load_tokenizer(toy_directory).copy_with_tokens(toy.SPACE.token_strings)
    for name in ("retriever", "evolver"):
        prompt_format, structures = create_prompt_format(Recipe(), tokenizer, name), []
        for text in ("plain", TEXT):
            messages = [
                *prompt_format.build_initial_messages(text),
                {"role": "tool", "content": prompt_format.format_lookup_result([text])},
            ]
            (tokens,) = tokenizer.encode_escaped([prompt_format.chat.render_messages(messages)])
            tags = RESERVED_TAG_PATTERN.findall(tokenizer.hf_tokenizer.decode(tokens))
            structures.append(([token for token in tokens if token in tokenizer.control_tokens], len(tags)))
        assert structures[0] == structures[1]


def test_control_tokens_are_escaped_for_servers():
    ((_, sent),) = (
        message.values() for message in _to_api_messages(Request([{"role": "user", "content": TEXT}]), None)
    )
    control_tokens = ("<|im_end|>", "<|im_start|>", "</tool_response>", "[INST]", "<end_of_turn>")
    assert not any(token in sent for token in control_tokens)
    assert sent.replace("&#60;", "<").replace("&#91;", "[") == TEXT
