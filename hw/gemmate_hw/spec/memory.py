"""Descriptions of the simulated DRAM."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from .errors import GemmateError, brief, check_keys

LINE_BYTES = 64
"""A burst pays for every aligned line of this size that it touches."""

PORT_BURSTS = 8
"""Bursts that a port keeps in flight each way, and that the DRAM accepts from one."""

_MAX_LATENCY_CYCLES = 10_000
_MIN_BYTES_PER_CYCLE = 0.1
_MAX_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Rates and latencies of one DRAM that serves every port."""

    bytes_per_cycle: float
    credit_bytes: int
    read_latency_cycles: int
    write_latency_cycles: int

    def __post_init__(self) -> None:
        limits = {
            "bytes_per_cycle": (_MIN_BYTES_PER_CYCLE, _MAX_BYTES, (int, float)),
            "credit_bytes": (LINE_BYTES, _MAX_BYTES, (int,)),
            "read_latency_cycles": (1, _MAX_LATENCY_CYCLES, (int,)),
            "write_latency_cycles": (1, _MAX_LATENCY_CYCLES, (int,)),
        }
        for key, (low, high, kinds) in limits.items():
            value = getattr(self, key)
            if type(value) not in kinds or not low <= value <= high:
                kind = "a number" if float in kinds else "an integer"
                hint = ", with no quotes" if isinstance(value, str) else ""
                raise GemmateError(
                    f"memory.{key} = {brief(value)}: must be {kind} from {low} to {high}{hint}"
                )

    @property
    def line_cycles(self) -> float:
        """From one line to the next, once the credit is spent."""
        return max(LINE_BYTES / self.bytes_per_cycle, 1)

    def contended(self) -> Memory:
        """As one port finds it beside a host that takes every other line."""
        return self.shared(2)

    def shared(self, users: int, most_bytes_per_cycle: float = LINE_BYTES) -> Memory:
        """As each of several finds it, if all want every line."""
        rate = min(min(self.bytes_per_cycle, LINE_BYTES) / users, most_bytes_per_cycle)
        return replace(self, bytes_per_cycle=max(rate, _MIN_BYTES_PER_CYCLE))


def _memory(rate: float, credit: int, read: int, write: int) -> Memory:
    return Memory(
        bytes_per_cycle=rate,
        credit_bytes=credit,
        read_latency_cycles=read,
        write_latency_cycles=write,
    )


MEMORIES = {
    "ultra96": _memory(9.6, 128, 80, 48),
    "zcu104": _memory(42, 256, 80, 48),
    "pynq-z2": _memory(15, 128, 25, 15),
    # At most one line is granted a cycle, so this much credit never runs out.
    "ideal": _memory(_MAX_BYTES, _MAX_BYTES, 1, 1),
}


def resolve_memory(memory: object) -> Memory:
    """The description that a name, or a table of rates and latencies, stands for."""
    if isinstance(memory, Memory):
        return memory
    if isinstance(memory, str) and memory in MEMORIES:
        return MEMORIES[memory]
    keys = [field.name for field in fields(Memory)]
    if isinstance(memory, Mapping):
        check_keys(memory, keys, "memory.")
        if len(memory) == len(keys):
            return Memory(**memory)
    raise GemmateError(
        f"memory = {brief(memory)}: must be one of {', '.join(MEMORIES)}, "
        f"or a table with exactly the keys {', '.join(keys)}"
    )
