"""Train with GRPO on your own reward function.

jaxmem run examples/custom_reward.toml --out runs/custom-reward
"""

import random
import re

import jaxmem

ROW_COUNTS = {"train": 1000, "dev": 50, "test": 100}


def generate_rows(split):
    """Generate addition problems. jaxmem drops training rows that also occur in dev or test."""
    rng = random.Random(split)
    operands = [(rng.randrange(100), rng.randrange(100)) for _ in range(ROW_COUNTS[split])]
    return [{"prompt": f"What is {left} + {right}?", "answer": left + right} for left, right in operands]


def compute_rewards(row, messages):
    """Return one value per reward name. `grpo.channels` in the recipe gives their weights."""
    answer = jaxmem.get_answer(messages[-1]).strip()
    numbers = re.findall(r"\d+", answer)
    return {"correct": numbers[-1:] == [str(row["answer"])], "format": answer.isdigit()}
