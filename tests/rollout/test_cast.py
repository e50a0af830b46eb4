from dataclasses import dataclass, field

from jaxmem.config import Rollout
from jaxmem.envs.tasks import RowTask
from jaxmem.rollout.cast import Cast
from jaxmem.rollout.episode import MAX_AUXILIARY_REQUESTS
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.types import Segment, Text

TOOLS = [{"type": "function", "function": {"name": "look"}}]


def make_user_messages(text):
    return [{"role": "user", "content": text}]


AUXILIARY_OBSERVATION = Observation(make_user_messages("psst"), replace=True, tools=[], form=[Text(3)], aside="memory")
TURNS = [
    Observation(make_user_messages("go"), tools=TOOLS),
    Observation(make_user_messages("on")),
    Observation(done=True),
]


@dataclass
class ReplayEnv:
    observations: list
    reply_texts: list = field(default_factory=list)

    def reset(self):
        return self.observations[0]

    def step(self, reply):
        self.reply_texts.append(reply.text)
        return self.observations[len(self.reply_texts)]

    def score(self):
        return len(self.reply_texts)


@dataclass
class ConstantPolicy:
    """Answers at most `max_replies` requests per call, like a sampler with few sequence slots."""

    text: str
    max_replies: int = 99
    calls: list = field(default_factory=list)
    released_ids: list = field(default_factory=list)

    def generate_replies(self, requests):
        self.calls.append(dict(requests))
        reply = Reply({"role": "assistant", "content": self.text}, segment=Segment.from_turn([1], [2]))
        return dict.fromkeys(list(requests)[: self.max_replies], reply)

    def release_conversation(self, conversation_id):
        self.released_ids.append(conversation_id)


def run_episodes(policy, *envs, **settings):
    task = RowTask([{"n": n} for n in range(len(envs))], lambda row: envs[row["n"]])
    return roll_out(policy, task, range(len(envs)), Rollout(**settings)).episodes


def test_auxiliary_requests_are_not_recorded():
    (expected,) = run_episodes(baseline_policy := ConstantPolicy("main"), ReplayEnv(TURNS), max_turns=2)
    env = ReplayEnv(
        [
            AUXILIARY_OBSERVATION,
            TURNS[0],
            AUXILIARY_OBSERVATION,
            AUXILIARY_OBSERVATION,
            TURNS[1],
            AUXILIARY_OBSERVATION,
            TURNS[2],
        ]
    )
    main, memory = ConstantPolicy("main"), ConstantPolicy("memory")
    (episode,) = run_episodes(Cast(main, {"memory": memory}), env, max_turns=2)
    assert env.reply_texts == ["memory", "main", "memory", "memory", "main", "memory"]
    assert main.calls == baseline_policy.calls  # context, tools and seeds
    assert (episode.messages, episode.events, episode.num_targets) == (expected.messages, expected.events, 2)
    auxiliary_requests = [call[0] for call in memory.calls]
    assert all(
        (request.messages, request.tools, request.form)
        == (tuple(AUXILIARY_OBSERVATION.messages), (), AUXILIARY_OBSERVATION.form)
        for request in auxiliary_requests
    )
    assert len({request.seed for request in auxiliary_requests}) == 4


def test_main_policy_waits_for_auxiliary_requests():
    main, memory = ConstantPolicy("main"), ConstantPolicy("memory", max_replies=1)
    envs = (
        ReplayEnv([AUXILIARY_OBSERVATION, *TURNS]),
        ReplayEnv(TURNS),
        ReplayEnv([AUXILIARY_OBSERVATION, AUXILIARY_OBSERVATION, *TURNS]),
    )
    run_episodes(Cast(main, {"memory": memory}), *envs)
    assert [sorted(call) for call in main.calls] == [[0, 1, 2]] * 2
    assert memory.released_ids[:3] == [0, 2, 2]
    assert sorted(main.released_ids) == [0, 1, 2]


def test_endless_auxiliary_requests_end_the_episode():
    (episode,) = run_episodes(
        Cast(ConstantPolicy(""), {"memory": ConstantPolicy("")}), ReplayEnv([AUXILIARY_OBSERVATION] * 999)
    )
    assert (episode.rewards, episode.events) == ({"score": MAX_AUXILIARY_REQUESTS}, {"out_of_turns": 1})
    assert not episode.messages


def test_unknown_role_fails_only_its_episode():
    failed, succeeded = run_episodes(
        Cast(ConstantPolicy("main"), {}), ReplayEnv([AUXILIARY_OBSERVATION]), ReplayEnv(TURNS)
    )
    assert "no policy for the role 'memory'" in failed.error
    assert succeeded.error is None
