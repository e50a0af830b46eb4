"""Collects the content of a run's report. A large bank is subsampled to bound the size of the page."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path

from jaxmem.artifacts.report.bank_view import BankView, LeafNode, RevisionDiff
from jaxmem.artifacts.report.html import render_report
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal
from jaxmem.memory.schema import flat_index_to_codes
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.report_sections import Metrics, ReportSections
from jaxmem.utils.atomic_io import write_text_atomically

MAX_ENTRIES = 8000
MAX_REVISIONS = 3000
MAX_REVISIONS_PER_ENTRY = 20
MAX_CHARACTERS = 6_000_000  # Applies separately to all entry texts and to all revision texts.
MAX_EPISODES = 12


def write_report(
    run_directory: RunDirectory,
    metrics: Metrics,
    sections: ReportSections,
    output_path: Path | None = None,
    *,
    history: bool = False,
) -> Path:
    """Write the report to `output_path`, by default the run's report.html, and return its path."""
    bank_view = None
    if bank_path := next(filter(Path.exists, (run_directory.bank_path, run_directory.built_bank_path)), None):
        with Bank.open(bank_path) as bank:
            bank_view = _read_bank_view(bank, history)
    html = render_report(
        run_directory.path.resolve().name,
        metrics,
        sections,
        sections.build_plots(run_directory, metrics),
        run_directory.logger.read_events(),
        bank_view,
        {} if bank_view and bank_view.is_history_omitted else run_directory.logger.read_sample_episodes(),
    )
    output_path = output_path or run_directory.report_path
    write_text_atomically(output_path, html)
    return output_path


def _read_bank_view(bank: Bank, history: bool) -> BankView:
    journal, space = Journal(bank), bank.space
    written_indices, occupied_indices = bank.get_written_flat_indices(), bank.addresses()
    get_codes = partial(flat_index_to_codes, space)
    is_history_omitted = not history and any(bank.version(get_codes(index)) > 1 for index in written_indices)
    diffs: dict[int, list[RevisionDiff]] = {}
    revision_count = character_count = 0
    for flat_index in () if is_history_omitted else written_indices:
        if revision_count >= MAX_REVISIONS or character_count >= MAX_CHARACTERS:
            break
        diffs[flat_index] = _read_revision_diffs(bank, journal, flat_index)
        revision_count += len(diffs[flat_index])
        character_count += sum(len(diff.before) + len(diff.after) for diff in diffs[flat_index])

    stride = math.ceil(len(occupied_indices) / MAX_ENTRIES) or 1
    displayed_indices = sorted({*occupied_indices[::stride], *diffs})
    entries = [bank.slot(get_codes(flat_index)) for flat_index in displayed_indices]
    limit = max(MAX_CHARACTERS // max(len(entries), 1), 1)  # Characters per entry.
    leaves = [LeafNode(e.sid, e.codes, e.text[:limit], len(e.text) > limit, e.version, e.sources) for e in entries]
    episodes = [
        asdict(record.played)
        | {"id": record.id, "operation": record.operation, "sid": record.address and space.spell(record.address)}
        for record in (() if is_history_omitted else reversed(journal.get_latest_episodes(MAX_EPISODES)))
    ]
    return BankView(
        levels=space.levels,
        entry_count=len(occupied_indices),
        revision=bank.revision,
        leaves=leaves,
        revision_diffs={space.spell(get_codes(index)): diffs[index] for index in diffs},
        written_sid_count=len(written_indices),
        episodes=episodes,
        is_history_omitted=is_history_omitted,
    )


def _read_revision_diffs(bank: Bank, journal: Journal, flat_index: int) -> list[RevisionDiff]:
    """Return the last MAX_REVISIONS_PER_ENTRY revisions of an entry, oldest first."""
    codes = flat_index_to_codes(bank.space, flat_index)
    outcomes, first_version = journal.outcomes(codes), max(bank.version(codes) - MAX_REVISIONS_PER_ENTRY + 1, 1)
    previous_text, diffs = bank.get_entry_at_version(flat_index, first_version - 1).text, []
    for revision in bank.history(codes, first_version, MAX_REVISIONS_PER_ENTRY):
        episode, outcome = journal.episode_of(codes, revision.version), outcomes.get(revision.version)
        counts = (outcome.successes, outcome.failures) if outcome else (0, 0)
        metadata = revision.version, revision.time, revision.note, episode.id if episode else None
        diffs.append(RevisionDiff(previous_text, revision.text, *metadata, *counts))
        previous_text = revision.text
    return diffs
