"""Readers for the bytes, text, lines or JSON values of an optionally gzipped file, with size and nesting limits."""

import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

from jaxmem.errors import InputError
from jaxmem.text.charsets import decode_text

MAX_FILE_BYTES = 4 * 2**30
# Compressed data may expand to the larger of these two limits.
EXPANSION_ALLOWANCE_BYTES = 256 * 2**20
MAX_COMPRESSION_RATIO = 200
MAX_NESTING_DEPTH = 100

_NESTING_ERROR = f"lists and objects are nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
_NON_WHITESPACE = re.compile(r"\S")


def get_format_suffix(path: Path) -> str:
    """Return the suffix that determines the format: ".csv" for "Data.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def validate_size(path: Path, content_bytes: int) -> None:
    """Raise InputError if `content_bytes`, the decompressed size of `path`, exceeds the limits."""
    expansion_limit = max(EXPANSION_ALLOWANCE_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    if content_bytes > (limit := min(MAX_FILE_BYTES, expansion_limit)):
        raise InputError(f"{path}: the content exceeds the size limit of {limit >> 20:,} MiB")


def read_bytes(path: Path) -> bytes:
    content = BytesIO()
    try:
        validate_size(path, path.stat().st_size)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while chunk := file.read(2**24):
                content.write(chunk)
                validate_size(path, content.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    return content.getvalue()


def read_text(path: Path) -> str:
    text = decode_text(read_bytes(path), path)
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    return text


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines, without line terminators."""
    return [line.rstrip("\r\n") for line in split_lines(read_text(path)) if line.strip()]


def split_lines(text: str) -> Iterator[str]:
    # str.splitlines would also break at form feeds and Unicode separators, which are content.
    return (line[0] for line in _LINE.finditer(text))


def read_json_document(path: Path) -> Any:
    """Read a file that contains exactly one JSON value."""
    decoder = json.JSONDecoder(object_pairs_hook=build_unique_dict)
    values = iterate_json_values(path, read_text(path), decoder)
    _, document = next(values)
    for line_number, _ in values:
        raise InputError(f"{path}, line {line_number}: not one valid JSON value (Extra data)")
    return document


def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that rejects duplicate keys, because `dict` would drop the first value."""
    if len(result := dict(pairs)) < len(pairs):
        [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} appears {'twice' if count == 2 else f'{count} times'} in one object")
    return result


def iterate_json_values(path: Path, text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Yield the first line number and the value of each JSON value in `text`."""
    line_number, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING_DEPTH:
                _validate_depth(value)
        except json.JSONDecodeError as error:
            # In JSON Lines, an unclosed object fails on the next line, so report where the object starts.
            line_number = line_number if text.startswith('{"', start) else error.lineno
            reason = error.msg.removesuffix(" at")
            raise InputError(f"{path}, line {line_number}: not valid JSON ({reason})") from error
        except (InputError, RecursionError) as error:
            reason = str(error) if isinstance(error, InputError) else _NESTING_ERROR
            raise InputError(f"{path}, line {line_number}: {reason}") from None
        except ValueError as error:
            reason = f"an integer exceeds the limit of {sys.get_int_max_str_digits():,} digits; write it as a string"
            raise InputError(f"{path}, line {line_number}: {reason}") from error
        yield line_number, value


def _validate_depth(root: object) -> None:
    values: list[Any] = [root]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [item.values() if type(item) is dict else item for item in values if type(item) in (dict, list)]
        if not containers:
            return
        values = list(chain.from_iterable(containers))
    raise InputError(_NESTING_ERROR)
