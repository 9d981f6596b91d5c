"""The entry point, which turns every expected failure into a short message."""

from __future__ import annotations

import io
import signal
import sys
from typing import NoReturn

import click

from gemmate_hw.spec.errors import LIST_BREAK, GemmateError

from .text import printable

_SIGNAL_STATUS = 128


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            # Unwind, so that tools are stopped and partial files removed.
            signal.signal(number, lambda number, _: sys.exit(_SIGNAL_STATUS + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        from .group import gemmate  # Slow enough for Ctrl-C to land in it.

        gemmate.main(prog_name="gemmate", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", _SIGNAL_STATUS + signal.SIGINT)
    except GemmateError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("out of memory")


def _fail(message: str, status: int = 1) -> NoReturn:
    lines = map(printable, message.split(LIST_BREAK))
    click.echo(f"gemmate: {LIST_BREAK.join(lines)}", err=True)
    sys.exit(status)
