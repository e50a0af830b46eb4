"""Reasoning and tool calls in each family's format, compared with `apply_chat_template`."""

import json
from functools import cache

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem import Chat, Memex, Observation, Reply, Request, ScriptedPolicy, ToolEnv
from jaxmem.envs.tools import build_tool_schema
from jaxmem.rollout.teachers import TokenizingPolicy
from jaxmem.tokenization.replies import parse_reply
from jaxmem.tokenization.tokenizer import Tokenizer
from jaxmem.tokenization.tool_calls import LlamaFormat
from tests.tokenization.real_tokenizers import get_real_tokenizer

CHATML_TEMPLATE = """
{%- if tools %}<|im_start|>system{{ '\n' }}{{ tools | tojson }}<|im_end|>{{ '\n' }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}BODY
{%- for call in m.tool_calls or [] %}<tool_call>{{ '\n' }}{{ call.function | tojson }}{{ '\n' }}</tool_call>
{%- endfor %}<|im_end|>{{ '\n' }}
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}<think>{{ '\n' }}{% endif %}"""
TEMPLATES = {
    # Like Qwen3-Thinking-2507: the prompt opens the block, and `reasoning_content` is rendered.
    "thinking": CHATML_TEMPLATE.replace(
        "BODY",
        "{% if m.role == 'assistant' %}{{ '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}"
        "{% endif %}{{ m.content }}",
    ),
    # Like QwQ: the prompt opens the block, and reasoning is removed from every turn.
    "qwq": CHATML_TEMPLATE.replace("BODY", "{{ m.content.split('</think>')[-1].lstrip('\n') }}"),
    "llama": """
{%- if tools %}<|start_header_id|>system<|end_header_id|>{{ tools | tojson(indent=4) }}<|eot_id|>{% endif %}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\n\n' }}
{%- if 'tool_calls' in m %}{% set f = m.tool_calls[0].function -%}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}{% endif %}""",
}
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
LLAMA_TOKENS = ["<|start_header_id|>", "<|eot_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"]
QWEN25, QWEN3 = "Qwen2.5-0.5B-Instruct", "Qwen3-0.6B"
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", '"', "}", "\n", "\\", "é"]
FRAGMENTS += ['<tool_call>{"name": "save_note", "arguments": {}}</tool_call>', '{"name": "x", "parameters": {}}']
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


def save_note(text: str):
    """Save a note."""
    return "saved"


TOOLS = [build_tool_schema(save_note)]
QUESTION = {"role": "user", "content": "Note that the tide is at six."}
CALL = {"name": "save_note", "arguments": {"text": "tide at six"}}
TAGGED_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
LLAMA_CALL = '{"name": "save_note", "parameters": {"text": "tide at six"}}'


