"""Importing the hardware with mutants in it. Do that in a process that has yet to import it.

Many mutants go into one Verilog file, each behind a test of ``+mutant=N``. So they share a build.
"""

from __future__ import annotations

import ast
import copy
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from amaranth import Const, Mux, Value

import gemmate_hw

from .mutants import Mutant, operands_and_formulas, sites_of, with_operands

ROOT = Path(gemmate_hw.__file__).parent
_SPARED = ("spec", "verilog", "__init__.py")
_HOOK = "_mutation_site"
_MARKER = 0xFA17_5EED
_SELECTOR = """package Mutation;
  function automatic int chosen();
    int number;
    return $value$plusargs("mutant=%d", number) != 0 ? number : 0;
  endfunction
  int selected = chosen();
endpackage
"""


def source_files() -> list[Path]:
    """Those that describe circuits."""
    return [
        p for p in sorted(ROOT.rglob("*.py")) if not set(p.relative_to(ROOT).parts) & {*_SPARED}
    ]


def with_selector(verilog: str) -> str:
    return _SELECTOR + verilog.replace(f"32'h{_MARKER:x}", "Mutation::selected")


class Injector(MetaPathFinder):
    """``live`` gathers the mutants of every expression that has given a circuit.

    Those in ``numbers`` go in as circuits are made. One whose number is ``None`` is always on.
    """

    def __init__(self) -> None:
        self.live: set[Mutant] = set()
        self.numbers: Mapping[Mutant, int | None] = {}
        self._files = {str(path) for path in source_files()}
        self._mutants: dict[tuple[str, int], list[Mutant]] = {}
        loaded = [m for m in sys.modules.values() if getattr(m, "__file__", None) in self._files]
        if loaded:
            raise RuntimeError(f"{loaded[0].__name__} is imported already")
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name, path)
        if not spec or spec.origin not in self._files:
            return None
        rewrite, hook = self._rewrite, self._site

        class Loader(SourceFileLoader):
            def exec_module(self, module: Any) -> None:
                setattr(module, _HOOK, hook)
                exec(compile(rewrite(Path(self.path)), self.path, "exec"), vars(module))

        spec.loader = Loader(name, spec.origin)
        return spec

    def _rewrite(self, path: Path) -> ast.AST:
        """Make each site ``hook(file, site, lambda a, b: a + b, left, right)``."""
        file = path.relative_to(ROOT).as_posix()
        tree = _SpellOut().visit(ast.parse(path.read_text(encoding="utf-8")))
        sites, uses = list(sites_of(ast.fix_missing_locations(tree))), Counter[str]()
        for site, (function, node) in enumerate(sites):
            operands, formulas = operands_and_formulas(node)
            self._mutants[file, site] = []
            for formula in formulas:
                name = (
                    f"{file} {function}: {ast.unparse(node)} -> {with_operands(formula, operands)}"
                )
                uses[name] += 1
                name += f" ({uses[name]})" * (uses[name] > 1)
                self._mutants[file, site].append(Mutant(name, file, node.lineno, site, formula))
        numbered = {node: site for site, (_, node) in enumerate(sites)}

        class Hook(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                self.generic_visit(node)
                if node not in numbered:
                    return node
                operands = operands_and_formulas(node)[0]
                names = {
                    id(operand): ast.Name(name, ast.Load())
                    for operand, name in zip(operands, "abc", strict=False)
                }
                formula = ast.unparse(copy.deepcopy(node, dict(names)))
                plain = f"lambda {', '.join(name.id for name in names.values())}: {formula}"
                call = ast.parse(f"{_HOOK}({file!r}, {numbered[node]}, {plain})", mode="eval").body
                for part in ast.walk(call):
                    ast.copy_location(part, node)
                call.args += operands
                return call

        return ast.fix_missing_locations(Hook().visit(tree))

    def _site(self, file: str, site: int, plain: Any, *operands: Any) -> Any:
        result = plain(*operands)
        if not isinstance(result, Value) or not len(result):
            return result
        self.live.update(self._mutants[file, site])
        shape = result.shape()
        for mutant in (m for m in self._mutants[file, site] if m in self.numbers):
            wrong = Value.cast(eval(mutant.formula, dict(zip("abc", operands, strict=False))))
            number = self.numbers[mutant]
            either = Mux(1 if number is None else Const(_MARKER, 32) == number, wrong, result)
            result = either[: shape.width].as_signed() if shape.signed else either[: shape.width]
        return result


class _SpellOut(ast.NodeTransformer):
    """``a |= b`` as ``a = a | b``, so that it has mutants too."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name) or not isinstance(node.op, ast.BitOr | ast.BitAnd):
            return node
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], ast.copy_location(value, node)), node)


def counterexample(proof: str, mutant: Mutant) -> bool:
    """Whether a run from reset breaks a proof's check. An upset lemma is not enough."""
    Injector().numbers = {mutant: None}
    from ..formal.proofs import PROOFS
    from ..formal.runner import Verdict, run

    with TemporaryDirectory() as folder, suppress(KeyError):  # A lemma's signal has gone.
        return run(PROOFS[proof], Path(folder, proof)).verdict is Verdict.FAILED
    return False
