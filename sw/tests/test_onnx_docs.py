"""docs/models.md says what the front end does."""

import re
from pathlib import Path

from gemmate.frontends.onnx.registry import OPERATORS

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


def test_the_operator_table_is_the_registry():
    def describe(name, values):
        return f"`{name}` ({', '.join(map(str, values))})" if values else f"`{name}`"

    expected = [
        (op_type, ", ".join(describe(name, a.supported) for name, a in entry.attributes.items()))
        for op_type, entry in sorted(OPERATORS.items())
    ]
    assert re.findall(r"^\| `(\w+)` \| (.*?) ?\|", PAGE, re.MULTILINE) == expected
