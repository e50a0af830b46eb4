"""Extraction of a text span by three anchor substrings (start, middle and end), in linear time."""

from collections.abc import Sequence

from jaxmem.envs.tools import ToolError

ANCHOR_FIELDS = ("start_anchor", "mid_anchor", "end_anchor")


def extract_span(text: str, anchors: Sequence[str]) -> str:
    """Return the span from the first start anchor, through the next middle anchor, to the next end anchor.

    Without an exact match, the search is repeated ignoring whitespace. The result is always a substring of `text`.
    """
    stripped_anchors = ["".join(anchor.split()) for anchor in anchors]
    if "" in stripped_anchors:
        raise ToolError(f"{ANCHOR_FIELDS[stripped_anchors.index('')]} is empty")
    if len(offsets := _find_anchor_offsets(text, anchors)) == len(anchors):
        return text[offsets[0] : offsets[-1] + len(anchors[-1])]
    if len(offsets := _find_anchor_offsets("".join(text.split()), stripped_anchors)) == len(anchors):
        text_indices = [index for index, character in enumerate(text) if not character.isspace()]
        return text[text_indices[offsets[0]] : text_indices[offsets[-1] + len(stripped_anchors[-1]) - 1] + 1]
    location = f"after {ANCHOR_FIELDS[len(offsets) - 1]}" if offsets else "in the conversation"
    raise ToolError(f"{ANCHOR_FIELDS[len(offsets)]} is not {location}")


def _find_anchor_offsets(text: str, anchors: Sequence[str]) -> list[int]:
    """Return the offsets of the anchors in order, stopping at the first one that is missing.

    The earliest match is always the best choice, because it leaves the most text for the remaining anchors.
    """
    offsets, search_start = [], 0
    for anchor in anchors:
        if (offset := text.find(anchor, search_start)) < 0:
            break
        offsets.append(offset)
        search_start = offset + len(anchor)
    return offsets
