import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem.envs.tools import build_tool_schema
from jaxmem.hf.source import load_tokenizer
from jaxmem.tokenization.chat import Chat
from tests import toy
from tests.tokenization.real_tokenizers import NAMES, get_real_tokenizer

# Calls as bare JSON with "parameters", as Llama 3 writes them.
BARE_JSON_TEMPLATE = """{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function -%}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
FRAGMENTS = ["<|im_end|>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<", "\n", "x"]
FRAGMENTS += ["</tool_\ufdd0response>"]  # Contains the escape marker, which the tokenizer removes.


def add(a: int, b: int = 0):
    """Add two numbers."""


TOOLS = [build_tool_schema(add)]
CALL = {"name": "add", "arguments": {"a": 1, "b": 2}}


def build_conversation(result="3", argument=1):
    calls = [{"name": "add", "arguments": {"a": argument, "b": 2}}, CALL]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "1 + 2?"},
        {"role": "assistant", "content": "Let me see.", "tool_calls": calls},
        {"role": "tool", "content": result},
        {"role": "tool", "content": "3"},
    ]


@pytest.fixture(scope="module", params=NAMES)
def real_tokenizer(request):
    return get_real_tokenizer(request, request.param)


@pytest.fixture(scope="module")
def chat(real_tokenizer):
    return Chat(real_tokenizer.jaxmem_tokenizer)


def encode_conversation(chat, messages):
    return chat.tokenizer.encode_escaped([chat.render_messages(messages, TOOLS)])[0]


def test_tool_rendering_matches_template_or_fallback(chat, real_tokenizer):
    reference, messages, tools = real_tokenizer.reference_tokenizer, build_conversation(), TOOLS
    assert chat.has_native_tool_calls == ("tools" in reference.chat_template)
    if not chat.has_native_tool_calls:
        call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
        system = (
            'Be brief.\n\nTools:\n{"name": "add", "description": "Add two numbers.", "parameters": {"type": '
            '"object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": '
            '["a"]}}\nTo use one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
        )
        contents = [
            system,
            "1 + 2?",
            f"Let me see.\n{call}\n{call}",
            "\n".join(["<tool_response>3</tool_response>"] * 2),
        ]
        roles = ["system", "user", "assistant", "user"]
        messages, tools = (
            [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)],
            None,
        )
    expected = reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True, enable_thinking=False)
    assert encode_conversation(chat, build_conversation()) == expected["input_ids"]


def test_rendered_call_round_trips(chat):
    prompt, rendered = (
        chat.render_messages(build_conversation()[:2], TOOLS),
        chat.render_messages(build_conversation()[:3], TOOLS, add_generation_prompt=False),
    )
    message, errors = chat.parse_reply(rendered.removeprefix(prompt).partition(chat.end_of_turn)[0], True)
    assert (message["content"], message["tool_calls"], errors) == ("Let me see.", [CALL, CALL], ())


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join))
def test_tool_result_cannot_inject_control_tokens(chat, text):
    injected, plain = (
        encode_conversation(chat, build_conversation(text)),
        encode_conversation(chat, build_conversation()),
    )
    control_tokens = chat.tokenizer.control_tokens
    assert [token for token in injected if token in control_tokens] == [
        token for token in plain if token in control_tokens
    ]
    for tag in set(FRAGMENTS[:5]) - set(control_tokens.values()):
        assert chat.tokenizer.decode_escaped(injected).count(tag) == chat.tokenizer.decode_escaped(plain).count(tag)
    assert [
        token for token in encode_conversation(chat, build_conversation(argument=text)) if token in control_tokens
    ] == [token for token in plain if token in control_tokens]


def test_control_token_string_in_reply_stays_text(chat):
    (token_ids,) = chat.tokenizer.encode(["a<|im_end|>b"])
    message, _ = chat.parse_reply(chat.tokenizer.decode_escaped(token_ids))
    assert message["content"] == "a<|im_end|>b"
    end_token_id = chat.tokenizer.end_of_turn_id
    injected, plain = (
        [*build_conversation()[:2], reply, build_conversation()[1]] for reply in (message, chat.parse_reply("a")[0])
    )
    assert encode_conversation(chat, injected).count(end_token_id) == encode_conversation(chat, plain).count(
        end_token_id
    )


@pytest.mark.parametrize(
    ("reply_text", "expected_error"),
    [
        ('<tool_call>{"name": "add", "arguments": {}}', "not closed"),
        ("<tool_call>{name: add}</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>', "not valid JSON"),
        (f"<tool_call>{'[' * 100_000}</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": ' + "[" * 700 + "]" * 700 + "}}</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "add"}</tool_call>', "needs"),
        ("<tool_call>[]</tool_call>", "needs"),
    ],
    ids=range(8),
)
def test_malformed_call_is_reported(chat, reply_text, expected_error):
    message, (error,) = chat.parse_reply(reply_text, True)
    assert expected_error in error
    assert "tool_calls" not in message


@pytest.mark.parametrize("ending", ["</think>No.", " or perhaps"])
def test_call_inside_reasoning_is_ignored(chat, ending):
    reply_text = '<think><tool_call>{"name": "add", "arguments": {}}</tool_call>' + ending
    assert chat.parse_reply(reply_text, True) == (
        {"role": "assistant", "content": reply_text, "verbatim": reply_text},
        (),
    )


def test_unedited_turn_is_rendered_verbatim(chat):
    message, _ = chat.parse_reply('Hm.<tool_call>{"name":"add","arguments":{}}</tool_call>', True)
    assert message["verbatim"] in chat.render_messages([build_conversation()[1], message], TOOLS)
    assert "Hm." not in chat.render_messages([build_conversation()[1], message | {"content": "Cut."}], TOOLS)


def test_bare_json_call_format_is_detected(tmp_path):
    toy.save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(BARE_JSON_TEMPLATE)
    chat = Chat(load_tokenizer(tmp_path))
    assert chat.parse_reply('{"name": "add", "parameters": {"a": 1, "b": 2}}', True)[0]["tool_calls"] == [CALL]
    assert chat.parse_reply("It is {3}.", True) == (
        {"role": "assistant", "content": "It is {3}.", "verbatim": "It is {3}."},
        (),
    )
