import asyncio
import json
import threading

import pytest
import uvicorn
from mcp import Client
from starlette.testclient import TestClient

from jaxmem.errors import InputError
from jaxmem.memory.integrity import check_integrity
from jaxmem.memory.journal import Journal
from jaxmem.serve.http import create_http_app
from jaxmem.serve.launch import bind_socket
from jaxmem.serve.schemas import MAX_BODY_BYTES
from tests import snippets
from tests.serve import doubles
from tests.serve.doubles import CACHE, DISK, QUEUE

TOKEN = "a-secret-of-some-length"


def post_operation(http, operation, status=200, **arguments):
    response = http.post(f"/{operation}", content=json.dumps(arguments), headers={"content-type": "application/json"})
    assert response.status_code == status, response.text
    return response.json()


def test_recorded_episode_revises_entry_and_can_be_reverted(http, bank):
    recalled = post_operation(http, "recall", query="disk is full")
    assert recalled["reads"] == [{"sid": DISK, "version": 1}] and recalled["hits"][0]["sources"] == ["disk"]
    recorded = post_operation(
        http, "record", query="disk is full", trajectory="> rotate", reads=recalled["reads"], success=False
    )
    assert (recorded["operation"], recorded["entry"]["sid"], recorded["entry"]["version"]) == ("revise", DISK, 2)
    assert post_operation(http, "recall", query="disk again")["guidance"] == "About the disk. rotate"
    assert Journal(bank).episode(recorded["episode"]).played.trajectory == "disk is full\n> rotate"

    first, second = post_operation(http, "history", sid=DISK)["revisions"]
    assert (first["time"], first["failures"], second["episode"]) == (None, 1, recorded["episode"])
    assert post_operation(http, "revert", sid=DISK, version=1)["text"] == "About the disk."
    assert [
        revision["version"] for revision in post_operation(http, "history", sid=DISK, count=1, until=2)["revisions"]
    ] == [2]


def test_write_requires_current_version(http):
    assert post_operation(http, "read", sid=QUEUE) == {"sid": QUEUE, "text": "", "version": 0, "sources": []}
    for version, text in enumerate(["new", "", "again"]):
        assert post_operation(http, "write", sid=QUEUE, text=text, expected_version=version)["version"] == version + 1
        assert post_operation(http, "read", sid=QUEUE)["version"] == version + 1
    error = post_operation(http, "write", 409, sid=QUEUE, text="slow", expected_version=1)
    assert error == {"detail": f"{QUEUE} in the bank is at version 3, not 1"}
    post_operation(http, "revert", 409, sid=QUEUE, version=1, expected_version=2)
    assert post_operation(http, "read", sid=QUEUE)["text"] == "again"


@pytest.mark.parametrize(
    ("operation", "arguments", "status", "message"),
    [
        ("recall", {"query": " \x1f"}, 422, "query: .*blank"),
        ("recall", {"query": "disk \ud800"}, 422, "query"),
        ("recall", {"query": "disk" * 5000}, 422, "query: .*16384"),
        ("recall", {"query": "disk", "top": 51}, 422, "top"),
        ("recall", {"query": "disk", "tpo": 1}, 422, "tpo"),
        ("read", {"sid": "../bank"}, 422, "not a SID"),
        ("write", {"sid": DISK, "text": "x"}, 422, "expected_version"),
        ("write", {"sid": DISK, "text": " ", "expected_version": 1}, 422, "white space"),
        ("write", {"sid": QUEUE, "text": "", "expected_version": 0}, 404, "no entry"),
        ("history", {"sid": QUEUE}, 404, "never"),
        ("revert", {"sid": DISK, "version": 2}, 422, "no version 2"),
        ("record", {"query": "disk", "trajectory": "x", "reads": [{"sid": DISK, "version": 9}]}, 422, "version 9"),
    ],
)
def test_invalid_request_returns_error_without_writing(http, bank, operation, arguments, status, message):
    with pytest.raises(ValueError, match=message):
        raise ValueError(post_operation(http, operation, status, **arguments)["detail"])
    assert bank.revision == 0 and not Journal(bank).streams()


@pytest.mark.parametrize("path", ["/record", "/mcp"])
def test_oversized_body_is_rejected(http, path):
    assert http.post(path, json={"query": "x" * MAX_BODY_BYTES}).status_code == 413


