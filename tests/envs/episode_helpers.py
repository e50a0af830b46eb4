"""Helpers that step a suite's environments without the rollout loop."""

import json

from jaxmem import config
from jaxmem.envs.suites import open_suite
from jaxmem.rollout.protocols import Reply


def make_suite(name, *tables, **settings):
    return open_suite(config.Suite(name=name, **settings), [str(table) for table in tables], seed=0)


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def send_text(env, text):
    return env.step(Reply({"role": "assistant", "content": text}))


def run_replies(env, *replies):
    """Reset `env`, send each reply and return all observations."""
    return [env.reset(), *(send_text(env, reply) for reply in replies)]


def get_text(observation):
    return observation.messages[-1]["content"]
