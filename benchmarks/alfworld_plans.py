"""Replay ALFWorld's expert plan for every game: `python -m benchmarks.alfworld_plans GAMES`."""

import argparse
import time
from collections import Counter
from collections.abc import Sequence

from jaxmem import config
from jaxmem.envs.alfworld import DEFAULT_MAX_STEPS, AlfWorldEnv, AlfWorldSuite
from jaxmem.envs.tasks import RowTask, TaskRow
from jaxmem.rollout.loop import roll_out
from jaxmem.rollout.protocols import Observation, Reply, Request
from jaxmem.rollout.teachers import ScriptedPolicy
from jaxmem.types import Episode, Message

TIMEOUT_SECONDS = 1800  # One plan can take a minute, and longer on a loaded machine.


class PlanPromptEnv:
    """Prepends the plan as a system message: a script sees only messages, and two games may start identically."""

    def __init__(self, env: AlfWorldEnv) -> None:
        self._env, self.score, self.close = env, env.score, env.close

    def reset(self) -> Observation:
        initial_messages = self._env.reset().messages
        return Observation([Message(role="system", content="\n".join(self._env.plan())), *initial_messages])

    def step(self, reply: Reply) -> Observation:
        return self._env.step(reply)


def follow_plan(request: Request) -> str:
    turn = sum(message["role"] == "assistant" for message in request.messages)
    return request.messages[0]["content"].splitlines()[turn]


def replay_expert_plans(suite: AlfWorldSuite, rows: Sequence[TaskRow]) -> list[Episode]:
    """Run the expert plans of all `rows` concurrently."""
    task = RowTask(rows, lambda row: PlanPromptEnv(suite.env(row)))
    rollout_config = config.Rollout(max_turns=DEFAULT_MAX_STEPS, timeout=TIMEOUT_SECONDS)
    return roll_out(ScriptedPolicy(follow_plan), task, range(len(rows)), rollout_config).episodes


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.alfworld_plans", description=__doc__)
    parser.add_argument("games", help="a directory of games, or a tar archive of one")
    suite, start = AlfWorldSuite(config.Suite(name="alfworld", timeout=TIMEOUT_SECONDS)), time.perf_counter()
    rows = suite.rows("test", parser.parse_args().games)
    episodes, win_counts = replay_expert_plans(suite, rows), Counter[str]()
    for row, episode in zip(rows, episodes, strict=True):
        if episode.rewards.get("success"):
            win_counts[row["kind"]] += 1
        else:
            print(f"lost {row['identity']}: {episode.error}")
    for kind, game_count in Counter(row["kind"] for row in rows).items():
        print(f"{kind}: {win_counts[kind]} of {game_count}")
    steps, seconds = sum(episode.events.get("turns", 0) for episode in episodes), time.perf_counter() - start
    print(f"won {win_counts.total()} of {len(rows)} games in {steps} steps and {seconds:.0f} seconds")
    raise SystemExit(win_counts.total() < len(rows))


if __name__ == "__main__":
    main()
