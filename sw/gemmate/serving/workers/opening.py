"""From the names of devices to workers."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Protocol
from weakref import WeakKeyDictionary

from gemmate.api.arguments import PathLike
from gemmate.api.backends import PYNQ, SIMULATIONS, open_backend
from gemmate.devices.backend import NO_QOS, Lost, Qos
from gemmate.devices.remote import wire
from gemmate.devices.remote.lease import LeasedBackend
from gemmate.program.program import Program
from gemmate.serving.control.contract import Model, Profile, Worker
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, brief

from .child import Child
from .cores import core_workers
from .device import DeviceWorker, Link
from .emulated import EmulatedWorker, Pace, load_bytes_per_s
from .profiles import Profiler
from .strand import Strand

EMULATED = "emulated"
LOCAL_DEVICES = (*SIMULATIONS, PYNQ, EMULATED)
MAX_WORKERS = 64


class OpenWorker(Worker, Protocol):
    config: Config

    async def prepare(self, model: Model) -> None:
        """Do the slow part of ``profile``, before any other use of the model."""

    async def close(self) -> None:
        """Workers that were opened together are closed together."""


async def open_workers(
    devices: Sequence[str],
    config: Config | None,
    *,
    loop: asyncio.AbstractEventLoop,
    token: str | None = None,
    capacity_bytes: int | None = None,
    bitstream: PathLike | None = None,
    qos: Qos | None = None,
    apart: bool = False,
) -> list[OpenWorker]:
    """A worker for each device, or none. Without ``capacity_bytes``, each device names its own.

    ``config`` is the simulations'; a board and an agent have their own. An agent that is down gives
    a worker that is lost. It is taken to be like the first agent that is up, or else ``config``.
    With ``apart``, a device gives a worker for each core, unless it runs one job after another.
    """
    _check(devices, config, capacity_bytes, bitstream, qos)
    limit_bytes = max(capacity_bytes or 0, wire.DEFAULT_LIMIT_BYTES)
    names = [
        f"{device}-{devices[:at].count(device)}" if devices.count(device) > 1 else device
        for at, device in enumerate(devices)
    ]
    links: dict[str, Link] = {}
    for name, device in zip(names, devices, strict=True):
        if device == PYNQ:
            links[name] = Link(Child(PYNQ, None, limit_bytes, {"bitstream": bitstream, "qos": qos}))
        elif device in SIMULATIONS:
            options = {} if device == "golden" else {"qos": qos}
            links[name] = Link(Child(device, config, limit_bytes, options))
        elif device != EMULATED:
            links[name] = Link(device, token)
    found = await _connect(links, has_config=config is not None)
    agents = [x for name, x in found.items() if "://" in name and isinstance(x, LeasedBackend)]
    profiler, workers = Profiler(), list[OpenWorker]()
    for name in names:
        if name not in links:
            assert config
            workers.append(_Emulated(name, config, capacity_bytes or limit_bytes, profiler, loop))
            continue
        backend = each if isinstance(each := found[name], LeasedBackend) else None
        like = backend or next(iter(agents), None)
        hardware = like.config if like else config
        assert hardware
        worker = DeviceWorker(
            name,
            links[name],
            backend,
            config=hardware,
            capacity_bytes=capacity_bytes or (like.offered_bytes if like else limit_bytes),
            profiler=profiler,
            loop=loop,
            trouble="" if backend else str(each),
        )
        if apart and hardware.cores > 1 and not (like and like.kind == "golden"):
            workers += core_workers(worker, loop)
        else:
            workers.append(worker)
    return workers


def _check(
    devices: Sequence[str],
    config: Config | None,
    capacity_bytes: int | None,
    bitstream: PathLike | None,
    qos: Qos | None,
) -> None:
    if not 1 <= len(devices) <= MAX_WORKERS:
        raise GemmateError(f"{len(devices):,} devices; a server takes from 1 to {MAX_WORKERS}")
    for device in devices:
        if device not in LOCAL_DEVICES and "://" not in device:
            raise GemmateError(
                f"device = {brief(device)}: must be one of {', '.join(LOCAL_DEVICES)}, "
                "or an agent's URL, as http://HOST:PORT"
            )
        if device in (*SIMULATIONS, EMULATED):
            if config is None:
                raise GemmateError(f"the {device} device needs a config")
        elif devices.count(device) > 1:
            raise GemmateError("a board or an agent is named twice; only a simulation can be")
    if capacity_bytes is not None and capacity_bytes < 1:
        raise GemmateError(f"a capacity of {capacity_bytes:,} bytes; it must be positive")
    if bitstream is not None and PYNQ not in devices:
        raise GemmateError("only `pynq` takes a bitstream; give an agent its own --bitstream")
    if qos is not None and not {"verilator", PYNQ} & set(devices):
        raise GemmateError(NO_QOS)


async def _connect(
    links: Mapping[str, Link], *, has_config: bool
) -> dict[str, LeasedBackend | BaseException]:
    """All at once. Only an agent may be down, and only if its hardware can be guessed."""
    strands = {name: Strand() for name in links}
    attempts = {name: strands[name].start(link.connect) for name, link in links.items()}
    try:
        outcomes = map(asyncio.wrap_future, attempts.values())
        results = await asyncio.gather(*outcomes, return_exceptions=True)
        found = dict(zip(links, results, strict=True))
        errors = {name: x for name, x in found.items() if isinstance(x, BaseException)}
        is_known = has_config or any("://" in name for name in found.keys() - errors.keys())
        for name, error in errors.items():
            if "://" not in name and isinstance(error, GemmateError):
                raise GemmateError(f"device {name}: {error}")
            if not isinstance(error, Lost):
                raise error
            if not is_known:
                raise GemmateError(f"{error} (with --config, the server starts without it)")
    except BaseException:
        for attempt in attempts.values():
            attempt.add_done_callback(_hang_up)
        await asyncio.gather(*(asyncio.to_thread(link.close) for link in links.values()))
        raise
    finally:
        for strand in strands.values():
            strand.stop()
    return found


def _hang_up(outcome: Future[LeasedBackend]) -> None:
    if not outcome.cancelled() and not outcome.exception():
        outcome.result().close()


class _Emulated(EmulatedWorker):
    """Each distinct program is timed once in the RTL."""

    def __init__(
        self,
        name: str,
        config: Config,
        capacity_bytes: int,
        profiler: Profiler,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.config, self._profiler = config, profiler
        self._timed: WeakKeyDictionary[Model, tuple[Profile | None, dict[int, Pace]]]
        self._timed = WeakKeyDictionary()
        super().__init__(
            name,
            loop,
            capacity_bytes=capacity_bytes,
            load_bytes_per_s=load_bytes_per_s(config),
            profile=lambda model: self._timed[model][0],
            pace=lambda model, batch: self._timed[model][1][batch],
        )

    async def prepare(self, model: Model) -> None:
        profiler, config = self._profiler, self.config
        if (prepared := await profiler.prepare(model, config)) is None:
            self._timed[model] = None, {}
            return
        programs = prepared.programs.items()
        paces = await profiler.strand.call(
            lambda: {batch: profiler.once(_pace, program, config) for batch, program in programs}
        )
        self._timed[model] = prepared.profile, paces

    async def close(self) -> None:
        self.hang()
        self._profiler.close()


def _pace(program: Program, config: Config) -> Pace:
    with closing(open_backend("verilator", config)) as backend:
        return Pace.measure(backend, program)
