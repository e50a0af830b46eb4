"""Export of a bank in the Agent Skills format: one directory with a SKILL.md for each entry."""

import re
from pathlib import Path

import yaml

from jaxmem.memory.bank import Bank, Entry
from jaxmem.utils.atomic_io import atomic_write, validate_output_directory

MAX_NAME_LENGTH = 64
MAX_DESCRIPTION_LENGTH = 300  # Agents keep all descriptions in their prompt. The format allows 1,024.

# Some agent harnesses execute !`command` and ```! blocks in a shell when they load a skill.
_SHELL_COMMAND_BOUNDARY = re.compile(r"(?<=!)(?=`)|(?<=```)(?=!)")
# They also embed descriptions in XML tags, and may treat any --- as the end of the front matter.
_MARKUP = re.compile(r"[<>]|-{3,}|[\x00-\x1f\x7f-\x9f]")
_HOMOGLYPHS = {"<": "\u2039", ">": "\u203a"}


def write_skills(bank: Bank, output_directory: Path) -> int:
    """Export a consistent snapshot of `bank` to a new directory, and return the number of skills."""
    validate_output_directory(output_directory)
    with atomic_write(output_directory.resolve()) as staging_path, bank.open_snapshot(output_directory) as snapshot:
        staging_path.mkdir()
        for entry in snapshot.entries():
            skill_directory = staging_path / _build_skill_name(entry)
            skill_directory.mkdir()
            (skill_directory / "SKILL.md").write_bytes(_render_skill(entry).encode())
        return len(snapshot)


def _build_skill_name(entry: Entry) -> str:
    """Build a name from the first source id and the SID codes, so that it is unique and stable across edits."""
    codes = "-".join(map(str, entry.codes))
    slug = "-".join(re.findall("[a-z0-9]+", entry.sources[0].lower() if entry.sources else ""))
    return f"{(slug or 'memory')[: max(MAX_NAME_LENGTH - len(codes) - 1, 1)].rstrip('-')}-{codes}"


def _render_skill(entry: Entry) -> str:
    text = _SHELL_COMMAND_BOUNDARY.sub(" ", entry.text)
    description = " ".join(_MARKUP.sub(lambda match: _HOMOGLYPHS.get(match[0], " "), text).split()) or "A memory."
    if len(description) > MAX_DESCRIPTION_LENGTH:
        description = description[: MAX_DESCRIPTION_LENGTH - 3].rsplit(" ", 1)[0] + "..."
    metadata = {"sid": "-".join(map(str, entry.codes)), "version": str(entry.version)}
    fields = {"name": _build_skill_name(entry), "description": description, "metadata": metadata}
    # The fence exceeds every backtick run in the text, so the text cannot close it and inject HTML or links.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    front_matter = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=2**31)
    return f"---\n{front_matter}---\n\nWhat earlier work has taught:\n\n{fence}text\n{text}\n{fence}\n"
