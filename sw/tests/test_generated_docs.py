from pathlib import Path

import pytest

from gemmate.flows.docs import refresh

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["config.md", "isa.md", "registers.md"])
def test_the_tables_are_current(name):
    page = (DOCS / name).read_text(encoding="utf-8")
    assert refresh(page) == page, "run `make docs`"
    stale = page.replace("| --- |", "| ---- |", 1)
    assert stale != page
    assert refresh(stale) == page
