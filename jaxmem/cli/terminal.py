"""Safe terminal output of untrusted text."""

import re


def escape_control_characters(text: str) -> str:
    """Replace control characters by their Python escapes, so that stored text cannot inject terminal sequences."""
    return re.sub(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
