import pytest

from jaxmem.config import MemexSettings
from jaxmem.envs.tasks import RowTask, SingleTurnEnv
from jaxmem.memex.env import Memex, MemexTask
from jaxmem.memex.usage import UsageStats
from jaxmem.rollout.protocols import Reply
from tests.memex.episode_helpers import (
    STATUS_PATTERN,
    BookEnv,
    MemexDriver,
    load_chat,
    load_toy_chat,
    make_call,
    make_compress_call,
    make_content_block,
    make_house_env,
    make_read_call,
    make_reply,
    make_scripted_policy,
    make_span_block,
    parametrize_chat,
    run_episode,
)

LOOK, MOVE = make_call("look_at", at="desk"), make_call("move_to", to="hall")


@pytest.fixture(scope="module")
def chat(request):
    return load_chat(request.param, request)


def make_house_task(**settings):
    return MemexTask(RowTask([{}], lambda row: make_house_env(), lambda row, messages: 1), MemexSettings(**settings))


def test_repeat_penalty_example():
    looks = [[make_call("look_at", at=target)] for target in "abcabcab"]  # 5 repeats
    later_looks = [[make_call("look_at", at=target)] for target in "abcdea"]  # 1
    memory_turns = [[make_compress_call(make_content_block("a", "x"))], [make_read_call("a")], [make_read_call("a")]]
    policy, _ = make_scripted_policy(*looks[:4], *memory_turns, *looks[4:], [MOVE], *later_looks, "Found.")
    episode = run_episode(policy, make_house_task())
    assert episode.measures["repeat_penalty"] == pytest.approx(0.4)
    assert episode.rewards == {"reward": 1, "shaped": pytest.approx(0.6)}


@pytest.mark.parametrize(("steps", "penalty"), [(10, 0), (20, 800 * 55 / (8000 * 20)), (60, 1)])
def test_context_penalty_for_linear_growth(steps, penalty):
    usage = UsageStats(working_token_counts=[800 * step for step in range(1, steps + 1)])
    assert usage.compute_penalties(8000)["context"] == pytest.approx(penalty)


@pytest.mark.parametrize(
    ("turns", "penalty"),
    [
        ([[LOOK], [make_compress_call()], [LOOK]], 1 / 2),
        ([[LOOK], [MOVE], [LOOK]], 0),
        ([[LOOK], [LOOK, MOVE], [LOOK]], 1 / 4),
        ([[LOOK], [MOVE, LOOK]], 0),
        ([[LOOK, LOOK, LOOK]], 2 / 3),
        ([[MOVE], [MOVE]], 0),
        ([[LOOK], [make_call("look_at", at="bed")], [LOOK]], 1 / 3),
        ([[make_call("look_at", at="bed", closely=True)], [make_call("look_at", closely=True, at="bed")]], 1 / 2),
    ],
)
def test_repeat_requires_same_call_without_state_change(turns, penalty):
    driver = MemexDriver(make_house_env())
    for calls in turns:
        driver.send_parts(*calls)
    assert driver.get_metric("repeat_penalty") == pytest.approx(penalty)


def test_text_action_repeat_ignores_thoughts():
    driver = MemexDriver(BookEnv())
    for text in ("wait here", "Thought: again.\nAction: wait  here", "next", "wait here"):
        driver.send_parts(text)
    assert driver.get_metric("repeat_penalty") == 1 / 4


def parse_reply(text):
    return Reply(*load_toy_chat().parse_reply(text, True))


@pytest.mark.parametrize(
    ("make_env", "turn", "penalty"),
    [
        (make_house_env, '<tool_call>{"name": "look_at", "arguments": {"at": "a"}}', 1 / 2),
        (make_house_env, "<tool_call>{look}</tool_call>", 1 / 2),
        (make_house_env, '<tool_call>{"name": "look_at"}</tool_call>', 1 / 2),
        (make_house_env, make_reply(make_call("look_at")), 1 / 2),
        (make_house_env, make_reply(make_call("fly", to="hall")), 1 / 2),
        (make_house_env, make_reply(make_call("ReadExperience")), 1 / 2),
        (make_house_env, make_reply(make_compress_call({"db_index": "a"})), 1 / 2),
        (make_house_env, make_reply(LOOK, make_compress_call(), malformed=["cut", "short"]), 2 / 5),
        (make_house_env, "The answer.", 0),
        (make_house_env, make_reply(make_read_call("missing")), 0),
        (make_house_env, make_reply(make_compress_call(make_span_block("a", "never", "was", "said"))), 0),
        (BookEnv, " ", 1 / 2),
        (BookEnv, "<think>and no more", 1 / 2),
        (BookEnv, make_reply(LOOK), 1 / 2),
        (BookEnv, "next", 0),
    ],
    ids=range(15),
)
def test_format_penalty_after_one_valid_call(make_env, turn, penalty):
    driver = MemexDriver(make_env())
    driver.send_parts(make_compress_call())
    driver.send_reply(parse_reply(turn) if isinstance(turn, str) else turn)
    assert driver.get_metric("format_penalty") == pytest.approx(penalty)


