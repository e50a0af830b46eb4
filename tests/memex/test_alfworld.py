"""Hardened ALFWorld games in every memory mode. A separate engine provides the text that must stay hidden."""

import re
from typing import NamedTuple

import pytest

from jaxmem import Chat, MemexSettings, MemexTask, Rollout, RowTask, ScriptedPolicy, load_tokenizer, roll_out
from jaxmem.config import MEMEX_MODES
from jaxmem.envs.alfworld import LOOK_LIMIT_MESSAGE
from jaxmem.memex.anchors import ANCHOR_FIELDS
from jaxmem.memex.memory_modes import SUMMARY_HEADER
from jaxmem.memex.memory_tools import COMPRESS_TOOL_NAME, READ_TOOL_NAME, SEARCH_TOOL_NAME
from tests import toy
from tests.envs.episode_helpers import get_text, make_suite, run_replies, send_text

LAMP, BOOK, TWO_CLOCKS = 0, 2, 10  # Sample games that load and plan quickly.
LOOK_VARIANTS = ("look", "LOOK", " Look. ", "> look", "`look`", '"look"', "look\nagain", "<think>Hm.</think>\tlook")
ROOM_PREFIX = "You are in the middle of a room."
ID_PATTERN = re.compile(r"\w+_bar_\w+")


class GroundTruth(NamedTuple):
    room: str
    commands: set[str]  # Commands with an argument that are admissible before or after `move`.
    move: str
    arrival: str


@pytest.fixture(scope="module")
def sample_directory(public_data):
    return public_data / "alfworld/sample"


@pytest.fixture(scope="module")
def hardened_suite(sample_directory):
    suite = make_suite("alfworld", workers=1, hardened=True)
    return suite, suite.rows("train", str(sample_directory))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    toy.save_tokenizer(directory := tmp_path_factory.mktemp("tokenizer"))
    return Chat(load_tokenizer(directory))


@pytest.fixture(scope="module")
def ground_truth(sample_directory, hardened_suite):
    return get_ground_truth(sample_directory / hardened_suite[1][BOOK]["identity"])


def get_ground_truth(directory, demangled=False):
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    requested_infos, wrappers = textworld.EnvInfos(admissible_commands=True), [AlfredDemangler()] * demangled
    game = textworld.start(str(directory / "game.tw-pddl"), requested_infos, wrappers=wrappers)
    start = game.reset()
    _, room, _ = start.feedback.split("\n\n")
    move = start.admissible_commands[0]
    moved = game.step(move)[0]
    commands = {command for command in start.admissible_commands + moved.admissible_commands if " " in command}
    assert room.startswith(ROOM_PREFIX) and len(commands) > 5
    return GroundTruth(room, commands - {move}, move, moved.feedback)


def make_calls(tool, **arguments):
    return [{"name": tool, "arguments": arguments}]


def make_span_block(name, span):
    quarter = len(span) // 4  # Ids have long common prefixes, so a short anchor could match another id.
    pieces = span[:quarter], span[quarter : quarter + 8], span[-quarter:]
    return {"db_index": name} | dict(zip(ANCHOR_FIELDS, pieces, strict=True))


def run_episode(suite, row, turns, mode, chat=None):
    """Return the episode and its requests. The last request contains the result of the last of `turns`."""
    requests = []

    def get_next_turn(request):
        requests.append(request)
        return [*turns, "inventory"][len(requests) - 1]

    settings = MemexSettings(mode=mode, threshold=400, page_tokens=4000)
    task = MemexTask(RowTask([row], suite.env), settings, chat)
    (episode,) = roll_out(ScriptedPolicy(get_next_turn), task, [0], Rollout(max_turns=len(turns) + 1)).episodes
    assert not episode.error
    return episode, requests


def render_prompts(suite, row, turns, mode, chat):
    requests = run_episode(suite, row, turns, mode, chat)[1]
    assert len(requests) == len(turns) + 1
    return [chat.render_messages(request.messages, request.tools) for request in requests]


def make_recovery_turns(move):
    """Return turns that try every way to recover text except `look`. Modes reject calls to tools that they lack."""
    room = {"db_index": "room", "start_anchor": "You are in", "mid_anchor": "room", "end_anchor": "Your task"}
    return [
        *("", "help", "look around", "examine room", "examine", "go to", "inventory", move),
        make_calls(COMPRESS_TOOL_NAME, summary="I have moved."),
        make_calls(READ_TOOL_NAME, db_index="index.1"),
        make_calls(READ_TOOL_NAME, db_index="auto.1"),
        make_calls(SEARCH_TOOL_NAME, query="middle room see commands take go arrive"),
        make_calls(COMPRESS_TOOL_NAME, summary="I want the room.", db_blocks=[room]),
        make_calls(READ_TOOL_NAME, db_index="room"),
        "inventory",
    ]