def test_full_disk_returns_507_and_leaves_bank_intact(http, bank):
    bank.database.execute_sql(f"PRAGMA max_page_count = {bank.database.execute_sql('PRAGMA page_count')[0][0]}")
    long_text = "word " * 10_000
    assert (
        "the disk is full" in post_operation(http, "write", 507, sid=DISK, text=long_text, expected_version=1)["detail"]
    )
    assert "the disk is full" in post_operation(http, "record", 507, query="cache", trajectory=long_text)["detail"]
    assert post_operation(http, "recall", query="cache")["reads"] == [{"sid": CACHE, "version": 1}]
    check_integrity(bank)
    bank.database.execute_sql("PRAGMA max_page_count = 100000")
    assert (
        post_operation(http, "write", sid=DISK, text=long_text, expected_version=1)["version"] == bank.revision + 1 == 2
    )


def test_health_metrics_and_openapi_schema(http):
    post_operation(http, "read", sid=DISK), post_operation(http, "read", 422, sid="x")
    assert http.get("/health").json() == {"status": "ok", "evolver": "trained"}
    lines = http.get("/metrics").text.splitlines()
    assert {
        f'jaxmem_requests_total{{operation="read",outcome="{outcome}"}} 1.0' for outcome in ("ok", "refused")
    } < set(lines)
    assert "jaxmem_entries 2.0" in lines
    openapi_schema = http.get("/openapi.json").json()
    assert len(openapi_schema["paths"]) == 8
    assert openapi_schema["components"]["schemas"]["WriteRequest"]["properties"]["text"]["maxLength"] == 65_536


@pytest.mark.parametrize("headers", [{"host": "pages.example:8000"}, {"origin": "https://pages.example"}])
@pytest.mark.parametrize("path", ["/read", "/mcp"])
def test_cross_origin_request_is_rejected_without_token(http, headers, path):
    assert http.post(path, json={"sid": DISK}, headers=headers).status_code == 403


def test_token_is_required_except_for_health(bank):
    with TestClient(create_http_app(doubles.create_service(bank), TOKEN)) as http:
        for headers in ({}, {"authorization": "Bearer"}, {"authorization": f"Bearer {TOKEN}x"}):
            responses = [http.post(path, json={"sid": DISK}, headers=headers) for path in ("/read", "/mcp")]
            assert {response.status_code for response in [*responses, http.get("/metrics", headers=headers)]} == {401}
        assert http.get("/health").status_code == 200
        assert http.post("/read", json={"sid": DISK}, headers={"authorization": f"Bearer {TOKEN}"}).is_success


def test_invalid_host_token_or_port_fails_before_loading(command, monkeypatch):
    monkeypatch.delenv("JAXMEM_TOKEN", raising=False)
    status, _, error = command("serve", "nowhere", "--host", "0.0.0.0")
    assert status == 2 and "JAXMEM_TOKEN" in error
    with pytest.raises(InputError, match="at least 16"):
        bind_socket("127.0.0.1", 0, "short")
    with bind_socket("localhost", 0, "") as listener, pytest.raises(InputError, match="cannot listen"):
        listener.listen()
        bind_socket("127.0.0.1", listener.getsockname()[1], "")


def test_documented_agent_loop_runs_over_tcp(bank):
    def run_agent(prompt):
        return f"{prompt}\n> rotate", True

    with bind_socket("127.0.0.1", 0, "") as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(create_http_app(doubles.create_service(bank)), log_level="warning"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            port = str(listener.getsockname()[1])
            recorded = snippets.run_snippet(snippets.DOCS / "guides/serve-an-agent.md", replacements=[("8000", port)])[
                "with_memory"
            ](run_agent, "disk full")

            async def recall_over_mcp():
                async with Client(f"http://127.0.0.1:{port}/mcp") as client:
                    return (await client.call_tool("recall", {"query": "disk"})).structured_content

            assert asyncio.run(recall_over_mcp())["hits"] == [recorded["entry"] | {"score": -0.5}]
        finally:
            server.should_exit = True
            thread.join()
    assert recorded["entry"]["text"] == "About the disk. rotate"
