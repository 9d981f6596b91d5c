"""The outputs that clients have left on the device, for their later jobs to read."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from gemmate.devices.backend import Lost
from gemmate.devices.remote import wire
from gemmate.program.program import Program, Region, image_of
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES

GONE = "the agent no longer holds the output that this job reads"


class Kept(NamedTuple):
    future: Future[Any]
    """The device holds the outputs for as long as it lives."""
    number: int
    """In the device's queue."""
    outputs: list[Region]
    size_bytes: int


class _Session(NamedTuple):
    jobs: dict[int, Kept]
    ended: Callable[[], None]


class Sessions:
    """Each client numbers its own jobs. Any thread may call it."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._lock = limit_bytes, threading.Lock()
        self._sessions: dict[str, _Session] = {}

    def open(self, name: str, ended: Callable[[], None]) -> None:
        with self._lock:
            self._sessions.setdefault(name, _Session({}, ended))

    def end(self, name: str | None = None) -> None:
        """One, or all."""
        with self._lock:
            names = [x for x in self._sessions if name in (x, None)]
            for session in map(self._sessions.pop, names):
                session.ended()

    def has_room(self, name: str, program: Program) -> bool:
        with self._lock:
            kept = (job for session in self._sessions.values() for job in session.jobs.values())
            size_bytes = _size_bytes(program) + sum(job.size_bytes for job in kept)
            return name in self._sessions and size_bytes <= self._limit_bytes

    def keep(self, name: str, job: int, program: Program, future: Future[Any], number: int) -> None:
        outputs = [region for region in image_of(program).regions if region.kind == "output"]
        with self._lock:
            if session := self._sessions.get(name):
                session.jobs[job] = Kept(future, number, outputs, _size_bytes(program))

        def forget_failure(ended: Future[Any]) -> None:
            if ended.cancelled() or ended.exception():
                self.free(name, job)

        future.add_done_callback(forget_failure)

    def find(self, name: str, job: int) -> Kept:
        with self._lock:
            if name not in self._sessions or job not in self._sessions[name].jobs:
                raise Lost(GONE)
            return self._sessions[name].jobs[job]

    def free(self, name: str, job: int) -> None:
        with self._lock:
            if session := self._sessions.get(name):
                session.jobs.pop(job, None)


def _size_bytes(program: Program) -> int:
    return max(wire.ports_bytes(program, "output"), AXI_PAGE_BYTES)