@pytest.mark.parametrize("mode", MEMEX_MODES)
def test_hidden_text_reaches_no_prompt(hardened_suite, ground_truth, chat, mode):
    suite, rows = hardened_suite
    prompts = render_prompts(suite, rows[BOOK], make_recovery_turns(ground_truth.move), mode, chat)
    all_text = "\n".join(prompts)
    assert not [hidden for hidden in (ROOM_PREFIX, *ground_truth.commands) if hidden in all_text]
    # The only ids in the prompts are those that the move revealed.
    assert set(ID_PATTERN.findall(all_text)) == set(ID_PATTERN.findall(ground_truth.arrival))
    assert all(rows[BOOK]["prompt"] in prompt for prompt in prompts)

    # Check that memory was used: the observation left the context, and a read or search restored it.
    assert (ground_truth.arrival in prompts[9]) == (mode in ("full_history", "truncation"))
    assert (ground_truth.arrival in prompts[12]) == (mode in ("full_history", "indexed", "bm25"))


def test_plain_game_exposes_room_and_commands(sample_directory, chat):
    suite = make_suite("alfworld", workers=1)
    row = suite.rows("train", str(sample_directory))[BOOK]
    ground_truth = get_ground_truth(sample_directory / row["identity"], demangled=True)
    for mode in MEMEX_MODES:
        all_text = "\n".join(render_prompts(suite, row, make_recovery_turns(ground_truth.move), mode, chat))
        assert all(hidden in all_text for hidden in (ground_truth.room, *ground_truth.commands))


@pytest.mark.parametrize("mode", MEMEX_MODES)
def test_only_first_look_shows_room(hardened_suite, ground_truth, chat, mode):
    suite, rows = hardened_suite
    turns = ["look", "look", make_calls(COMPRESS_TOOL_NAME, summary="I have looked."), *LOOK_VARIANTS]
    prompts = render_prompts(suite, rows[BOOK], turns, mode, chat)
    counts = [prompt.count(ground_truth.room) for prompt in prompts]
    assert counts[:2] == [0, 1] and counts[1:] == sorted(counts[1:], reverse=True)
    assert counts[-1] == (mode == "full_history")
    assert LOOK_LIMIT_MESSAGE in prompts[2] and LOOK_LIMIT_MESSAGE in prompts[-1]
    assert not [command for command in ground_truth.commands if command in "\n".join(prompts)]


def test_all_look_variants_count_toward_limit(hardened_suite, ground_truth):
    suite, rows = hardened_suite
    for look in LOOK_VARIANTS[2::2]:
        env = suite.env(rows[BOOK])
        observations = run_replies(env, "look around", look, *LOOK_VARIANTS)
        assert list(map(get_text, observations[1:])) == [
            "Nothing happens.",
            ground_truth.room,
            *[LOOK_LIMIT_MESSAGE] * len(LOOK_VARIANTS),
        ]
        env.close()


def test_look_limit_persists_after_move_and_reset(hardened_suite, ground_truth):
    suite, rows = hardened_suite
    env = suite.env(rows[BOOK])
    assert get_text(run_replies(env, ground_truth.move, "look")[-1]) == ground_truth.room
    assert get_text(send_text(env, "look")) == get_text(run_replies(env, "look")[-1]) == LOOK_LIMIT_MESSAGE
    env.close()


@pytest.mark.parametrize("game", [LAMP, TWO_CLOCKS])
def test_plan_wins_with_compressions_and_reads(hardened_suite, game):
    suite, rows = hardened_suite
    env = suite.env(rows[game])
    env.reset()
    *commands, last = ["look", *env.plan()]
    observations = [get_text(send_text(env, command)) for command in commands]
    env.close()
    # The plan uses only ids that were already observed, so an agent could follow it without privileged state.
    for step, command in enumerate([*commands, last]):
        assert set(ID_PATTERN.findall(command)) <= set(ID_PATTERN.findall(" ".join(observations[:step])))

    # Store each observation, then read the previous one, which was stored one compression earlier.
    turns, expected = [], []
    for step, (command, observation) in enumerate(zip(commands, observations, strict=True)):
        previous_step = max(step - 1, 0)
        compress_calls = make_calls(
            COMPRESS_TOOL_NAME, summary="Go on.", db_blocks=[make_span_block(f"step{step}", observation)]
        )
        turns += [command, compress_calls, make_calls(READ_TOOL_NAME, db_index=f"step{previous_step}")]
        expected += [observation, SUMMARY_HEADER, observations[previous_step]]
    episode, requests = run_episode(suite, rows[game], [*turns, last], "indexed")

    prompts = [request.messages[-1]["content"].partition("\n[Context Status")[0] for request in requests[1:]]
    assert [SUMMARY_HEADER if prompt.startswith(SUMMARY_HEADER) else prompt for prompt in prompts] == expected
    assert not any(ID_PATTERN.search(m["content"]) for request in requests[2::3] for m in request.messages)
    assert episode.rewards["success"] == 1
    assert [episode.measures[name] for name in ("refused_calls", "repeat_penalty")] == [0, 0]
