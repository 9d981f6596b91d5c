"""The harness's C interface, as a control port."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.memory import LINE_BYTES, Memory, resolve_memory
from gemmate_hw.spec.traffic import Traffic

_CREDIT_PER_BYTE = 1_000_000

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "harness_open": (c_void_p, [c_void_p]),
    "harness_close": (None, [c_void_p]),
    "harness_attach": (None, [c_void_p, c_void_p, c_uint64, c_uint64]),
    "harness_contend": (None, [c_void_p, c_void_p]),
    "harness_finish_blocks": (c_uint64, [c_void_p, c_int64, c_void_p]),
    "harness_run": (None, [c_void_p, c_uint64]),
    "harness_now": (c_uint64, [c_void_p]),
    "harness_read": (c_int64, [c_void_p, c_uint32]),
    "harness_write": (c_int64, [c_void_p, c_uint32, c_uint32]),
    "harness_watch": (c_int64, [c_void_p, c_char_p, c_char_p]),
    "harness_changes": (c_uint64, [c_void_p, c_uint64, c_void_p]),
}


def timing_of(memory: Memory) -> tuple[int, ...]:
    """The members of the reference memory's ``Timing``, in order."""
    return (
        LINE_BYTES * _CREDIT_PER_BYTE,
        round(memory.bytes_per_cycle * _CREDIT_PER_BYTE),
        memory.credit_bytes * _CREDIT_PER_BYTE,
        memory.read_latency_cycles,
        memory.write_latency_cycles,
    )


def traffic_of(traffic: Traffic, memory: Memory) -> tuple[int, ...]:
    """The members of the reference memory's ``Traffic``, in order."""
    *progress, credit_bytes = traffic.state(memory)
    return traffic.block_lines, traffic.period_cycles, *progress, credit_bytes * _CREDIT_PER_BYTE


def _structure(members: tuple[int, ...]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(members))(*members)


class Simulator:
    """One accelerator, just out of reset, on the config's memory. Time passes only in its calls."""

    def __init__(self, config: Config, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._dram: Array | None = None
        self._memory = resolve_memory(config.memory)
        self._harness = self._library.harness_open(_structure(timing_of(self._memory)))
        self._release = weakref.finalize(self, self._library.harness_close, self._harness)
        self._release.atexit = False  # Another thread may still be simulating then.

    def close(self) -> None:
        """Free the model. Only this may be called again."""
        self._release()
        self._dram = None

    def attach(self, dram: Array, base: int = 0) -> None:
        """Serve a contiguous uint8 array as the DRAM at ``base``, from a memory at rest."""
        self._library.harness_attach(self._harness, dram.ctypes.data, dram.nbytes, base)
        self._dram = dram

    @contextmanager
    def attached(self, dram: Array, base: int = 0) -> Iterator[None]:
        self.attach(dram, base)
        try:
            yield
        finally:
            self._library.harness_attach(self._harness, None, 0, 0)
            self._dram = None

    def contend(self, traffic: Traffic) -> None:
        """While a DRAM is attached, let the host write beside the next job."""
        self._library.harness_contend(self._harness, _structure(traffic_of(traffic, self._memory)))

    def finish_blocks(self, job_cycles: int) -> tuple[int, ...]:
        """After that job: the cycles of each of the host's blocks that was under way during it."""
        cycles = ctypes.POINTER(c_int64)()
        count = self._library.harness_finish_blocks(self._harness, job_cycles, ctypes.byref(cycles))
        return tuple(cycles[:count])

    @property
    def now(self) -> int:
        """Cycles since reset."""
        return int(self._library.harness_now(self._harness))

    def record(self, path: Path, origin: int, cycles: range) -> None:
        """With a library that traces, write some cycles as an FST, which ``close`` finishes.

        Both ``cycles`` and the file count from when ``now`` is ``origin``.
        """
        times = (c_uint64(origin + cycle) for cycle in (0, cycles.start, cycles.stop))
        self._library.harness_record(c_void_p(self._harness), os.fsencode(path), *times)

    def watch(self, path: str) -> int:
        """Log a public signal from now on. Gives a probe, for :meth:`changes`."""
        scope, _, name = path.encode().rpartition(b".")
        probe = int(self._library.harness_watch(self._harness, scope, name))
        if probe < 0:
            raise GemmateError(f"the simulator has no signal {path}")
        return probe

    def changes(self, probe: int) -> Array:
        """A row for the signal's first value and for each new one: ``now``, and the value."""
        log = ctypes.POINTER(c_int64)()
        length = self._library.harness_changes(self._harness, probe, ctypes.byref(log))
        return np.ctypeslib.as_array(log, (length, 2)).copy()

    def read(self, offset: int) -> int:
        return _checked(self._library.harness_read(self._harness, offset), "read", offset)

    def write(self, offset: int, value: int) -> None:
        _checked(self._library.harness_write(self._harness, offset, value), "write", offset)

    def pause(self, cycles: int) -> None:
        self._library.harness_run(self._harness, cycles)


def _checked(answer: int, access: str, offset: int) -> int:
    if answer < 0:
        raise GemmateError(f"the control port refused a {access} at offset {offset:#x}")
    return answer
