"""A program that stays in a device's memory from run to run."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from gemmate.devices.backend import Execution, Progress
from gemmate.devices.driver import Driver
from gemmate.devices.job import Job, execution_of
from gemmate.devices.layout import Layout
from gemmate.devices.residue import reads_back
from gemmate.program.program import CONSTANTS_REGION, Image, Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES
from gemmate_hw.spec.job import DESCRIPTOR_BYTES

from .pool import Pool, allocated_bytes, free

_Allocate: TypeAlias = Callable[[Sequence[int]], list[Any]]
_FIXED, _INPUTS, _OUTPUTS = range(3)
_BUFFER_OF = {"constants": _FIXED, "scratch": _FIXED, "input": _INPUTS, "output": _OUTPUTS}
_STUDIED: WeakKeyDictionary[Image, tuple[Job, bool]] = WeakKeyDictionary()
"""So that to load a program again is only to copy it."""


def resident_bytes(program: Program) -> int:
    """What it takes of a board's memory."""
    layout = Layout(program)
    return allocated_bytes(_plan(program, layout.region_addresses[0])[0])


def _plan(
    program: Program, head_bytes: int, elsewhere: Container[int] = ()
) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """Each buffer's size, and the buffer and offset of each region that does not lie elsewhere."""
    addresses = Layout(program).region_addresses
    ends, places = [head_bytes, 0, 0], {}
    for at, region in enumerate(image_of(program).regions):
        if at not in elsewhere:
            index = _BUFFER_OF[region.kind]
            offset = ends[index] + (addresses[at] - ends[index]) % AXI_PAGE_BYTES
            ends[index] = offset + region.size_bytes
            places[at] = index, offset
    return ends, places


class Frame:
    """What one job at a time can use: a descriptor with its scratch, inputs and outputs."""

    def __init__(
        self,
        image: Image,
        layout: Layout,
        pool: Pool,
        buffers: Sequence[Any],
        linked: Container[str] = (),
    ) -> None:
        self._image, self._pool, self._linked = image, pool, linked
        self._buffers = dict(enumerate(buffers))
        self._layouts = [layout.seen_from(int(buffer.device_address)) for buffer in buffers]
        self.descriptor_address = layout.descriptor_address
        self.buffers: list[Any] = []
        """Those that are its own to free, and not a resident's."""

    def wipe(self, *, with_program: bool) -> None:
        """Nothing that the buffers' last owner left stays in scratch and outputs."""
        fixed, outputs, layout = (
            self._buffers[_FIXED],
            self._buffers[_OUTPUTS],
            self._layouts[_FIXED],
        )
        fixed[:] = 0
        if with_program:
            layout.write_program(fixed)
        else:
            layout.write_descriptor(fixed, self._image.streams)
        self._pool.flush(fixed)
        outputs[:] = 0
        self._pool.flush(outputs)  # Or the cache could write those zeros over a result.

    def write_inputs(self, arrays: Mapping[str, Array]) -> None:
        self._layouts[_INPUTS].write_inputs(self._buffers[_INPUTS], arrays, self._linked)
        self._pool.flush(self._buffers[_INPUTS])

    def read_outputs(self) -> dict[str, Array]:
        self._pool.invalidate(self._buffers[_OUTPUTS])
        return self._layouts[_OUTPUTS].read_outputs(self._buffers[_OUTPUTS])

    def address_of(self, output: str) -> int:
        return self._layouts[_OUTPUTS].region_addresses[_region_of(self._image, "output", output)]

    def keep_only_outputs(self) -> None:
        self.buffers = [self._buffers[_OUTPUTS]]
        free([self._buffers.pop(_FIXED), self._buffers.pop(_INPUTS)])


class Resident:
    """Three buffers: the inputs, the outputs, and all that the host never touches again.

    Each region lies where in its page it would on the simulator, so that its bursts are the ones
    that the cycle model counted. A job that is not ``timed`` may take any number of cycles.
    """

    def __init__(self, program: Program, pool: Pool, allocate: _Allocate, *, timed: bool) -> None:
        flat, image = Layout(program), image_of(program)
        if image not in _STUDIED:
            _STUDIED[image] = Job.of(program, timed=True), reads_back(image)
        job, self._reads_back = _STUDIED[image]
        self.job = job if timed else replace(job, limit_cycles=None)
        self._pool, self._is_used = pool, False
        sizes_bytes, places = _plan(program, flat.region_addresses[0])
        self.buffers = allocate(sizes_bytes)
        addresses = _addresses(self.buffers, places)
        self._layout = flat.moved(int(self.buffers[_FIXED].device_address), [*addresses.values()])
        self.frame = Frame(image, self._layout, pool, self.buffers)

    def load(self) -> None:
        self.frame.wipe(with_program=True)

    def refresh(self) -> None:
        """Before a job in its own frame, while no other job reads its code."""
        if self._is_used and self._reads_back:
            self.load()
        self._is_used = True

    def new_frame(self, program: Program, allocate: _Allocate, links: Mapping[str, int]) -> Frame:
        """One that shares its code and constants. ``links`` has the addresses of some inputs."""
        image, layout = image_of(program), self._layout
        shared = {_region_of(image, "input", name): address for name, address in links.items()}
        shared[CONSTANTS_REGION] = layout.region_addresses[CONSTANTS_REGION]
        sizes_bytes, places = _plan(program, DESCRIPTOR_BYTES, shared)
        buffers = allocate(sizes_bytes)
        try:
            addresses = [x for _, x in sorted((shared | _addresses(buffers, places)).items())]
            moved = layout.moved(
                int(buffers[_FIXED].device_address), addresses, layout.code_address
            )
            frame = Frame(image, moved, self._pool, buffers, links)
            frame.wipe(with_program=False)
        except BaseException:
            free(buffers)
            raise
        frame.buffers = buffers
        return frame

    def run(
        self,
        driver: Driver,
        arrays: Mapping[str, Array],
        progress: Progress | None,
        cue: Callable[[], None] | None = None,
    ) -> Execution:
        """Run it on settled hardware. The job starts as ``cue`` returns."""
        self.refresh()
        self.frame.write_inputs(arrays)
        if cue:
            cue()
        report = self.job.run(driver, self.frame.descriptor_address, progress)
        return execution_of(report, self.frame.read_outputs())


def _addresses(buffers: Sequence[Any], places: Mapping[int, tuple[int, int]]) -> dict[int, int]:
    return {
        at: int(buffers[index].device_address) + offset for at, (index, offset) in places.items()
    }


def _region_of(image: Image, kind: str, name: str) -> int:
    regions = enumerate(image.regions)
    return next(at for at, x in regions if x.kind == kind and x.port and x.port.name == name)
