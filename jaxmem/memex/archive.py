"""Named text blocks stored during one episode. Only generated names, such as "auto.1", contain a dot."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from jaxmem.envs.tools import ToolError
from jaxmem.memex.token_counter import TokenCounter

FIRST_INDEX_PAGE = "index.1"


@dataclass(frozen=True)
class ArchiveBlock:
    name: str
    text: str
    description: str = ""

    @property
    def index_line(self) -> str:
        return f"{self.name}: {self.description}" if self.description else self.name


class Archive:
    """Stores blocks by name. Above `max_blocks`, evicts the least recently used, generated names first."""

    def __init__(self, token_counter: TokenCounter, page_tokens: int, max_blocks: int = 0) -> None:
        self._token_counter, self._page_tokens, self._max_blocks = token_counter, page_tokens, max_blocks
        self.blocks: dict[str, ArchiveBlock] = {}  # In insertion order.
        self._lru_names: dict[str, None] = {}  # Least recently used first.
        self._evicted_names: set[str] = set()
        self._version_counts = Counter[str]()
        self._page_count = 0

    @property
    def block_names(self) -> list[str]:
        """The names chosen by the agent, then the generated names, each group newest first."""
        newest_first = reversed(self.blocks)
        return sorted(newest_first, key=lambda name: "." in name)

    def store_block(self, block: ArchiveBlock) -> None:
        """Store `block`. An existing block of the same name is renamed to "NAME.v1", "NAME.v2" and so on."""
        if previous_block := self.blocks.get(block.name):
            self._version_counts[block.name] += 1
            versioned_name = f"{block.name}.v{self._version_counts[block.name]}"
            del self.blocks[block.name]
            self.blocks[versioned_name] = replace(previous_block, name=versioned_name)
            self._lru_names = {versioned_name if name == block.name else name: None for name in self._lru_names}
        self.blocks[block.name], self._lru_names[block.name] = block, None
        while 0 < self._max_blocks < len(self.blocks):
            evicted_name = min(self._lru_names, key=lambda name: "." not in name)
            del self.blocks[evicted_name], self._lru_names[evicted_name]
            self._evicted_names.add(evicted_name)

    def store_pages(self, texts: Iterable[str], description: str) -> list[str]:
        """Paginate `texts`, store each page as a block named "auto.N", and return the names."""
        names = []
        for page in self._token_counter.paginate_texts(texts, self._page_tokens):
            self._page_count += 1
            names.append(f"auto.{self._page_count}")
            self.store_block(ArchiveBlock(names[-1], page, description))
        return names

    def read_block(self, name: str) -> str:
        if block := self.blocks.get(name):
            self._lru_names[name] = self._lru_names.pop(name)
            return block.text
        if name in self._evicted_names:
            raise ToolError(f"{name} was evicted, since only {self._max_blocks} blocks are kept")
        if name.startswith("index.") and (page := self._build_index_pages().get(name)):
            return page
        name_list = self._token_counter.truncate_text(", ".join(self.block_names) + ", ", self._page_tokens)
        known_names = name_list.rpartition(", ")[0]  # Drop a partially truncated name.
        hint = f"Known names: {known_names}. All are in {FIRST_INDEX_PAGE}" if self.blocks else "Nothing is stored"
        raise ToolError(f"there is no block of that name. {hint}")

    def _build_index_pages(self) -> dict[str, str]:
        """Return the index pages by name. Each page but the last ends with the name of the next."""
        index_lines = (self.blocks[name].index_line for name in self.block_names)
        pages = list(self._token_counter.paginate_texts(index_lines, self._page_tokens))
        return {
            f"index.{number}": page + f"\n(continued in index.{number + 1})" * (number < len(pages))
            for number, page in enumerate(pages, 1)
        }
