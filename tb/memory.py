"""The DRAM, and cocotbext-axi's slaves that serve it to each memory port."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cocotbext.axi import (
    AddressSpace,
    AxiReadBus,
    AxiResp,
    AxiSlaveRead,
    AxiSlaveWrite,
    AxiWriteBus,
    MemoryRegion,
)

from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES, CLOCK_PIN, Geometry
from gemmate_hw.spec.memory import PORT_BURSTS

from .traffic import Traffic

PAGE_BYTES = AXI_PAGE_BYTES


class Dram(AddressSpace):
    """One window of memory, shared by all ports. Every other address answers ``error``.

    So does a beat that touches the address ``flaw``.
    """

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(1 << geometry.config.address_bits)
        self.geometry = geometry
        self.error = AxiResp.DECERR
        self.flaw: int | None = None
        self.start, self.bytes = 0, np.zeros(0, np.uint8)

    def map(self, size_bytes: int, rng: np.random.Generator, *, start: int | None = None) -> None:
        """Replace the window with pages of random bytes, which guard whatever is put there."""
        pages = -(-size_bytes // PAGE_BYTES)
        if start is None:
            start = PAGE_BYTES * int(rng.integers(1, self.size // PAGE_BYTES - pages - 16))
        contents = bytearray(rng.bytes(pages * PAGE_BYTES))
        self.start, self.bytes = start, np.frombuffer(contents, np.uint8)
        self.regions.clear()
        self.register_region(MemoryRegion(len(contents), contents), start)

    def find_regions(self, address: int, length: int = 1) -> list[Any]:
        flawed = self.flaw is not None and address <= self.flaw < address + length
        return [] if flawed else super().find_regions(address, length)

    @property
    def end(self) -> int:
        return self.start + len(self.bytes)

    def span(self, address: int, size_bytes: int) -> Array:
        """A view of some of the window."""
        assert self.start <= address <= self.end - size_bytes
        return self.bytes[address - self.start :][:size_bytes]

    def put(self, address: int, data: bytes) -> None:
        self.span(address, len(data))[:] = np.frombuffer(data, np.uint8)


class MemoryPort:
    """Serves the channels that ``bus`` has, and counts their traffic. Call it once a cycle.

    Each channel stalls as its iterator in ``stalls`` says, and for as long as its name is in
    ``blocked``. A ``wary`` port raises a READY only after its VALID, and AWREADY only after WVALID
    too, as AXI lets a slave do.
    """

    def __init__(
        self, dut: Any, bus: Any, dram: Dram, stalls: Callable[[], Iterator[bool]]
    ) -> None:
        self.bus, self.traffic = bus, Traffic(bus)
        self.blocked: set[str] = set()
        self.wary = False
        self._channels = channels = {}
        for names, bus_class, slave_class in (
            (("ar", "r"), AxiReadBus, AxiSlaveRead),
            (("aw", "w", "b"), AxiWriteBus, AxiSlaveWrite),
        ):
            if valid := getattr(bus, f"{names[0]}valid", None):
                prefix = valid.name.rpartition("_")[0]
                half = bus_class.from_prefix(dut, prefix, case_insensitive=False)
                slave = slave_class(half, dut[CLOCK_PIN], target=dram)
                channels |= {name: getattr(slave, f"{name}_channel") for name in names}
                _choose_error(channels[names[-1]], f"{names[-1]}resp", dram)
        for name in channels.keys() & {"ar", "aw", "b"}:
            # Deep enough that only the master limits the bursts in flight.
            channels[name].queue_occupancy_limit = 2 * PORT_BURSTS
        self.stalls = {name: stalls() for name in channels}

    def __call__(self) -> None:
        self.traffic()
        for name, channel in self._channels.items():
            held = name in self.blocked or (self.wary and not self._invited(name))
            channel.pause = next(self.stalls[name]) or held

    @property
    def idle(self) -> bool:
        """Nothing is offered, and every burst has ended."""
        return bool(self.bus.idle.raw())

    def _invited(self, channel: str) -> bool:
        if channel in ("r", "b"):
            return True
        offered = getattr(self.bus, f"{channel}valid").raw()
        if channel != "aw":
            return bool(offered)
        data_came_first = self.traffic.whole_writes > len(self.traffic.bursts["aw"])
        return bool(offered and (self.bus.wvalid.raw() or data_came_first))


def _choose_error(channel: Any, field: str, dram: Dram) -> None:
    """By themselves, the slaves know no error but SLVERR."""
    send = channel.send

    async def send_chosen(response: Any) -> None:
        if getattr(response, field) != AxiResp.OKAY:
            setattr(response, field, dram.error)
        await send(response)

    channel.send = send_chosen
