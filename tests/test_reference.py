"""The generated reference pages match the code."""

import pytest

from docs.generate_reference import PAGE_RENDERERS, REFERENCE_DIRECTORY, render_page


@pytest.mark.parametrize("filename", PAGE_RENDERERS)
def test_reference_page_is_current(filename):
    assert (REFERENCE_DIRECTORY / filename).read_text(encoding="utf-8") == render_page(filename), "run `make docs`"
