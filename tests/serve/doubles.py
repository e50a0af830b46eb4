"""A MemoryService with scripted models: a query's first word selects the SID."""

from dataclasses import dataclass

from jaxmem.config import Recipe
from jaxmem.genmem.agent import BankWrite
from jaxmem.memory.bank import Bank, NewEntry, Source
from jaxmem.serve.backend import MemoryBackend, RecallResult
from jaxmem.serve.monitor import RunMonitor, get_file_signature
from jaxmem.serve.service import MemoryService
from jaxmem.sid.space import SidSpace

SPACE = SidSpace((2, 3))
WORDS = {"disk": (0, 0), "cache": (0, 1), "queue": (1, 2)}
DISK, CACHE, QUEUE = map(SPACE.spell, WORDS.values())


def create_bank(path):
    """Create a bank with entries at DISK and CACHE, and none at QUEUE."""
    texts = {word: f"About the {word}." for word in ("disk", "cache")}
    return Bank.create(path, SPACE, [NewEntry(WORDS[word], text, [Source(word, text)]) for word, text in texts.items()])


@dataclass
class FirstWordBackend:
    bank: Bank

    def validate_request(self, request):
        pass

    def recall_batch(self, requests):
        entries = [self.bank.slot(WORDS[request.query.split()[0]]) for request in requests]
        return [
            RecallResult([(entry, -0.5)], entry.text, [entry]) if entry.text else RecallResult([], "", [])
            for entry in entries
        ]


def append_last_word(episodes, banks):
    sids = [WORDS[episode.query.split()[0]] for episode in episodes]
    return [
        BankWrite(sid, f"{bank.text(sid)} {episode.trajectory.split()[-1]}".strip()[-2000:])
        for sid, episode, bank in zip(sids, episodes, banks, strict=True)
    ]


def create_service(bank, write_proposer=append_last_word, create_retrieval_backend=FirstWordBackend):
    def create_backend(bank):
        monitor = RunMonitor(bank, {bank.path: get_file_signature(bank.path)})
        return MemoryBackend(
            bank,
            create_retrieval_backend(bank),
            write_proposer,
            "trained",
            Recipe(),
            monitor,
            lambda: create_backend(Bank.open(bank.path)),
        )

    return MemoryService(create_backend(bank))
