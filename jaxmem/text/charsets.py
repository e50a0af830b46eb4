"""Decoding of users' text files."""

from io import BytesIO
from pathlib import Path

from jaxmem.errors import InputError

# The encodings that editors, PowerShell and Excel write. ISO-2022, UTF-7 and UTF-16 without a byte-order mark are
# excluded, so that no candidate takes precedence over valid UTF-8.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16"),
    *(f"cp{code_page}" for code_page in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5"),
)


def decode_text(data: bytes, path: Path) -> str:
    """Decode `data` from one of ENCODINGS, without its byte-order mark. `path` is for error messages."""
    import chardet  # Imported lazily to keep the CLI's start-up fast.

    # ASCII lines are identical in every code page, and would outweigh a few lines in another script.
    sample = b"".join(line for index, line in enumerate(BytesIO(data)) if index < 3 or not line.isascii())
    result = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=ENCODINGS)
    # The encoding is None for text with many control characters, such as terminal output.
    encoding = result["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        _reject_mixed_encodings(sample, path)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start:,} is not valid {error.encoding}; the file is truncated or not text"
        ) from error


def _reject_mixed_encodings(data: bytes, path: Path) -> None:
    """Raise InputError if `data` is mostly valid UTF-8, which decoding with a code page would corrupt."""
    text = data.decode(errors="ignore")
    non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
    invalid_byte_count = len(data) - len(text.encode())
    if non_ascii_count >= invalid_byte_count > 0:
        raise InputError(f"{path}: the file mixes UTF-8 with another encoding; save all of it as UTF-8")
