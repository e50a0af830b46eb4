"""`jaxmem bank`: read and edit a bank without loading a model."""

import json
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmem.cli.terminal import escape_control_characters
from jaxmem.errors import InputError
from jaxmem.evaluate.evolution import evolution_figures
from jaxmem.memory.bank import Bank, Revision
from jaxmem.memory.journal import Journal, Outcome, Recorded

MAX_PREVIEW_CHARACTERS = 80

app = typer.Typer(help="Build, read and edit a memory bank.", no_args_is_help=True)

BankPathArgument = Annotated[
    Path, typer.Argument(metavar="BANK", help="A bank file, or a run or an export directory that contains one.")
]
SidArgument = Annotated[str, typer.Argument(metavar="SID", help="The entry's SID, such as '<SID_L1_5><SID_L2_3>'.")]
NoteOption = Annotated[str, typer.Option(help="The reason for the change, stored in the history.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]


@app.command("list")
def list_entries(
    path: BankPathArgument,
    limit: Annotated[int | None, typer.Option(min=0, help="Stop after this many entries.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the entries in SID order, each with its version, source ids and the start of its text."""
    with open_bank(path) as bank:
        for entry in islice(bank.entries(), limit):
            preview = " ".join(entry.text.split())
            if len(preview) > MAX_PREVIEW_CHARACTERS:
                preview = preview[: MAX_PREVIEW_CHARACTERS - 3] + "..."
            line = f"{entry.sid}\tv{entry.version}\t{','.join(entry.sources)}\t{preview}"
            _print_record(asdict(entry), as_json, line)


@app.command("get")
def print_entry(path: BankPathArgument, sid: SidArgument, as_json: JsonOption = False) -> None:
    """Print an entry's text."""
    with open_bank(path) as bank:
        entry = bank.get(sid)
    _print_record(asdict(entry), as_json, entry.text)


@app.command("put")
def put_entry(
    path: BankPathArgument,
    sid: SidArgument,
    text: Annotated[str, typer.Argument(help="The complete new text. Empty text deletes the entry.")],
    expected_version: Annotated[
        int | None,
        typer.Option(min=0, help="Fail unless the entry is at this version. 0 means a SID that was never used."),
    ] = None,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Insert, revise or delete an entry. Its earlier texts stay in the history."""
    with open_bank(path) as bank:
        entry = bank.put(sid, text, expected_version=expected_version, note=note)
    action = "Wrote" if text else "Deleted"
    _print_record(asdict(entry), as_json, f"{action} {entry.sid}, now at version {entry.version}")


@app.command("history")
def print_history(path: BankPathArgument, sid: SidArgument, as_json: JsonOption = False) -> None:
    """Print an entry's revisions, each with the episode that wrote it and the outcomes of those that read it."""
    with open_bank(path) as bank:
        revisions = bank.history(sid)
        if not revisions:
            raise InputError(f"{bank.path} has never had an entry at {sid}")
        journal = Journal(bank)
        outcomes = journal.outcomes(sid)
        for revision in revisions:
            episode, outcome = journal.episode_of(sid, revision.version), outcomes[revision.version]
            record = asdict(revision) | {"episode": episode.id if episode else None, "outcome": asdict(outcome)}
            _print_record(record, as_json, _format_revision(revision, episode, outcome))


@app.command("revert")
def revert_entry(
    path: BankPathArgument,
    sid: SidArgument,
    version: Annotated[int, typer.Argument(metavar="VERSION", help="The version to restore.")],
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Restore an earlier version of an entry, as a new revision."""
    with open_bank(path) as bank:
        entry = bank.revert(sid, version, note=note)
    _print_record(asdict(entry), as_json, f"Restored version {version} of {entry.sid} as version {entry.version}")


@app.command("episode")
def print_episode(
    path: BankPathArgument,
    episode_id: Annotated[int, typer.Argument(metavar="ID", help="The id that `jaxmem bank history` prints.")],
    as_json: JsonOption = False,
) -> None:
    """Print a recorded episode: its task, the entries that it read, its outcome and its write."""
    with open_bank(path) as bank:
        journal_entry = Journal(bank).episode(episode_id)
    episode, format_sid = journal_entry.played, bank.space.spell
    reads = [{"sid": format_sid(codes), "version": version} for codes, version in episode.reads]
    sid = None if journal_entry.address is None else format_sid(journal_entry.address)
    write = {"operation": journal_entry.operation, "sid": sid, "version": journal_entry.version}
    record = {"id": journal_entry.id, **asdict(episode), "reads": reads, **write}
    short_fields = record | {"reads": ", ".join(f"{read['sid']} v{read['version']}" for read in reads) or None}
    texts = [f"{name}:\n{short_fields.pop(name)}" for name in ("query", "support", "trajectory")]
    _print_record(record, as_json, "\n\n".join([_format_fields(short_fields), *texts]))


@app.command("stats")
def print_statistics(path: BankPathArgument, as_json: JsonOption = False) -> None:
    """Print the bank's size, and statistics of its recorded episodes and their writes."""
    with open_bank(path) as bank:
        statistics = {"entries": len(bank), "revisions": bank.revision} | evolution_figures(bank)
    _print_record(statistics, as_json, _format_fields(statistics))


def _format_revision(revision: Revision, episode: Recorded | None, outcome: Outcome) -> str:
    heading = [f"version {revision.version}", revision.time or "built"]
    if episode:
        heading.append(f"episode {episode.id}")
    lines = ["  ".join([*heading, revision.note]).rstrip()]
    if outcome.reads:
        lines.append(_format_fields(asdict(outcome), separator=", "))
    return "\n".join([*lines, revision.text or "(deleted)", ""])


def _format_fields(fields: dict[str, Any], separator: str = "\n") -> str:
    return separator.join(f"{name.replace('_', ' ')}: {_format_value(value)}" for name, value in fields.items())


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name.replace('_', ' ')} {_format_value(item)}" for name, item in value.items())
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else str(value)


def open_bank(path: Path) -> Bank:
    return Bank.open(path / "bank.sqlite" if path.is_dir() else path)


def _print_record(record: dict[str, Any], as_json: bool, plain_text: str) -> None:
    typer.echo(json.dumps(record) if as_json else escape_control_characters(plain_text))
