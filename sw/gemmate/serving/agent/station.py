"""What an agent holds: its device, and the programs that clients have sent."""

from __future__ import annotations

import logging
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple, NoReturn

from gemmate.api.backends import DEFAULT_BITSTREAM, check_hardware
from gemmate.devices.backend import Backend, Lost, Qos
from gemmate.devices.bitstream import Bitstream, read_files
from gemmate.devices.job_queue import JobQueue
from gemmate.devices.pynq.backend import PynqBackend
from gemmate.devices.remote import wire
from gemmate.program import gmx
from gemmate.program.program import Program
from gemmate_hw.spec.config import config_to_dict
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.job import fingerprint

from .lease import Lease
from .sessions import Sessions

MAX_PROGRAMS = 64

_log = logging.getLogger("gemmate.agent")


class _Held(NamedTuple):
    program: Program
    size_bytes: int


class Station:
    """A device of some ``kind``, once it has been ``opened``. ``folder`` is for uploads.

    Any thread may describe it, add or look up a program, claim the lease, and use the sessions. The
    rest is for the device's own. ``qos`` is for the bitstreams that clients send.
    """

    def __init__(self, kind: str, folder: Path, limit_bytes: int, qos: Qos | None = None) -> None:
        self.kind, self.folder, self.limit_bytes = kind, folder, limit_bytes
        self.lease: Lease | None = None
        self.sessions = Sessions(limit_bytes)
        self._queue: JobQueue | None = None
        self._qos, self._lock = qos, threading.Lock()
        self.opened = threading.Event()
        self._backend: Backend | None = None
        self._programs: dict[str, _Held] = {}
        """The one that was asked for longest ago comes first."""
        self._kept: Path | None = None
        """The bitstream that is loaded, in a folder of its own."""

    def open(self, backend: Backend | None) -> None:
        """A board that has no bitstream yet has no backend."""
        self._backend = backend
        if isinstance(backend, PynqBackend):  # Its user may replace those files.
            self._kept = Path(mkdtemp(dir=self.folder), DEFAULT_BITSTREAM)
            for suffix, data in read_files(backend.bitstream.path).items():
                self._kept.with_suffix(suffix).write_bytes(data)
        self.opened.set()

    def describe(self) -> dict[str, Any]:
        said = {"kind": self.kind, "limit_bytes": self.limit_bytes, "config": None}
        if (backend := self._backend) is None:
            return said
        return said | {
            "config": config_to_dict(backend.config),
            "fingerprint": fingerprint(backend.config),
            "identity": backend.identity,
            "board": backend.board,
            "power_rails": backend.power_rails,
        }

    def program(self, digest: str) -> Program | None:
        with self._lock:
            if held := self._programs.pop(digest, None):
                self._programs[digest] = held
        if held:
            return held.program
        return self.lease.files.get(digest) if self.lease else None

    def add_program(self, digest: str, path: Path) -> None:
        """Check a ``.gmx`` and keep it, in place of the oldest if there is no room."""
        if self.program(digest):
            return
        program = _hiding(path, "the program", lambda: gmx.read(path, _refuse_stale))
        if (size_bytes := wire.ports_bytes(program, "output")) > self.limit_bytes:
            raise GemmateError(
                f"the program's outputs have {size_bytes:,} bytes; "
                f"the agent's limit is {self.limit_bytes:,}"
            )
        with self._lock:
            programs = self._programs
            programs[digest] = _Held(program, path.stat().st_size)
            room_bytes = self.limit_bytes - (self.lease.kept_bytes() if self.lease else 0)
            while len(programs) > 1 and (
                len(programs) > MAX_PROGRAMS
                or sum(held.size_bytes for held in programs.values()) > room_bytes
            ):
                del programs[next(iter(programs))]

    def claim(self, holder: str, ended: Callable[[], None]) -> Lease | None:
        """A new lease, unless another holder has one. The holder's own earlier one ends."""
        with self._lock:
            old = self.lease
            if old and not old.has_ended and old.holder != holder:
                return None
            self.lease = lease = Lease(holder, ended)
        if old:
            old.end()
        return lease

    def backend_for(self, identity: str) -> Backend:
        """The device that a client knows as ``identity``, once its submitted jobs have ended."""
        self._drain()
        return self._known(identity)

    def queue_for(self, identity: str, program: Program) -> JobQueue:
        backend = self._known(identity)
        check_hardware(program.config, backend.config)
        self._queue = self._queue or JobQueue(backend)
        return self._queue

    def load_bitstream(self, upload: Path, digest: str) -> dict[str, Any]:
        """Take over the folder of a ``.bit``, and load that. If it fails, the old one returns."""
        folder = Path(mkdtemp(dir=self.folder))
        path = upload.parent.replace(folder) / upload.name
        try:
            _hiding(path, upload.name, lambda: self._replace_backend(path, digest))
        except BaseException:
            shutil.rmtree(folder)
            raise
        if self._kept:
            shutil.rmtree(self._kept.parent)
        self._kept = path
        return self.describe()

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            self._close(backend)

    def _known(self, identity: str) -> Backend:
        if self._backend is None or self._backend.identity != identity:
            raise Lost("the agent's device has changed since it was opened; open it again")
        return self._backend

    def _drain(self) -> None:
        """Only the device's thread submits, so no job follows."""
        if self._queue:
            with self._queue.exclusive():
                pass

    def _close(self, backend: Backend) -> None:
        queue, self._queue = self._queue, None
        try:
            self.sessions.end()
            if queue:
                queue.close(cancel=True)
            if self.lease:
                self.lease.end()
        finally:
            backend.close()

    def _replace_backend(self, path: Path, digest: str) -> None:
        bitstream, old = Bitstream.read(path), self._backend
        if bitstream.digest != digest:
            raise GemmateError("the bitstream was damaged on its way: its checksum is wrong")
        if old:
            self._drain()
            old.settle()  # It refuses while a burst is open.
            self._close(old)
        try:
            self._backend = PynqBackend(bitstream, self._qos)
        except BaseException:
            self._backend = None
            try:
                if self._kept:
                    self._backend = PynqBackend(Bitstream.read(self._kept), self._qos)
            except GemmateError as error:
                _log.info("the board has no bitstream now: %s", error)
            raise
        _log.info("loaded the bitstream %s", bitstream.digest[:12])


def _refuse_stale(*_: object) -> NoReturn:
    raise GemmateError("the agent does not compile; install the same release at both ends")


def _hiding(path: Path, name: str, work: Callable[[], Any]) -> Any:
    """Where the agent put an upload means nothing to its client."""
    try:
        return work()
    except GemmateError as error:
        raise GemmateError(str(error).replace(str(path), name)) from None
