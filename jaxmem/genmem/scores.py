"""Parses the score in a judge's reply."""

import re

# The group "opening" matches if the label starts a line, a sentence or a JSON member.
_LABEL = re.compile(
    r"""(?P<opening>(?:^|(?<=[.!?,;{]))[^\w\n]{0,20}_*(?:(?:the|my)\ )?(?:(?:final|overall|total)\ )?)?
    (?<![a-z])score(?:\ \([^)\n]{1,20}\))?[*_"'\ ]*(?:[:=\uff1a]|-\ |(?<=\ )(?=[-\d./]+\W*$))""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_VALUE = re.compile(
    r"""[\s*_"'`\[$]*\+?(?P<score>(?>\d+(?:\.\d+|,\d\b)?|\.\d+))[*_\]]*+
    (?:\ *\(?(?:/|out\ of)\ *(?P<scale>(?>[1-9]\d*(?:\.0)?)))?+
    (?!\w|[.,]\d|\ *(?:%|/|(?:[-\u2013~]|to|or)\ *\d))""",
    re.IGNORECASE | re.VERBOSE,
)


def parse_score(reply: str) -> float | None:
    """Return the last "Score: N" divided by 10, or None if N is missing, ambiguous or out of range.

    A label inside a sentence, such as "maximum score: 10", counts only if the reply has no other label.
    """
    labels = list(_LABEL.finditer(reply))
    openings = [label for label in labels if label["opening"] is not None]
    if not openings and len(labels) != 1:
        return None
    value = _VALUE.match(reply, (openings or labels)[-1].end())
    if not value:
        return None
    score = float(value["score"].replace(",", ".")) / float(value["scale"] or 10)
    return score if score <= 1 else None
