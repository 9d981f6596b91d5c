"""An accelerator's cores, each driven through its own bank of registers."""

from __future__ import annotations

from collections.abc import Sequence

from gemmate_hw.spec.config import Config

from .driver import ControlPort, Driver


class Banks:
    def __init__(self, port: ControlPort, config: Config) -> None:
        self.port = port
        self.drivers = [Driver(port, config, core=core) for core in range(config.cores)]

    def settle(self) -> None:
        """The first core goes first, since it may have borrowed the others."""
        for driver in self.drivers:
            driver.settle()

    def set_qos(self, levels: Sequence[int]) -> None:
        for driver in self.drivers:
            driver.set_qos(levels)
