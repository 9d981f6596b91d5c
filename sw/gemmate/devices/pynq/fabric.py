"""The FPGA, through PYNQ: programming it, its clock, its registers and its power rails."""

from __future__ import annotations

import fcntl
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from gemmate.devices.bitstream import Bitstream
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.registers import BANK_BYTES, CONTROL_ADDRESS_BITS, REGISTERS

from .library import blaming_pynq

_CLOCK_TOLERANCE = 0.01
_LOCK_SECONDS = 0.01
"""Far longer than an MMCM takes to lock. Until then the design is in reset, and answers nothing."""
_LEAST_PAUSE_SECONDS = 0.001
"""Between two rounds of reading the counters, each of which keeps a slow processor busy."""
_NAP_SECONDS = 0.00005
_PORT_INTERFACES = {
    "aarch64": (range(0xFD36_0000, 0xFD3C_0000, 0x1_0000), 1 << 2),
    "armv7l": (range(0xF800_8000, 0xF800_C000, 0x1000), 1 << 1),
}
"""For a Zynq UltraScale+ and a Zynq-7000: each memory port's AFI, and its ``FABRIC_QOS_EN``."""
_CHANNEL_CONTROLS = (0x00, 0x14)
"""In an AFI, for reads and for writes."""
_AFI_BYTES = 0x20


class Fabric:
    """An FPGA that holds ``bitstream``, as a control port. Only one can be open on a board."""

    def __init__(self, pynq: Any, bitstream: Bitstream) -> None:
        self._pynq, self._bitstream = pynq, bitstream
        self._description = bitstream.description
        # Every process that can program the FPGA shares this file, so none has to be made.
        lock = os.open(pynq.__file__, os.O_RDONLY)
        self._unlock = weakref.finalize(self, os.close, lock)
        self._passing: list[tuple[Any, int, int]] = []
        """The AFI, the offset and the bit of each ``FABRIC_QOS_EN`` that was set here."""
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise GemmateError(
                    "the FPGA is in use by an agent or by another open device; "
                    "close that, or give the agent's URL as the device"
                ) from None
            with blaming_pynq(f"read {bitstream.path}"):
                self._overlay = pynq.Overlay(str(bitstream.path), download=False)
            address = self._control_address()
            self.program()
            with blaming_pynq("map the registers"):
                self._registers = pynq.MMIO(address, 1 << CONTROL_ADDRESS_BITS)
        except BaseException:
            self.close()
            raise
        if self._description.reference_mhz is None:
            warnings.warn(
                f"the clock of {bitstream.path.name} is not checked; times assume "
                f"clock_mhz = {self._description.config.clock_mhz:g}, as its .json says",
                stacklevel=1,
            )

    def program(self) -> None:
        """Load the bitstream, which resets the accelerator and clears its buffers."""
        wanted_mhz, clocks = self._description.reference_mhz, self._pynq.Clocks

        def is_off() -> bool:
            return bool(wanted_mhz) and not math.isclose(
                clocks.fclk0_mhz, wanted_mhz or 0, rel_tol=_CLOCK_TOLERANCE
            )

        with blaming_pynq(f"load {self._bitstream.path}"):
            self._overlay.download()
            # PYNQ applies the design's divisors to whichever PLL the board was booted with.
            if is_off():
                clocks.fclk0_mhz = wanted_mhz
                # The MMCM must start afresh on that. An overlay would apply its divisors again.
                self._pynq.Bitstream.download(self._overlay, self._overlay.parser)
        if is_off():
            raise GemmateError(
                f"the board's fabric clock runs at {clocks.fclk0_mhz:g} MHz, and cannot be set to "
                f"the {wanted_mhz:g} MHz that the bitstream was timed for"
            )
        time.sleep(_LOCK_SECONDS)

    def pass_qos(self, wanted: bool) -> None:
        """Out of reset, either processor puts 0 in place of the fabric's AxQOS."""
        with blaming_pynq("set the QoS of the processor's ports"):
            while self._passing and not wanted:
                afi, offset, bit = self._passing.pop()
                afi.write(offset, int(afi.read(offset)) & ~bit)
            if wanted:
                addresses, bit = _PORT_INTERFACES[self._pynq.ps.CPU_ARCH]
                for afi in (self._pynq.MMIO(address, _AFI_BYTES) for address in addresses):
                    for offset in _CHANNEL_CONTROLS:
                        if not (value := int(afi.read(offset))) & bit:
                            afi.write(offset, value | bit)
                            self._passing.append((afi, offset, bit))

    def close(self) -> None:
        try:
            self.pass_qos(False)
        finally:
            self._unlock()

    def read(self, offset: int) -> int:
        return int(self._registers.read(offset))

    def write(self, offset: int, value: int) -> None:
        self._registers.write(offset, int(value))  # It refuses numpy's integers.

    def pause(self, cycles: int) -> None:
        """It polls: PYNQ's wait for an interrupt has no timeout, and needs an event loop."""
        seconds = max(cycles / self._description.config.clock_mhz / 1e6, _LEAST_PAUSE_SECONDS)
        end = time.perf_counter() + seconds
        banks = range(self._description.config.cores)
        offsets = [core * BANK_BYTES + REGISTERS["irq_status"].offset for core in banks]
        while not any(map(self.read, offsets)) and time.perf_counter() < end:
            time.sleep(_NAP_SECONDS)

    def power_meter(self) -> Callable[[], dict[str, float]]:
        """What reads the watts of each of the bitstream's rails."""
        with blaming_pynq("list the power rails"):
            rails = self._pynq.get_rails()
        sensors = {name: rail.power for name, rail in rails.items() if rail.power is not None}
        wanted = self._description.power_rails
        if missing := [name for name in wanted if name not in sensors]:
            raise GemmateError(
                f"the board has no power sensor for {', '.join(missing)}; it has "
                f"{', '.join(sorted(sensors)) or 'none'}. The bitstream's .json names the rails"
            )

        def read() -> dict[str, float]:
            with blaming_pynq("read the power rails"):
                return {name: float(sensors[name].value) for name in wanted}

        return read

    def _control_address(self) -> int:
        """A cell's type is its vendor, library, name and version."""
        top, cells = self._description.config.module_prefix, self._overlay.ip_dict
        found = [cell for cell in cells.values() if cell["type"].split(":")[2:3] == [top]]
        if len(found) != 1:
            raise GemmateError(
                f"bitstream {self._bitstream.path}: its .hwh must have one cell of the IP {top!r}, "
                f"and has {len(found)}; its cells are {', '.join(cells) or 'none'}"
            )
        return int(found[0]["phys_addr"])
