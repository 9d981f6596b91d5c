"""Running the tests on one mutant, quickest first, until one fails."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from configs import THREE_CORES, TINY
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from ..formal.proofs import PROOFS, holds
from ..run import BLOCK_BENCHES, CORES_BENCH, TOP_BENCHES, pattern_of, run_bench
from ..stress.bench import Hardware
from ..stress.build import rig_library
from ..stress.cases import QUICK_CASES, QUICK_SEED, for_random_cases
from ..stress.suite import directed_tests
from ..stress.timing import pinned_cycles
from ..watched import watched_sources
from .draw import BLOCKS_FILE, TOP_FILE, Draw, in_fresh_process
from .inject import counterexample

UNMUTATED = 0
_CORES = re.compile("team|arbiter|loan|_lend|follow|peer|heard")
"""Mutants that are likely to show only on several cores, and so meet those first."""


def random_programs(hardware: Hardware) -> None:
    for_random_cases(
        hardware.config,
        lambda case: case.run(hardware),
        seed=QUICK_SEED,
        count=QUICK_CASES,
        shrink=False,
    )


@dataclass(frozen=True)
class Hunt:
    """A test's name starts with its kind: ``rig``, ``cocotb`` or ``proof``."""

    draw: Draw

    def catcher(self, number: int, *, rig_only: bool) -> str | None:
        """The first test that fails on a mutant."""
        tests = self._rig_tests(number) if rig_only else self._all_tests(number)
        return next(filter(None, (test() for test in tests)), None)

    def hardware(self, number: int, config: Config = TINY) -> Hardware:
        return Hardware(config, rig_library(config, sources=self._top(config)), f"+mutant={number}")

    def prepare(self) -> None:
        """Build the rigs, and see that their tests pass with no mutant. They keep their jobs."""
        if failed := self.catcher(UNMUTATED, rig_only=True):
            raise RuntimeError(f"{failed} fails with no mutant")

    def _all_tests(self, number: int) -> Iterator[Callable[[], str | None]]:
        file = self.draw.mutants[number - 1].file
        yield from self._rig_tests(number)
        for bench in sorted(BLOCK_BENCHES, key=lambda bench: bench not in file):
            yield partial(self._bench, bench, number)
        for name, proof in PROOFS.items():
            if proof.quick and file in proof.sources:
                yield partial(self._proof, name, number)
        for bench in (CORES_BENCH, *reversed(TOP_BENCHES)):
            yield partial(self._bench, bench, number)

    def _top(self, config: Config) -> list[Path]:
        export = self.draw.folder / TOP_FILE if config == TINY else self.draw.three_cores
        return watched_sources(config, export)

    def _rig_tests(self, number: int) -> Iterator[Callable[[], str | None]]:
        def run(test: Callable[[Hardware], None], config: Config) -> str | None:
            hardware = self.hardware(number, config)
            try:
                test(hardware)
            except (AssertionError, GemmateError, pytest.fail.Exception):
                return f"rig {test.__name__}{' on three cores' * (config.cores > 1)}"
            return None

        shared = number != UNMUTATED and _CORES.search(self.draw.mutants[number - 1].name)
        for config in (TINY, THREE_CORES)[:: -1 if shared else 1]:
            # The pinned cycles come last, to be credited only with what costs nothing else.
            for test in (*directed_tests(config), random_programs, pinned_cycles):
                yield partial(run, test, config)

    def _bench(self, bench: str, number: int, pattern: str | None = None) -> str | None:
        config = THREE_CORES if bench == CORES_BENCH else TINY
        sources = [self.draw.folder / BLOCKS_FILE] if bench in BLOCK_BENCHES else self._top(config)
        with TemporaryDirectory() as folder:
            options = {"sources": sources, "plusargs": [f"+mutant={number}"], "pattern": pattern}
            outcome = run_bench(bench, config, Path(folder), stop_at_failure=True, **options)
        for verdict in outcome.having("failed"):
            if number == UNMUTATED:
                raise RuntimeError(f"cocotb {bench}.{verdict.name} fails with no mutant")
            self._bench(bench, UNMUTATED, pattern_of(bench, verdict.name))
            return f"cocotb {bench}.{verdict.name}"
        return None

    def _proof(self, name: str, number: int) -> str | None:
        if not in_fresh_process(counterexample, name, self.draw.mutants[number - 1]):
            return None
        if not holds(name):
            raise RuntimeError(f"the proof {name} fails with no mutant")
        return f"proof {name}"
