"""Tables on stdout and progress on stderr. The examples use these too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column, Table
from rich.text import Text

from gemmate_hw.spec.errors import printable

BUILDING = "Starting the simulator; the first time, this builds it"
_UNWRAPPED_COLUMNS = 10_000


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: Collection[str] = ()
) -> None:
    """No cell is read as markup or cut short. In a pipe, each row is one line."""
    headers = [
        Column(name, justify="right", no_wrap=True)
        if name in numeric
        else Column(name, overflow="fold")
        for name in columns
    ]
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if Console().is_terminal else _UNWRAPPED_COLUMNS).print(table)


@contextmanager
def spinner(description: str) -> Iterator[None]:
    """Shows, on a terminal, that work of unknown length goes on."""
    with _progress() as progress:
        progress.add_task(description, total=None)
        yield


@contextmanager
def progress_bar(description: str, *, before: str = "") -> Iterator[Callable[[int, int], None]]:
    """Shows a bar on a terminal. Call what it gives with the steps done and their total.

    ``before`` describes the wait for the first call.
    """
    with _progress(BarColumn(), TaskProgressColumn()) as progress:
        task = progress.add_task(before or description, total=None)
        yield lambda done, total: progress.update(
            task, description=description, completed=done, total=total
        )


def _progress(*columns: ProgressColumn) -> Progress:
    console = Console(stderr=True)
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
