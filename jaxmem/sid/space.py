"""The SID space, and conversion between SID codes and token strings."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral

from jaxmem.errors import InputError

Sid = tuple[int, ...]

# The trie is a dense table over all SIDs.
MAX_NUM_SIDS = 2**26

_SID_TOKEN_PATTERN = re.compile(r"<SID_L\d{1,9}_(\d{1,9})>")


@dataclass(frozen=True)
class SidSpace:
    """The set of all SIDs of a codebook.

    Args:
        levels: The number of codes at each level.
        fingerprint: The codebook's hash. Banks, checkpoints and exports record it and reject a mismatch.

    Raises:
        InputError: If `levels` is empty, has a size below 1, or gives 2**26 SIDs or more.

    >>> space = SidSpace((48, 16))
    >>> space.spell((5, 3))
    '<SID_L1_5><SID_L2_3>'
    >>> space.parse_sid('<SID_L1_5><SID_L2_3>')
    (5, 3)
    """

    levels: tuple[int, ...]
    fingerprint: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(int(size) for size in self.levels))
        if not self.levels or min(self.levels) < 1:
            raise InputError(f"levels must be one or more positive sizes, not {list(self.levels)}")
        if self.num_sids >= MAX_NUM_SIDS:
            raise InputError(
                f"levels {list(self.levels)} give {self.num_sids:,} SIDs; the limit is below {MAX_NUM_SIDS:,}"
            )

    @property
    def num_sids(self) -> int:
        return math.prod(self.levels)

    @property
    def level_offsets(self) -> tuple[int, ...]:
        """The index in `token_strings` of each level's first token."""
        return (0, *accumulate(self.levels[:-1]))

    @property
    def token_strings(self) -> list[str]:
        """All SID tokens, ordered by level and then by code."""
        return [_format_token(level, code) for level, size in enumerate(self.levels) for code in range(size)]

    def spell(self, sid: Sequence[int]) -> str:
        """Format a SID as a string of tokens.

        Args:
            sid: One code per level.

        Returns:
            The concatenated tokens, such as "<SID_L1_5><SID_L2_3>".
        """
        return "".join(_format_token(level, code) for level, code in enumerate(sid))

    def parse_sid(self, sid: str | Sequence[int]) -> Sid:
        """Return the codes of a SID given as a token string or as codes. Raises InputError if it is invalid."""
        codes = [int(code) for code in _SID_TOKEN_PATTERN.findall(sid)] if isinstance(sid, str) else list(sid)
        is_valid = len(codes) == len(self.levels) and all(
            isinstance(code, Integral) and 0 <= code < size for code, size in zip(codes, self.levels, strict=True)
        )
        if not is_valid or (isinstance(sid, str) and self.spell(codes) != sid):
            example = self.spell([0] * len(self.levels))
            raise InputError(f"{sid!r} is not a SID in levels {list(self.levels)}; an example is {example}")
        return tuple(int(code) for code in codes)

    def validate_compatible(self, other: "SidSpace", description: str) -> None:
        """Raise InputError unless `other`, recorded by the named bank or model, equals this space."""
        if other != self:
            raise InputError(
                f"{description} belongs to another codebook: it has levels {list(other.levels)} and fingerprint "
                f"{other.fingerprint!r}, not {list(self.levels)} and {self.fingerprint!r}"
            )


def _format_token(level: int, code: int) -> str:
    return f"<SID_L{level + 1}_{code}>"
