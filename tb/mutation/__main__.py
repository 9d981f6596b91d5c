"""``python -m tb.mutation``, which ``make mutate`` runs."""

from __future__ import annotations

import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

import click

from gemmate.cli.display import print_table
from gemmate_hw.spec.errors import GemmateError

from ..options import command, out_option
from .draw import draw
from .equivalent import EQUIVALENT
from .hunt import Hunt
from .ledger import Ledger

LEAST_CAUGHT_SHARE = 0.95


def _hunt(hunt: Hunt, ledger: Ledger, *, rig_only: bool) -> None:
    """An equivalent mutant still meets the rig, in case the claim is wrong."""
    due = {n: m for n, m in enumerate(hunt.draw.mutants, 1) if m.name not in ledger.verdicts}
    if not due:
        return
    hunt.prepare()
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        runs = {
            pool.submit(hunt.catcher, n, rig_only=rig_only or mutant.name in EQUIVALENT): mutant
            for n, mutant in due.items()
        }
        try:
            for done, run in enumerate(as_completed(runs), 1):
                ledger.add(name := runs[run].name, catcher := run.result())
                click.echo(f"{done}/{len(due)} {catcher or 'not caught'} | {name}")
        finally:
            pool.shutdown(cancel_futures=True)


def _report(hunt: Hunt, verdicts: dict[str, str | None]) -> bool:
    mutants = hunt.draw.mutants
    real = [mutant for mutant in mutants if mutant.name not in EQUIVALENT]
    catchers = Counter(verdicts[m.name].partition("/")[0] for m in real if verdicts[m.name])
    click.echo()
    rows = [(test, str(count)) for test, count in catchers.most_common()]
    print_table(("First test to fail", "Mutants"), rows, numeric=("Mutants",))
    refuted = [m for m in mutants if m.name in EQUIVALENT and verdicts[m.name]]
    for title, listed in {
        "Survived": [mutant for mutant in real if not verdicts[mutant.name]],
        "Caught, though listed as equivalent": refuted,
    }.items():
        for mutant in listed:
            click.echo(f"{title}: line {mutant.line} of {mutant.name}")
    share = catchers.total() / max(len(real), 1)
    click.echo(
        f"\n{len(mutants)} mutants of {len(hunt.draw.population)}; {len(mutants) - len(real)} are "
        f"equivalent. Caught: {catchers.total()} of the other {len(real)}, {share:.1%}"
    )
    return share >= LEAST_CAUGHT_SHARE and not refuted


@command
@click.option("--seed", type=int, default=2, help="Decides which mutants are drawn.")
@click.option("--count", type=click.IntRange(1), default=200, help="How many to draw.")
@click.option("--match", "pattern", default="", help="Draw only those whose names match this.")
@click.option("--rig-only", is_flag=True, help="Leave out cocotb and the proofs, which are slow.")
@out_option("mutate", "The folder for the verdicts. A run resumes from those that it finds.")
def main(seed: int, count: int, pattern: str, rig_only: bool, out: Path) -> None:
    """Put single faults into `tiny`, of one core and of three, and count those that are caught."""
    try:
        hunt, ledger = Hunt(draw(seed, count, pattern)), Ledger(out, rig_only=rig_only)
        _hunt(hunt, ledger, rig_only=rig_only)
    except (GemmateError, OSError, RuntimeError, re.error) as error:
        raise click.ClickException(str(error)) from None
    sys.exit(not _report(hunt, ledger.verdicts))


if __name__ == "__main__":
    main()
