"""Executes the Python code blocks of a Markdown page."""

import re
from contextlib import chdir
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def run_snippet(page, index=0, *, directory=".", replacements=(), namespace=()):
    """Execute the page's Python block number `index` in `directory`, and return its globals.

    `replacements` holds (old, new) pairs for the code, and `namespace` its initial globals.
    """
    code = re.findall(r"(?s)```python\n(.*?)```", page.read_text())[index]
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    namespace = dict(namespace)
    with chdir(directory):
        exec(code, namespace)
    return namespace
