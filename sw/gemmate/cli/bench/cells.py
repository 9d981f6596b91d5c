"""What the suites' tables share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import click

from ..display import print_table

Report: TypeAlias = Mapping[str, Any]

RUN_COLUMNS = ("MACs", "Cycles", "Predicted", "Utilization")


def run_cells(run: Report) -> tuple[str, ...]:
    """The cells under ``RUN_COLUMNS``."""
    counts = (count(run[key]) for key in ("macs", "cycles", "predicted_cycles"))
    return *counts, f"{run['utilization']:.1%}"


def count(value: int | None) -> str:
    return "" if value is None else f"{value:,}"


def dram_bytes(run: Report) -> int:
    return run["read_bytes"] + run["write_bytes"]


def table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns of text and then of numbers, and a blank line."""
    print_table((*labels, *figures), rows, numeric=figures)
    click.echo()