@cache
def build_tokenizer(family):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({character: index for index, character in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    control_tokens = LLAMA_TOKENS if family == "llama" else CHATML_TOKENS
    backend.add_special_tokens(control_tokens)
    return Tokenizer(
        transformers.TokenizersBackend(
            tokenizer_object=backend, eos_token=control_tokens[1], chat_template=TEMPLATES[family]
        )
    )


@pytest.fixture(scope="module")
def chat(request):
    if request.param in TEMPLATES:
        return Chat(build_tokenizer(request.param), True)
    return Chat(get_real_tokenizer(request, request.param).jaxmem_tokenizer, True)


def parametrize_families(*families):
    return pytest.mark.parametrize("chat", families, indirect=True)


def render_reference(chat, messages, **options):
    return chat.tokenizer.hf_tokenizer.apply_chat_template(messages, TOOLS, tokenize=False, **options)


def render_reference_turn(chat, message):
    """Return what the model must generate for `message`, with the end-of-turn token."""
    prompt = render_reference(chat, [QUESTION], add_generation_prompt=True)
    conversation = render_reference(chat, [QUESTION, message])
    assert conversation.startswith(prompt)
    return conversation.removeprefix(prompt).rstrip("\n")


def build_message(calls=(), **fields):
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": ""} | fields | ({"tool_calls": tool_calls} if calls else {})


class FixedPolicy:
    def __init__(self, reply):
        self.reply = reply

    def generate_replies(self, requests):
        return dict.fromkeys(requests, self.reply)


def get_target_tokens(chat, teacher):
    segment = TokenizingPolicy(teacher, chat).generate_replies({0: Request([QUESTION], TOOLS)})[0].segment
    return segment.tokens[segment.loss_mask].tolist()


def encode_reference(chat, text):
    return chat.tokenizer.hf_tokenizer.encode(text, add_special_tokens=False)


@parametrize_families(QWEN25, QWEN3, "thinking", "llama")
@settings(max_examples=30, derandomize=True, deadline=None)
@given(argument=TEXTS)
def test_rendered_call_round_trips_for_any_argument(chat, argument):
    call = {"name": "save_note", "arguments": {"text": argument}}
    message = build_message([call], reasoning_content="Save it.")
    turn = render_reference_turn(chat, message).removesuffix(chat.end_of_turn)
    reply = Reply(*chat.parse_reply(turn, True))
    assert (reply.calls, reply.malformed, reply.spoken) == ([call], (), "")
    result = {"role": "tool", "content": "saved"}
    expected = render_reference(chat, [QUESTION, message, result], add_generation_prompt=True)
    assert chat.render_messages([QUESTION, reply.message, result], TOOLS) == expected


@parametrize_families("thinking", "qwq")
@pytest.mark.parametrize(
    ("generated", "answer", "calls"),
    [
        ("It could be 6, or", "", []),
        (f"Perhaps {TAGGED_CALL}", "", []),
        (f"Perhaps {TAGGED_CALL} No.\n</think>\n\nDone.", "Done.", []),
        (f"I need a <tool_call> tag.\n</think>\n\n{TAGGED_CALL}", "", [CALL]),
        ("Easy.\n</think>\n\nIt ends with </think>.", "It ends with </think>.", []),
        (f"Easy.\n</think>\n\nIt starts with <think>.\n{TAGGED_CALL}", "It starts with <think>.", [CALL]),
    ],
    ids=range(6),
)
def test_block_opened_by_template_is_reasoning(chat, generated, answer, calls):
    reply = Reply(*chat.parse_reply(generated, True))
    assert (reply.spoken, reply.calls, reply.malformed) == (answer, calls, ())


@parametrize_families("llama")
@pytest.mark.parametrize(
    ("generated", "call_count", "error_count"),
    [
        (f"\n{LLAMA_CALL}\n", 1, 0),
        (f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}", 2, 0),
        (f"I will save it.<|python_tag|> {json.dumps(CALL)}", 1, 0),
        ('{"type": "function", ' + LLAMA_CALL[1:] + f"\n{LLAMA_CALL}", 2, 0),
        ('<function=save_note>{"text": "tide at six"}</function>', 1, 0),
        ('<|python_tag|>print("six")', 0, 1),
        (f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL[:-9]}", 1, 1),
        ('{"name": "Ada", "age": 36}', 0, 0),
        ('{"tide": 6}', 0, 0),
    ],
    ids=range(9),
)
def test_llama_calls_run_or_are_counted(chat, generated, call_count, error_count):
    reply = Reply(*chat.parse_reply(generated, True))
    assert (reply.calls, len(reply.malformed)) == ([CALL] * call_count, error_count)
    assert call_count or error_count or reply.spoken == generated


@parametrize_families("thinking")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([TAGGED_CALL, TAGGED_CALL[:-12], TAGGED_CALL[:30], "<tool_call>?</tool_call>"])))
def test_every_call_runs_or_is_counted(chat, calls):
    reply = Reply(*chat.parse_reply("</think>" + "\n".join(calls), True))
    assert reply.calls == [CALL] * calls.count(TAGGED_CALL)
    assert len(reply.calls) + len(reply.malformed) == len(calls)


@parametrize_families(QWEN3, "thinking")
@pytest.mark.parametrize("calls", [[], [CALL]], ids=["answer", "call"])
@pytest.mark.parametrize("source", ["field", "tags", "closing tag"])
def test_teacher_reasoning_matches_template_tokens(chat, source, calls):
    reasoning = "Six is the time.\n\nI will say so."
    fields = {
        "field": {"reasoning_content": reasoning, "content": "Six."},
        "tags": {"content": f"<think>{reasoning}</think>Six."},
        "closing tag": {"content": f"{reasoning}\n</think>\n\nSix."},
    }[source]
    teacher = FixedPolicy(Reply({"role": "assistant", "tool_calls": calls} | fields))
    expected = render_reference_turn(chat, build_message(calls, reasoning_content=reasoning, content="Six."))
    assert get_target_tokens(chat, teacher) == encode_reference(chat, expected)


