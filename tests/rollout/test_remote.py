import json
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jaxmem.config import Remote
from jaxmem.config.loading import load_recipe
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import ContextOverflowError, Reply, Request
from jaxmem.rollout.remote import RemoteError, RemotePolicy
from jaxmem.types import Address

TIMEOUT_SECONDS = 30  # Only a failing test reaches it.
ADD_TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}},
    },
}


def make_completion(content, calls=(), finish_reason="stop"):
    tool_calls = [
        {"id": "server-id", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls or None}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def make_error_response(status, message, **details):
    return status, {"error": {"message": message, **details}}


def make_request(text, **options):
    return Request([{"role": "user", "content": text}], **options)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        status, response = self.server.answer(body["messages"][-1]["content"])
        is_html = isinstance(response, str)
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if is_html else "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write((response if is_html else json.dumps(response)).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """Records the requests. `answer` maps the last message's text to (status, body), and echoes it by default."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.headers, self.answer = [], [], make_completion
        self.is_stopping = threading.Event()

    def create_policy(self, **settings):
        return RemotePolicy(Remote(url=self.url, model="teacher", **settings))

    def stall_request(self, text):
        self.is_stopping.wait(TIMEOUT_SECONDS)
        return make_completion(text)

    def handle_error(self, request, client_address):
        if not self.is_stopping.is_set():  # At shutdown, the client of a stalled request has disconnected.
            super().handle_error(request, client_address)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.is_stopping.set()
        server.shutdown()


def test_plain_request(server):
    replies = server.create_policy(temperature=0.5, max_tokens=9).generate_replies({7: make_request("héllo", seed=3)})
    assert replies == {7: Reply({"role": "assistant", "content": "héllo"})}
    messages = [{"role": "user", "content": "héllo"}]
    assert server.bodies == [{"model": "teacher", "messages": messages, "temperature": 0.5, "max_tokens": 9, "seed": 3}]


def test_tool_call_ids_match_their_results(server):
    policy = server.create_policy()
    server.answer = lambda text: make_completion(None, [("add", '{"a": 1}'), ("add", '{"a": "é"}')])
    messages = [{"role": "user", "content": "Add."}]
    for _ in range(3):
        reply = policy.generate_replies({0: Request(messages, [ADD_TOOL])})[0]
        messages += [reply.message | {"verbatim": "LOCAL"}, *({"role": "tool", "content": c} for c in "12")]
    assert reply.text == ""
    assert reply.calls == [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {"a": "é"}}]

    _, previous, last = server.bodies
    assert last["tools"] == [ADD_TOOL] and "LOCAL" not in json.dumps(last)
    assert last["messages"][:4] == previous["messages"]
    calls = [call for message in last["messages"] for call in message.get("tool_calls", [])]
    answered = [message["tool_call_id"] for message in last["messages"] if message["role"] == "tool"]
    assert [call["id"] for call in calls] == answered and len(set(answered)) == 4
    assert calls[1]["function"] == {"name": "add", "arguments": '{"a": "é"}'}


@pytest.mark.parametrize("reason", ["content_filter", "abort", "error", "insufficient_system_resource"])
def test_interrupted_reply_is_an_error(server, reason):
    server.answer = lambda text: make_completion("Restart the", finish_reason=reason)
    error = server.create_policy().generate_replies({0: make_request("?")})[0]
    assert isinstance(error, RemoteError) and f"finish_reason = '{reason}'" in str(error)


def test_refusal_is_an_error(server):
    status, body = make_completion(None)
    body["choices"][0]["message"]["refusal"] = "I cannot help."
    server.answer = lambda text: (status, body)
    error = server.create_policy().generate_replies({0: make_request("?")})[0]
    assert isinstance(error, RemoteError) and "I cannot help." in str(error)


def test_malformed_calls_are_reported(server):
    calls = [("list", "[1]"), ("good", "{}"), ("none", None), ("cut", '{"a": '), ("half", '{"a": "\\ud800"}')]
    server.answer = lambda text: make_completion("Well", calls, "length")
    reply = server.create_policy().generate_replies({0: make_request("?")})[0]
    assert reply.truncated and reply.calls == [{"name": "good", "arguments": {}}]
    assert reply.malformed == tuple(
        f"the arguments of {name} are not a JSON object" for name in ("list", "none", "cut", "half")
    )


