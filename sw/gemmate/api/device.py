"""Opening a device, and running programs on it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from gemmate.compiler.matmul import compile_matmul
from gemmate.devices.backend import Backend, Progress, Qos
from gemmate.devices.job_queue import CLOSED, MAX_PENDING, JobQueue
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from .arguments import PathLike, as_config, check_program
from .backends import check_device_name, check_hardware, open_backend
from .futures import MAX_KEPT, Job, span_cycles, submit
from .result import Result, result_of


class Device:
    """An accelerator, which any thread may use. Get one from :func:`open_device`."""

    def __init__(self, backend: Backend, progress: Progress | None) -> None:
        self._backend: Backend | None = backend
        self._config = backend.config
        self._progress = progress
        self._queue, self._owner = JobQueue(backend, MAX_KEPT), object()
        weakref.finalize(self, self._queue.retire).atexit = False

    @property
    def config(self) -> Config:
        """The accelerator, and the memory behind it."""
        return self._config

    def run(
        self,
        program: Program,
        inputs: Mapping[str, Any],
        *,
        check: bool = False,
        power: bool = False,
    ) -> Result:
        """Run a program on arrays with the names, shapes and types of ``program.inputs``.

        It waits for the jobs submitted so far, and then has the device to itself.
        With ``check``, all of DRAM must end as on the golden device. If it does not, the error
        names the first instruction that goes wrong. With ``power``, a board that has power rails
        then repeats the job for some seconds, to measure its energy.
        """
        backend = self._open_backend()
        check_program(program)
        check_hardware(program.config, self._config)
        started = image_of(program).interface.start(inputs)
        execute = backend.check if check else backend.execute
        with self._queue.exclusive():
            execution = execute(program, started.arrays, self._progress)
            metered = power and backend.power_rails
            drawn = backend.measure_power(program, started.arrays) if metered else None
        for rail, watts in drawn.rails.items() if drawn else ():
            if watts <= 0:  # PYNQ gives 0 for a sensor that it cannot read.
                warnings.warn(
                    f"the rail {rail} reads {watts:g} W, so the energy may be too low", stacklevel=2
                )
        return result_of(program, started, execution, drawn)

    def submit(self, program: Program, inputs: Mapping[str, Any]) -> Job:
        """Queue a job, and give a future of its result. It runs once its inputs and cores are free.

        An input may be an earlier future's ``output(name)``. With too many jobs pending, this
        waits for one to end.
        """
        self._open_backend()
        check_program(program)
        check_hardware(program.config, self._config)
        return submit(self._queue, self._owner, program, inputs, self._progress)

    def matmul(self, a: Any, b: Any) -> Array:
        """``a @ b`` for integer arrays, with ``b`` as the weights. It is exact, or refused."""
        self._open_backend()
        job = compile_matmul(a, b, self._config)
        return job.product(self.run(job.program, job.inputs).outputs)

    def close(self, *, cancel: bool = False) -> None:
        """Wait for the pending jobs, or ``cancel`` them, and release the device.

        Ctrl-C cancels them too. Closing it again does nothing.
        """
        try:
            self._queue.close(cancel=cancel)
        finally:
            if self._queue.is_closed:
                backend, self._backend = self._backend, None
                if backend is not None:
                    backend.close()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(cancel=kind is not None)

    def _open_backend(self) -> Backend:
        if self._backend is None:
            raise GemmateError(CLOSED)
        return self._backend


def open_device(
    name: str,
    config: Config | PathLike | None = None,
    *,
    memory: str | Mapping[str, float] | None = None,
    progress: Progress | None = None,
    bitstream: PathLike | None = None,
    token: str | None = None,
    qos: Qos | None = None,
) -> Device:
    """Open ``"golden"`` (numpy), ``"verilator"`` (the RTL), ``"pynq"`` or an agent's URL.

    The last two know their config, and refuse a ``config`` for other hardware. ``bitstream`` is
    the ``.bit`` to load on them, and ``token`` is the agent's. ``memory`` replaces a simulation's
    DRAM. ``progress`` is called during each job with the instructions retired and their total.
    ``qos`` is the AxQOS of every memory port, or a list with each one's.
    """
    check_device_name(name)
    if progress is not None and not callable(progress):
        raise GemmateError(f"progress = {progress!r:.80}: must be a function of (done, total)")
    wanted = None if config is None else as_config(config)
    backend = open_backend(name, wanted, memory=memory, bitstream=bitstream, token=token, qos=qos)
    return Device(backend, progress)


def backend_of(device: Device) -> Backend:
    return device._open_backend()


def run_together(
    device: Device, jobs: Iterable[tuple[Program, Mapping[str, Any]]]
) -> tuple[list[Result], int]:
    """On `verilator`, the results, and the cycles from the first start to the last end.

    All the jobs are queued before one starts, so every figure is the same each time.
    """
    if len(jobs := list(jobs)) > MAX_PENDING:
        raise GemmateError(f"{len(jobs):,} jobs; at most {MAX_PENDING} can be pending")
    with device._queue.exclusive():
        futures = [device.submit(program, inputs) for program, inputs in jobs]
    return [future.result() for future in futures], span_cycles(futures)
