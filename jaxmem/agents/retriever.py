"""The RL task for SID retrieval: the policy maps a query to a SID, and the reward is the matching prefix length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxmem.agents.prompts import ALIGNMENT_INSTRUCTIONS, build_conversation
from jaxmem.rollout.protocols import Env, Observation, Reply, Rewards
from jaxmem.sid.space import Sid
from jaxmem.types import Address, Episode


def compute_prefix_match(codes: Sequence[int], target: Sid) -> float:
    """Return the fraction of levels in the common prefix. Codes after a mismatch are not comparable."""
    return float(np.cumprod(np.equal(codes, target)).mean())


@dataclass
class SidRetrievalEnv:
    query: str
    sid_codes: Sid = ()

    def reset(self) -> Observation:
        return Observation(build_conversation(ALIGNMENT_INSTRUCTIONS["query_to_sid"], self.query), form=[Address()])

    def step(self, reply: Reply) -> Observation:
        (self.sid_codes,) = reply.addresses
        return Observation(done=True)


@dataclass(frozen=True)
class SidRetrievalTask:
    queries: Sequence[str]
    target_sids: Sequence[Sid]

    def __len__(self) -> int:
        return len(self.queries)

    def create_env(self, problem: int) -> Env:
        return SidRetrievalEnv(self.queries[problem])

    def score_episode(self, problem: int, env: Env, episode: Episode) -> Rewards:
        assert isinstance(env, SidRetrievalEnv)
        return {"sid": compute_prefix_match(env.sid_codes, self.target_sids[problem])}
