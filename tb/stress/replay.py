"""``python -m tb.stress.replay CASE``: run one random case again, and write its waveform."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from gemmate.tools.cache import digest
from gemmate_hw.spec.errors import GemmateError

from .. import ROOT
from ..options import command, out_option
from .bench import Hardware
from .build import rig_library
from .cases import Case

FOLDER = ROOT / "build" / "regress"


def record(case: Case, parent: Path = FOLDER) -> tuple[Path, str | None]:
    """Write a case's instructions and waveform. Gives their folder, and the failure if any."""
    folder = parent / digest(case.to_json())[:8]
    folder.mkdir(parents=True, exist_ok=True)
    listing = "".join(f"{at}: {i}\n" for at, i in enumerate(case.job.stream.instructions))
    (folder / "instructions.txt").write_text(listing, encoding="utf-8")
    try:
        case.run(Hardware(case.config, rig_library(case.config, waves=True)), folder / "waves.fst")
    except (AssertionError, GemmateError) as failure:
        return folder, str(failure)
    return folder, None


@command
@click.argument("text", metavar="CASE")
@out_option("regress", "The folder for the waves.")
def main(text: str, out: Path) -> None:
    """Replay CASE, the JSON that a failed random test printed."""
    try:
        case = Case.from_json(text)
    except (ValueError, KeyError, TypeError, GemmateError) as error:
        raise click.BadParameter(
            f"it is not what a test printed: {error}", param_hint="CASE"
        ) from None
    try:
        folder, failure = record(case, out)
    except (GemmateError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"failed: {failure}" if failure else "passed")
    click.echo(f"Waves: {folder / 'waves.fst'}\nInstructions: {folder / 'instructions.txt'}")
    sys.exit(bool(failure))


if __name__ == "__main__":
    main()
