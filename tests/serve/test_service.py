"""Concurrent requests, batching, MCP and crash recovery."""

import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mcp import Client

from jaxmem.genmem.online_evolution import MAX_WRITE_ATTEMPTS
from jaxmem.memory.journal import SERVING_STREAM, Journal
from jaxmem.memory.records import ConflictError
from jaxmem.serve.batcher import MAX_QUEUE_SIZE, OverloadError, RequestBatcher
from jaxmem.serve.mcp_server import MemoryMCPServer
from jaxmem.serve.schemas import EntryReference
from tests.serve import doubles
from tests.serve.doubles import CACHE, DISK


def run_concurrently(*calls):
    async def gather_results():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather_results())


def test_batcher_batches_queued_requests_and_rejects_overflow():
    batch_sizes, release = [], threading.Event()

    def process_batch(items):
        release.wait(60)
        return [ValueError(item) if item == 5 else -item for item in items]

    async def run_scenario():
        batcher = RequestBatcher(process_batch, 100, batch_sizes.append)
        first = asyncio.create_task(batcher(0))
        while not batch_sizes:
            await asyncio.sleep(0)
        queued_tasks = [asyncio.create_task(batcher(item)) for item in range(1, MAX_QUEUE_SIZE + 1)]
        await asyncio.sleep(0)
        with pytest.raises(OverloadError):
            await batcher(-1)
        queued_tasks.pop().cancel()
        await asyncio.sleep(0)
        release.set()
        return await asyncio.gather(first, *queued_tasks, return_exceptions=True)

    results = asyncio.run(run_scenario())
    assert isinstance(results.pop(5), ValueError) and results == [-i for i in range(MAX_QUEUE_SIZE) if i != 5]
    assert batch_sizes == [1, 100, 100, 55]


def test_concurrent_episodes_for_one_sid_are_applied_in_order(bank):
    service = doubles.create_service(bank)
    responses = run_concurrently(*(service.record("disk", f"> step{i}") for i in range(40)))
    assert bank.get(DISK).text.split()[3:] == [f"step{i}" for i in range(40)]
    assert [Journal(bank).episode(response.episode).played.trajectory.split()[-1] for response in responses] == [
        f"step{i}" for i in range(40)
    ]


def test_version_conflict_fails_only_its_own_write(bank):
    service = doubles.create_service(bank)
    results = run_concurrently(*(service.write(sid, f"text {i}", 1) for i, sid in enumerate([DISK, DISK, CACHE])))
    assert [isinstance(result, ConflictError) for result in results] == [False, True, False]
    assert [bank.get(sid).text for sid in (DISK, CACHE)] == ["text 0", "text 2"]


@pytest.mark.parametrize(
    ("edit_count", "expected_text"), [(1, "edit 1 lesson"), (MAX_WRITE_ATTEMPTS, f"edit {MAX_WRITE_ATTEMPTS}")]
)
def test_evolver_never_overwrites_concurrent_edit(bank, edit_count, expected_text):
    def propose_after_concurrent_edit(episodes, banks):
        if episodes and bank.revision < edit_count:
            bank.put(DISK, f"edit {bank.revision + 1}")
        return doubles.append_last_word(episodes, banks)

    (response,) = run_concurrently(
        doubles.create_service(bank, propose_after_concurrent_edit).record("disk", "> lesson")
    )
    assert bank.get(DISK).text == expected_text and Journal(bank).cursor(SERVING_STREAM) == 1
    assert bool(response.reason) == (response.operation == "none") == (edit_count == MAX_WRITE_ATTEMPTS)


def test_committed_episode_is_acknowledged_when_retry_fails(bank):
    def fail_on_retry(episodes, banks):
        if len(episodes) == 1:
            raise RuntimeError("out of memory")
        if episodes:
            bank.put(DISK, "edited meanwhile")
        return doubles.append_last_word(episodes, banks)

    service = doubles.create_service(bank, fail_on_retry)

    error, response = run_concurrently(service.record("disk", "x"), service.record("cache", "y"))
    assert isinstance(error, RuntimeError) and response.entry.sid == CACHE and Journal(bank).cursor(SERVING_STREAM) == 1


def test_failures_revert_regressed_revision(bank):
    service = doubles.create_service(bank)
    for version, success in [(1, True)] * 3 + [(4, False)] * 3:
        run_concurrently(service.record("disk", "> x", [EntryReference(sid=DISK, version=version)], success))
    assert bank.get(DISK).text == "About the disk." and len(Journal(bank).reverts()) == 1


def test_mcp_client_receives_results_and_errors(bank):
    async def run_scenario():
        async with Client(MemoryMCPServer(doubles.create_service(bank))) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert {name for name in tools if not tools[name].annotations.read_only_hint} == {
                "record",
                "write",
                "revert",
            }
            assert len(tools) == 8 and tools["write"].input_schema["properties"]["text"]["maxLength"]
            for version, text in enumerate(['["text", "that looks like JSON"]', "null"], 1):
                arguments = {"sid": DISK, "text": text, "expected_version": version}
                assert (await client.call_tool("write", arguments)).structured_content["text"] == text
            conflict_result = await client.call_tool("write", arguments)
            assert conflict_result.is_error and "in the bank is at version 3, not 2" in conflict_result.content[0].text
            misspelled_result = await client.call_tool("revert", {"sid": DISK, "version": 1, "expectedVersion": 7})
            assert misspelled_result.is_error and misspelled_result.content[0].text.startswith("expectedVersion: Extra")
            assert "jaxmem_revision 2.0" in (await client.call_tool("metrics")).content[0].text

    asyncio.run(run_scenario())


def test_mcp_json_string_arguments_are_decoded_and_validated(bank):
    async def run_scenario():
        async with Client(MemoryMCPServer(doubles.create_service(bank))) as client:

            async def call_record(reads):
                arguments = {"query": "cache", "trajectory": '["text"]', "reads": reads, "success": "null"}
                return await client.call_tool("record", arguments)

            assert not (await call_record(json.dumps([{"sid": CACHE, "version": 1}], indent=1))).is_error
            assert not (await call_record("[]")).is_error
            for invalid in ('[{"sid": 3}]', "[", "{}"):
                assert (await call_record(invalid)).content[0].text.startswith("reads")

    asyncio.run(run_scenario())
    episodes = [(record.played.reads, record.played.trajectory) for record in Journal(bank).episodes()]
    assert episodes == [((((0, 1), 1),), 'cache\n["text"]'), ((), 'cache\n["text"]')]


@pytest.mark.parametrize("round_count", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_acknowledged_writes_survive_sigkill(tmp_path, round_count):
    command = [sys.executable, "-m", "tests.serve.crash_server", tmp_path, str(round_count)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stderr[-3000:]
    assert json.loads(process.stdout)["writes"] >= round_count
