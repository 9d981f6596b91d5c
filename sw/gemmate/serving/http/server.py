"""A server's life: it listens, loads its folder, serves, and drains."""

from __future__ import annotations

import asyncio
import logging
import resource
import select
import selectors
import signal
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn

from gemmate.devices.backend import Qos
from gemmate.program.program import APART, Program
from gemmate.serving.access import listen, url_of
from gemmate.serving.agent.server import share_interpreter
from gemmate.serving.control.controller import Controller
from gemmate.serving.repository import Folder, Repository, usual_config
from gemmate.serving.workers.opening import OpenWorker, open_workers
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.presets import DEFAULT_PRESET

from .app import App
from .connection import Connection
from .limits import IDLE_SECONDS, TOKEN_VARIABLE, Limits

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SPARE_FILES = 256
_CODING_THREADS = 2

_log = logging.getLogger("gemmate.serve")


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    devices: Sequence[str]
    host: str
    port: int
    limits: Limits
    token: str | None = None
    config: Config | None = None
    capacity_bytes: int | None = None
    bitstream: Path | None = None
    qos: Qos | None = None
    exclusive: bool = False
    mode: str | None = None
    """One of ``MODES``, or ``None`` to let the folder decide."""

    def __post_init__(self) -> None:
        if self.exclusive and self.mode == APART:
            raise GemmateError(
                "--exclusive needs --mode together: apart, one core loads while another runs"
            )

    def is_apart(self, found: Iterable[object]) -> bool:
        """By default, if the folder has programs, and each takes one core."""
        if self.mode or self.exclusive:
            return self.mode == APART
        return {x.cores for x in found if isinstance(x, Program)} == {1}

    def listen(self) -> socket.socket:
        risk = "run and unload models"
        return listen(self.host, self.port, self.token, risk=risk, variable=TOKEN_VARIABLE)


def serve(settings: Settings, announce: Callable[[int, str], None]) -> None:
    """Until a signal. ``announce`` gets the number of models and the URL, once it is ready.

    A second signal stops the workers, and is then raised again for the caller's handler.
    """
    _allow_files(settings.limits.connections + _SPARE_FILES)
    share_interpreter()
    with settings.listen() as listener:
        loop = asyncio.SelectorEventLoop(_FineSelector())
        server = Server(settings, listener)
        try:
            with _signals(loop, server.stop):
                loop.run_until_complete(server.run(announce))
        finally:
            loop.close()
    if len(server.signals) > 1:
        signal.raise_signal(server.signals[1])


class Server:
    """On any loop. It leaves signals to its caller."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self.signals: list[int] = []
        self._settings, self._listener = settings, listener
        self._folder = Folder(settings.folder)
        self._coding = ThreadPoolExecutor(_CODING_THREADS, "gemmate-bodies")
        self._app = App(settings.token, settings.limits, self._coding)
        self._workers: Sequence[OpenWorker] = ()
        self._stopped, self._forced = asyncio.Event(), asyncio.Event()
        connection: Any = partial(Connection, max_connections=settings.limits.connections)
        self._uvicorn = _Uvicorn(
            uvicorn.Config(
                self._app,
                http=connection,
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=IDLE_SECONDS,
            )
        )

    def stop(self, number: int) -> None:
        """The first call drains, and the second does not wait."""
        self.signals.append(number)
        self._app.draining = True
        for connection in self._uvicorn.server_state.connections:
            cast(Connection, connection).refuse_unfinished("the server is stopping")
        (self._forced if self._stopped.is_set() else self._stopped).set()

    async def run(self, announce: Callable[[int, str], None]) -> None:
        http = asyncio.ensure_future(self._uvicorn.serve([self._listener]))
        try:
            await _first(self._start(announce), self._stopped.wait())
            await _first(self._stopped.wait(), asyncio.shield(http))
            await _first(self._drain(http), self._forced.wait())
        finally:
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
            self._uvicorn.should_exit = self._uvicorn.force_exit = True
            await asyncio.gather(*(worker.close() for worker in self._workers))
            await http
            self._folder.close()
            self._coding.shutdown(wait=False, cancel_futures=True)

    async def _start(self, announce: Callable[[int, str], None]) -> None:
        settings, folder, loop = self._settings, self._folder, asyncio.get_running_loop()
        found = await folder.read(await folder.names())
        self._workers = await open_workers(
            settings.devices,
            settings.config or usual_config(found) or Config.load(DEFAULT_PRESET),
            loop=loop,
            capacity_bytes=settings.capacity_bytes,
            bitstream=settings.bitstream,
            qos=settings.qos,
            apart=settings.is_apart(found.values()),
        )
        controller = Controller(
            loop, self._workers, exclusive=settings.exclusive, max_queue=settings.limits.queue
        )
        repository = Repository(folder, controller, self._workers)
        await repository.add_all(found)
        self._app.repository = repository
        announce(len(repository.names()), url_of(self._listener))

    async def _drain(self, http: asyncio.Future[None]) -> None:
        """It listens until the last answer, so that a probe learns that it is not ready."""
        if repository := self._app.repository:
            _log.info("draining %d requests", repository.controller.snapshot().queued)
            drained = asyncio.Event()
            repository.controller.drain(drained.set)
            await drained.wait()
        self._uvicorn.should_exit = True
        await asyncio.shield(http)


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()


class _FineSelector(selectors.DefaultSelector):
    """epoll waits in whole milliseconds, which would make the controller's timers late."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout:
            select.select([self.fileno()], [], [], timeout)  # type: ignore[attr-defined]
        return super().select(timeout and 0)


async def _first(*awaited: Awaitable[object]) -> None:
    """Wait for one, and cancel the rest."""
    tasks = [asyncio.ensure_future(each) for each in awaited]
    done, rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    await asyncio.gather(*rest, return_exceptions=True)
    for task in done:
        task.result()


@contextmanager
def _signals(loop: asyncio.AbstractEventLoop, stop: Callable[[int], None]) -> Iterator[None]:
    before = {x: signal.getsignal(x) for x in _SIGNALS if signal.getsignal(x) is not signal.SIG_IGN}
    for number in before:
        loop.add_signal_handler(number, stop, number)
    try:
        yield
    finally:
        for number, handler in before.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < count:
        raise GemmateError(
            f"a queue that long needs {count:,} open files; the limit is {hard:,}. "
            "Lower --queue, or raise `ulimit -Hn`"
        )
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
