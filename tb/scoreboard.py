"""cocotb-bus's scoreboard, with messages that say where two values differ."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from cocotb_bus import scoreboard
from cocotb_bus.monitors import Monitor

_SHOWN_BYTES = 8


class Tap(Monitor):
    """A monitor that is handed its transactions by code that already watches the pins."""

    def __init__(self, name: str) -> None:
        self.name = name
        super().__init__()

    async def _monitor_recv(self) -> None:
        """It has no loop of its own."""

    def __call__(self, transaction: Any) -> None:
        self._recv(transaction)


class Scoreboard(scoreboard.Scoreboard):
    def expect(self, name: str, items: list[Any]) -> Tap:
        """A tap that must be handed exactly ``items``, in order. It takes each off the list."""
        tap = Tap(name)
        self.add_interface(tap, items)
        return tap

    def check(self, name: str, got: Any, expected: Any) -> None:
        """Compare at once."""
        self.compare(got, expected, self.log.getChild(name))

    def check_nothing_due(self) -> None:
        """Like ``result``, which would also end the test."""
        for tap, items in self.expected.items():
            assert not items, f"{tap.name}: {len(items)} transactions never came"

    def compare(self, got: Any, exp: Any, log: logging.Logger, strict_type: bool = True) -> None:
        if got != exp:
            name = log.name.removeprefix(f"{self.log.name}.")
            raise AssertionError(f"{name}: {_difference(got, exp)}")


def _difference(got: Any, expected: Any) -> str:
    if not isinstance(got, bytes) or len(got) != len(expected):
        return f"got {got}, expected {expected}"
    wrong = np.flatnonzero(np.frombuffer(got, np.uint8) != np.frombuffer(expected, np.uint8))
    shown = slice(wrong[0], wrong[0] + _SHOWN_BYTES)
    return (
        f"{len(wrong)} bytes differ, from offset {wrong[0]:#x}: "
        f"got {got[shown].hex(' ')}, expected {expected[shown].hex(' ')}"
    )
