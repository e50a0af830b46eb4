"""An agent with both memories: the bank across tasks, and Memex within each task."""

from dataclasses import replace

from jaxmem.config import MemexSettings, Suite
from jaxmem.envs.vault import VaultEnv
from jaxmem.genmem.retriever import SupportText
from jaxmem.memex.vault_teacher import punctual
from tests.genmem import doubles

SUPPORT = "Keys are needed late, so keep them."


def test_support_survives_compression_and_trajectory_omits_memory():
    requests = []

    def choose_action(request):
        requests.append(request)
        action = punctual(request)
        return f"Thought: on I go.\nAction: {action}" if isinstance(action, str) else action

    agent = doubles.create_agent(
        None, choose_action, lambda row: VaultEnv(Suite(horizon=40, noise=2), "seed"), reward=None
    )
    planner = replace(
        agent.planner,
        rollout_config=agent.planner.rollout_config.model_copy(update={"max_turns": 100}),
        memex_config=MemexSettings(enabled=True, threshold=600, write_cost=0.01),
    )
    (result,) = planner.run_episodes(doubles.make_instances({"prompt": "Open every door."}), [SupportText(SUPPORT)])

    compressions = result.episode.events["replacements"]
    assert result.score == 1 and compressions > 3 and result.episode.measures["reads_per_step"] > 0
    assert result.episode.rewards["shaped"] <= 1 - 0.01 * compressions
    assert all(SUPPORT in request.messages[1]["content"] for request in requests)
    assert result.trajectory.count("\n> ") == 40
    assert not [word for word in ("Experience", "Context Status", "Thought") if word in result.trajectory]
