"""A worker for each core of one device. They share its connection, and split its memory."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from gemmate.serving.control.contract import Failure, Model, Profile, Ran, Tensors
from gemmate_hw.spec.errors import GemmateError

from .device import DeviceWorker

_Done = Callable[[Failure | None], None]


def core_workers(device: DeviceWorker, loop: asyncio.AbstractEventLoop) -> list[CoreWorker]:
    return _Crew(device, loop).workers


class _Crew:
    """All are lost together. The first to be revived connects for the others."""

    def __init__(self, device: DeviceWorker, loop: asyncio.AbstractEventLoop) -> None:
        self.device, self.loop = device, loop
        self.workers = [CoreWorker(self, index) for index in range(device.config.cores)]
        self.failure: Failure | None = None
        """The latest loss."""
        self._reviving: dict[CoreWorker, _Done] = {}
        device.watch(self._lose)

    def revive(self, worker: CoreWorker, done: _Done) -> None:
        if worker.is_up:  # It seems to hang, and only a new connection stops its job.
            worker.is_up = False
            self._lose(Failure(f"{worker.name} was restarted, and its device with it", lost=True))
        elif self.device.is_connected:
            self.loop.call_soon(self._welcome, worker, done)
            return
        elif self._reviving and worker not in self._reviving:
            self._reviving[worker] = done
            return
        self._reviving[worker] = done
        self.device.revive(self._tried)

    def _tried(self, failure: Failure | None) -> None:
        waiting, self._reviving = self._reviving, {}
        self.failure = failure or self.failure
        for worker, done in waiting.items():
            self._welcome(worker, done)

    def _welcome(self, worker: CoreWorker, done: _Done) -> None:
        worker.is_up = self.device.is_connected
        done(None if worker.is_up else self.failure)

    def _lose(self, failure: Failure) -> None:
        self.failure = failure
        losers = [worker for worker in self.workers if worker.is_up]
        for worker in losers:
            worker.is_up = False
        for worker in losers:
            worker.lost(failure)


class CoreWorker:
    """Each has one job in hand at most, so a core is always free for it, if not always the same."""

    emulated = False
    overlaps = True

    def __init__(self, crew: _Crew, index: int) -> None:
        self._crew, self._device, self._index = crew, crew.device, index
        self.config, self.name = crew.device.config, f"{crew.device.name}#{index}"
        self.capacity_bytes = crew.device.capacity_bytes // self.config.cores
        self.is_up = True
        self.lost: Callable[[Failure], None] = lambda _: None
        self._copies: WeakKeyDictionary[Model, Model] = WeakKeyDictionary()
        """So that it loads and evicts memory of its own."""

    async def prepare(self, model: Model) -> None:
        if (cores := max(program.cores for program in model.programs.values())) > 1:
            raise GemmateError(
                f"it takes {cores} cores, and each core of {self._device.name} is a worker; "
                "serve with --mode together, or compile it with --mode apart at batch 1"
            )
        self._copies[model] = copy = replace(model)
        await self._device.prepare(copy)

    def watch(self, lost: Callable[[Failure], None]) -> None:
        self.lost = lost
        if not self.is_up and self._crew.failure:
            lost(self._crew.failure)

    def profile(self, model: Model) -> Profile | None:
        """A load may wait for one of each other core's."""
        if (found := self._device.profile(self._copies[model])) is None:
            return None
        load_s = found.load_s * self.config.cores
        first_load_s = found.first_load_s * self.config.cores
        return replace(
            found, load_s=load_s, first_load_s=first_load_s, send_s=max(found.send_s, load_s)
        )

    def load(self, model: Model, done: _Done) -> None:
        self._device.load(self._copies[model], done)

    def evict(self, model: Model) -> None:
        self._device.evict(self._copies[model])

    def run(
        self,
        model: Model,
        batch: int,
        inputs: Sequence[Tensors],
        done: Callable[[Ran | Failure], None],
    ) -> None:
        self._device.run(self._copies[model], batch, inputs, done, share=self._index)

    def revive(self, done: _Done) -> None:
        self._crew.revive(self, done)

    async def close(self) -> None:
        if self._index == 0:
            await self._device.close()
