"""Jobs that run as their inputs and a core become free."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from queue import Empty, SimpleQueue
from typing import Any

from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from .backend import Backend, Execution, Progress
from .engine import Engine, Link, NoRoom, Order

MAX_PENDING = 64
"""Jobs that have not ended. One more waits in ``submit``."""
CLOSED = "the device is closed"
_CUT_SHORT = "the device was closed before the job ended"


@dataclass(frozen=True, kw_only=True, eq=False)
class Ticket:
    """A job. Its functions are called on the queue's thread, and if one raises, the job fails."""

    future: Future[Any]
    program: Program
    arrays: Callable[[Collection[str]], Mapping[str, Array]]
    """Gives the inputs other than those named, which are read where another job left them."""
    finish: Callable[[Execution], Any]
    """Gives the future's result."""
    after: dict[str, Future[Any]] = field(default_factory=dict)
    """By input, what must have ended well first. It is emptied as the job ends."""
    links: Mapping[str, Link] = field(default_factory=dict)
    keep: bool = False
    """Its outputs stay on the device while its future lives."""
    progress: Progress | None = None


class JobQueue:
    """Any thread may call it. Its own starts with the first job, and is the one to call back.

    Jobs start in order, but for those that wait for an input. One that waits for cores reserves
    them, and later jobs may use only the rest. If ``max_kept`` is given, the device gives up all
    but so many ended jobs' outputs, and those too for want of memory, unless a job waits for them.
    """

    def __init__(self, backend: Backend, max_kept: int | None = None) -> None:
        self._backend, self._max_kept, self._numbers = backend, max_kept, count()
        self._changed = threading.Condition()
        self._waiting: dict[int, Ticket | None] = {}
        """In order of arrival. ``None`` is a thread that wants the device to itself."""
        self._pending: dict[int, Ticket] = {}
        self._thread: threading.Thread | None = None
        self._user: threading.Thread | None = None
        self._is_closing = self._is_aborted = self._has_ended = False
        self._bell: SimpleQueue[int | None] = SimpleQueue()
        """A number is a job whose future has died. A finalizer can take no lock."""
        # The rest is for the queue's thread.
        self._engine: Engine
        self._running: dict[int, range] = {}
        self._kept: dict[int, None] = {}
        self._lacks_room = False

    def submit(self, ticket: Ticket) -> int:
        """Gives the job's number."""
        with self._changed:
            if not self._is_inside():
                self._changed.wait_for(lambda: len(self._pending) < MAX_PENDING or self._is_closing)
            if self._is_closing:
                raise GemmateError(CLOSED)
            if self._thread is None:
                self._engine = self._backend.engine()
                self._engine.ring = partial(self._bell.put, None)
                thread = threading.Thread(target=self._serve, name="gemmate-jobs", daemon=True)
                thread.start()
                self._thread = thread
                atexit.register(self._abort)
            number, bell = next(self._numbers), self._bell
            if ticket.keep:
                weakref.finalize(ticket.future, bell.put, number).atexit = False
            for future in (ticket.future, *ticket.after.values()):
                future.add_done_callback(lambda _: bell.put(None))
            bell.put(None)
            self._waiting[number] = self._pending[number] = ticket
        return number

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for the jobs so far, and start no later one meanwhile. It needs no thread."""
        if self._is_inside():
            raise GemmateError("a callback of a job cannot wait for the device; it can `submit`")
        number = -1

        def is_first() -> bool:
            return self._is_aborted or min([*self._waiting, *self._pending]) == number

        try:
            with self._changed:
                if not self._is_closing:
                    self._waiting[number := next(self._numbers)] = None
                    self._changed.wait_for(is_first)
                if number < 0 or self._is_aborted:
                    raise GemmateError(CLOSED)
                self._user = threading.current_thread()
            yield
        finally:
            with self._changed:
                if self._user is threading.current_thread():
                    self._user = None
                self._waiting.pop(number, None)
                self._changed.notify_all()
            if self._thread:
                self._bell.put(None)

    def close(self, *, cancel: bool) -> None:
        """Wait for the jobs, or end them. Ctrl-C turns the first into the second."""
        if self._is_inside():
            raise GemmateError("a callback of a job cannot close its device")
        try:
            self._close(cancel)
        except BaseException:
            self._close(cancel=True)
            raise

    @property
    def is_closed(self) -> bool:
        """Nothing uses the backend any more."""
        return self._is_closing and not self._waiting and (not self._thread or self._has_ended)

    def retire(self) -> None:
        """Let the thread end after the last job. A finalizer may call this."""
        self._is_closing = True
        self._bell.put(None)

    def _abort(self) -> None:
        """No job may outlive the process, whose memory it writes."""
        self._is_aborted = True
        self._bell.put(None)
        if self._thread:
            self._thread.join()

    def _close(self, cancel: bool) -> None:
        with self._changed:
            self._is_closing = True
            self._is_aborted |= bool(cancel)
            self._changed.notify_all()
            self._bell.put(None)
            self._changed.wait_for(lambda: self.is_closed)

    def _is_inside(self) -> bool:
        return threading.current_thread() in (self._thread, self._user)

    def _serve(self) -> None:
        cause: BaseException = GemmateError(_CUT_SHORT)
        try:
            while self._step():
                pass
        except BaseException as error:  # Nobody may wait for ever.
            cause = error
        with self._changed:
            self._is_closing = True
        try:
            self._kept.clear()
            self._engine.close()
        finally:
            for ticket in self._pending.values():
                with suppress(BaseException):
                    ticket.future.cancel()
            for number in list(self._pending):
                self._resolve(number, cause)
            atexit.unregister(self._abort)
            del self._engine  # A simulation's holds its DRAM.
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _step(self) -> bool:
        is_idle = not self._running or self._engine.rings
        with suppress(Empty):
            while True:
                if (number := self._bell.get(block=is_idle)) is not None:
                    self._drop(number)
                is_idle = False
        with self._changed:
            if self._is_aborted or (self._is_closing and not self._pending):
                return False
        self._start_jobs()
        if not self._running or not (ended := self._engine.poll()):
            return True
        for number, _ in ended:
            del self._running[number]
            if self._engine.holds(number):
                self._kept[number] = None
        self._lacks_room = False
        self._start_jobs()  # The cores need not wait for the host's last steps.
        for number, outcome in ended:
            self._resolve(number, outcome)
        self._lacks_room &= bool(self._running)  # Their outputs can now be given up.
        if self._max_kept is not None:
            self._give_up_outputs(self._max_kept)
        return True

    def _start_jobs(self) -> None:
        with self._changed:
            waiting = list(self._waiting.items())
        free = set(range(self._engine.places)).difference(*self._running.values())
        ahead = dict(takewhile(lambda entry: entry[1], waiting))
        for number, ticket in waiting:
            if ticket is None or self._is_aborted:
                continue
            if ticket.future.cancelled():
                self._resolve(number, GemmateError("it was cancelled"))
            elif failure := _inherited(ticket):
                self._resolve(number, failure)
            elif number in ahead and not self._lacks_room and _is_ready(ticket):
                width = self._engine.width(ticket.program)
                first = min(free, default=0) if width == 1 else 0
                places = range(first, first + width)
                if not free.issuperset(places) or self._start(number, ticket, places):
                    free.difference_update(places)

    def _start(self, number: int, ticket: Ticket, places: range) -> bool:
        if not (ticket.future.running() or ticket.future.set_running_or_notify_cancel()):
            self._forget(number)
            return False
        links = {name: x for name, x in ticket.links.items() if self._engine.holds(x.job)}

        def progress(done: int, total: int) -> None:
            if self._is_aborted:
                raise GemmateError(_CUT_SHORT)
            if ticket.progress:
                ticket.progress(done, total)

        try:
            order = Order(
                number=number,
                program=ticket.program,
                arrays=ticket.arrays(links.keys()),
                links=links,
                keep=ticket.keep,
                progress=progress,
            )
            self._engine.start(order, places.start)
        except BaseException as error:
            if isinstance(error, NoRoom) and self._has_started_any():
                self._lacks_room = True
            elif isinstance(error, NoRoom) and self._max_kept and self._give_up_outputs(0):
                return self._start(number, ticket, places)
            else:
                self._resolve(number, error)
            return False
        self._running[number] = places
        with self._changed:
            del self._waiting[number]
        return True

    def _has_started_any(self) -> bool:
        """Whether a job is running, or has ended and not yet been resolved."""
        with self._changed:
            return not self._pending.keys() <= self._waiting.keys()

    def _resolve(self, number: int, outcome: Execution | BaseException) -> None:
        ticket = self._pending[number]
        future = ticket.future
        with suppress(BaseException):  # A future lets through a callback's `SystemExit`.
            if future.running() or future.set_running_or_notify_cancel():
                if isinstance(outcome, BaseException):
                    future.set_exception(outcome)
                else:
                    self._finish(number, ticket, outcome)
        self._forget(number)

    def _finish(self, number: int, ticket: Ticket, execution: Execution) -> None:
        try:
            result = ticket.finish(execution)
        except BaseException as error:
            self._drop(number)
            ticket.future.set_exception(error)
        else:
            ticket.future.set_result(result)

    def _forget(self, number: int) -> None:
        with self._changed:
            self._waiting.pop(number, None)
            self._pending.pop(number).after.clear()  # An error's traceback may hold the ticket.
            self._changed.notify_all()

    def _give_up_outputs(self, count_left: int) -> bool:
        """The oldest first. Says whether any went."""
        with self._changed:
            needed = {link.job for each in self._pending.values() for link in each.links.values()}
        spare = [job for job in self._kept if job not in needed and job not in self._pending]
        for job in spare[: max(len(spare) - count_left, 0)]:
            self._drop(job)
        return len(spare) > count_left

    def _drop(self, job: int) -> None:
        if job in self._kept:
            del self._kept[job]
            self._engine.drop(job)
            self._lacks_room = False


def _is_well(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _is_ready(ticket: Ticket) -> bool:
    return all(map(_is_well, ticket.after.values()))


class _Inherited(GemmateError):
    """Its ``__cause__`` is the first failure, however long the chain of jobs."""


def _inherited(ticket: Ticket) -> GemmateError | None:
    for name, future in ticket.after.items():
        if not future.done() or _is_well(future):
            continue
        cause = GemmateError("it was cancelled") if future.cancelled() else future.exception()
        if isinstance(cause, _Inherited):
            cause = cause.__cause__
        text = str(cause) or type(cause).__name__
        error = _Inherited(f"input {name!r} needs a job that did not end well: {text}")
        error.__cause__ = cause
        return error
    return None
