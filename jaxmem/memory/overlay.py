"""Copy-on-write views of a bank, whose writes never reach its file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxmem.memory import schema
from jaxmem.memory.bank import Bank, SidLike, validate_entry_text
from jaxmem.memory.database import Database
from jaxmem.sid.space import Sid, SidSpace


class _ReadView:
    """A bank at one point in time, identified by the last row id of the append-only `revisions` table."""

    def __init__(self, database: Database) -> None:
        self.space = database.space
        self._database = database
        self._last_row_id = database.execute_sql("SELECT coalesce(max(rowid), 0) FROM revisions")[0][0]
        self._flat_indices: np.ndarray | None = None

    def get_latest_revision(self, flat_index: int) -> tuple[int, str]:
        """Return (version, text), or (0, "") if the SID was never used."""
        sql = "SELECT version, text FROM revisions WHERE address = ? AND rowid <= ? ORDER BY version DESC LIMIT 1"
        rows = self._database.execute_sql(sql, flat_index, self._last_row_id)
        return rows[0] if rows else (0, "")

    def get_flat_indices(self) -> np.ndarray:
        with self._database.lock:
            if self._flat_indices is None:
                # `entries` holds the current state, so SIDs written after this view are resolved from `revisions`.
                sql = """SELECT address FROM entries
                    WHERE address NOT IN (SELECT address FROM revisions WHERE rowid > ?)
                    UNION ALL SELECT address FROM revisions AS later WHERE rowid > ? AND EXISTS (
                        SELECT 1 FROM revisions WHERE address = later.address AND version = later.version - 1
                        AND rowid <= ? AND text != ''
                    )"""
                rows = self._database.execute_sql(sql, *[self._last_row_id] * 3)
                self._flat_indices = np.sort(np.array(rows, np.int64).ravel())
                self._flat_indices.flags.writeable = False
            return self._flat_indices


@dataclass(frozen=True, eq=False, repr=False)
class Overlay:
    """An immutable view of an open bank plus in-memory writes. Threads may share it.

    Create one with `Overlay.of`. `len(overlay)` is the number of occupied SIDs.
    """

    _base: _ReadView
    _texts: Mapping[int, str] = field(default_factory=dict)
    _toggled_indices: frozenset[int] = frozenset()  # The SIDs whose occupancy differs from `_base`.

    @classmethod
    def of(cls, bank: Bank) -> "Overlay":
        """Create a view of a bank's current state. Later writes to the bank are not visible in it.

        Args:
            bank: The bank. Nothing is copied, so it must stay open.

        Returns:
            An overlay with no writes.
        """
        return cls(_ReadView(bank.database))

    @property
    def space(self) -> SidSpace:
        """The bank's SID space."""
        return self._base.space

    @property
    def occupancy(self) -> frozenset[int]:
        """A cache key for the set of occupied SIDs.

        Among overlays derived from one `Overlay.of` call, keys are equal exactly when the same SIDs are occupied.
        The key is empty when they are the same as in the bank.
        """
        return self._toggled_indices

    def __len__(self) -> int:
        count_change = sum(1 if self._texts[flat_index] else -1 for flat_index in self._toggled_indices)
        return len(self._base.get_flat_indices()) + count_change

    def text(self, sid: SidLike) -> str:
        """Read the text at a SID.

        Args:
            sid: A SID string or a tuple of codes.

        Returns:
            The text, or "" if `sid` is unoccupied.
        """
        flat_index = self._get_flat_index(sid)
        return self._texts[flat_index] if flat_index in self._texts else self._base.get_latest_revision(flat_index)[1]

    def get_base_version(self, sid: SidLike) -> int:
        """Return the version that `sid` had in the bank when this view was created."""
        return self._base.get_latest_revision(self._get_flat_index(sid))[0]

    def with_text(self, sid: SidLike, text: str) -> "Overlay":
        """Apply one write, leaving this overlay unchanged.

        Args:
            sid: A SID string or a tuple of codes.
            text: The new text. Empty text deletes the entry.

        Returns:
            A new overlay that includes the write.

        Raises:
            InputError: If `text` is only whitespace.
        """
        flat_index = self._get_flat_index(sid)
        validate_entry_text(self.space, sid, text)
        toggled_indices = {flat_index} if bool(text) != bool(self.text(sid)) else set()
        return Overlay(self._base, {**self._texts, flat_index: text}, self._toggled_indices ^ toggled_indices)

    def addresses(self) -> np.ndarray:
        """Return the row-major indices of the occupied SIDs, in ascending order. The array may be read-only."""
        if not self._toggled_indices:
            return self._base.get_flat_indices()
        return np.setxor1d(self._base.get_flat_indices(), list(self._toggled_indices), assume_unique=True)

    def sids(self) -> list[Sid]:
        """Return the codes of the occupied SIDs, in ascending order."""
        codes_by_level = np.unravel_index(self.addresses(), self.space.levels)
        return list(zip(*(codes.tolist() for codes in codes_by_level), strict=True))

    def _get_flat_index(self, sid: SidLike) -> int:
        return schema.codes_to_flat_index(self.space, self.space.parse_sid(sid))
