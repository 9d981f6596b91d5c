"""docs/models.md says what the front end does."""

import re
from pathlib import Path

from gemmate.frontends.onnx.reader import MAX_NODES, MIN_OPSET
from gemmate.frontends.onnx.registry import OPERATORS
from gemmate.graph.ports import MAX_RANK
from gemmate.graph.rules import MAX_TENSOR_ITEMS, MAX_WINDOW

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


def test_the_operator_table_is_the_registry():
    def describe(name, values):
        return f"`{name}` ({', '.join(map(str, values))})" if values else f"`{name}`"

    expected = [
        (op_type, ", ".join(describe(name, a.supported) for name, a in entry.attributes.items()))
        for op_type, entry in sorted(OPERATORS.items())
    ]
    assert re.findall(r"^\| `(\w+)` \| (.*?) ?\|", PAGE, re.MULTILINE) == expected


def test_the_limits_are_current():
    assert f"| {MIN_OPSET} or later |" in PAGE
    assert f"| Nodes | {MAX_NODES:,} |" in PAGE
    assert f"| {MAX_TENSOR_ITEMS:,} elements, {MAX_RANK} axes |" in PAGE
    assert f"or pad | {MAX_WINDOW:,} |" in PAGE
