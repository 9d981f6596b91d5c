"""Run the proofs: ``python -m tb.formal [NAME...]``."""

from __future__ import annotations

import argparse
import sys
import time

from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.errors import GemmateError

from .. import ROOT
from .paths import combinational_outputs
from .proofs import PROOFS, TINY
from .runner import Verdict, run

_FOLDER = ROOT / "build" / "formal"
_PATHS = "paths"


def _row(name: str, method: str, result: str, covers: str, seconds: str) -> None:
    print(f"{name:<16}{method:<11}{result:<10}{covers:>6}{seconds:>9}", flush=True)


def _prove(name: str) -> str | None:
    """Print a proof's row. Gives what went wrong, if anything."""
    result = run(PROOFS[name], _FOLDER / name)
    covers = f"{result.covers_reached}/{result.covers}"
    _row(name, PROOFS[name].method.value, result.verdict.value, covers, f"{result.seconds:.1f}")
    return None if result.verdict is Verdict.PROVED else str(result)


def _trace_paths() -> str | None:
    start = time.monotonic()
    outputs = combinational_outputs(verilog_file(TINY), TINY.module_prefix, _FOLDER / _PATHS)
    verdict = Verdict.FAILED if outputs else Verdict.PROVED
    _row(_PATHS, "structure", verdict.value, "-", f"{time.monotonic() - start:.1f}")
    return f"an input reaches {', '.join(outputs)} within a cycle" if outputs else None


def main() -> int:
    known = [*PROOFS, _PATHS]
    parser = argparse.ArgumentParser(prog="python -m tb.formal", description="Run the proofs.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all of: {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no proof is named {', '.join(unknown)}; the proofs are {', '.join(known)}")
    _row("proof", "method", "result", "covers", "seconds")
    try:
        troubles = {name: _trace_paths() if name == _PATHS else _prove(name) for name in names}
    except GemmateError as error:
        parser.exit(1, f"error: {error}\n")
    for name, trouble in troubles.items():
        if trouble:
            print(f"\n{name}: {trouble}")
    return int(any(troubles.values()))


if __name__ == "__main__":
    sys.exit(main())
