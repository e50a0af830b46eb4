"""Runbooks: a synthetic incident-response environment that a planner can solve only with memory.

A task family is a (system, fault) pair. A row's "world" is a seed string that assigns each family a hidden procedure of
four actions. An episode allows one mistake; a rejected action reports a symptom that identifies the expected action.
"""

import hashlib
import random
from itertools import product

from jaxmem.config import Suite
from jaxmem.envs.actions import make_initial_observation, make_text_observation
from jaxmem.envs.tasks import TaskRow
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.text.tables import read_table

SYSTEM_SYNONYMS = {
    "database": ("database", "SQL server", "primary datastore"),
    "cache": ("cache", "Redis tier", "memory layer"),
    "queue": ("queue", "message broker", "event bus"),
    "gateway": ("gateway", "edge proxy", "front door"),
    "scheduler": ("scheduler", "cron service", "job runner"),
    "search": ("search", "lookup engine", "query backend"),
    "mailer": ("mailer", "SMTP relay", "email sender"),
    "billing": ("billing", "payments app", "invoice generator"),
    "login": ("login", "identity provider", "SSO portal"),
    "storage": ("storage", "blob store", "file share"),
    "builder": ("builder", "CI farm", "release pipeline"),
    "monitor": ("monitor", "metrics collector", "alerting stack"),
}
FAULT_SYNONYMS = {
    "slow": ("slow", "lagging", "taking ages"),
    "down": ("down", "offline", "not answering"),
    "crashing": ("crashing", "dying repeatedly", "stuck rebooting"),
    "full": ("full", "out of space", "at capacity"),
    "leaking": ("leaking", "eating RAM", "bloating"),
    "corrupt": ("corrupt", "returning garbage", "garbled"),
    "frozen": ("frozen", "hanging", "deadlocked"),
    "flaky": ("flaky", "failing sporadically", "unreliable"),
    "stale": ("stale", "outdated", "serving old data"),
    "noisy": ("noisy", "flooding the pager", "spamming warnings"),
    "exposed": ("exposed", "open to anyone", "unprotected"),
    "overheating": ("overheating", "burning CPU", "running hot"),
}
TICKET_TEMPLATES = (
    "The {} is {}.",
    "Help, our {} is {} again.",
    "Customers report that the {} is {}.",
    "Since midnight the {} has been {}.",
    "Please look at the {}, it seems to be {}.",
    "Urgent: the {} in production is {}!",
    "We noticed the {} was {} after lunch.",
    "Why is the {} {} today?",
    "Can someone check the {}? It is {}.",
    "Alert says the {} is still {}.",
)
# The symptom that is reported when an action was expected but not taken. Independent of the world seed.
SYMPTOM_BY_ACTION = {
    "inspect": "cause unknown",
    "drain": "traffic arriving",
    "flush": "buffers dirty",
    "restart": "process wedged",
    "unlock": "lock held",
    "backup": "no copy",
    "rotate": "keys expired",
    "patch": "bug present",
    "scale": "few replicas",
    "throttle": "rate excessive",
    "reindex": "index broken",
    "compact": "files fragmented",
    "isolate": "neighbours affected",
    "notify": "owners unaware",
    "rollback": "bad deploy",
    "resync": "clocks differ",
    "purge": "junk remains",
    "migrate": "schema behind",
    "mount": "disk detached",
    "renew": "certificate lapsed",
    "failover": "leader lost",
    "reload": "settings changed",
    "verify": "checksum unchecked",
    "warm": "pools cold",
}
SYSTEM_PROMPT = f"Resolve the incident, one action at a time: {' '.join(SYMPTOM_BY_ACTION)}."

PROCEDURE_LENGTH = 4
TASK_FAMILIES = [f"{system} {fault}" for system, fault in product(SYSTEM_SYNONYMS, FAULT_SYNONYMS)]
DRIFT_FAMILY_COUNT = 24  # Held-out families that appear only in the "drifted_" splits.
TRAIN_ROW_COUNT = 8000
# Per family: the paraphrases reserved for each split, and the rows that the split samples from them.
PARAPHRASE_COUNTS = {"train": 60, "stream": 16, "dev": 6, "test": 8}
ROWS_PER_FAMILY = {"stream": 3, "dev": 1, "test": 4}


