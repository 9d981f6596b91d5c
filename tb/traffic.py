"""A count of what crosses a memory port. Whether it is legal is for ``axi_rules`` to say."""

from __future__ import annotations

from collections import deque
from typing import Any

from .handshakes import fires


class Traffic:
    """Counts on the channels that ``bus`` has. Call it once a cycle."""

    def __init__(self, bus: Any) -> None:
        self._pins = pins = vars(bus)
        self._beat_bytes = (bus.rdata if "rdata" in pins else bus.wdata).bits // 8
        self.bursts: dict[str, list[range]] = {"ar": [], "aw": []}
        """The addresses of each burst that has been taken."""
        self.open = {"ar": 0, "aw": 0}
        self.beat_bytes = {"read": 0, "write": 0}
        self.whole_writes = 0
        """Bursts whose last beat has been taken."""
        self.answered_bytes = 0
        """Strobed bytes in the bursts that have had their write response."""
        self._strobed = deque([0])
        handlers = {
            "ar": lambda: self._address("ar"),
            "aw": lambda: self._address("aw"),
            "r": self._read,
            "w": self._write,
            "b": self._answer,
        }
        self._handlers = {c: handler for c, handler in handlers.items() if f"{c}valid" in pins}
        self._bus = bus

    def __call__(self) -> None:
        for channel, handler in self._handlers.items():
            if fires(self._bus, channel):
                handler()

    def offered_bursts(self, channel: str) -> int:
        """Those that have been taken, and any that waits to be."""
        waits = self._pins[f"{channel}valid"].raw() and not fires(self._bus, channel)
        return len(self.bursts[channel]) + waits

    def _address(self, channel: str) -> None:
        address, length = (self._pins[channel + name].raw() for name in ("addr", "len"))
        self.bursts[channel].append(range(address, address + (length + 1) * self._beat_bytes))
        self.open[channel] += 1

    def _read(self) -> None:
        self.beat_bytes["read"] += self._beat_bytes
        self.open["ar"] -= self._bus.rlast.raw()

    def _write(self) -> None:
        self.beat_bytes["write"] += self._beat_bytes
        self._strobed[-1] += self._bus.wstrb.raw().bit_count()
        if self._bus.wlast.raw():
            self.whole_writes += 1
            self._strobed.append(0)

    def _answer(self) -> None:
        self.open["aw"] -= 1
        self.answered_bytes += self._strobed.popleft()
