"""A submitted job, and its outputs as the inputs of others."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from gemmate.devices.backend import Execution, Progress
from gemmate.devices.engine import Link
from gemmate.devices.job_queue import JobQueue, Ticket
from gemmate.graph.host import Started
from gemmate.graph.ports import as_array, check_names
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError, brief

from .links import obstacle
from .result import Result, result_of

MAX_KEPT = 16
"""Ended jobs whose outputs stay on the device, besides those that a job waits for."""


class Job(Future[Result]):
    """The future that :meth:`Device.submit` returns."""

    _number: int
    _start_cycle: int | None = None

    def __init__(self, program: Program, owner: object) -> None:
        super().__init__()
        self._program, self._owner = program, owner

    def output(self, name: str, *, on_device: bool = False) -> Output:
        """Stands for ``result().outputs[name]`` among the inputs of ``submit``.

        The device reads it in place if it can. With ``on_device``, it must.
        """
        if not isinstance(name, str) or name not in self._program.outputs:
            raise GemmateError(
                f"the job has no output {brief(name)}; it has {list(self._program.outputs)}"
            )
        return Output(self, name, on_device)

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("it is a future; give `submit` its `output(name)`")


class Output:
    """An array that a job is yet to give."""

    def __init__(self, job: Job, name: str, on_device: bool) -> None:
        self._job, self._name, self._on_device = job, name, on_device

    def __repr__(self) -> str:
        return f"<output {self._name!r} of {self._job!r}>"

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("only `submit` takes a job's output; `result().outputs` has the array")


def submit(
    queue: JobQueue, owner: object, program: Program, inputs: Any, progress: Progress | None
) -> Job:
    """``owner`` tells this device's jobs from another's."""
    fed = _fed(program, inputs)
    links = {}
    for name, output in fed.items():
        source = output._job
        if source._owner is not owner:
            reason: str | None = "it comes from another device"
        else:
            reason = obstacle(source._program, output._name, program, name)
        if reason is None:
            links[name] = Link(source._number, output._name)
        elif output._on_device:
            raise GemmateError(f"input {name!r} cannot stay on the device: {reason}")
    job = Job(program, owner)
    steps = _HostSteps(job, inputs, fed, is_linked=len(links) == len(fed))
    ticket = Ticket(
        future=job,
        program=program,
        arrays=steps.arrays,
        finish=steps.finish,
        after=steps.sources,
        links=links,
        keep=bool(image_of(program).ports("output")),
        progress=progress,
    )
    job._number = queue.submit(ticket)
    return job


def span_cycles(jobs: Collection[Job]) -> int:
    """On a simulator's clock, from the first start to the last end."""
    spans = [(job.result().cycles, job._start_cycle) for job in jobs]
    timed = [(start, start + cycles) for cycles, start in spans if cycles and start is not None]
    if not timed or len(timed) < len(spans):
        raise GemmateError("only jobs on `verilator` have a clock in common")
    return max(end for _, end in timed) - min(start for start, _ in timed)


def _fed(program: Program, inputs: Any) -> dict[str, Output]:
    """The inputs that other jobs give, once their names, shapes and types are checked."""
    items = inputs.items() if isinstance(inputs, Mapping) else ()
    fed = {name: value for name, value in items if isinstance(value, Output)}
    if fed:
        graph = image_of(program).graph
        fixed = dict(graph.host.fixed if graph and graph.host else ()).keys() - fed.keys()
        check_names(program.inputs, {name: None for name in inputs if name not in fixed})
    for name, output in fed.items():
        given = output._job._program.outputs[output._name]
        program.inputs[name].check_input(given.shape, given.dtype)
    return fed


class _HostSteps:
    """Those before the job run at once, on the caller's thread, unless they need another's output.

    Either way, the caller may then reuse its arrays.
    """

    def __init__(
        self, job: Job, inputs: Any, fed: Mapping[str, Output], *, is_linked: bool
    ) -> None:
        self._job, self._program = job, job._program
        self.sources: dict[str, Future[Any]] = {name: each._job for name, each in fed.items()}
        self._fed = {name: (each._name, each._on_device) for name, each in fed.items()}
        self._interface, ports = image_of(self._program).interface, self._program.inputs
        self._linked: tuple[str, ...] = ()
        self._given = inputs
        if fed:
            self._given = {
                name: np.array(
                    ports[name].checked(value) if name in ports else as_array(name, value)
                )
                for name, value in inputs.items()
                if name not in fed
            }
        self._started: Started
        if is_linked:
            blanks = {name: np.zeros(ports[name].shape, ports[name].dtype) for name in fed}
            arrays, values = self._interface.start(self._given | blanks if fed else inputs)
            self._started = Started(arrays, {name: np.array(x) for name, x in values.items()})

    def arrays(self, linked: Collection[str]) -> dict[str, Array]:
        self._linked = tuple(linked)
        if len(linked) < len(self._fed):
            values = {}
            for name, (output, on_device) in self._fed.items():
                if on_device and name not in linked:
                    raise GemmateError(
                        f"input {name!r} is no longer on the device, which keeps the outputs of "
                        f"the last {MAX_KEPT} jobs, while it has room"
                    )
                values[name] = self.sources[name].result().outputs[output]
            self._started = self._interface.start(self._given | values)
        return {name: array for name, array in self._started.arrays.items() if name not in linked}

    def finish(self, execution: Execution) -> Result:
        self._job._start_cycle = execution.start_cycle
        return result_of(self._program, self._started, execution, on_device=self._linked)
