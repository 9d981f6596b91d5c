"""``python -m tb.sim``, which ``make sim`` runs: one bench or test, with a tidy report."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import click

from gemmate.cli.display import print_table, spinner
from gemmate.flows.measures import utilization
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, printable
from streams import STREAMS

from .options import command, config_option, out_option
from .pair_design import PAIR
from .run import (
    BLOCK_BENCHES,
    CORES_BENCH,
    DEFAULT_SEED,
    PAIR_BENCHES,
    TOP_BENCHES,
    Outcome,
    pattern_of,
    run_bench,
    tests_of,
)

_BENCHES = (*TOP_BENCHES, CORES_BENCH, *BLOCK_BENCHES, *PAIR_BENCHES)
_WORKLOADS = ("matmul", "digits")
_LOG_LINES = 60


class _Seed(click.IntRange):
    name = "integer"  # Or a word would be "not a valid integer range".


@command
@config_option
@click.option("--test", "name", default=_BENCHES[0], help="A workload, a bench or a stream.")
@click.option("--seed", type=_Seed(0), default=DEFAULT_SEED, help="Seeds data and back-pressure.")
@click.option("--waves", is_flag=True, help="Write a waveform file.")
@out_option("sim", "The folder for logs and waves.")
def main(source: str, name: str, seed: int, waves: bool, out: Path) -> None:
    """Run the accelerator, or one of its blocks, under cocotb."""
    try:
        bench, pattern = select(name)
        config = Config.load(source)
        for title, shown in (PAIR if bench in PAIR_BENCHES else {source: config}).items():
            cores = f"{shown.cores} cores, each a " * (shown.cores > 1)
            click.echo(
                f"{printable(title)}: {cores}{shown.block_in}x{shown.block_out} array, "
                f"{shown.memory_ports} x {shown.bus_bits}-bit AXI; seed {seed}"
            )
        folder = out / re.sub(r"[^\w.]", "-", name)
        with spinner("Simulating; the first time, this builds the simulator"):
            outcome = run_bench(bench, config, folder, pattern=pattern, seed=seed, waves=waves)
    except (GemmateError, OSError) as error:
        raise click.ClickException(printable(str(error))) from None
    _print_results(outcome, config)
    if outcome.waves:
        click.echo(f"Waves: {outcome.waves}")
    if outcome.having("failed"):
        lines = outcome.log.read_text(encoding="utf-8", errors="replace").splitlines()
        click.echo("\n".join(["", *lines[:_LOG_LINES], f"The whole log: {outcome.log}"]), err=True)
    if outcome.having("failed") or not outcome.having("passed"):
        sys.exit(1)


def select(name: str) -> tuple[str, str | None]:
    """The bench that a name stands for, and a pattern for its tests."""
    if name in _WORKLOADS:
        name = f"workloads.{name}"
    elif (stream := name.removeprefix("streams.")) in STREAMS:
        name = f"streams.stream/name={stream}"
    bench, _, test = name.partition(".")
    if bench not in _BENCHES:
        groups = {"Workloads": _WORKLOADS, "Benches": _BENCHES, "Streams": STREAMS}
        _refuse(f"no test is named {name!r}; give one of the above, or BENCH.TEST", groups)
    if not test:
        return bench, None
    tests = tests_of(bench)
    if test.partition("/")[0] not in tests:
        groups = {"Streams": STREAMS} if bench == "streams" else {"Tests": tests}
        _refuse(f"the {bench} bench has no test named {test!r}; give one of the above", groups)
    return bench, pattern_of(bench, test)


def _refuse(message: str, choices: Mapping[str, Iterable[str]]) -> NoReturn:
    for title, names in choices.items():
        listing = textwrap.fill(f"{title}: {' '.join(names)}", 80, subsequent_indent="  ")
        click.echo(listing, err=True)
    raise GemmateError(message)


def _print_results(outcome: Outcome, config: Config) -> None:
    click.echo()
    if outcome.figures:
        for work, result in {figures.work: figures.result for figures in outcome.figures}.items():
            click.echo(f"{work}: {result}")
        click.echo()
        rows = [
            (
                figures.work,
                "random" if figures.stalls else "none",
                f"{figures.macs:,}",
                f"{figures.cycles:,}",
                f"{utilization(figures.macs, figures.cycles, config):.1%}",
            )
            for figures in outcome.figures
        ]
        numeric = ("MACs", "Cycles", "Utilization")
        print_table(("Work", "Stalls", *numeric), rows, numeric=numeric)
        click.echo(
            "\nCycles are simulated, on cocotbext-axi's memory: a beat a cycle on each port, and no"
            "\nDRAM latency. `gemmate run` counts them on the config's reference memory.\n"
        )
    for verdict in outcome.verdicts:
        if verdict.status != "passed" or not outcome.figures:
            reason = f": {printable(verdict.reason.strip())}" if verdict.reason else ""
            click.echo(f"{verdict.status:<8}{verdict.name}{reason}")
    counts = {status: len(outcome.having(status)) for status in ("passed", "failed", "skipped")}
    click.echo(", ".join(f"{count} {status}" for status, count in counts.items() if count))


if __name__ == "__main__":
    main()
