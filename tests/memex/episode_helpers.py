"""Helpers that step Memex manually and track the context as the rollout loop does."""

import re
import shutil
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from jaxmem.config import MemexSettings, Rollout
from jaxmem.envs.tools import ToolEnv
from jaxmem.hf.source import load_tokenizer
from jaxmem.memex.env import Memex
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.tokenization.chat import Chat
from tests import toy

STATUS_PATTERN = re.compile(
    r"\n?\[Context Status: working context tokens=(\d+), threshold=(\d+)\](?:\n\[Stored: (.*)\])?"
    r"(\n\[Warning: .*\])?\Z"
)


def make_seeded_settings(max_examples):
    return settings(max_examples=max_examples, derandomize=True, database=None, deadline=None)


@cache
def load_toy_chat():
    """Return a Chat whose template has no tool support and whose tokenizer has no tool tags."""
    with TemporaryDirectory() as directory:
        toy.save_tokenizer(directory)
        return Chat(load_tokenizer(directory))


@cache
def _load_qwen_chat(qwen_directory):
    with TemporaryDirectory() as directory:
        for path in [*(qwen_directory / "tokenizer").iterdir(), *(qwen_directory / "Qwen3-0.6B").iterdir()]:
            shutil.copyfile(path, Path(directory) / path.name)
        return Chat(load_tokenizer(directory))


def load_chat(name, request):
    if name == "qwen":
        return _load_qwen_chat(request.getfixturevalue("public_data") / "qwen")
    return load_toy_chat() if name == "toy" else None


def parametrize_chat(*names):
    """Parametrize a `chat` fixture that calls `load_chat`."""
    return pytest.mark.parametrize("chat", names, indirect=True)


def make_user_message(text):
    return {"role": "user", "content": text}


def make_call(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def make_compress_call(*blocks, summary="So far."):
    return make_call("CompressExperience", summary=summary, db_blocks=list(blocks))


def make_read_call(name):
    return make_call("ReadExperience", db_index=name)


def make_content_block(name, text, **fields):
    return {"db_index": name, "db_content": text, **fields}


def make_span_block(name, start, mid, end, **fields):
    return {"db_index": name, "start_anchor": start, "mid_anchor": mid, "end_anchor": end, **fields}


def make_reply(*parts, malformed=()):
    """Build a reply from strings and tool calls."""
    message = {"role": "assistant", "content": "".join(part for part in parts if isinstance(part, str))}
    calls = [part for part in parts if not isinstance(part, str)]
    return Reply(message | ({"tool_calls": calls} if calls else {}), tuple(malformed))


@dataclass
class BookEnv:
    """Each action shows the next page, and the last page repeats. "wait" changes nothing; "stop" ends the episode."""

    pages: list = field(default_factory=lambda: ["A page."])
    rewards: dict | float = 1.0
    received: list = field(default_factory=list)

    def reset(self):
        return Observation([{"role": "system", "content": "Rules."}, make_user_message("Read on.")])

    def step(self, reply):
        page = self.pages[min(len(self.received), len(self.pages) - 1)]
        self.received.append(reply.text)
        return Observation([make_user_message(page)], done=reply.text == "stop", changed="wait" not in reply.text)

    def score(self):
        return self.rewards


def make_house_env():
    def look_at(at: str, closely: bool = False):
        return f"You see {at}."

    def move_to(to: str):
        return f"You are in {to}."

    return ToolEnv([make_user_message("Find the key.")], [look_at, move_to], read_only=[look_at])


def assert_well_formed(messages):
    """Check that each call is directly followed by one tool result, and that the model is next to reply."""
    pending_results = 0
    for message in messages:
        assert (message["role"] == "tool") == (pending_results > 0), messages
        pending_results = pending_results - 1 if pending_results else len(message.get("tool_calls", []))
    assert not pending_results and messages[-1]["role"] != "assistant", messages


def strip_status(message):
    return STATUS_PATTERN.sub("", message["content"])


class MemexDriver:
    """Drives a Memex episode and validates every context that the model would receive."""

    def __init__(self, env, chat=None, **settings):
        self.env, self.context = env, []
        self.memex = Memex(env, MemexSettings(**settings), chat)
        self._record_observation(self.memex.reset())

    def _record_observation(self, observation):
        self.observation = observation
        if not (observation.done or observation.aside):
            self.context = [*([] if observation.replace else self.context), *observation.messages]
            assert_well_formed(self.context)

    def send_reply(self, reply):
        self.context.append(reply.message)
        self._record_observation(self.memex.step(reply))

    def send_parts(self, *parts, malformed=()):
        """Send a reply and return the last message without its status lines."""
        self.send_reply(make_reply(*parts, malformed=malformed))
        return strip_status(self.context[-1])

    def read_block(self, name):
        return self.send_parts(make_read_call(name))

    def read_index(self):
        """Read all index pages by following their continuation links."""
        pages, name = [], "index.1"
        while name:
            page, _, rest = self.read_block(name).partition("\n(continued in ")
            pages, name = [*pages, page], rest.removesuffix(")")
        return pages

    @property
    def status_match(self):
        return STATUS_PATTERN.search(self.context[-1]["content"])

    @property
    def working_tokens(self):
        return int(self.status_match[1])

    @property
    def tool_names(self):
        return [tool["function"]["name"] for tool in self.observation.tools]

    def get_metric(self, name):
        return self.memex.measures()[name]


def make_scripted_policy(*turns):
    """Return a policy that replays `turns` (texts or call lists), and the list of requests that it receives."""
    requests = []

    def get_next_turn(request):
        requests.append(request)
        return turns[len(requests) - 1]

    return ScriptedPolicy(get_next_turn), requests


def run_episode(policy, task, max_turns=99):
    (episode,) = roll_out(policy, task, [0], Rollout(max_turns=max_turns)).episodes
    assert episode.error is None
    return episode
