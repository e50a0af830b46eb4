"""Detection of writes to a run's bank since a stage ran."""

from typing import TypedDict

from jaxmem.memory.bank import Bank
from jaxmem.memory.changes import hash_contents
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.manifest import StageResults


class BankIdentity(TypedDict):
    """The keys of a stage's results that identify the bank contents that it read."""

    bank_revision: int
    bank_digest: str


def get_bank_identity(bank: Bank) -> BankIdentity:
    return {"bank_revision": bank.revision, "bank_digest": hash_contents(bank)}


def has_bank_changed(run_directory: RunDirectory, results: StageResults) -> bool:
    """Return whether the run's bank differs from the one that a stage's `results` identify."""
    if not run_directory.bank_path.exists():
        return bool(results.get("bank_revision"))
    with Bank.open(run_directory.bank_path) as bank:
        if bank.revision != results.get("bank_revision", 0):
            return True
        return "bank_digest" in results and results["bank_digest"] != hash_contents(bank)