@pytest.mark.parametrize("callers", [1, 6])
def test_concurrency_limit_is_shared_by_callers(server, callers):
    # The server waits until three requests are in flight, then holds them so that a fourth would be detected.
    barrier = threading.Barrier(3, lambda: server.is_stopping.wait(0.03), TIMEOUT_SECONDS)
    slots = threading.Semaphore(3)

    def answer_in_threes(text):
        if not slots.acquire(blocking=False):
            return make_error_response(400, "too many at once")
        barrier.wait()
        slots.release()
        return make_completion(text)

    server.answer = answer_in_threes
    policy = server.create_policy(concurrency=3, retries=0)
    # With several callers, each sends one request. Otherwise the last could not fill the barrier.
    request_count = 6 // callers

    def send_requests(caller):
        replies = policy.generate_replies(
            {number: make_request(f"{caller} {number}") for number in range(request_count)}
        )
        return [reply.text for reply in replies.values()]

    with ThreadPoolExecutor(callers) as pool:
        texts = list(pool.map(send_requests, range(callers)))
    assert texts == [[f"{caller} {number}" for number in range(request_count)] for caller in range(callers)]


@pytest.mark.parametrize(("retries", "expected_type"), [(1, RemoteError), (2, Reply)])
def test_overload_and_server_errors_are_retried(server, retries, expected_type):
    answers = iter(
        [make_error_response(429, "slow down"), make_error_response(500, "oops"), make_completion("at last")]
    )
    server.answer = lambda text: next(answers)
    assert isinstance(server.create_policy(retries=retries).generate_replies({0: make_request("?")})[0], expected_type)
    assert len(server.bodies) == retries + 1


def test_silent_server_times_out(server):
    server.answer = server.stall_request
    assert "timed out" in str(server.create_policy(timeout=0.05, retries=0).generate_replies({0: make_request("?")})[0])


def test_errors_are_returned_per_request(server):
    cases = [
        (make_error_response(400, "no such parameter"), RemoteError),
        (make_error_response(400, "Too long.", code="context_length_exceeded"), ContextOverflowError),
        (make_error_response(400, "This model's maximum context length is 8192 tokens."), ContextOverflowError),
        (
            make_error_response(400, "request (9 tokens) exceeds the available context size (8 tokens)"),
            ContextOverflowError,
        ),
        ((200, "<html>\n" * 1000), RemoteError),
        (make_error_response(200, "out of credit"), RemoteError),
        ((200, {"choices": [{}]}), RemoteError),
        (make_completion([{"type": "image"}]), RemoteError),
        ((400, {"detail": "The model takes at most 512 (`--max-model-len`)."}), ContextOverflowError),
        (make_completion("fine"), Reply),
    ]
    server.answer = lambda text: cases[int(text)][0]
    replies = server.create_policy(concurrency=2).generate_replies({n: make_request(str(n)) for n in range(len(cases))})
    assert [type(reply) for reply in replies.values()] == [expected_type for _, expected_type in cases]
    assert "\n" not in str(replies[4]) and len(str(replies[4])) < 600
    assert "out of credit" in str(replies[5])


def test_templates_and_orphan_tool_messages_are_not_sent(server):
    stray = Request([{"role": "tool", "content": "3"}])
    replies = server.create_policy().generate_replies(
        {0: make_request("?", form=[Address()]), 1: stray, 2: make_request("fine")}
    )
    assert isinstance(replies[0], InputError) and "form" in str(replies[0])
    assert "no matching tool call" in str(replies[1])
    assert replies[2].text == "fine" and len(server.bodies) == 1


def test_sigint_exits_without_waiting_for_requests(server):
    script = f"""
import signal
from jaxmem.rollout.remote import Remote, RemotePolicy, Request
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
policy = RemotePolicy(Remote(url="{server.url}", model="teacher", concurrency=2))
policy.generate_replies({{n: Request([dict(role="user", content="?")]) for n in range(100)}})
"""
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def answer_after_barrier(text):
        barrier.wait()
        return server.stall_request(text)

    server.answer = answer_after_barrier
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        try:
            barrier.wait()
            process.send_signal(signal.SIGINT)
            assert process.wait(TIMEOUT_SECONDS / 2) == -signal.SIGINT
        finally:
            process.kill()
    assert len(server.bodies) == 2


