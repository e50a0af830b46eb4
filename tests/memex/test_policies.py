import json
import threading
from dataclasses import replace

import numpy as np
import pytest

from jaxmem.config import GRPOConfig
from jaxmem.envs.tasks import RowTask
from jaxmem.memex.env import MemexTask
from jaxmem.rollout.teachers import TokenizingPolicy
from jaxmem.train.grpo import build_grpo_samples, build_scored_groups
from jaxmem.types import Rollouts
from tests.memex.episode_helpers import (
    BookEnv,
    load_toy_chat,
    make_call,
    make_compress_call,
    make_content_block,
    make_house_env,
    make_read_call,
    make_scripted_policy,
    make_span_block,
    run_episode,
    strip_status,
)
from tests.rollout.test_remote import Server, make_completion


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


def get_results_by_call(body):
    """Check that `body` follows the OpenAI chat format, and return (tool name, result) for each call."""
    tool_names, pending, results = [tool["function"]["name"] for tool in body["tools"]], {}, {}
    assert len(set(tool_names)) == len(tool_names)
    assert [message["role"] for message in body["messages"][:2]] == ["system", "user"]
    for message in body["messages"][2:]:
        assert isinstance(message["content"], str)
        if message["role"] == "tool":
            assert message.keys() == {"role", "content", "tool_call_id"}
            results[message["tool_call_id"]] = pending.pop(message["tool_call_id"]), strip_status(message)
            continue
        assert not pending and message["role"] in ("user", "assistant")
        assert message.keys() <= {"role", "content", "tool_calls"} and message.get("tool_calls") != []
        for tool_call in message.get("tool_calls", []):
            assert tool_call["id"] not in pending | results and tool_call["function"]["name"] in tool_names
            assert isinstance(json.loads(tool_call["function"]["arguments"]), dict)
            pending[tool_call["id"]] = tool_call["function"]["name"]
    assert not pending and body["messages"][-1]["role"] != "assistant"
    return list(results.values())


def test_remote_requests_stay_valid_across_compressions(server):
    def serialize_calls(*calls):
        return [(tool_call["name"], json.dumps(tool_call["arguments"])) for tool_call in calls]

    truncated_call = ("CompressExperience", '{"summary": "cut')
    turns = [
        make_completion(None, serialize_calls(make_call("look_at", at="clé 47"))),
        make_completion("Hm.", [truncated_call]),
        make_completion(None, serialize_calls(make_compress_call(make_span_block("key", "You see", "clé", "47")))),
        make_completion(
            None, [*serialize_calls(make_read_call("key"), make_call("move_to", to="hall")), truncated_call]
        ),
        make_completion(
            "Again.", serialize_calls(make_call("look_at", at="door"), make_compress_call(), make_read_call("key"))
        ),
        make_completion("47"),
    ]
    server.answer = lambda text: turns[len(server.bodies) - 1]
    task = MemexTask(RowTask([{}], lambda row: make_house_env(), lambda row, messages: 1))
    episode = run_episode(server.create_policy(retries=0), task)
    first_results, key_result = [("look_at", "You see clé 47.")], ("ReadExperience", "You see clé 47")
    later_results = [[], [key_result, ("move_to", "You are in hall.")], [("look_at", "You see door."), key_result]]
    assert list(map(get_results_by_call, server.bodies)) == [[], first_results, first_results, *later_results]
    assert episode.rewards["shaped"] == pytest.approx(1 - 2 / 10)


def run_demonstration(compressions, success=1.0):
    turns = ["next", [make_compress_call(make_content_block("a", "x"))], [make_read_call("a")]] * compressions + [
        "next",
        "stop",
    ]
    (policy, requests), chat = make_scripted_policy(*turns), load_toy_chat()
    task = MemexTask(RowTask([{}], lambda row: BookEnv(rewards={"success": success})), chat=chat)
    return run_episode(TokenizingPolicy(policy, chat), task), requests


def test_compression_closes_segment_with_matching_tokens():
    chat, (episode, requests) = load_toy_chat(), run_demonstration(2)
    assert len(episode.segments) == 3 and episode.events["replacements"] == 2
    contexts, reply_texts = [], []
    for segment in episode.segments:
        edges = np.flatnonzero(np.diff(segment.loss_mask, append=False)) + 1
        turns = [(segment.tokens[:start], segment.tokens[start:end]) for start, end in edges.reshape(-1, 2)]
        contexts += [chat.tokenizer.decode_escaped(before.tolist()) for before, _ in turns]
        reply_texts.append([chat.tokenizer.decode_escaped(turn.tolist()) for _, turn in turns])
    assert contexts == [chat.render_messages(request.messages, request.tools) for request in requests]
    compression_flags = [["CompressExperience" in turn for turn in turns] for turns in reply_texts]
    assert compression_flags == [[False, True], [False, False, True], [False, False, False]]


def test_segments_share_episode_advantage_and_weight():
    def make_sampled_episode(compressions, success):
        episode, _ = run_demonstration(compressions, success)
        segments = [replace(s, logprobs=np.zeros(s.loss_mask.sum())) for s in episode.segments]
        return replace(episode, segments=tuple(segments))

    # Normalizing by segment would give the first group a mean of 4 / 7; pooling groups, a mean above 1.
    groups = [
        [make_sampled_episode(3, 1), make_sampled_episode(0, 0), make_sampled_episode(1, 0)],
        [make_sampled_episode(0, 5), make_sampled_episode(2, 7)],
    ]
    expected = [2 / 3**0.5, -1 / 3**0.5, -1 / 3**0.5, -(0.5**0.5), 0.5**0.5]
    grpo, rollouts = GRPOConfig(channels={"shaped": 1}), Rollouts(groups)
    samples, total = build_grpo_samples(build_scored_groups(rollouts, grpo), grpo, 256)
    assert total == 5 and len(samples) == 4 + 1 + 2 + 1 + 3
    for episode, advantage in zip(rollouts.episodes, expected, strict=True):
        episode_samples = [sample for sample in samples if any(sample.segment is s for s in episode.segments)]
        assert [s.advantage for s in episode_samples] == pytest.approx([advantage] * len(episode.segments), abs=1e-5)
        assert sum(sample.weight * sample.segment.loss_mask.sum() for sample in episode_samples) == pytest.approx(1)
