"""The board's contiguous memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmate.devices.engine import NoRoom
from gemmate.devices.memory.pool import Exhausted, Pool, allocated_bytes
from gemmate_hw.spec.errors import GemmateError

from .library import blaming_pynq


class PynqPool(Pool):
    """Gives PYNQ's buffers, which the processor caches and the accelerator does not snoop.

    PYNQ 3.1 flushes and invalidates a whole buffer, even for a slice of it, so what is synchronised
    apart must be allocated apart.
    """

    def __init__(self, pynq: Any, address_bits: int) -> None:
        self._pynq, self._address_bits = pynq, address_bits

    def refusal(self, sizes_bytes: Sequence[int], cause: Exhausted) -> NoRoom:
        needed = allocated_bytes(sizes_bytes)
        found = self.largest_bytes(needed)
        return NoRoom(
            f"the program needs {needed:,} bytes of contiguous memory, and "
            f"{found:,} are free; enlarge the pool with the kernel's `cma=` option"
            + ("" if found else f". Or the pool is not the cause: PYNQ says {cause}")
        )

    def flush(self, buffer: Any) -> None:
        with blaming_pynq("flush the cache"):
            buffer.flush()

    def invalidate(self, buffer: Any) -> None:
        with blaming_pynq("invalidate the cache"):
            buffer.invalidate()

    def _allocate(self, size_bytes: int) -> Any:
        try:
            return self._pynq.allocate((size_bytes,), np.uint8, cacheable=True)
        except (RuntimeError, MemoryError) as error:
            raise Exhausted(repr(str(error))) from error

    def _check_reach(self, buffer: Any) -> None:
        last = int(buffer.device_address) + buffer.nbytes - 1
        if last >> self._address_bits:
            raise GemmateError(
                f"the board's contiguous memory reaches {last:#x}, past address_bits = "
                f"{self._address_bits}; export with at least {last.bit_length()}"
            )