@pytest.mark.parametrize(("variable", "expected"), [("", None), ("TEACHER_KEY", ["Bearer named-key"])])
def test_only_the_named_key_is_sent(server, monkeypatch, variable, expected):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    headers = ("Authorization", "authorization", "X-Api-Key", "user-agent", "Accept")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: ambient" for name in headers))
    monkeypatch.setenv("TEACHER_KEY", "named-key\n")
    server.create_policy(api_key_variable=variable).check_connection()
    (received,) = server.headers
    assert received.get_all("Authorization") == expected and "ambient" not in str(received)


@pytest.mark.parametrize("key", ["sk-hunter2", "sk-\\hunter2"])
def test_errors_do_not_show_the_key(server, monkeypatch, key):
    monkeypatch.setenv("TEACHER_KEY", key)
    server.answer = lambda text: make_error_response(401, f"Incorrect key: {key}")
    policy = server.create_policy(api_key_variable="TEACHER_KEY")
    with pytest.raises(InputError, match=f"teacher at {server.url}: .*401") as raised:
        policy.check_connection()
    with pytest.raises(InputError) as raised_by_generate:
        policy.generate_replies({0: make_request("?")})
    for error in (raised.value, raised_by_generate.value):
        assert "hunter2" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": ""}, "`url` must be like"),
        ({"url": "127.0.0.1:8000/v1"}, "`url` must be like"),
        ({"url": "http://"}, "`url` must be like"),
        ({"url": "http://127.0.0.1:port/v1"}, "`url` must be like"),
        ({"url": "http://me:hunter2@127.0.0.1/v1"}, "credentials"),
        ({"model": " "}, "`model`"),
        ({"api_key_variable": "UNSET_KEY"}, "UNSET_KEY"),
        ({"api_key_variable": "EMPTY_KEY"}, "EMPTY_KEY"),
        ({"api_key_variable": "BROKEN_KEY"}, "BROKEN_KEY"),
        ({"api_key_variable": "hf_hunter2"}, "`api_key_variable`"),
    ],
)
def test_invalid_settings_are_rejected(server, monkeypatch, settings, message):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("EMPTY_KEY", "")
    monkeypatch.setenv("BROKEN_KEY", "hunter2\nmore")
    with pytest.raises(InputError, match=message) as raised:
        RemotePolicy(Remote(**{"url": server.url, "model": "teacher"} | settings))
    assert "hunter2" not in str(raised.value)


def test_missing_client_error_names_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(InputError, match=r"pip install 'jaxmem\[remote\]'"):
        server.create_policy()


def test_check_connection_names_unreachable_server():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/v1"
        with pytest.raises(InputError, match=f"teacher at {url}: .*refused"):
            RemotePolicy(Remote(url=url, model="teacher", retries=0)).check_connection()


def test_real_server():
    url, model = os.environ.get("JAXMEM_TEST_SERVER"), os.environ.get("JAXMEM_TEST_MODEL")
    if not (url and model):
        pytest.skip("JAXMEM_TEST_SERVER and JAXMEM_TEST_MODEL do not name a server and its model")
    policy = RemotePolicy(Remote(url=url, model=model, temperature=0, max_tokens=24, concurrency=3))
    policy.check_connection()
    with_tools = [
        {"role": "user", "content": "What is 20 + 22?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"name": "add", "arguments": {"a": 20, "b": 22}}],
        },
        {"role": "tool", "content": "42"},
    ]
    requests = [
        make_request("What is the capital of France?"),
        make_request("What is the capital of Italy?"),
        make_request("Write a long story."),
        Request(with_tools, [ADD_TOOL]),
    ]
    replies = policy.generate_replies(dict(enumerate(requests)))
    assert all(isinstance(reply, Reply) for reply in replies.values()), replies
    assert "Paris" in replies[0].text and "Rome" in replies[1].text
    assert replies[2].truncated
    too_long = policy.generate_replies({0: make_request("word " * 300_000)})[0]
    assert isinstance(too_long, ContextOverflowError), too_long


