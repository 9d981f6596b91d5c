"""A memory port of the top."""

from __future__ import annotations

from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.memory import Memory

from .arbiter import Arbiter, SharedReads, SharedStore
from .bursts import Cutter
from .dram import Direction
from .events import Events
from .reads import ReadPort
from .rivals import Rival
from .store import Store


class Port:
    """Makes each core's halves of it, in the order of the cores."""

    def __init__(self, events: Events, memory: Memory, *, shared: bool) -> None:
        self.arbiters = (Arbiter(events), Arbiter(events)) if shared else ()
        """For its reads, and for its writes."""
        self.readers: list[ReadPort] = []
        self._stores: list[Store] = []
        self._events, self._memory = events, memory

    @property
    def directions(self) -> list[Direction]:
        return [*self.arbiters] or [*self.readers, *self._stores]

    def reader(self) -> ReadPort:
        parts = self._events, self._memory
        reader = SharedReads(*parts, self.arbiters[0]) if self.arbiters else ReadPort(*parts)
        self.readers.append(reader)
        return reader

    def store(self, geometry: Geometry, cutter: Cutter, copies: Rival) -> Store:
        parts = self._events, geometry, cutter, self._memory, copies
        store = SharedStore(*parts, arbiter=self.arbiters[1]) if self.arbiters else Store(*parts)
        self._stores.append(store)
        return store
