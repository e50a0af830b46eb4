"""Readers and splitting for tables of experiences, queries and recorded runs."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxmem.errors import InputError
from jaxmem.text.file_readers import get_format_suffix, read_lines
from jaxmem.text.headers import find_missing_columns
from jaxmem.text.tables import read_json_columns, read_table, read_table_with_list
from jaxmem.utils.selection import shuffle_by_hash

# pandas writes a column of 1, 0 and blanks as floats.
_SUCCESS_VALUES = {"": None, "true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0")

UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u3040-\u9fff"  # Scripts without spaces between words.


@dataclass(frozen=True, slots=True)
class Experience:
    """One input experience.

    Attributes:
        id: Its unique id.
        text: Its content.
        description: An optional short summary.
        kind: Usually "procedure", "fact" or "skill".
        source_tasks: The identities of the tasks that it came from.
    """

    id: str
    text: str
    description: str | None = None
    kind: str = ""
    source_tasks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Query:
    """A query labeled with the experience that answers it.

    Attributes:
        query: The query text.
        experience_id: The id of the correct experience.
        trajectory: An optional agent transcript that accompanies the query.
    """

    query: str
    experience_id: str
    trajectory: str | None = None

    @property
    def normalized_text(self) -> str:
        return normalize_identity(self.query)


@dataclass(frozen=True, slots=True)
class Run:
    """A recorded episode.

    Attributes:
        prompt: The task as the agent saw it.
        identity: The key that identifies the task across tables.
        trajectory: The agent's transcript.
        success: Whether it solved the task, or None if that is unknown.
    """

    prompt: str
    identity: str
    trajectory: str
    success: bool | None


def normalize_identity(text: str) -> str:
    """Normalize case and whitespace, for comparing tasks and queries."""
    return " ".join(text.casefold().split())


def normalize_cell(text: str) -> str:
    """Undo what saving a table may change: outer spaces, the Unicode form, and ".0" after an integer."""
    text = unicodedata.normalize("NFC", text.strip())
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(text)) else text


def read_experiences(
    path: str | Path, *, id_column: str = "id", text_column: str = "text", description_column: str = "description"
) -> list[Experience]:
    """Read a table of experiences. The description, `kind` and `source_tasks` columns are optional.

    Args:
        path: The table file.
        id_column: The column of unique ids.
        text_column: The column of texts.
        description_column: The column of descriptions.

    Returns:
        The experiences in file order.

    Raises:
        InputError: If the file is malformed, a required value is blank, or an id is repeated.
    """
    keys = read_json_columns(Path(path))
    if text_column == "text" and "experience_text" in keys and "text" not in map(str.lower, keys):
        # The column names of GenMem's PyTorch release.
        text_column = "experience_text"
        id_column = "sample_id" if id_column == "id" and "sample_id" in keys else id_column
    rows = read_table_with_list(path, [id_column, text_column], [description_column, "kind"], "source_tasks")
    first_locations: dict[str, str] = {}
    experiences = []
    for (location, (experience_id, text, description, kind)), source_tasks in rows:
        if first_location := first_locations.get(experience_id):
            raise InputError(f"{path}, {location}: duplicate id {experience_id!r}, first used at {first_location}")
        first_locations[experience_id] = location
        summary = description if description.strip() else None
        experiences.append(Experience(experience_id, text, summary, kind.strip(), source_tasks))
    return experiences


def read_queries(
    path: str | Path,
    known_ids: Iterable[str],
    *,
    query_column: str = "query",
    id_column: str = "experience_id",
    trajectory_column: str = "trajectory",
) -> list[Query]:
    """Read a table of labeled queries.

    Args:
        path: The table file.
        known_ids: The ids of all experiences.
        query_column: The column of query texts.
        id_column: The column of correct experience ids.
        trajectory_column: The optional column of trajectories.

    Returns:
        The queries in file order.

    Raises:
        InputError: If the file is malformed, a required value is blank, or an id is not in `known_ids`.
    """
    rows = read_table(path, [query_column, id_column], [trajectory_column])
    known_id_set = set(known_ids)
    equivalent_ids: defaultdict[str, list[str]] = defaultdict(list)
    for known_id in known_id_set:
        equivalent_ids[normalize_cell(known_id)].append(known_id)
    queries = []
    for location, (query, experience_id, trajectory) in rows:
        if experience_id not in known_id_set:
            if len(matches := equivalent_ids[normalize_cell(experience_id)]) != 1:
                raise InputError(f"{path}, {location}: unknown experience id {experience_id!r}")
            experience_id = matches[0]
        queries.append(Query(query, experience_id, trajectory if trajectory.strip() else None))
    return queries


def read_runs(path: str | Path) -> list[Run]:
    """Read a table of recorded episodes.

    Args:
        path: A table with the columns `prompt` and `trajectory`, and optionally `identity` (by default the prompt)
            and `success`.

    Returns:
        The runs in file order.

    Raises:
        InputError: If the file is malformed, a required value is blank, or `success` is not true, false, 1, 0 or
            empty.
    """
    rows = read_table(path, ["prompt", "trajectory"], ["identity", "success"])
    runs = []
    for location, (prompt, trajectory, identity, success_cell) in rows:
        success = parse_success(success_cell, f"{path}, {location}: 'success'")
        runs.append(Run(prompt, identity if identity.strip() else prompt, trajectory, success))
    return runs


def parse_success(cell: str, field_name: str) -> bool | None:
    if (value := cell.strip().lower()) not in _SUCCESS_VALUES:
        raise InputError(f"{field_name} must be true, false, 1, 0 or empty, not {cell!r}")
    return _SUCCESS_VALUES[value]


def read_query_texts(path: str | Path, query_column: str = "query") -> list[str]:
    """Read the queries from a table, or from a .txt file with one query per line."""
    path = Path(path)
    if get_format_suffix(path) == ".txt":
        lines = read_lines(path)
        if find_missing_columns([query_column], lines[0].split("\t")):  # Excel's text formats have a header.
            return lines
    return [query for _, (query,) in read_table(path, [query_column])]


def hold_out(queries: Sequence[Query], share: float, seed: int) -> tuple[list[Query], list[Query]]:
    """Split queries into training and dev sets.

    Every experience keeps at least one training query, and queries that differ only in case or whitespace stay in
    the same set.

    Args:
        queries: The labeled queries.
        share: The maximum fraction of `queries` in the dev set.
        seed: The seed of the split.

    Returns:
        (train, dev), each in input order.

    Raises:
        InputError: If `share` is not in [0, 1).
    """
    if not 0 <= share < 1:
        raise InputError(f"share must be at least 0 and below 1, not {share}")
    experience_ids_by_text: defaultdict[str, list[str]] = defaultdict(list)
    for query in queries:
        experience_ids_by_text[query.normalized_text].append(query.experience_id)
    train_counts = Counter(query.experience_id for query in queries)
    remaining_count = round(share * len(queries))
    dev_texts = set()
    for text in shuffle_by_hash(experience_ids_by_text, seed):
        query_counts = Counter(experience_ids_by_text[text])
        keeps_train_query = all(train_counts[experience_id] > count for experience_id, count in query_counts.items())
        if keeps_train_query and query_counts.total() <= remaining_count:
            dev_texts.add(text)
            train_counts.subtract(query_counts)
            remaining_count -= query_counts.total()
    train = [query for query in queries if query.normalized_text not in dev_texts]
    return train, [query for query in queries if query.normalized_text in dev_texts]


def remove_split_overlap[T](
    train: list[T], dev: list[T], test: list[T], identity: Callable[[T], str]
) -> tuple[list[T], list[T], int]:
    """Remove rows that also occur in a later split. Return (train, dev, number of removed rows)."""

    def remove_held_out(rows: list[T], held_out: list[T]) -> list[T]:
        identities = {unicodedata.normalize("NFC", identity(row)) for row in held_out}
        return [row for row in rows if unicodedata.normalize("NFC", identity(row)) not in identities]

    new_train, new_dev = remove_held_out(train, dev + test), remove_held_out(dev, test)
    return new_train, new_dev, len(train + dev) - len(new_train + new_dev)