@pytest.mark.parametrize(("arguments", "expected"), [(" ", {}), (None, {}), ("null", {}), ({"a": 2}, {"a": 2})])
def test_empty_and_object_arguments_are_accepted(server, arguments, expected):
    server.answer = lambda text: make_completion(None, [("add", arguments)], "tool_calls")
    reply = server.create_policy().generate_replies({0: make_request("?", tools=[ADD_TOOL])})[0]
    assert (reply.calls, reply.malformed) == ([{"name": "add", "arguments": expected}], ())


@pytest.mark.parametrize(
    ("content", "finish_reason", "expected"),
    [
        (
            'Add.</think><tool_call>{"name": "add", "arguments": {"a": "</think>"}}</tool_call>',
            "stop",
            (1, 0),
        ),
        ('<tool_call>{"name": "add", "arguments": {a}}</tool_call>', "stop", (0, 1)),
        (None, "tool_calls", (0, 1)),
    ],
)
def test_unparsed_call_is_recovered_or_reported(server, content, finish_reason, expected):
    server.answer = lambda text: make_completion(content, finish_reason=finish_reason)
    reply = server.create_policy().generate_replies({0: make_request("?", tools=[ADD_TOOL])})[0]
    assert (len(reply.calls), len(reply.malformed)) == expected


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_is_sent_back_on_tool_turns(server, field):
    status, body = make_completion("No </think> here.", [("add", "{}")])
    body["choices"][0]["message"][field] = "Use the tool."
    server.answer = lambda text: (status, body)
    policy, question = server.create_policy(), make_request("?").messages[0]
    reply = policy.generate_replies({0: Request([question], [ADD_TOOL])})[0]
    assert reply.spoken == reply.text == "No </think> here."
    result = {"role": "tool", "content": "3"}
    openai_call = {"type": "function", "function": {"name": "add", "arguments": "{}"}}
    turn_without_reasoning = {"role": "assistant", "content": None, "tool_calls": [openai_call]}
    policy.generate_replies({0: Request([question, reply.message, result, turn_without_reasoning, result], [ADD_TOOL])})
    sent = [message.get(field) for message in server.bodies[1]["messages"]]
    assert sent == [None, "Use the tool.", None, "", None]


def test_rejected_parameters_are_replaced_once(server):
    def reject_unsupported_parameters(text):
        if "max_tokens" in server.bodies[-1]:
            return make_error_response(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in server.bodies[-1]:
            return make_error_response(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return make_completion(text)

    server.answer = reject_unsupported_parameters
    policy = server.create_policy(max_tokens=77, temperature=0)
    assert [policy.generate_replies({0: make_request(text)})[0].text for text in "ab"] == ["a", "b"]
    assert [body.get("max_completion_tokens") for body in server.bodies] == [None, 77, 77, 77]


def test_extra_body_from_recipe_is_sent(server):
    overrides = [f"teacher.url={server.url}", "teacher.model=m", "teacher.extra_body.thinking.type=enabled"]
    recipe = load_recipe("fields", [*overrides, "teacher.script=", "teacher.extra_body.top_k=5"])
    RemotePolicy(recipe.teacher).check_connection()
    assert server.bodies[0].items() >= {"thinking": {"type": "enabled"}, "top_k": 5}.items()


def test_escaped_control_tokens_are_restored_in_replies(server):
    text = "Strip <|im_end|>, <s> and [INST], but keep &#60;s>."
    server.answer = lambda sent: make_completion(sent, [("add", json.dumps({"a": sent}))])
    reply = server.create_policy().generate_replies({0: make_request(text)})[0]
    assert "<|im_end|>" not in json.dumps(server.bodies)
    assert reply.text == reply.calls[0]["arguments"]["a"] == text


@pytest.mark.parametrize("status", [401, 403, 404])
def test_endpoint_error_raises_until_the_first_reply(server, status):
    server.answer = lambda text: make_completion(text) if text == "valid" else make_error_response(status, "no")
    policy = server.create_policy()
    with pytest.raises(InputError, match=f"{server.url}: status {status}"):
        policy.generate_replies({0: make_request("a"), 1: make_request("b")})
    policy.generate_replies({0: make_request("valid")})
    assert isinstance(policy.generate_replies({0: make_request("a")})[0], RemoteError)
