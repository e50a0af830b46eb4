"""The memory modes: Memex's indexed memory, and the baselines that run under the same token budget."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from jaxmem.config import MemexMode, MemexSettings
from jaxmem.envs.passages import Passage, PassageIndex
from jaxmem.envs.tools import ToolError
from jaxmem.memex import memory_tools
from jaxmem.memex.archive import FIRST_INDEX_PAGE, Archive, ArchiveBlock
from jaxmem.memex.context import ContextWindow
from jaxmem.memex.token_counter import TokenCounter
from jaxmem.types import Message, ToolSchema

ToolArguments = Mapping[str, Any]

STATUS_TEMPLATE = "[Context Status: working context tokens={working}, threshold={threshold}]"
CONTEXT_WARNING = "[Warning: the working context is nearly full. Compress it.]"
WARNING_FRACTION = 0.8  # Show CONTEXT_WARNING above this fraction of the threshold.
SUMMARY_HEADER = "Summary so far:"
BUDGET_PROMPT_TEMPLATE = (
    f"Keep your working context under {{threshold}} tokens, by calling {memory_tools.COMPRESS_TOOL_NAME}. "
    "It removes all that follows the task, the latest observation too. Its summary is cut to {summary_tokens} tokens. "
    "Text beside a memory call is not taken as an action."
)
SEARCH_TOP_K = 5


class FullHistoryMemory:
    """Keeps the full history in the context and offers no tools. Base class of the other modes."""

    tools: ClassVar[Sequence[ToolSchema]] = ()

    def __init__(self, settings: MemexSettings, token_counter: TokenCounter) -> None:
        self._settings, self._token_counter = settings, token_counter
        self.archive = Archive(token_counter, settings.page_tokens, settings.max_blocks)

    @property
    def system_instructions(self) -> str:
        return ""

    def enforce_budget(self, context: ContextWindow) -> None:
        """Shrink `context` automatically before it is sent to the policy."""

    def format_status(self, working_tokens: int) -> str:
        return ""

    def archive_texts(self, texts: Sequence[str], step: int) -> list[str]:
        """Archive `texts` that are leaving the context. Return lines that tell the agent where to find them."""
        return []

    def compress_context(self, arguments: ToolArguments, context: ContextWindow, thought: str, step: int) -> None:
        raise NotImplementedError

    def read_memory(self, arguments: ToolArguments) -> str:
        raise NotImplementedError


class TruncationMemory(FullHistoryMemory):
    """Drops the oldest turns to stay within the threshold."""

    def enforce_budget(self, context: ContextWindow) -> None:
        context.drop_oldest_turns(self._settings.threshold)


class SummaryOnlyMemory(FullHistoryMemory):
    """Lets the agent replace the working context with a summary. The removed text is discarded."""

    tools: ClassVar[Sequence[ToolSchema]] = (memory_tools.SUMMARIZE_TOOL,)
    mode_instructions = "What the summary lacks is lost."

    @property
    def system_instructions(self) -> str:
        settings = self._settings
        has_read_limit = settings.max_reads and len(self.tools) > 1
        read_limit_lines = [f"You have {settings.max_reads} reads between two actions."] if has_read_limit else []
        return " ".join([BUDGET_PROMPT_TEMPLATE.format(**dict(settings)), self.mode_instructions, *read_limit_lines])

    def format_status(self, working_tokens: int) -> str:
        threshold = self._settings.threshold
        lines = [STATUS_TEMPLATE.format(working=working_tokens, threshold=threshold), *self._format_archive_status()]
        return "\n".join(lines + [CONTEXT_WARNING] * (working_tokens > WARNING_FRACTION * threshold))

    def compress_context(self, arguments: ToolArguments, context: ContextWindow, thought: str, step: int) -> None:
        full_summary = memory_tools.get_text_argument(arguments, "summary")
        blocks = self._resolve_blocks(arguments, context)  # Nothing after this can fail.
        summary = self._token_counter.truncate_text(full_summary, self._settings.summary_tokens)
        archived_summary = full_summary if summary != full_summary else ""  # A truncated summary is archived in full.
        archive_lines = self.archive_texts([*context.working_texts, thought, archived_summary], step)
        context.clear_working_context()
        lines = [SUMMARY_HEADER, summary, *self._store_blocks(blocks), *archive_lines]
        context.append_message(Message(role="user", content="\n".join(lines)))

    def _resolve_blocks(self, arguments: ToolArguments, context: ContextWindow) -> list[ArchiveBlock]:
        return []

    def _store_blocks(self, blocks: Sequence[ArchiveBlock]) -> list[str]:
        """Store `blocks` and return the index lines to show after the summary."""
        return []

    def _format_archive_status(self) -> list[str]:
        return []


class IndexedMemory(SummaryOnlyMemory):
    """Memex's method: a compression stores named blocks, which the agent can read back verbatim."""

    tools = (memory_tools.COMPRESS_TOOL, memory_tools.READ_TOOL)
    mode_instructions = (
        "Store what you may need exactly, such as ids and code, as blocks: anchors cut it from the "
        f"conversation, with no retyping. {memory_tools.READ_TOOL_NAME} shows a block again, "
        f"and {FIRST_INDEX_PAGE} lists them all."
    )

    def archive_texts(self, texts: Sequence[str], step: int) -> list[str]:
        names = self.archive.store_pages(filter(None, texts), f"the conversation up to step {step}")
        return [f"Everything else: {' to '.join(dict.fromkeys([names[0], names[-1]]))}"] if names else []

    def read_memory(self, arguments: ToolArguments) -> str:
        return self.archive.read_block(memory_tools.get_text_argument(arguments, "db_index"))

    def _resolve_blocks(self, arguments: ToolArguments, context: ContextWindow) -> list[ArchiveBlock]:
        blocks = memory_tools.resolve_blocks(arguments, context.anchor_search_text)
        if 0 < self._settings.max_blocks < len(blocks):
            raise ToolError(f"only {self._settings.max_blocks} blocks are kept")
        return blocks

    def _store_blocks(self, blocks: Sequence[ArchiveBlock]) -> list[str]:
        for block in blocks:
            self.archive.store_block(block)
        # The index has the summary's token limit, so that descriptions cannot be used to bypass that limit.
        index_text = "".join(f"{block.index_line}\n" for block in blocks)
        index_lines = self._token_counter.truncate_text(index_text, self._settings.summary_tokens).split("\n")[:-1]
        overflow_lines = [f"More in {FIRST_INDEX_PAGE}"] * (len(index_lines) < len(blocks))
        return ["Index:", *index_lines, *overflow_lines] if blocks else []

    def _format_archive_status(self) -> list[str]:
        names = self.archive.block_names
        visible_names = [*names[: self._settings.names], FIRST_INDEX_PAGE]
        return [f"[Stored: {', '.join(visible_names)}]"] if names else []


class Bm25Memory(SummaryOnlyMemory):
    """Archives every removed message and retrieves it by BM25 search instead of by name."""

    tools = (memory_tools.SUMMARIZE_TOOL, memory_tools.SEARCH_TOOL)
    mode_instructions = f"{memory_tools.SEARCH_TOOL_NAME} finds the messages that it has removed."
    _index = PassageIndex(())

    def archive_texts(self, texts: Sequence[str], step: int) -> list[str]:
        for text in filter(None, texts):
            self.archive.store_pages([text], "")
        self._index = PassageIndex(Passage("", block.text) for block in self.archive.blocks.values())
        return []

    def read_memory(self, arguments: ToolArguments) -> str:
        hits = self._index.search_passages(memory_tools.get_text_argument(arguments, "query"), SEARCH_TOP_K)
        pages = self._token_counter.paginate_texts((hit.text for hit in hits), self._settings.page_tokens)
        return next(pages, "Nothing matches.")


MEMORY_CLASS_BY_MODE: dict[MemexMode, type[FullHistoryMemory]] = {
    "indexed": IndexedMemory,
    "full_history": FullHistoryMemory,
    "truncation": TruncationMemory,
    "summary_only": SummaryOnlyMemory,
    "bm25": Bm25Memory,
}
