"""The list of benches, and running one in its simulator."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch
from xml.etree import ElementTree

from cocotb_tools.runner import Runner, get_runner

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from . import ROOT, settings
from .build import blocks_verilog, simulator
from .pair_design import pair_sources
from .watched import watched_sources

DEFAULT_SEED = 1
TOP_BENCHES = ("workloads", "streams", "top", "field")
CORES_BENCH = "cores"
"""It runs the top too, and needs several cores."""
BLOCK_BENCHES = (
    *("fetch", "queue", "load", "store", "reader", "arbiter", "watchdog", "buffers"),
    *("array", "alu", "epilogue", "compute", "control"),
)
PAIR_BENCHES = ("pair", "chain")
"""They run two exports in one design, whatever the config."""

_QUIET_AND_QUICK = {
    "COCOTB_LOG_LEVEL": "WARNING",
    "GPI_LOG_LEVEL": "WARNING",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # The bus models' own.
    "COCOTB_REWRITE_ASSERTION_FILES": "tb/benches/*.py",  # By default, it rewrites every library.
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How one test ended. ``reason`` is that of a failure or a skip."""

    name: str
    status: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Outcome:
    verdicts: list[Verdict]
    figures: list[settings.Figures]
    log: Path
    waves: Path | None

    def having(self, status: str) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.status == status]


def run_bench(
    bench: str,
    config: Config,
    folder: Path,
    *,
    pattern: str | None = None,
    seed: int = DEFAULT_SEED,
    waves: bool = False,
    sources: Sequence[Path] = (),
    plusargs: Sequence[str] = (),
    stop_at_failure: bool = False,
) -> Outcome:
    """Run a bench's tests, or those whose names match ``pattern``. Files go to ``folder``.

    ``sources`` take the place of the config's Verilog. The first is named after their top module,
    which must have the verdicts of the AXI rules among its pins. ``plusargs`` go to the simulator.
    With ``stop_at_failure``, the tests after the first that fails are not run.
    """
    sources = sources or _sources_of(bench, config)
    trace = folder / "waves.vcd"
    trace.unlink(missing_ok=True)
    outcome = run_built(
        get_runner("verilator"),
        bench,
        config,
        folder,
        stop_at_failure=stop_at_failure,
        hdl_toplevel=sources[0].stem,
        build_dir=simulator(sources, waves=waves),
        seed=seed,
        test_filter=pattern,
        waves=waves,
        test_args=["--trace-file", trace.name],
        # Memories start with random contents.
        plusargs=["+verilator+rand+reset+2", f"+verilator+seed+{seed % 2**30 + 1}", *plusargs],
    )
    return replace(outcome, waves=trace) if waves else outcome


def run_built(
    runner: Runner,
    bench: str,
    config: Config,
    folder: Path,
    *,
    stop_at_failure: bool = False,
    **options: Any,
) -> Outcome:
    """Run a bench in any simulator that has been built. ``options`` go to ``runner.test``."""
    folder.mkdir(parents=True, exist_ok=True)
    log, results, figures = folder / "cocotb.log", folder / "results.xml", folder / "figures.jsonl"
    for stale in (results, figures):
        stale.unlink(missing_ok=True)

    runner.log.disabled = True
    # The runner lets the environment overrule its arguments, and under pytest it judges the run.
    ignored = ("COCOTB_", "WAVES", "GUI", "PYTEST_CURRENT_TEST")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(ignored)}
    environment |= _QUIET_AND_QUICK | settings.environment(config, figures)
    if stop_at_failure:
        environment["COCOTB_MAX_FAILURES"] = "1"
    with patch.dict(os.environ, environment, clear=True):
        try:
            runner.test(
                f"{__package__}.benches.{bench}",
                hdl_toplevel_lang="verilog",
                test_dir=folder,
                results_xml=str(results.absolute()),
                log_file=log,
                **options,
            )
        except (SystemExit, RuntimeError):
            raise GemmateError(f"the simulator stopped early; see {log}") from None
        except ValueError as error:
            raise GemmateError(f"cocotb cannot start: {error}") from None
    if not results.exists() or not (verdicts := _verdicts(results)):
        raise GemmateError(f"no test of the {bench} bench ran; see {log}")
    if stop_at_failure:  # cocotb reports each test that it did not run as failed.
        failed = (at for at, verdict in enumerate(verdicts, 1) if verdict.status == "failed")
        verdicts = verdicts[: next(failed, None)]
    return Outcome(verdicts=verdicts, figures=settings.reported(figures), log=log, waves=None)


def pattern_of(bench: str, test: str) -> str:
    """The pattern for one test: all its runs, or the one whose parameters ``test`` includes."""
    return rf"\.{bench}\.{re.escape(test)}(/|$)"


def tests_of(bench: str) -> list[str]:
    """The names of a bench's tests, from its source: they are wanted before any simulator is."""
    source = (ROOT / "tb" / "benches" / f"{bench}.py").read_text(encoding="utf-8")
    return [
        node.name
        for node in ast.parse(source).body
        if isinstance(node, ast.AsyncFunctionDef)
        and "cocotb.test" in map(ast.unparse, node.decorator_list)
    ]


def _sources_of(bench: str, config: Config) -> list[Path]:
    if bench in PAIR_BENCHES:
        return pair_sources()
    return [blocks_verilog(config)] if bench in BLOCK_BENCHES else watched_sources(config)


def _verdicts(results: Path) -> list[Verdict]:
    statuses = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    verdicts = []
    for case in ElementTree.parse(results).iter("testcase"):
        status, reason = "passed", ""
        for child in case:
            if child.tag in statuses:
                status, reason = statuses[child.tag], _reason(child)
        verdicts.append(Verdict(name=case.attrib["name"], status=status, reason=reason))
    return verdicts


def _reason(ending: ElementTree.Element) -> str:
    # A failure while the driver runs has further exceptions, from its end. The first is the cause.
    if first := re.search(r"-+ 1 -+\n(?:.*\n)*? +\| [\w.]+: (.*)", ending.text or ""):
        return first[1]
    return ending.get("message") or ending.get("type", "")
