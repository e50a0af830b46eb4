"""The immutable note stack that is the working memory of StackPlanner's coordinator."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from jaxmem.envs.tools import ToolError


@dataclass(frozen=True)
class Note:
    kind: str
    text: str
    is_pinned: bool = False
    number: int = 0  # Assigned by the stack, starting at 1, and never reused.


@dataclass(frozen=True)
class TaskStack:
    """Stores up to `max_notes` notes and shows up to `max_visible_notes`: pinned notes first, then the newest."""

    max_notes: int
    max_visible_notes: int
    notes: tuple[Note, ...] = ()  # Oldest first.
    push_count: int = 0

    @property
    def visible_notes(self) -> tuple[Note, ...]:
        return _select_top_notes(self.notes, self.max_visible_notes)

    def push_note(self, note: Note) -> Self:
        # Reserve one unpinned slot, so that a new note is always stored and visible.
        max_pinned = min(self.max_notes, self.max_visible_notes) - 1
        if note.is_pinned and sum(existing.is_pinned for existing in self.notes) >= max_pinned:
            raise ToolError(f"at most {max_pinned} notes can be pinned.")
        notes = (*self.notes, replace(note, number=self.push_count + 1))
        return replace(self, notes=_select_top_notes(notes, self.max_notes), push_count=self.push_count + 1)

    def revise_notes(self, numbers: Collection[int], note: Note) -> Self:
        """Replace the notes in `numbers` with `note`. No other operation removes a pinned note."""
        self._validate_numbers(numbers)
        return self._remove_notes(numbers).push_note(note)

    def summarize_notes(self, numbers: Collection[int], note: Note) -> Self:
        """Replace the unpinned notes in `numbers` with `note`."""
        self._validate_numbers(numbers)
        unpinned = {n.number for n in self.notes if n.number in numbers and not n.is_pinned}
        return self._remove_notes(unpinned).push_note(note)

    def backtrack_to_note(self, number: int, reason: Note) -> Self:
        """Remove the unpinned notes after note `number` (0 removes all of them) and push `reason`."""
        if number:
            self._validate_numbers([number])
        unpinned = {n.number for n in self.notes if n.number > number and not n.is_pinned}
        return self._remove_notes(unpinned).push_note(reason)

    def _remove_notes(self, numbers: Collection[int]) -> Self:
        return replace(self, notes=tuple(note for note in self.notes if note.number not in numbers))

    def _validate_numbers(self, numbers: Collection[int]) -> None:
        if not numbers:
            raise ToolError("name at least one note.")
        if unknown_numbers := set(numbers) - {note.number for note in self.notes}:
            raise ToolError(f"there is no note {min(unknown_numbers)}.")


def _select_top_notes(notes: tuple[Note, ...], count: int) -> tuple[Note, ...]:
    top_notes = sorted(notes, key=lambda note: (note.is_pinned, note.number))[-count:]
    return tuple(sorted(top_notes, key=lambda note: note.number))
