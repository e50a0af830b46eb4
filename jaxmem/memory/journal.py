"""The episode journal: the entries that each episode read, its outcome, and its write to the bank."""

import math
from collections.abc import Iterable, Iterator

from jaxmem.errors import InputError
from jaxmem.memory import schema
from jaxmem.memory.bank import Bank, SidLike
from jaxmem.memory.records import OPERATIONS, Outcome, Played, Recorded, Revert
from jaxmem.memory.regression import detect_regression
from jaxmem.sid.space import Sid

__all__ = ["OPERATIONS", "Journal", "Outcome", "Played", "Recorded", "Revert"]

PAGE_SIZE = 100
SERVING_STREAM = "served"  # The stream of the episodes that agents record through the server.


class Journal:
    """The episode log of a bank. It is stored in the bank's file, so an episode and its write commit atomically.

    Args:
        bank: The open bank.
    """

    def __init__(self, bank: Bank) -> None:
        self._bank = bank
        self._database = bank.database

    def cursor(self, stream: str) -> int:
        """Count the episodes of a stream.

        Args:
            stream: The name of a sequence of episodes.

        Returns:
            The number of recorded episodes, which is the next `position` in a stream numbered from 0.
        """
        return self._database.execute_sql("SELECT count(*) FROM episodes WHERE stream = ?", stream)[0][0]

    def streams(self) -> set[str]:
        """Return the names of the streams that have episodes."""
        return set(self._database.select_column("SELECT DISTINCT stream FROM episodes"))

    def revisions(self) -> int:
        """Return the number of bank writes made by episodes and automatic reverts."""
        query = "SELECT count(version) + (SELECT count(*) FROM reverts) FROM episodes"
        return self._database.execute_sql(query)[0][0]

    def tasks(self) -> set[str]:
        """Return the source tasks of all experiences, and the tasks of all episodes that wrote a revision."""
        sql = "SELECT task FROM source_tasks UNION SELECT task FROM episodes WHERE version IS NOT NULL"
        return set(self._database.select_column(sql))

    def record(self, played: Played, write: tuple[Sid, str] | None = None, expected_version: int | None = None) -> str:
        """Record an episode and apply its write in one transaction, which may be nested in another.

        Args:
            played: The episode. A read that is listed twice counts once.
            write: The (SID, text) to write, if any. Empty text deletes the entry.
            expected_version: If set, write only if the SID is still at this version.

        Returns:
            The operation: "insert", "revise", "delete", "keep" (the text is unchanged, so there is no new revision)
                or "none" (`write` is None).

        Raises:
            ConflictError: If the SID is not at `expected_version`.
            InputError: If the stream already has this position, the score is not finite, or a read refers to a
                version with no text.
        """
        with self._bank.transaction():
            self._validate_episode(played)
            operation, version = ("none", None) if write is None else self._apply_write(*write, expected_version)
            flat_index = None if write is None else self._database.get_flat_index(write[0])
            # SQLite would store NumPy's scalars as bytes.
            score = None if played.score is None else float(played.score)
            verdict = None if played.verdict is None else bool(played.verdict)
            outcome = score, verdict, operation, flat_index, version
            texts = played.task, played.query, played.support, played.trajectory
            self._database.insert_row("episodes", None, played.stream, int(played.position), *outcome, *texts)
            episode_id = self._database.execute_sql("SELECT last_insert_rowid()")[0][0]
            for sid, version_read in played.reads:
                row = episode_id, self._database.get_flat_index(sid), int(version_read)
                self._database.execute_sql("INSERT OR IGNORE INTO reads VALUES (?, ?, ?)", *row)
        return operation

    def validate_reads(self, reads: Iterable[tuple[SidLike, int]], episode_name: str) -> None:
        """Raise InputError if a (SID, version) pair in `reads` has no text."""
        sql = "SELECT 1 FROM revisions WHERE address = ? AND version = ? AND text != ''"
        for sid, version in reads:
            if not self._database.execute_sql(sql, self._database.get_flat_index(sid), int(version)):
                raise InputError(f"{episode_name} read {sid}, which has no text at version {version}")

    def get_latest_episodes(self, count: int) -> list[Recorded]:
        """Return the last `count` episodes, oldest first, limited to PAGE_SIZE."""
        return self._select_episodes("id > (SELECT max(id) FROM episodes) - ?", count)

    def episodes(self, stream: str | None = None) -> Iterator[Recorded]:
        """Iterate over the episodes, reading one page at a time so that no writer is blocked.

        Args:
            stream: If set, yield only this stream's episodes.

        Yields:
            The episodes in the order in which they were recorded.
        """
        last_id = 0
        while page := self._select_episodes("id > ? AND stream = coalesce(?, stream)", last_id, stream):
            yield from page
            last_id = page[-1].id

    def episode(self, episode_id: int) -> Recorded:
        """Look up an episode.

        Args:
            episode_id: The `id` of a recorded episode.

        Returns:
            The recorded episode.

        Raises:
            InputError: If there is no such episode.
        """
        # SQLite raises OverflowError for integers wider than 64 bits.
        records = self._select_episodes("id = ?", episode_id) if episode_id.bit_length() < 64 else []
        if not records:
            raise InputError(f"{self._bank.path} has no episode {episode_id}")
        return records[0]

    def episode_of(self, sid: SidLike, version: int) -> Recorded | None:
        """Find the episode that wrote a revision, or whose outcome triggered it as an automatic revert.

        Args:
            sid: The revision's SID.
            version: The revision's version.

        Returns:
            The episode, or None if the revision came from neither.
        """
        revision = self._database.get_flat_index(sid), int(version)
        records = self._select_episodes("address = ? AND version = ?", *revision) or self._select_episodes(
            "id = (SELECT episode FROM reverts WHERE address = ? AND version = ?)", *revision
        )
        return records[0] if records else None

    def outcomes(self, sid: SidLike) -> dict[int, Outcome]:
        """Aggregate the outcomes of the episodes that read a SID.

        Args:
            sid: A SID string or a tuple of codes.

        Returns:
            An `Outcome` for each version of `sid`, including versions that were never read.
        """
        sql = """SELECT reads.version, count(*), sum(verdict IS 1), sum(verdict IS 0), avg(score)
            FROM reads JOIN episodes ON id = episode WHERE reads.address = ? GROUP BY reads.version"""
        rows = self._database.execute_sql(sql, self._database.get_flat_index(sid))
        empty_outcomes = dict.fromkeys(range(1, self._bank.version(sid) + 1), Outcome(0, 0, 0, None))
        return empty_outcomes | {version: Outcome(*counts) for version, *counts in rows}

    def reverts(self) -> list[Revert]:
        """Return all automatic reverts, oldest first."""
        rows = self._database.execute_sql("SELECT episode, address, version, restored FROM reverts ORDER BY rowid")
        return [Revert(episode, self._get_codes(flat_index), *versions) for episode, flat_index, *versions in rows]

    def revert_if_harmful(self, sid: SidLike, level: float) -> int | None:
        """Restore an earlier text of a SID if episodes succeeded significantly more often with it.

        Only text written by an episode is reverted, and each episode triggers at most one revert of a SID.

        Args:
            sid: A SID string or a tuple of codes.
            level: The significance level of a one-sided Fisher exact test. 0 disables reverts.

        Returns:
            The restored version, or None if nothing was reverted.
        """
        flat_index = self._database.get_flat_index(sid)
        with self._bank.transaction():
            if not self._is_written_by_episode(sid):
                return None
            texts = {revision.version: revision.text for revision in self._bank.history(sid)}
            sql = """SELECT episode, reads.version, verdict FROM reads JOIN episodes ON id = episode
                WHERE reads.address = ? AND verdict IS NOT NULL ORDER BY episode, reads.version"""
            rows = self._database.execute_sql(sql, flat_index)
            text_outcomes = [(texts[version], bool(success)) for _, version, success in rows]
            regression = detect_regression(text_outcomes, texts[len(texts)], level)
            if regression is None:
                return None
            deciding_episode, restored_version = rows[-1][0], rows[regression.last_read_index][1]
            # Each outcome triggers at most one revert. Otherwise two good texts would alternate on every call.
            sql = "SELECT 1 FROM reverts WHERE address = ? AND episode = ?"
            if self._database.execute_sql(sql, flat_index, deciding_episode):
                return None
            reason = (
                f"it won {regression.successes} of {regression.successes + regression.failures}, later texts "
                f"{regression.successes_since} of {regression.successes_since + regression.failures_since} "
                f"(p = {regression.p_value:.2g})"
            )
            entry = self._bank.revert(sid, restored_version, note=reason)
            self._database.insert_row("reverts", deciding_episode, flat_index, entry.version, restored_version)
            return restored_version

    def _is_written_by_episode(self, sid: SidLike) -> bool:
        flat_index, version = self._database.get_flat_index(sid), self._bank.version(sid)
        # Follow automatic reverts back to the original revision, which a user may have written.
        rows = self._database.execute_sql("SELECT version, restored FROM reverts WHERE address = ?", flat_index)
        restored_versions = dict(rows)
        while version in restored_versions:
            version = restored_versions[version]
        sql = "SELECT 1 FROM episodes WHERE address = ? AND version = ?"
        return bool(self._database.execute_sql(sql, flat_index, version))

    def _validate_episode(self, episode: Played) -> None:
        episode_name = f"episode {episode.position} of the stream {episode.stream!r}"
        key = episode.stream, int(episode.position)
        if self._database.execute_sql("SELECT 1 FROM episodes WHERE stream = ? AND position = ?", *key):
            raise InputError(f"{self._bank.path} already holds {episode_name}")
        if episode.score is not None and not math.isfinite(episode.score):
            raise InputError(f"{episode_name} has the score {episode.score}; use None for no score")
        self.validate_reads(episode.reads, episode_name)

    def _apply_write(self, sid: Sid, text: str, expected_version: int | None) -> tuple[str, int | None]:
        """Apply an episode's write. Return the operation and the new version, if any."""
        self._bank.require_version(sid, expected_version)
        old_text = self._bank.get(sid).text if sid in self._bank else ""
        if text == old_text:
            return "keep", None
        operation = "insert" if not old_text else "revise" if text else "delete"
        return operation, self._bank.put(sid, text).version

    def _select_episodes(self, condition: str, *values: object) -> list[Recorded]:
        """Return the first page of episodes that match `condition`."""
        sql = f"""SELECT id, operation, address, version, score, verdict, stream, position, task, query,
            trajectory, support FROM verified_episodes WHERE {condition} ORDER BY id LIMIT {PAGE_SIZE}"""
        rows = self._database.execute_sql(sql, *values)
        records = []
        for episode_id, operation, flat_index, version, score, verdict, stream, position, *texts in rows:
            task, query, trajectory, support = texts
            reads, verdict = self._select_reads(episode_id), None if verdict is None else bool(verdict)
            episode = Played(stream, position, task, query, trajectory, support, reads, score, verdict)
            codes = None if flat_index is None else self._get_codes(flat_index)
            records.append(Recorded(episode_id, episode, operation, codes, version))
        return records

    def _select_reads(self, episode_id: int) -> tuple[tuple[Sid, int], ...]:
        sql = "SELECT address, version FROM reads WHERE episode = ? ORDER BY rowid"
        rows = self._database.execute_sql(sql, episode_id)
        return tuple((self._get_codes(flat_index), version) for flat_index, version in rows)

    def _get_codes(self, flat_index: int) -> Sid:
        return schema.flat_index_to_codes(self._bank.space, flat_index)