@parametrize_families("thinking", "qwq")
@pytest.mark.parametrize(
    ("content", "is_truncated", "expected"),
    [
        ("<think>\nLow tide.\n</think>\n\nSix.", False, "Low tide.\n</think>\n\nSix.<|im_end|>"),
        ("<think>\nLow tide.\n</think>\n\nSi", True, "Low tide.\n</think>\n\nSi"),
        ("<think>\nLow ti", True, "Low ti"),
    ],
    ids=range(3),
)
def test_teacher_target_continues_the_open_block(chat, content, is_truncated, expected):
    teacher = FixedPolicy(Reply({"role": "assistant", "content": content}, truncated=is_truncated))
    assert get_target_tokens(chat, teacher) == encode_reference(chat, expected)


@parametrize_families(QWEN3)
def test_teacher_reasoning_is_omitted_when_thinking_is_off(chat):
    teacher = ScriptedPolicy(lambda request: f"<think>Low tide.</think>\n{TAGGED_CALL}")
    expected = encode_reference(chat, f"{TAGGED_CALL}<|im_end|>")
    assert get_target_tokens(Chat(chat.tokenizer, False), teacher) == expected


def test_reasoning_prefill_can_be_left_to_a_response_template():
    chat = Chat(build_tokenizer("thinking"), True, prefill_reasoning=False)
    assert chat.render_messages([QUESTION]).endswith("<|im_start|>assistant\n")
    assert Reply(*chat.parse_reply("<answer>six</answer>")).spoken == "<answer>six</answer>"


@parametrize_families(QWEN25, QWEN3, "thinking", "llama")
def test_openai_history_matches_template(chat):
    calls = [CALL, {"name": "save_note", "arguments": {"text": "wind"}}]
    results = [{"role": "tool", "content": f"saved {index}", "tool_call_id": f"c{index}"} for index in (0, 1)]
    tool_calls = [
        {"id": f"c{index}", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
        for index, call in enumerate(calls)
    ]
    question = {"role": "user", "content": [{"type": "text", "text": QUESTION["content"]}]}
    history = [question, {"role": "assistant", "content": None, "tool_calls": tool_calls}, *results[::-1]]
    expected = render_reference(chat, [QUESTION, build_message(calls), *results], add_generation_prompt=True)
    assert chat.render_messages(history, TOOLS) == expected
    assert chat.render_messages(Memex(ToolEnv(history, [])).reset().messages[1:-1], TOOLS) == expected


def test_invalid_call_in_history_is_rejected():
    with pytest.raises(TypeError, match="JSON object"):
        Observation([build_message([{"name": "save_note", "arguments": "{text"}])])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<think>Seven?</think>\n\nSix.", "Six."),
        ("Six. <think>\nOr seven", "Six."),
        ("Use the `<think>` tag.", "Use the `<think>` tag."),
    ],
)
def test_tool_env_answer_excludes_reasoning(content, expected):
    env = ToolEnv([QUESTION], [save_note])
    env.step(Reply({"role": "assistant", "content": content}))
    assert env.answer == expected


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('search.call(query="f(x), </think>")', {"query": "f(x), </think>"}),
        ("search.call(top=3, tags=['a'])\n", {"top": 3, "tags": ["a"]}),
        ("search.call()", {}),
        ('search.call("positional")', None),
        ("search.call(query=variable)", None),
        ("search.call(top=1)(top=2)", None),
    ],
)
def test_llama_builtin_call_is_parsed_or_counted(text, arguments):
    message, errors = parse_reply(f"<|python_tag|>{text}", LlamaFormat())
    expected_calls = [] if arguments is None else [{"name": "search", "arguments": arguments}]
    assert (message.get("tool_calls", []), len(errors)) == (expected_calls, 1 - len(expected_calls))
