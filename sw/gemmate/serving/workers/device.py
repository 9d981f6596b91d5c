"""A worker on an agent's device, be that a board's or a child process's."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from gemmate.api.backends import check_served
from gemmate.devices.backend import Execution, Lost, Progress
from gemmate.devices.remote.lease import LeasedBackend
from gemmate.program.program import Program
from gemmate.serving.agent.lease import ENDED
from gemmate.serving.agent.turns import Turn
from gemmate.serving.control.contract import Failure, Model, Profile, Ran, Tensors
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, printable

from .child import Child
from .gauge import Gauge
from .host_steps import run_batch
from .profiles import Prepared, Profiler
from .strand import Strand

RESTOCK_SECONDS = 30
"""A revival starts to send no more files after so long."""

_log = logging.getLogger("gemmate.serve")


class Link:
    """The way to a device: a URL and its token, or a child. One thread connects."""

    def __init__(self, target: str | Child, token: str | None = None) -> None:
        self._target, self._token, self._holder = target, token, secrets.token_hex(8)
        self.gauge: Gauge | None = None
        """From the first connection to a device of its kind."""
        self._kind = ""

    def connect(self) -> LeasedBackend:
        if isinstance(child := self._target, Child):
            backend = LeasedBackend(child.start(), child.token, self._holder)
        else:
            backend = LeasedBackend(child, self._token, self._holder)
        try:
            if backend.kind != self._kind:
                self.gauge, self._kind = Gauge.measure(backend), backend.kind
        except GemmateError as error:
            backend.close()
            raise Lost(f"its first job failed: {error}") from None
        return backend

    def cause(self, error: Lost) -> str:
        return (isinstance(self._target, Child) and self._target.epitaph()) or str(error)

    def close(self) -> None:
        if isinstance(self._target, Child):
            self._target.close()


class _Session:
    """From one connection until it is lost. Loads and evictions keep their order."""

    def __init__(
        self, backend: LeasedBackend, loop: asyncio.AbstractEventLoop, ended: Callable[[], None]
    ) -> None:
        self.backend, self.loads, self.files = backend, Strand(), Strand()
        self.runs: defaultdict[int | None, Strand] = defaultdict(Strand)
        self.turns: dict[Future[Any], Turn] = {}
        self.unwatch = partial(loop.remove_reader, backend.fileno())
        loop.add_reader(backend.fileno(), ended)

    def close(self) -> None:
        self.unwatch()
        for turn in list(self.turns.values()):
            turn.abandon()
        for strand in (*self.runs.values(), self.loads, self.files):
            strand.stop()
        self.backend.close()


class DeviceWorker:
    """Its hardware and its capacity are fixed, since the controller keeps its profiles.

    Without a ``backend`` it starts out lost, for the reason ``trouble``.
    """

    emulated = False
    overlaps = True

    def __init__(
        self,
        name: str,
        link: Link,
        backend: LeasedBackend | None,
        *,
        config: Config,
        capacity_bytes: int,
        profiler: Profiler,
        loop: asyncio.AbstractEventLoop,
        trouble: str = "",
    ) -> None:
        self.name, self.config, self.capacity_bytes = name, config, capacity_bytes
        self._link, self._profiler, self._loop = link, profiler, loop
        self._prepared: WeakKeyDictionary[Model, Prepared | None] = WeakKeyDictionary()
        self._session = _Session(backend, loop, self._cut_off) if backend else None
        self._lost: Callable[[Failure], None] = lambda _: None
        self._keeper, self._attempt, self._trouble = Strand(), 0, ""
        if trouble:
            self._lose(trouble)

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    async def prepare(self, model: Model) -> None:
        """Before any other use of the model. The agent gets its files now, if it has room."""
        self._prepared[model] = prepared = await self._profiler.prepare(model, self.config)
        if prepared and (session := self._session):
            with suppress(Lost):  # The lease or the next action will report that.
                await session.files.call(partial(_keep, session.backend, prepared))

    def watch(self, lost: Callable[[Failure], None]) -> None:
        self._lost = lost
        if self._session is None:
            lost(Failure(self._trouble, lost=True))

    def profile(self, model: Model) -> Profile | None:
        if (prepared := self._prepared[model]) is None:
            return None
        if self._session and self._link.gauge:
            return self._link.gauge.profile(prepared, self._session.backend.keeps)
        return prepared.profile

    def load(self, model: Model, done: Callable[[Failure | None], None]) -> None:
        programs = self._programs(model).values()

        def work(backend: LeasedBackend, _: Progress) -> None:
            try:
                for program in programs:
                    backend.load(program)
            except Lost:
                raise
            except Exception:
                _evict(backend, list(programs))
                raise

        self._act(work, done, _loads)

    def evict(self, model: Model) -> None:
        programs = list(self._programs(model).values())
        self._act(lambda backend, _: _evict(backend, programs), lambda _: None, _loads)

    def run(
        self,
        model: Model,
        batch: int,
        inputs: Sequence[Tensors],
        done: Callable[[Ran | Failure], None],
        *,
        share: int | None = None,
    ) -> None:
        """Runs of different ``share`` go on at once, each on a core. Another has all the device."""
        program = self._programs(model)[batch]
        prepared, gauge = self._prepared[model], self._link.gauge

        def work(backend: LeasedBackend, progress: Progress) -> Ran | Failure:
            def execute(arrays: Tensors) -> Execution:
                if share is None:
                    return backend.execute(program, arrays, progress)
                return backend.share(program, arrays, progress)[0]

            ran = run_batch(program, batch, inputs, execute)
            if share is None or isinstance(ran, Failure) or ran.cycles is None:
                return ran
            assert prepared and gauge
            spared_s = (
                prepared.profile.runs[batch].worst_s - ran.cycles / self.config.clock_mhz / 1e6
            )
            return replace(ran, spared_s=max(spared_s, 0) * gauge.slowness)

        self._act(work, done, lambda session: session.runs[share])

    def revive(self, done: Callable[[Failure | None], None]) -> None:
        self._disconnect()
        attempt, wanted = self._attempt, list(filter(None, self._prepared.values()))

        def connect(_: Progress) -> LeasedBackend:
            if attempt != self._attempt:
                raise Lost("a later attempt has taken its place")
            backend = self._link.connect()
            try:
                check_served("it", self.config, backend.config)
            except GemmateError as error:
                backend.close()
                raise Lost(f"{error}; restore it, or restart the server") from None
            end = time.monotonic() + RESTOCK_SECONDS
            try:
                for prepared in wanted:
                    if attempt == self._attempt and time.monotonic() < end:
                        _keep(backend, prepared)
            except Lost:
                backend.close()
                raise
            return backend

        def connected(outcome: Future[LeasedBackend]) -> None:
            if (error := outcome.exception()) is None and attempt != self._attempt:
                outcome.result().close()
            elif error is None:
                self._welcome(outcome.result())
                done(None)
            elif attempt == self._attempt:
                done(self._lose(_text(error)))

        self._follow(self._keeper.submit(connect), connected)

    async def close(self) -> None:
        """No action answers afterwards. A child has ended when this returns."""
        self._disconnect()
        self._keeper.stop()
        self._profiler.close()
        await asyncio.to_thread(self._link.close)

    def _programs(self, model: Model) -> Mapping[int, Program]:
        if (prepared := self._prepared[model]) is None:
            raise GemmateError(f"model {model.name!r} is for other hardware than {self.name}'s")
        return prepared.programs

    def _act(
        self,
        work: Callable[[LeasedBackend, Progress], Any],
        done: Callable[[Any], None],
        strand: Callable[[_Session], Strand],
    ) -> None:
        attempt, session = self._attempt, self._session

        def answer(result: object) -> None:
            if attempt == self._attempt:
                done(result)

        if session is None:
            self._loop.call_soon(answer, Failure(self._trouble, lost=True))
            return

        def guarded(progress: Progress) -> object:
            try:
                return work(session.backend, progress)
            except Lost as error:
                return Failure(self._link.cause(error), lost=True)
            except GemmateError as error:
                return Failure(str(error))

        def ended(outcome: Future[object]) -> None:
            del session.turns[outcome]
            if session is not self._session:
                return answer(Failure(self._trouble, lost=True))
            error = outcome.exception()
            result = Failure(_text(error)) if error else outcome.result()
            if isinstance(result, Failure) and result.lost:
                self._lose(result.message)
                answer(result)
                return self._lost(result)  # Nobody waits for an eviction's answer.
            answer(result)

        turn = strand(session).submit(guarded)
        session.turns[turn.outcome] = turn
        self._follow(turn, ended)

    def _cut_off(self) -> None:
        session = self._session
        assert session
        session.unwatch()

        def explained(cause: Future[str]) -> None:
            if session is self._session:
                self._lost(self._lose(cause.result()))

        self._follow(self._keeper.submit(lambda _: self._link.cause(Lost(ENDED))), explained)

    def _follow(self, turn: Turn, then: Callable[[Future[Any]], None]) -> None:
        def hand_over(outcome: Future[Any]) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(then, outcome)

        turn.outcome.add_done_callback(hand_over)

    def _welcome(self, backend: LeasedBackend) -> None:
        self._session, self._trouble = _Session(backend, self._loop, self._cut_off), ""
        _log.info("worker %s is ready", self.name)
        if (found := backend.config) != self.config:
            _log.warning(
                "worker %s has another clock or memory than its times were predicted for "
                "(%g MHz, not %g); measurements will correct them",
                *(self.name, found.clock_mhz, self.config.clock_mhz),
            )

    def _lose(self, cause: str) -> Failure:
        if cause != self._trouble:
            _log.warning("worker %s is down: %s", self.name, printable(cause))
        self._trouble = cause
        self._end_session()
        return Failure(cause, lost=True)

    def _disconnect(self) -> None:
        self._attempt += 1
        self._trouble = self._trouble or "it is not connected"
        self._end_session()

    def _end_session(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()


def _loads(session: _Session) -> Strand:
    return session.loads


def _keep(backend: LeasedBackend, prepared: Prepared) -> None:
    for program in prepared.programs.values():
        try:
            backend.keep(program)
        except Lost:
            raise
        except (GemmateError, OSError):
            pass  # Its load sends it again, and tells a request the cause.


def _evict(backend: LeasedBackend, programs: Sequence[Program]) -> None:
    """If that fails, only the end of the lease gives their memory back."""
    try:
        for program in programs:
            backend.evict(program)
    except GemmateError as error:
        raise Lost(str(error)) from None


def _text(error: BaseException) -> str:
    if isinstance(error, GemmateError):
        return str(error)
    _log.error("a worker failed", exc_info=error)
    return f"{error!r:.300}"
