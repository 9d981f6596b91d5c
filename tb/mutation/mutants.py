"""What a mutant is: one expression of the hardware's source, with one thing wrong."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

_COMPARISONS: dict[type[ast.cmpop], tuple[str, ...]] = {
    ast.Eq: ("a != b",),
    ast.NotEq: ("a == b",),
    ast.Lt: ("a >= b", "a <= b"),
    ast.LtE: ("a > b", "a < b"),
    ast.Gt: ("a <= b", "a >= b"),
    ast.GtE: ("a < b", "a > b"),
}
_OPERATORS: dict[type[ast.operator], tuple[str, ...]] = {
    ast.Add: ("a + b + 1", "a"),
    ast.Sub: ("a - b - 1", "a"),
    **dict.fromkeys((ast.BitAnd, ast.BitOr, ast.BitXor), ("a", "b")),
    **dict.fromkeys((ast.LShift, ast.RShift), ("a",)),
}
_REDUCTIONS = {"any": ("a.all()",), "all": ("a.any()",)}


@dataclass(frozen=True, order=True)
class Mutant:
    """``name`` holds no line number, so it outlasts edits elsewhere in the file."""

    name: str
    file: str
    line: int
    site: int
    """Counts the file's expressions."""
    formula: str
    """In terms of the operands ``a``, ``b`` and ``c``."""


def operands_and_formulas(node: ast.AST) -> tuple[list[ast.expr], tuple[str, ...]]:
    """Comparisons flip or move by one. Sums move by one. Terms, inversions and choices drop out."""
    match node:
        case ast.Compare(left, [kind], [right]):
            return [left, right], _COMPARISONS.get(type(kind), ())
        case ast.BinOp(left, kind, right):
            return [left, right], _OPERATORS.get(type(kind), ())
        case ast.UnaryOp(ast.Invert(), operand):
            return [operand], ("a",)
        case ast.Call(ast.Attribute(value, method), [], []):
            return [value], _REDUCTIONS.get(method, ())
        case ast.Call(ast.Name("Mux"), [_, _, _] as operands):
            return operands, ("b", "c")
    return [], ()


def with_operands(formula: str, operands: list[ast.expr]) -> str:
    """The formula as source."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return operands["abc".index(node.id)]

    return ast.unparse(Substitute().visit(ast.parse(formula, mode="eval")))


def sites_of(tree: ast.AST, function: str = "") -> Iterator[tuple[str, ast.expr]]:
    """Each expression that has mutants, with its function's name. Outer ones come first."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.expr) and operands_and_formulas(node)[1]:
            yield function, node
        scope = node.name if isinstance(node, ast.ClassDef | ast.FunctionDef) else None
        yield from sites_of(node, f"{function}.{scope}".lstrip(".") if scope else function)
