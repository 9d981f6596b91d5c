"""``python -m tb.coverage``, which ``make coverage`` runs: the stress tests, with counters."""

from __future__ import annotations

import shutil
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from uuid import uuid4

import click

from gemmate.cli.display import print_table
from gemmate.devices.backend import Fault
from gemmate.tools.programs import VERILATOR, Installation, require
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from ..options import command, config_option, out_option
from ..stress.bench import Hardware
from ..stress.build import rig_library
from ..stress.cases import for_random_cases
from ..stress.jobs import Job
from ..stress.rig import Rig
from ..stress.suite import directed_tests
from ..watched import watched_sources
from .bins import hit_by, hit_by_fault, job_bins
from .events import event_bins, label_of, with_covers
from .points import lines_hit, read_points, reasons_for

LEAST_LINE_SHARE = 0.95
_BATCHES, _CASES_EACH = 4, 8


@dataclass(frozen=True, kw_only=True)
class _Counting(Hardware):
    """Leaves Verilator's counts in ``folder``, and keeps the bins of the jobs."""

    folder: Path
    bins: set[str] = field(default_factory=set)

    def close(self, rig: Rig) -> None:
        rig.close(self.folder / f"{uuid4().hex}.dat")

    def witness(self, job: Job, fault: Fault | None) -> None:
        self.bins.update(hit_by_fault(fault) if fault else hit_by(job))


def _random_programs(hardware: Hardware, *, seed: int) -> None:
    for_random_cases(
        hardware.config, lambda case: case.run(hardware), seed=seed, count=_CASES_EACH, shrink=False
    )


def _run(hardware: _Counting, test: Callable[[Hardware], None]) -> set[str]:
    test(hardware)
    return hardware.bins


def _measure(config: Config, out: Path) -> tuple[set[str], Path]:
    """Gives the jobs' bins and the export. Verilator's counts go to ``coverage.dat``."""
    shutil.rmtree(runs := out / "runs", ignore_errors=True)
    runs.mkdir(parents=True)
    wrapper, export = (Path(shutil.copy(source, out)) for source in watched_sources(config))
    wrapper.write_text(with_covers(wrapper.read_text(encoding="utf-8"), config), encoding="utf-8")
    options = ["--coverage-line", "--coverage-user"]
    library = rig_library(config, sources=[wrapper, export], options=options)
    tests = directed_tests(config) + [partial(_random_programs, seed=n) for n in range(_BATCHES)]
    with ProcessPoolExecutor() as pool:
        bins = set().union(*pool.map(partial(_run, _Counting(config, library, folder=runs)), tests))
    verilator = require(VERILATOR)
    tool = Installation(verilator.executable.with_name("verilator_coverage"), verilator.version)
    files = [path.relative_to(out) for path in runs.iterdir()]
    tool.run(["--write", "coverage.dat", *files], folder=out)
    tool.run(
        ["--annotate", "annotated", "--annotate-min", "1", "--annotate-all", "coverage.dat"],
        folder=out,
    )
    shutil.rmtree(runs)
    return bins, export


def _report_bins(bins: dict[str, bool]) -> bool:
    groups = Counter(name.partition(":")[0] for name in bins)
    hit = Counter(name.partition(":")[0] for name in bins if bins[name])
    rows = [(group, str(hit[group]), str(groups[group])) for group in sorted(groups)]
    print_table(
        ("Group", "Hit", "Bins"),
        [*rows, ("all", str(hit.total()), str(len(bins)))],
        numeric=("Hit", "Bins"),
    )
    for name in sorted(name for name in bins if not bins[name]):
        click.echo(f"Not hit: {name}")
    return all(bins.values())


def _report_lines(lines: dict[int, bool], export: Path) -> bool:
    verilog, share = export.read_text(encoding="utf-8"), sum(lines.values()) / len(lines)
    click.echo(f"\nLines of {export.name}: {sum(lines.values()):,} of {len(lines):,}, {share:.1%}")
    reasons = reasons_for(verilog, (number for number in sorted(lines) if not lines[number]))
    for reason, count in Counter(filter(None, reasons.values())).most_common():
        click.echo(f"{count:>6}  {reason}")
    for number in (number for number, reason in reasons.items() if not reason):
        line = verilog.splitlines()[number - 1].strip()
        click.echo(f"Not hit, and not explained: {export.name}:{number}: {line}")
    return share >= LEAST_LINE_SHARE and all(reasons.values())


@command
@config_option
@out_option("coverage", "The folder for the counts and the annotated Verilog.")
def main(source: str, out: Path) -> None:
    """Fail unless every bin is hit, and every line is hit or explained."""
    try:
        config = Config.load(source)
        hit, export = _measure(config, out.absolute())
    except (GemmateError, OSError) as error:
        raise click.ClickException(str(error)) from None
    points = list(read_points(out / "coverage.dat"))
    labels = {point.label for point in points if point.kind == "user" and point.hits}
    bins = {name: name in hit for name in job_bins(config)}
    bins |= {name: label_of(name) in labels for name in event_bins(config)}
    sys.exit(not all([_report_bins(bins), _report_lines(lines_hit(points, export.name), export)]))


if __name__ == "__main__":
    main()
