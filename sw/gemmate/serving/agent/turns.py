"""Work that takes turns on one thread, in the order of its arrival."""

from __future__ import annotations

import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from traceback import clear_frames
from typing import Any

from gemmate.devices.backend import Lost, Progress


class Abandoned(Exception):
    """Nobody waits for the work any more."""


class Turn:
    """One piece of work. It is called with a function to report its progress to.

    If it gives a future, the next turn starts, and this one ends as that future does.
    """

    def __init__(self, work: Callable[[Progress], Any]) -> None:
        self._work, self._abandoned = work, False
        self.outcome: Future[Any] = Future()
        self.progress = 0, 0
        self._sequel: Future[Any] | None = None

    def abandon(self) -> None:
        """If it has not started, it never will. If it has, its next report stops it."""
        self._abandoned = True
        self.outcome.cancel()
        if sequel := self._sequel:
            sequel.cancel()

    def take(self) -> None:
        if not self.outcome.set_running_or_notify_cancel():
            return
        try:
            if isinstance(result := self._work(self._report), Future):
                self._sequel = result
                result.add_done_callback(partial(_hand_over, weakref.ref(self), self.outcome))
            else:
                self.outcome.set_result(result)
        except Exception as error:
            # The traceback's frames refer to this turn, which would make a cycle.
            clear_frames(error.__traceback__)
            self.outcome.set_exception(error)
            del self

    def _report(self, done: int, total: int) -> None:
        if self._abandoned:
            raise Abandoned
        self.progress = done, total


def _hand_over(turn: weakref.ref[Turn], outcome: Future[Any], sequel: Future[Any]) -> None:
    if waiting := turn():
        waiting._sequel = None
    if error := Lost("the agent is stopping") if sequel.cancelled() else sequel.exception():
        outcome.set_exception(error)
    else:
        outcome.set_result(sequel.result())


class Turns:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Turn | None] = queue.SimpleQueue()

    def submit(self, work: Callable[[Progress], Any]) -> Turn:
        self._waiting.put(turn := Turn(work))
        return turn

    def serve(self) -> None:
        """Do the work on this thread, until :meth:`stop`."""
        while turn := self._waiting.get():
            turn.take()
            del turn  # It holds a job's inputs and outputs.

    def stop(self) -> None:
        """Once the work that is waiting has been done."""
        self._waiting.put(None)
