"""The entry point. It imports next to nothing until it can handle Ctrl-C."""

from __future__ import annotations

import signal
import sys

_SIGNAL_STATUS = 128


def main() -> None:
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        sys.exit()  # Unwind, so that tools are stopped and partial files removed.

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        from .failures import run_command

        status, message = run_command()
    except KeyboardInterrupt:
        received.append(signal.SIGINT)
    except BaseException:
        # A library that is stopped while it loads may raise anything in place of the exit.
        if not received:
            raise
    if received:
        status, message = _SIGNAL_STATUS + received[0], "interrupted"
    if status:
        print(f"gemmate: {message}", file=sys.stderr)
        sys.exit(status)