def sample_procedure(world_seed: str, family: str, held_out: bool) -> list[str]:
    """Sample a family's hidden procedure. A hash reserves a quarter of all procedures for held-out rows."""
    rng = random.Random(f"{world_seed} {family}")
    while True:
        actions = rng.sample(list(SYMPTOM_BY_ACTION), PROCEDURE_LENGTH)
        if (hashlib.sha256(" ".join(actions).encode()).digest()[0] < 64) == held_out:
            return actions


def generate_paraphrases(family: str, split: str) -> list[str]:
    system, fault = family.split()
    synonym_pairs = list(product(SYSTEM_SYNONYMS[system], FAULT_SYNONYMS[fault]))
    texts = [ticket.format(*pair) for ticket in TICKET_TEMPLATES for pair in synonym_pairs]
    random.Random(family).shuffle(texts)
    start_index = sum(list(PARAPHRASE_COUNTS.values())[: list(PARAPHRASE_COUNTS).index(split)])
    return texts[start_index : start_index + PARAPHRASE_COUNTS[split]]


class RunbooksSuite:
    """Each training row has its own world seed. The other splits share one, with a drifted variant."""

    def __init__(self, settings: Suite, seed: int) -> None:
        self._seed, self._max_steps = seed, settings.max_steps or PROCEDURE_LENGTH + 1

    def rows(self, split: str, path: str) -> list[TaskRow]:
        if path:
            return [_make_row(*row.values) for row in read_table(path, ["prompt", "family", "world"], ["kind"])]
        rng = random.Random(f"{self._seed} {split}")
        if split == "train":
            texts = {family: generate_paraphrases(family, split) for family in TASK_FAMILIES}
            families = (TASK_FAMILIES[index % len(TASK_FAMILIES)] for index in range(TRAIN_ROW_COUNT))
            return [
                _make_row(rng.choice(texts[family]), family, f"training {self._seed}.{index}")
                for index, family in enumerate(families)
            ]
        drift_prefix, _, split = split.rpartition("_")
        rows = [
            _make_row(text, family, f"held-out {self._seed}" + ", drifted" * (kind != "unchanged"), kind)
            for family, kind in self._get_family_kinds(bool(drift_prefix)).items()
            for text in rng.sample(generate_paraphrases(family, split), ROWS_PER_FAMILY[split])
        ]
        return rng.sample(rows, len(rows))

    def env(self, row: TaskRow) -> "RunbooksEnv":
        procedure = sample_procedure(row["world"], row["family"], not row["world"].startswith("training"))
        return RunbooksEnv(row["prompt"], procedure, self._max_steps)

    def _get_family_kinds(self, drifted: bool) -> dict[str, str]:
        """Label each held-out family "unchanged", "changed" or "new". Drift changes half of the original families."""
        families = random.Random(self._seed).sample(TASK_FAMILIES, len(TASK_FAMILIES))
        new_families, original_families = families[:DRIFT_FAMILY_COUNT], families[DRIFT_FAMILY_COUNT:]
        kinds = dict.fromkeys(original_families, "unchanged")
        if drifted:
            kinds |= dict.fromkeys(original_families[::2], "changed") | dict.fromkeys(new_families, "new")
        return kinds


def _make_row(prompt: str, family: str, world_seed: str, kind: str = "unchanged") -> TaskRow:
    identity = f"{world_seed}: {prompt}"
    return {"prompt": prompt, "identity": identity, "family": family, "world": world_seed, "kind": kind}


class RunbooksEnv:
    def __init__(self, ticket: str, procedure: list[str], max_steps: int) -> None:
        self._ticket, self._procedure = ticket, procedure
        self._remaining_steps, self._completed_steps = max_steps, 0

    def reset(self) -> Observation:
        return make_initial_observation(SYSTEM_PROMPT, self._ticket)

    def step(self, reply: Reply) -> Observation:
        self._remaining_steps -= 1
        step_number, expected_action = self._completed_steps + 1, self._procedure[self._completed_steps]
        if is_correct := reply.spoken.strip(" .\n").lower() == expected_action:
            self._completed_steps += 1
            feedback = f"Step {step_number} {expected_action} worked." + " Resolved." * self.verdict()
        else:
            feedback = f"Step {step_number} refused: {SYMPTOM_BY_ACTION[expected_action]}."
        return make_text_observation(feedback, done=self.verdict() or not self._remaining_steps, changed=is_correct)

    def verdict(self) -> bool:
        return self._completed_steps == len(self._procedure)

    def score(self) -> dict[str, float]:
        return {"success": float(self.verdict())}
