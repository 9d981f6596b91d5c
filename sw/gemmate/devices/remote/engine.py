"""Queued jobs on an agent's device. Each has a thread and a connection while it is under way."""

from __future__ import annotations

import secrets
import selectors
import threading
from contextlib import ExitStack
from queue import SimpleQueue
from typing import TYPE_CHECKING
from weakref import WeakSet

from gemmate.devices.backend import Execution
from gemmate.devices.engine import Ended, Engine, Order
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.errors import GemmateError

from . import wire
from .client import Client

if TYPE_CHECKING:
    from .backend import RemoteBackend

_JOBS_PER_CORE = 2
"""So that one's input crosses the network while another runs."""


class RemoteEngine(Engine):
    """The agent picks the cores."""

    rings = True

    def __init__(self, backend: RemoteBackend, client: Client) -> None:
        self._backend, self._client = backend, client
        self.places = _JOBS_PER_CORE * backend.config.cores
        self._session, self._connection = "", ExitStack()
        self._watch: selectors.BaseSelector | None = None
        self._introduced: WeakSet[Program] = WeakSet()
        self._outputs: dict[int, list[str]] = {}
        """Of each job that is kept."""
        self._ended: SimpleQueue[tuple[Order, str | None, Execution | BaseException]]
        self._ended = SimpleQueue()
        self._reporting = threading.Lock()

    def start(self, order: Order, place: int) -> None:
        inputs = list(image_of(order.program).ports("input"))
        options: dict[str, object] = {
            f"link{inputs.index(name)}": f"{job}.{self._outputs[job].index(output)}"
            for name, (job, output) in order.links.items()
        }
        if not order.links and not self._is_connected():
            self._connect()
        if order.program not in self._introduced:  # Or each of its jobs would send it.
            self._backend.introduce(order.program)
            self._introduced.add(order.program)
        options |= {"session": self._session} | ({"job": order.number} if order.keep else {})
        threading.Thread(target=self._run, args=[order, options], daemon=True).start()

    def poll(self) -> Ended:
        ended: Ended = []
        while not self._ended.empty():
            order, session, outcome = self._ended.get()
            if session == self._session:
                self._outputs[order.number] = list(image_of(order.program).ports("output"))
            ended.append((order.number, outcome))
        return ended

    def holds(self, job: int) -> bool:
        return job in self._outputs and self._is_connected()

    def drop(self, job: int) -> None:
        if self.holds(job):
            query = {"session": self._session, "job": job}
            try:
                self._client.ask("POST", wire.FREE, lambda _: None, query=query)
            except GemmateError:
                self.close()  # That frees them all.
        self._outputs.pop(job, None)

    def close(self) -> None:
        """A job's thread hangs up at its next report of progress, and the agent then stops it."""
        self._connection.close()
        self._session, self._watch, self._outputs = "", None, {}

    def _is_connected(self) -> bool:
        return self._watch is not None and not self._watch.select(0)

    def _connect(self) -> None:
        self.close()
        query = {"session": (session := secrets.token_hex(16))}
        fileno = self._client.ask(
            "POST", wire.SESSION, lambda x: x.rest.fileno(), query=query, keep=self._connection
        )
        watch = self._connection.enter_context(selectors.DefaultSelector())
        watch.register(fileno, selectors.EVENT_READ)
        self._session, self._watch = session, watch

    def _run(self, order: Order, options: dict[str, object]) -> None:
        def progress(done: int, total: int) -> None:
            with self._reporting:
                order.progress(done, total)

        try:
            execution, is_kept = self._backend.share(
                order.program, order.arrays, progress, order.links, **options
            )
            self._ended.put((order, str(options["session"]) if is_kept else None, execution))
        except BaseException as error:
            self._ended.put((order, None, error))
        self.ring()
