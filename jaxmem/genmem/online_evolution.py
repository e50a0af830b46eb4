"""Online evolution: retrieve, plan, score, and only then write to the bank. Weights and codebook are frozen."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from jaxmem.distributed import hosts
from jaxmem.genmem.agent import MAX_FAILED_EPISODES, BankWrite, GenMemAgent, apply_write, validate_scores
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memory.bank import Bank, ConflictError
from jaxmem.memory.journal import SERVING_STREAM, Journal, Played, Recorded
from jaxmem.memory.overlay import Overlay

# Proposes a write, or None, for each episode given the corresponding bank.
type WriteProposer[T] = Callable[[Sequence[T], Sequence[Overlay]], list[BankWrite | None]]

MAX_WRITE_ATTEMPTS = 8  # Limit on attempts while other writers keep modifying the same entries.


def evolve_batch(
    agent: GenMemAgent,
    bank: Bank,
    stream: str,
    start: int,
    instances: Sequence[TaskInstance],
    revert_significance: float,
    failure_count: int = 0,
) -> int:
    """Run the stream's tasks from position `start` on one bank state, and commit them in one transaction.

    `failure_count` is the number of episodes in the directly preceding batches that failed entirely. Return its
    value for the next batch.
    """
    # If another writer changes an entry that the batch uses, the batch is rerun, so that no edit is overwritten.
    for _ in range(MAX_WRITE_ATTEMPTS):
        view = Overlay.of(bank)
        _validate_single_writer(bank)
        results = agent.run_episodes(instances, [view] * len(instances), seed=(agent.planner.seed, start))
        validate_scores(results, f"the stream, from task {start + 1}", MAX_FAILED_EPISODES - failure_count)
        writes = _serialize_writes(agent.evolver.propose_writes, [result.trajectory for result in results], view)
        read_sids = [dict.fromkeys(result.support.source_sids + result.recalled_sids) for result in results]
        used_sids = chain(*read_sids, (write.sid for write in writes if write))
        with bank.transaction():
            _validate_single_writer(bank)
            current = Overlay.of(bank)
            if any(current.text(sid) != view.text(sid) for sid in dict.fromkeys(used_sids)):
                continue
            records = []
            for position, (instance, result, sids) in enumerate(zip(instances, results, read_sids, strict=True), start):
                texts = instance.identity, instance.query, result.trajectory, result.support.text
                reads = [(sid, bank.version(sid)) for sid in sids]
                records.append(Played(stream, position, *texts, reads, result.score, result.env_success))
            _record_with_writes(Journal(bank), list(zip(records, writes, strict=True)), revert_significance)
            return failure_count + len(instances) if all(result.score is None for result in results) else 0
    raise ConflictError(
        f"{bank.path}: another writer changed the entries of tasks {start + 1} to {start + len(instances)} "
        f"in each of {MAX_WRITE_ATTEMPTS} attempts; earlier tasks are recorded, and the same command resumes after them"
    )


def record_episodes(
    propose_writes: WriteProposer[Played], bank: Bank, episodes: Sequence[Played], revert_significance: float
) -> list[Recorded | Exception]:
    """Commit episodes of external agents to SERVING_STREAM, each together with its write.

    No lock is held during `propose_writes`. If an entry has changed in the meantime, its write is proposed again. The
    result for an episode that could not be committed is the exception.
    """
    pending = dict(enumerate(episodes))
    results: dict[int, Recorded | Exception] = {}
    try:
        for attempt in range(1, MAX_WRITE_ATTEMPTS + 1):
            is_last_attempt = attempt == MAX_WRITE_ATTEMPTS
            results |= _commit_episodes(propose_writes, bank, pending, revert_significance, is_last_attempt)
            pending = {index: episode for index, episode in pending.items() if index not in results}
            if not pending:
                break
    except Exception as error:
        results |= dict.fromkeys(pending, error)
    return [results[index] for index in range(len(episodes))]


def _commit_episodes(
    propose_writes: WriteProposer[Played],
    bank: Bank,
    episodes: dict[int, Played],
    revert_significance: float,
    is_last_attempt: bool,
) -> dict[int, Recorded]:
    """Commit the episodes whose writes are not stale. On the last attempt, commit the others without a write."""
    journal, view = Journal(bank), Overlay.of(bank)
    writes = _serialize_writes(propose_writes, list(episodes.values()), view)
    with bank.transaction():
        current, start = Overlay.of(bank), journal.cursor(SERVING_STREAM)
        accepted: dict[int, tuple[Played, BankWrite | None]] = {}
        for (index, episode), write in zip(episodes.items(), writes, strict=True):
            is_stale = write is not None and current.text(write.sid) != view.text(write.sid)
            if is_last_attempt or not is_stale:
                record = replace(episode, stream=SERVING_STREAM, position=start + len(accepted))
                accepted[index] = record, None if is_stale else write
        _record_with_writes(journal, list(accepted.values()), revert_significance)
        return dict(zip(accepted, journal.get_latest_episodes(len(accepted)), strict=True))


def _record_with_writes(
    journal: Journal, records: Sequence[tuple[Played, BankWrite | None]], revert_significance: float
) -> None:
    """Record each episode with its write, then revert any entry that they read whose success rate regressed."""
    for record, write in records:
        journal.record(record, write)
    for sid in dict.fromkeys(sid for record, _ in records for sid, _ in record.reads):
        journal.revert_if_harmful(sid, revert_significance)


def _validate_single_writer(bank: Bank) -> None:
    """Raise if another process wrote to one host's copy of the bank, which the other hosts would miss."""
    hint = "it was edited during the run; rerun the command to resume"
    hosts.validate_same_across_hosts({"the bank": bank.revision}, hint)


def _serialize_writes[T](
    propose_writes: WriteProposer[T], trajectories: Sequence[T], bank: Overlay
) -> list[BankWrite | None]:
    """Return the writes that would result from processing the trajectories sequentially.

    A write's SID depends only on its trajectory, so only writes to a just-modified entry are proposed again.
    """
    writes = propose_writes(trajectories, [bank] * len(trajectories))
    base_texts = {index: bank.text(write.sid) for index, write in enumerate(writes) if write}
    while base_texts:
        stale_writes: dict[int, BankWrite] = {}
        for index in list(base_texts):
            write = writes[index]
            assert write is not None
            if any(write.sid == stale_write.sid for stale_write in stale_writes.values()):
                continue
            if bank.text(write.sid) == base_texts[index]:
                bank = apply_write(bank, write)
                del base_texts[index]
            else:
                stale_writes[index] = write
        new_writes = propose_writes([trajectories[index] for index in stale_writes], [bank] * len(stale_writes))
        for (index, old_write), new_write in zip(stale_writes.items(), new_writes, strict=True):
            # A write that moved to another SID would commit out of order, unless that SID is unused.
            reserved_sids = {write.sid for write in writes if write}
            is_used = new_write and (bank.text(new_write.sid) or new_write.sid in reserved_sids)
            writes[index] = new_write if new_write and (new_write.sid == old_write.sid or not is_used) else None
            bank = apply_write(bank, writes[index])
            del base_texts[index]
    return writes
