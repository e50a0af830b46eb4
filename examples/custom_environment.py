"""Train with GRPO in your own multi-turn environment.

jaxmem run examples/custom_environment.toml --out runs/custom-environment
"""

import random
import re

from jaxmem import Observation, Reply

ROW_COUNTS = {"train": 400, "dev": 20, "test": 40}


def generate_rows(split):
    """Each row is an interval of ten numbers and a secret in it."""
    rng = random.Random(split)
    lower_bounds = [rng.randrange(100) for _ in range(ROW_COUNTS[split])]
    return [{"low": low, "high": low + 9, "secret": low + rng.randrange(10)} for low in lower_bounds]


def make_observation(text, done=False):
    return Observation([{"role": "user", "content": text}], done=done)


class GuessingEnv:
    """The policy guesses the secret, and learns after each guess whether the secret is higher or lower."""

    def __init__(self, row):
        self.row = row
        self.is_solved = False

    def reset(self) -> Observation:
        return make_observation(f"Guess my number from {self.row['low']} to {self.row['high']}. Reply with one number.")

    def step(self, reply: Reply) -> Observation:
        match = re.search(r"\d+", reply.spoken)
        if not match:
            return make_observation("Reply with one number.")
        guess = int(match[0])
        self.is_solved = guess == self.row["secret"]
        if self.is_solved:
            return make_observation("Correct.", done=True)
        return make_observation("Higher." if guess < self.row["secret"] else "Lower.")

    def score(self):
        return {"success": self.is_solved}