def get_status_token_counts(requests):
    return [int(STATUS_PATTERN.search(request.messages[-1]["content"])[1]) for request in requests]


@pytest.mark.parametrize(
    "weights",
    [
        {},
        {"repeat_weight": 0.05},
        {"context_weight": 0.3, "format_weight": 2, "read_cost": 0.01, "write_cost": 0.07},
    ],
)
def test_shaped_reward_subtracts_weighted_penalties(weights):
    memory_turns = [[make_compress_call(make_content_block("a", "x"))], [make_read_call("a")], [make_read_call("a")]]
    policy, requests = make_scripted_policy("wait", "wait", "", "next", *memory_turns, "next", "stop")
    settings = MemexSettings(threshold=400, **weights)
    episode = run_episode(policy, MemexTask(RowTask([{}], lambda row: BookEnv(["x" * 800])), settings))
    context = sum(max(size - 400, 0) for size in get_status_token_counts(requests)) / (400 * 9)
    assert 0 < context < 1 and episode.measures["context_penalty"] == pytest.approx(context)
    penalties = {"context_weight": context, "repeat_weight": 1 / 5, "format_weight": 1 / 9}
    cost = sum(weights.get(name, 1) * amount for name, amount in penalties.items())
    cost += 2 * weights.get("read_cost", 0) + weights.get("write_cost", 0)
    assert episode.rewards == {"score": 1, "shaped": pytest.approx(1 - cost)}
    measured = [episode.measures[name] for name in ("steps", "reads_per_step", "compressions_per_step")]
    assert measured == [6, 2 / 6, 1 / 6]


@pytest.mark.parametrize(
    ("rewards", "score", "shaped"),
    [
        ({"success": 1, "doors": 0.5}, "", 1),
        ({"success": 1, "doors": 0.5}, "doors", 0.5),
        ({"style": 1, "doors": 0.5}, "", 1.5),
        ({"success": 1, "judge": None}, "", 1),
        ({"style": 1, "judge": None}, "", None),
    ],
)
def test_shaped_reward_selects_task_score(rewards, score, shaped):
    assert MemexDriver(BookEnv(rewards=rewards), score=score).memex.score() == rewards | {"shaped": shaped}


def test_missing_reward_raises_error():
    with pytest.raises(KeyError, match=r"'doors'.* are score"):
        MemexDriver(BookEnv(), score="doors").memex.score()
    with pytest.raises(TypeError, match="MemexTask"):
        Memex(make_house_env()).score()


@pytest.mark.parametrize(("size", "warned"), [(800, False), (801, True)])
def test_warning_appears_above_80_percent_of_threshold(size, warned):
    driver = MemexDriver(
        BookEnv(["x" * 4 * (size - 9)]), threshold=1000
    )  # 9 tokens for the action and two message overheads
    driver.send_parts("next")
    assert (driver.working_tokens, driver.status_match[2], bool(driver.status_match[4])) == (size, "1000", warned)


def test_compression_is_never_forced():
    policy, requests = make_scripted_policy(*["next"] * 59, "stop")
    episode = run_episode(policy, MemexTask(RowTask([{}], lambda row: BookEnv(["x" * 3200]))))
    assert [len(request.messages) for request in requests] == list(range(2, 122, 2))
    assert get_status_token_counts(requests)[-1] > 59 * 800
    assert episode.rewards["shaped"] == 0 and episode.measures["context_penalty"] == 1


@parametrize_chat("toy", "qwen")
@pytest.mark.parametrize("turn", ["Go on and on. " * 20, "<tool_call>" + "never closed " * 50], ids=range(2))
def test_status_count_matches_chat_template(chat, turn):
    def count_tokens(messages):
        return len(chat.tokenizer.encode_escaped([chat.render_messages(messages, driver.observation.tools)])[0])

    driver = MemexDriver(BookEnv(["The lamp hums. " * 20]), chat)
    prefix_tokens = count_tokens(driver.context)
    for _ in range(3):
        driver.send_reply(Reply(*chat.parse_reply(turn, True)))
    last_message = driver.context[-1]
    messages_without_status = [
        *driver.context[:-1],
        last_message | {"content": STATUS_PATTERN.sub("", last_message["content"])},
    ]
    assert driver.working_tokens == pytest.approx(
        count_tokens(messages_without_status) - prefix_tokens, abs=12, rel=0.02
    )
    assert driver.get_metric("peak_context") == pytest.approx(count_tokens(driver.context), rel=0.05)


def test_memory_only_episode_has_empty_answer():
    def compute_reward(row, messages):
        return "Paris" in messages[-1]["content"]

    task = MemexTask(RowTask([{}], lambda row: SingleTurnEnv("Which is larger, Paris or Lyon?"), compute_reward))
    assert run_episode(make_scripted_policy(*[[make_read_call("x")]] * 3)[0], task, max_turns=3).rewards["shaped"] == 0
    assert run_episode(make_scripted_policy([make_read_call("x")], "Paris")[0], task).rewards["shaped"] == 1
