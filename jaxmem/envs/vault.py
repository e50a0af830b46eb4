"""The vault: a synthetic environment that shows keys once, early and among noise, and asks for them much later."""

import random
from string import ascii_uppercase

from jaxmem.config import Suite
from jaxmem.envs.actions import make_initial_observation, make_text_observation
from jaxmem.envs.tasks import TaskRow
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.text.tables import read_table

SYSTEM_PROMPT = (
    "You walk through a vault, one room at each step. Early rooms show records, each as its name in square "
    "brackets, its key and a semicolon, and none is shown twice. Late rooms have a door that names records. "
    'There, reply "open" and then their keys exactly, each with its semicolon. You have one try at a door. '
    'Anywhere else, reply "next".'
)
TASK_PROMPT = "Open every door. You are at the entrance."
SPLIT_SIZES = {"train": 16_384, "dev": 128, "test": 256}

STEPS_PER_RECORD = 4
RECORD_PHASE_FRACTION = 0.45  # Records appear in this initial fraction of the steps.
DOOR_PHASE_FRACTION = 0.25  # Doors appear in this final fraction of the steps.
RECORD_NAME_LETTERS = ascii_uppercase[6:]  # Excludes A-F, so that a name is never a hexadecimal byte.
KEY_FUNCTIONS = ("mix", "fold", "rotl", "pack", "mask", "swap", "seal", "hash")
KEY_OPERATORS = "^+-*|&"
NOISE_NOUNS = ("lamp", "pipe", "fan", "crate", "shelf", "cable", "valve", "meter", "camera", "ladder", "drain")
NOISE_VERBS = ("hums", "drips", "rattles", "glows", "ticks", "sways", "rusts", "flickers", "creaks", "leans")


class VaultSuite:
    """The vault suite. A row contains only a seed, so the same rows work for every horizon."""

    def __init__(self, settings: Suite, seed: int) -> None:
        self._settings, self._seed = settings, seed

    def rows(self, split: str, path: str) -> list[TaskRow]:
        if path:
            names = [row.values[0] for row in read_table(path, ["identity"])]
        else:
            names = [f"vault {self._seed} {split} {number}" for number in range(SPLIT_SIZES.get(split, 0))]
        return [{"prompt": TASK_PROMPT, "identity": name} for name in names]

    def env(self, row: TaskRow) -> "VaultEnv":
        return VaultEnv(self._settings, row["identity"])


class VaultEnv:
    """Gives no feedback on whether a door opened. Every episode lasts `settings.horizon` steps."""

    def __init__(self, settings: Suite, seed: str) -> None:
        rng, horizon, keys_per_door = random.Random(seed), settings.horizon, settings.blocks
        record_count = horizon // STEPS_PER_RECORD
        numbers = range(max(10, -(-record_count // len(RECORD_NAME_LETTERS))))
        names = rng.sample([f"{letter}{number}" for letter in RECORD_NAME_LETTERS for number in numbers], record_count)
        keys = {name: _generate_key(rng, settings.key_bytes) for name in names}
        self._rooms = [[_generate_noise(rng) for _ in range(settings.noise)] for _ in range(horizon)]
        record_steps = rng.sample(range(1, int(RECORD_PHASE_FRACTION * horizon) + 1), record_count)
        for step, name in zip(record_steps, names, strict=True):
            self._rooms[step].insert(rng.randint(0, settings.noise), f"Record [{name}] {keys[name]};")

        self._answer_by_step: dict[int, str] = {}
        rng.shuffle(names)
        # Doors are two steps apart, so that the agent can always compress between them.
        door_steps = range(horizon - 1, horizon - 1 - int(DOOR_PHASE_FRACTION * horizon), -2)
        for step in door_steps[: record_count // keys_per_door]:
            door_names = [names.pop() for _ in range(keys_per_door)]
            self._rooms[step].append(f"A door asks for {' '.join(f'[{name}]' for name in door_names)}.")
            self._answer_by_step[step] = "open " + " ".join(f"{keys[name]};" for name in door_names)
        self._step_index = self._opened_count = 0

    def reset(self) -> Observation:
        return make_initial_observation(SYSTEM_PROMPT, TASK_PROMPT)

    def step(self, reply: Reply) -> Observation:
        self._opened_count += " ".join(reply.spoken.split()) == self._answer_by_step.get(self._step_index)
        self._step_index += 1
        if self._step_index == len(self._rooms):
            return make_text_observation("You are at the exit.", done=True)
        return make_text_observation("\n".join(self._rooms[self._step_index]) or "The room is empty.", done=False)

    def score(self) -> dict[str, float]:
        opened_fraction = self._opened_count / len(self._answer_by_step)
        return {"success": float(opened_fraction == 1), "doors": opened_fraction}


def _generate_key(rng: random.Random, byte_count: int) -> str:
    """Generate a key that contains `byte_count` random bytes, formatted as an id or as a line of code."""
    hex_bytes = rng.randbytes(byte_count).hex(" ").split()
    if rng.random() < 0.5:
        return " ".join(hex_bytes)
    terms = [f"{rng.choice(KEY_FUNCTIONS)}( {' '.join(hex_bytes[i : i + 4])} )" for i in range(0, byte_count, 4)]
    return "".join(f"{term} {rng.choice(KEY_OPERATORS)} " for term in terms[:-1]) + terms[-1]


def _generate_noise(rng: random.Random) -> str:
    return f"The {rng.choice(NOISE_NOUNS)} {rng.choice(NOISE_VERBS)} at {rng.randbytes(2).hex(' ')}."
