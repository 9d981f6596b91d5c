"""The control port, driven by cocotb-bus's AXI4-Lite master."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cocotb.triggers import SimTimeoutError, with_timeout
from cocotb_bus.drivers.amba import AXI4LiteMaster

from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.geometry import CLOCK_PIN
from gemmate_hw.spec.registers import BANK_BYTES, REGISTERS

CYCLE_NS = 10
_ANSWER_CYCLES = 2000


class RegisterPort:
    """Accesses by a register's name or offset. Call it once a cycle.

    An error response raises ``AXIProtocolError``. Stalls hold back each response, and let the
    address and the data of a write come in either order. A ``wary`` port raises BREADY and RREADY
    only after their VALIDs, as AXI lets a master do.
    """

    def __init__(self, dut: Any, bus: Any, stalls: Callable[[], Iterator[bool]]) -> None:
        prefix = bus.awvalid.name.rpartition("_")[0]
        self._master = AXI4LiteMaster(dut, prefix, dut[CLOCK_PIN])
        self._answers = [(bus.bvalid, bus.bready, stalls()), (bus.rvalid, bus.rready, stalls())]
        self._delays = stalls()
        self._open = 0
        self.wary = False

    def __call__(self) -> None:
        if self._open or self.wary:
            for valid, ready, stalls in self._answers:
                invited = not self.wary or (valid.raw() and not ready.raw())
                ready.set(invited and not next(stalls))

    async def read(self, register: str | int) -> int:
        return int(await self._access(self._master.read(_offset(register))))

    async def write(self, register: str | int, value: int, *, strobes: int | None = None) -> None:
        address_delay, data_delay = (sum(next(self._delays) for _ in range(3)) for _ in range(2))
        await self._access(
            self._master.write(_offset(register), value, strobes, address_delay, data_delay)
        )

    async def queue(self, descriptor: int, bank: int = 0) -> None:
        high, low = divmod(descriptor, 1 << WORD_BITS)
        await self.write(offset_of("job_high", bank), high)
        await self.write(offset_of("job", bank), low)

    async def fields(self, name: str, bank: int = 0) -> dict[str, Any]:
        return REGISTERS[name].format.unpack(await self.read(offset_of(name, bank)))

    async def flag(self, name: str, *flags: str, bank: int = 0) -> None:
        """Write a register with these of its flags set, and the others clear."""
        layout = REGISTERS[name].format
        value = layout.pack({f.name: f.name in flags for f in layout.fields})
        await self.write(offset_of(name, bank), value)

    async def _access(self, access: Any) -> Any:
        self._open += 1
        try:
            return await with_timeout(access, _ANSWER_CYCLES * CYCLE_NS, "ns")
        except SimTimeoutError:
            raise AssertionError(f"no register answered in {_ANSWER_CYCLES:,} cycles") from None
        finally:
            self._open -= 1


def offset_of(name: str, bank: int = 0) -> int:
    return bank * BANK_BYTES + REGISTERS[name].offset


def _offset(register: str | int) -> int:
    return offset_of(register) if isinstance(register, str) else register
