from contextlib import suppress

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from jaxmem.agents.stack import Note, TaskStack
from jaxmem.envs.tools import ToolError

METHOD_BY_OPERATION = {
    "push": "push_note",
    "revise": "revise_notes",
    "summarize": "summarize_notes",
    "backtrack": "backtrack_to_note",
}
# Notes are selected by their distance from the latest push, so that most selected numbers exist.
OPERATIONS = st.tuples(
    st.sampled_from(["push", "push", "revise", "summarize", "backtrack"]),
    st.lists(st.integers(-1, 4), min_size=1, max_size=2),
    st.booleans(),
)


def get_numbers(notes):
    return [note.number for note in notes]


def make_three_note_stack():
    return (
        TaskStack(5, 3)
        .push_note(Note("plan", "a", is_pinned=True))
        .push_note(Note("thought", "b"))
        .push_note(Note("x", "c"))
    )


@seed(0)
@settings(max_examples=150, deadline=None, database=None)
@given(st.integers(1, 6), st.integers(1, 6), st.lists(OPERATIONS, min_size=8, max_size=25))
def test_invariants_hold_for_random_operations(max_notes, max_visible_notes, steps):
    stack = TaskStack(max_notes, max_visible_notes)
    for operation, distances, pin in steps:
        previous, selected = stack, [stack.push_count - distance for distance in distances]
        arguments = {"push": [], "backtrack": selected[:1]}.get(operation, [selected])
        with suppress(ToolError):
            stack = getattr(previous, METHOD_BY_OPERATION[operation])(*arguments, Note(operation, "", pin))
        if stack is previous:
            continue
        assert len(stack.notes) <= max_notes
        assert len(stack.visible_notes) == min(max_visible_notes, len(stack.notes))
        assert get_numbers(stack.notes) == sorted(set(get_numbers(stack.notes)))
        assert stack.visible_notes[-1] == Note(operation, "", pin, previous.push_count + 1)
        removed = {
            "push": [],
            "revise": selected,
            "summarize": [n.number for n in previous.notes if n.number in selected and not n.is_pinned],
            "backtrack": [n.number for n in previous.notes if n.number > selected[0] and not n.is_pinned],
        }[operation]
        expected = [note for note in previous.notes if note.number not in removed]
        assert {note for note in expected if note.is_pinned} <= set(stack.visible_notes)
        if len(expected) == max_notes:
            expected.remove(next(note for note in expected if not note.is_pinned))
        assert list(stack.notes[:-1]) == expected


def test_pinned_and_newest_notes_are_visible():
    assert get_numbers(make_three_note_stack().push_note(Note("x", "d")).visible_notes) == [1, 3, 4]


def test_only_revise_removes_pinned_note():
    new_note = Note("x", "new")
    assert get_numbers(make_three_note_stack().backtrack_to_note(0, new_note).notes) == [1, 4]
    assert get_numbers(make_three_note_stack().summarize_notes([1, 2], new_note).notes) == [1, 3, 4]
    assert get_numbers(make_three_note_stack().revise_notes([1, 2], new_note).notes) == [3, 4]


def test_invalid_operations_raise_tool_error():
    pinned_note = Note("x", "new", is_pinned=True)
    with pytest.raises(ToolError, match="no note 7"):
        make_three_note_stack().backtrack_to_note(7, pinned_note)
    with pytest.raises(ToolError, match="at least one"):
        make_three_note_stack().summarize_notes([], pinned_note)
    with pytest.raises(ToolError, match="at most 2"):
        make_three_note_stack().push_note(pinned_note).push_note(pinned_note)
