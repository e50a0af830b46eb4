"""The report's view of a bank: a prefix tree of its SIDs, and its revisions as word diffs."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from rapidfuzz.distance import Indel

from jaxmem.text.words import extract_terms

MAX_KEYWORDS = 5
MAX_DIFF_WORDS = 20_000  # Per text. The cost of a diff is the product of the two lengths.


class LeafNode(NamedTuple):
    sid: str
    codes: tuple[int, ...]
    text: str  # Empty if the entry was deleted.
    is_truncated: bool
    version: int
    sources: Sequence[str]


class RevisionDiff(NamedTuple):
    before: str
    after: str
    version: int
    time: str | None  # None for a text from the bank's build.
    note: str
    episode_id: int | None  # The episode that wrote this version.
    success_count: int  # Among the episodes that read this version.
    failure_count: int

    def compute_word_diff(self) -> Iterator[tuple[str, str]]:
        """Yield (tag, text) spans. The tag is "equal", "delete" or "insert"."""
        old_words, new_words = (re.findall(r"\w+|\s+|.", text)[:MAX_DIFF_WORDS] for text in (self.before, self.after))
        for _, opcodes in groupby(Indel.opcodes(old_words, new_words), lambda opcode: opcode.tag == "equal"):
            for opcode in sorted(opcodes, key=lambda opcode: opcode.tag):  # Deletions before adjacent insertions.
                if opcode.tag == "insert":
                    yield opcode.tag, "".join(new_words[opcode.dest_start : opcode.dest_end])
                else:
                    yield opcode.tag, "".join(old_words[opcode.src_start : opcode.src_end])
        if MAX_DIFF_WORDS in (len(old_words), len(new_words)):
            yield "equal", " [...]"


class BranchNode(NamedTuple):
    codes: tuple[int, ...]  # The SID prefix that all its leaves share.
    leaf_count: int
    keywords: list[str]
    children: Sequence["BranchNode | LeafNode"]


@dataclass(frozen=True)
class BankView:
    levels: tuple[int, ...]
    entry_count: int
    revision: int
    leaves: Sequence[LeafNode]  # In SID order. A subsample if the bank is large.
    revision_diffs: dict[str, list[RevisionDiff]]  # By SID string, most recently written first.
    written_sid_count: int  # Includes the SIDs that revision_diffs omits.
    episodes: Sequence[dict[str, Any]]  # The most recent journal entries, newest first.
    is_history_omitted: bool  # Revisions and episodes are omitted because they contain replaced texts.

    def list_histories(self) -> list[tuple[LeafNode, list[RevisionDiff]]]:
        leaves_by_sid = {leaf.sid: leaf for leaf in self.leaves}
        return [(leaves_by_sid[sid], diffs) for sid, diffs in self.revision_diffs.items()]

    def build_tree(self) -> Sequence[BranchNode | LeafNode]:
        """Return the top-level nodes of the prefix tree. A node with one child is replaced by that child."""
        terms_by_sid = {leaf.sid: set(filter(_is_keyword, extract_terms(leaf.text))) for leaf in self.leaves}
        document_counts = Counter(term for terms in terms_by_sid.values() for term in terms)

        def select_keywords(leaves: Sequence[LeafNode]) -> list[str]:
            """Return the terms that are most overrepresented in `leaves` relative to the whole bank."""
            counts = Counter(term for leaf in leaves for term in terms_by_sid[leaf.sid])
            scores = {
                term: count * math.log(count * len(terms_by_sid) / (len(leaves) * document_counts[term]))
                for term, count in counts.items()
                if count > 1
            }
            keywords = [term for term, score in scores.items() if score > 0]
            return sorted(keywords, key=lambda term: (-scores[term], term))[:MAX_KEYWORDS]

        def build_nodes(leaves: Sequence[LeafNode], depth: int) -> Iterator[BranchNode | LeafNode]:
            for prefix, group in groupby(leaves, lambda leaf: leaf.codes[: depth + 1]):
                members = list(group)
                children = members if len(members) == 1 else list(build_nodes(members, depth + 1))
                if len(children) == 1:
                    yield children[0]
                else:
                    yield BranchNode(prefix, len(members), select_keywords(members), children)

        return list(build_nodes(self.leaves, 0))


def _is_keyword(term: str) -> bool:
    min_length = 3 if term.isascii() else 2
    return min_length <= len(term) <= 24 and not any(map(str.isdigit, term))
