"""Which programs are in a device's memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from gemmate.program.program import Program

from .pool import Exhausted, Pool, free
from .resident import Resident


class Ledger:
    """A loaded program stays until it is evicted. One that only ran stays while there is room.

    One thread may load and evict while another runs jobs. What that one has taken or been lent
    is not freed before it calls :meth:`release`, nor what it holds before it lets go.
    """

    def __init__(self, pool: Pool, *, timed: bool = True) -> None:
        self._pool, self._timed, self._lock = pool, timed, threading.RLock()
        self._loaded: dict[Program, Resident] = {}
        self._cached: dict[weakref.ref[Program], Resident] = {}
        """The one that ran longest ago comes first."""
        self._held: list[Resident] = []
        """Once for each job."""
        self._dropped: list[Resident] = []
        """Those that only jobs still hold."""
        self._taken: list[Resident] = []
        self._lent: list[Any] = []

    def load(self, program: Program) -> None:
        if program not in self._loaded:
            resident = self._place(program)  # No job waits for the copy.
            with self._lock:
                self._loaded[program] = resident

    def evict(self, program: Program) -> None:
        with self._lock:
            if resident := self._loaded.pop(program, None):
                self._drop(resident)

    def hold(self, program: Program) -> tuple[Resident, bool]:
        """For a job. It also says whether another job holds it."""
        with self._lock:
            self._sweep()
            if (resident := self._loaded.get(program)) is None:
                key = weakref.ref(program)
                resident = self._cached.pop(key) if key in self._cached else self._place(program)
                self._cached[key] = resident
            self._held.append(resident)
            return resident, self._held.count(resident) > 1

    def let_go(self, resident: Resident) -> None:
        with self._lock:
            self._held.remove(resident)
            if resident in self._dropped:
                self._dropped.remove(resident)
                self._drop(resident)

    def quarantine(self, resident: Resident, buffers: Sequence[Any]) -> None:
        """Leave it to :meth:`release` to let go of the one, and to free the others."""
        with self._lock:
            self._taken.append(resident)
            self._lent += buffers

    def take(self, program: Program) -> Resident:
        """For a job that has the hardware to itself."""
        with self._lock:
            self.quarantine(resident := self.hold(program)[0], ())
            return resident

    def lend(self, size_bytes: int) -> Any:
        """A buffer for such a job."""
        with self._lock:
            self._lent += self.allocate([size_bytes])
            return self._lent[-1]

    def release(self) -> None:
        """The hardware is idle."""
        with self._lock:
            lent, self._lent = self._lent, []
            free(lent)
            while self._taken:
                self.let_go(self._taken.pop())
            self._sweep()

    def allocate(self, sizes_bytes: Sequence[int]) -> list[Any]:
        """Buffers for the caller to free."""
        with self._lock:
            while True:
                try:
                    return self._pool.allocate(sizes_bytes)
                except Exhausted as exhausted:
                    if not self._make_room():
                        raise self._pool.refusal(sizes_bytes, exhausted) from None

    def free_bytes(self, limit_bytes: int) -> int:
        """The largest block that a load could get, up to a limit."""
        with self._lock:
            while self._make_room():
                pass
            return self._pool.largest_bytes(limit_bytes)

    def surrender(self) -> list[Any]:
        """Every buffer, for the caller to free."""
        with self._lock:
            residents = [*self._loaded.values(), *self._cached.values(), *self._dropped]
            buffers = [*self._lent, *(x for resident in residents for x in resident.buffers)]
            self._loaded, self._cached, self._lent, self._taken = {}, {}, [], []
            self._held, self._dropped = [], []
            return buffers

    def _place(self, program: Program) -> Resident:
        resident = Resident(program, self._pool, self.allocate, timed=self._timed)
        try:
            resident.load()
        except BaseException:
            free(resident.buffers)
            raise
        return resident

    def _make_room(self) -> bool:
        for key, resident in self._cached.items():
            if resident not in self._held:
                free(self._cached.pop(key).buffers)
                return True
        return False

    def _sweep(self) -> None:
        for key in [key for key in self._cached if key() is None]:
            self._drop(self._cached.pop(key))

    def _drop(self, resident: Resident) -> None:
        if resident in self._held:
            self._dropped.append(resident)
        else:
            free(resident.buffers)
