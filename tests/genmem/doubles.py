"""Scripted test doubles for the trained roles. The first word of a text determines its SID."""

import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from zlib import crc32

from jaxmem.config import MemoryRoleConfig, ModelConfig, Planner, Rollout
from jaxmem.envs.tasks import RowTask, SingleTurnEnv
from jaxmem.genmem.agent import Evolver, GenMemAgent
from jaxmem.genmem.memory_lookup import RolePromptFormat
from jaxmem.genmem.planner_runner import PlannerRunner
from jaxmem.genmem.retriever import SupportText
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.rollout.protocols import Reply
from jaxmem.rollout.teachers import ScriptedPolicy


def compute_sid(text, levels):
    checksum = crc32(text.split()[0].encode())
    return tuple(checksum // 7**level % size for level, size in enumerate(levels))


def make_instances(*rows):
    return [TaskInstance.from_row(row, "prompt") for row in rows]


@dataclass
class ScriptedEvolverPolicy:
    """An evolver policy that records its requests. `revise(trajectory, old_text)` returns the new text."""

    levels: tuple
    revise: object = lambda trajectory, old_text: f"{old_text} | {trajectory}".strip(" |")
    requests: list = field(default_factory=list)

    def generate_replies(self, requests):
        self.requests += requests.values()
        return {conversation_id: self._build_reply(request.messages) for conversation_id, request in requests.items()}

    def release_conversation(self, conversation_id):
        pass

    def _build_reply(self, messages):
        trajectory = re.sub(r"</?trajectory>", "", messages[1]["content"])
        if len(messages) == 2:
            return Reply({"role": "assistant", "content": ""}, addresses=(compute_sid(trajectory, self.levels),))
        old_text = "".join(re.findall(r"(?s)<entry>(.*)</entry>", messages[-1]["content"]))
        return Reply({"role": "assistant", "content": f"<answer>{self.revise(trajectory, old_text)}</answer>"})


class PassthroughRetriever:
    """A retriever that returns the entry's text unchanged."""

    def generate_sids(self, queries, banks, beam_width):
        return [[compute_sid(query, bank.space.levels)] for query, bank in zip(queries, banks, strict=True)]

    def retrieve_supports(self, queries, banks, search=None):
        rankings = zip(self.generate_sids(queries, banks, 1), banks, strict=True)
        return [SupportText(bank.text(sid), (sid,) * bool(bank.text(sid))) for (sid,), bank in rankings]


def score_exact_match(row, messages):
    return {"success": float(messages[-1]["content"] == row["answer"])}


def create_agent(
    evolver_policy,
    script=lambda request: "a guess",
    env=lambda row: SingleTurnEnv(row["prompt"]),
    reward=score_exact_match,
):
    planner = PlannerRunner(
        ScriptedPolicy(script), RowTask([], env, reward), Planner(style="react"), Rollout(), "success"
    )
    chat, role_config = SimpleNamespace(end_of_turn=""), MemoryRoleConfig(thought_tokens=0)
    prompt_format = RolePromptFormat(True, chat, role_config, ModelConfig(), Rollout())
    return GenMemAgent(PassthroughRetriever(), planner, Evolver(evolver_policy, prompt_format))
