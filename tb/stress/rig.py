"""The C++ rig, as the driver's control port. Every call fails if a bus has broken a rule."""

from __future__ import annotations

import ctypes
import os
from ctypes import c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gemmate_hw.axi.signatures import Response
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.bitfields import WORD_BITS, WORD_BYTES
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import CONTROL_PORT, memory_port_name

from ..axi_rules import describe
from .weather import CHANNELS, Weather

LEAST_CYCLES = 500_000
_WHOLE_WORD = (1 << WORD_BYTES) - 1


class _Report(ctypes.Structure):
    _names = "now broken broken_bus broken_cycle idle idle_at_interrupt interrupt"
    _fields_ = tuple((name, c_uint64) for name in _names.split())


class Traffic(NamedTuple):
    bursts: int
    read_beats: int
    write_beats: int


_SIGNATURES = {
    "open": (c_void_p, [c_int, c_char_p, c_char_p]),
    "close": (None, [c_void_p, c_char_p]),
    "report": (ctypes.POINTER(_Report), [c_void_p]),
    "set_habits": (None, [c_void_p, c_void_p]),
    "attach": (None, [c_void_p, c_void_p, c_uint64, c_uint64]),
    "spoil": (None, [c_void_p, c_uint64, c_int]),
    "silence": (None, [c_void_p, c_int, c_int, c_int]),
    "traffic": (None, [c_void_p, c_int, c_void_p]),
    "reset": (None, [c_void_p, c_int]),
    "run": (None, [c_void_p, c_uint64, c_int]),
    "access": (c_int64, [c_void_p, c_int, c_uint32, c_uint32, c_int]),
}


@cache
def _load(library: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"rig_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


class Rig:
    """One accelerator, just out of reset, whose RAMs hold noise. Time passes only in its calls."""

    def __init__(
        self,
        config: Config,
        library: Path,
        weather: Weather,
        *,
        plusarg: str = "",
        waves: Path | None = None,
    ) -> None:
        self._c, self._ports = _load(library), config.memory_ports
        seed = weather.seed % 2**30 + 1
        self._rig = self._c.rig_open(seed, plusarg.encode(), waves and os.fsencode(waves))
        self.report = self._c.rig_report(self._rig).contents
        self.deadline = LEAST_CYCLES
        """The cycle from which every call fails, so that no wait is endless."""
        self.set_weather(weather)
        self.reset(1)

    def close(self, coverage: Path | None = None) -> None:
        self._c.rig_close(self._rig, coverage and os.fsencode(coverage))
        del self._rig, self.report

    def set_weather(self, weather: Weather) -> None:
        habits = weather.habits(self._ports)
        self._c.rig_set_habits(self._rig, (c_int64 * len(habits))(*habits))

    def attach(self, dram: Array, base: int) -> None:
        """Serve these bytes, and DECERR at every other address."""
        self._dram = dram
        self._c.rig_attach(self._rig, dram.ctypes.data, base, len(dram))

    def spoil(self, beat_address: int, response: Response) -> None:
        """Until the next ``attach``, answer one beat with an error."""
        self._c.rig_spoil(self._rig, beat_address, response)

    def silence(self, port: int, channel: str, silent: bool = True) -> None:
        self._c.rig_silence(self._rig, port, CHANNELS.index(channel), silent)

    def traffic(self) -> list[Traffic]:
        """What each memory port has moved so far."""
        counts, ports = (c_uint64 * len(Traffic._fields))(), []
        for port in range(self._ports):
            self._c.rig_traffic(self._rig, port, counts)
            ports.append(Traffic(*counts))
        return ports

    def reset(self, cycles: int) -> None:
        """Reset the accelerator and the memory's ports together."""
        self._c.rig_reset(self._rig, cycles)

    def step(self, cycles: int) -> None:
        self._c.rig_run(self._rig, cycles, False)
        self._check()

    def pause(self, cycles: int) -> None:
        self._c.rig_run(self._rig, cycles, True)
        self._check()

    def access(
        self, offset: int, value: int | None = None, strobes: int = _WHOLE_WORD
    ) -> tuple[Response, int]:
        """Read, or write ``value``. Gives the response and any data."""
        answer = self._c.rig_access(self._rig, value is not None, offset, value or 0, strobes)
        self._check()
        assert answer >= 0, f"the control port does not answer at {offset:#x}"
        response, data = divmod(answer, 1 << WORD_BITS)
        return Response(response), data

    def read(self, offset: int) -> int:
        return self._granted(offset)

    def write(self, offset: int, value: int) -> None:
        self._granted(offset, value)

    def _granted(self, offset: int, value: int | None = None) -> int:
        response, data = self.access(offset, value)
        assert response is Response.OKAY, f"the control port gave {response.name} at {offset:#x}"
        return data

    def _check(self) -> None:
        if (report := self.report).broken:
            buses = [*map(memory_port_name, range(self._ports)), CONTROL_PORT]
            place = f"{buses[report.broken_bus]}, cycle {report.broken_cycle:,}"
            raise AssertionError(f"{place}: {describe(report.broken)}")
        assert report.now < self.deadline, f"the job has not ended by cycle {self.deadline:,}"
