"""The two ends of a valid/ready handshake. Each is called once a cycle, after the clock edge."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

from .pins import Pin

_PHASE_CYCLES = 48
_STALL_CHANCES = (0, 0, 0, 0.2, 0.2, 0.5, 0.5, 0.8, 1)


def random_stalls(random: Random) -> Iterator[bool]:
    """Whether to stall, for each cycle: phases that run from a free flow to a full stop."""
    while True:
        chance = random.choice(_STALL_CHANCES)
        for _ in range(random.randint(1, _PHASE_CYCLES)):
            yield random.random() < chance


def fires(bus: Any, channel: str = "") -> bool:
    """Whether a stream, or a channel of an AXI bus, has just had a handshake."""
    return bool(getattr(bus, f"{channel}valid").raw() and getattr(bus, f"{channel}ready").raw())


class Watcher:
    """Reports the fields of each transfer on a stream, whose offers must stay put until taken."""

    def __init__(
        self, valid: Pin, ready: Pin, fields: Sequence[Pin], on_transfer: Callable[..., None]
    ) -> None:
        self._valid, self._ready, self._fields = valid, ready, fields
        self._on_transfer = on_transfer
        self.offer: list[int] | None = None

    def __call__(self) -> None:
        if not self._valid.raw():
            assert self.offer is None, f"{self._valid.name} fell before its offer was taken"
            return
        fields = [pin.raw() for pin in self._fields]
        assert self.offer in (None, fields), f"the offer under {self._valid.name} changed"
        self.offer = None if self._ready.raw() else fields
        if self.offer is None:
            self._on_transfer(*fields)


class Source:
    """Offers each of ``items`` to a stream. More may be appended."""

    def __init__(self, stream: Any, items: Any, stalls: Iterator[bool]) -> None:
        self.items, self._stream, self._stalls = deque(items), stream, stalls
        self._offering = False

    def __call__(self) -> None:
        stalled, was_offering = next(self._stalls), self._offering
        if was_offering:
            if not self._stream.ready.raw():
                return
            self.items.popleft()
        self._offering = bool(self.items) and not stalled
        if self._offering:
            self._stream.payload.set(self.items[0])
        if self._offering != was_offering:
            self._stream.valid.set(self._offering)


class Sink(Watcher):
    """Takes a stream's payloads, unless it is ``blocked``."""

    def __init__(self, stream: Any, on_item: Callable[[Any], None], stalls: Iterator[bool]) -> None:
        payload = stream.payload
        super().__init__(
            stream.valid, stream.ready, [payload], lambda raw: on_item(payload.decode(raw))
        )
        self._stalls = stalls
        self._taking: bool | None = None
        self.blocked = False

    def __call__(self) -> None:
        super().__call__()
        taking = not (next(self._stalls) or self.blocked)
        if taking != self._taking:
            self._taking = taking
            self._ready.set(taking)
