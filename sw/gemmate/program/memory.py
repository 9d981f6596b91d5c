"""The memory that one assembler hands out: regions of DRAM, and tiles on chip."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from gemmate.graph.nests import dense_strides
from gemmate.graph.ports import Port, check_name
from gemmate.graph.rules import check_size
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.memory import LINE_BYTES

from .arguments import shape_of
from .elements import Elements, dtype_name, pitch_bytes
from .pools import Pool, Ring, round_up
from .program import (
    CONSTANTS_REGION,
    FIRST_PORT_REGION,
    MAX_PORTS,
    MAX_PORTS_BYTES,
    MAX_REGION_BYTES,
    SCRATCH_REGION,
    Region,
)
from .views import Allocation, View


class Memory:
    """Allocations belong to this object, which is how a foreign handle is told apart."""

    def __init__(self, elements: Elements) -> None:
        self._elements = elements
        self._ports: list[Region] = []
        self._constants: dict[bytes, int] = {}
        self._constant_pool = Pool("the constants region", MAX_REGION_BYTES, LINE_BYTES)
        self._scratch = Pool("the scratch region", MAX_REGION_BYTES, LINE_BYTES)
        geometry = elements.geometry
        aligns = geometry.word_bytes | {Buffer.TABLE: geometry.table_bytes}
        self.core = 0
        """Whose buffers new tiles lie in."""
        self._rings = {
            (core, buffer): Ring(
                f"{'each lane of ' * (buffer is Buffer.WEIGHT)}the {buffer.name.lower()} buffer",
                elements.capacity_bytes(buffer),
                aligns[buffer],
            )
            for buffer in Buffer
            for core in range(elements.config.cores)
        }

    def port(self, kind: Literal["input", "output"], port: Port) -> View:
        region = Region.of_port(kind, port)
        check_ports([*self._ports, region])
        index = FIRST_PORT_REGION + len(self._ports)
        self._ports.append(region)
        place = Allocation(
            owner=self,
            name=port.name,
            kind=kind,
            start=0,
            stop=region.size_bytes,
            region=index,
            writable=region.writable,
        )
        return _dense(place, port.device_shape, port.device_dtype)

    def constant(self, array: Array, name: str | None) -> View:
        """Equal arrays share their bytes."""
        shape = shape_of(array.shape)
        if array.nbytes > MAX_REGION_BYTES:
            raise GemmateError(f"it has {array.nbytes} bytes; the limit is {MAX_REGION_BYTES}")
        data = array.tobytes()
        if data not in self._constants:
            self._constants[data] = self._constant_pool.take(len(data))[0]
        start = self._constants[data]
        place = Allocation(
            owner=self,
            name=name,
            kind="constant",
            start=start,
            stop=start + len(data),
            region=CONSTANTS_REGION,
            writable=False,
        )
        return _dense(place, shape, array.dtype)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any], name: str | None) -> View:
        start, stop = self._scratch.take(math.prod(shape) * dtype.itemsize)
        place = Allocation(
            owner=self, name=name, kind="scratch", start=start, stop=stop, region=SCRATCH_REGION
        )
        return _dense(place, shape, dtype)

    def tile(
        self,
        buffer: Buffer,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        name: str | None,
        start: int | None = None,
    ) -> View:
        """With a ``start``, the caller manages the buffer, and never frees the tile."""
        elements, kind = self._elements, f"{buffer.name.lower()} tile"
        if dtype not in elements.dtypes[buffer]:
            allowed = " or ".join(map(dtype_name, elements.dtypes[buffer]))
            raise GemmateError(f"dtype = {dtype_name(dtype)}: {kind}s hold {allowed}")
        lanes = elements.config.block_out if buffer is Buffer.WEIGHT else 0
        if len(shape) < (least := 2 if lanes else 1):
            raise GemmateError(f"shape = {shape}: {kind}s have at least {least} axes")
        pitch = pitch_bytes(buffer, dtype)
        stored = [*shape[:-1], round_up(shape[-1], elements.unit_bytes(buffer, dtype) // pitch)]
        if lanes:
            stored[0] = -(-shape[0] // lanes)
        size_bytes = math.prod(stored) * pitch
        ring = self._rings[self.core, buffer]
        start, stop = ring.take(size_bytes) if start is None else (start, start + size_bytes)
        place = Allocation(
            owner=self,
            name=name,
            kind=kind,
            start=start,
            stop=stop,
            buffer=buffer,
            core=self.core,
            lanes=lanes,
        )
        return View(place, dtype, start, shape, dense_strides(tuple(stored), pitch))

    def free(self, view: View) -> None:
        place = view.allocation
        if place.buffer is None and place.region != SCRATCH_REGION:
            raise GemmateError(f"{view} cannot be freed; only tiles and scratch can")
        pool = self._scratch if place.buffer is None else self._rings[place.core, place.buffer]
        pool.release(place.start, place.stop)
        place.freed = True

    def regions(self) -> tuple[Region, ...]:
        return (
            Region("constants", self._constant_pool.peak_bytes),
            Region("scratch", self._scratch.peak_bytes),
            *self._ports,
        )

    def constants(self) -> bytes:
        return b"".join(
            part for data in self._constants for part in (data, bytes(-len(data) % LINE_BYTES))
        )

    def constant_spans(self) -> tuple[tuple[int, int], ...]:
        return tuple((start, len(data)) for data, start in self._constants.items())


def check_ports(regions: list[Region]) -> None:
    """Refuse inputs and outputs that are too many or too large, or a bad or repeated name."""
    if len(regions) > MAX_PORTS:
        raise GemmateError(
            f"the job has {len(regions)} inputs and outputs; the limit is {MAX_PORTS}"
        )
    labels = [region.label for region in regions]
    for region in regions:
        if port := region.port:
            check_name(port.name)
            if port.converted:
                check_size(region.label, port.shape)
        if labels.count(region.label) > 1:
            raise GemmateError(f"there is already an {region.label}")
        if region.size_bytes > MAX_REGION_BYTES:
            raise GemmateError(
                f"{region.label} has {region.size_bytes} bytes; the limit is {MAX_REGION_BYTES}"
            )
    if (total_bytes := sum(region.size_bytes for region in regions)) > MAX_PORTS_BYTES:
        raise GemmateError(
            f"the inputs and outputs have {total_bytes} bytes; the limit is {MAX_PORTS_BYTES}"
        )


def _dense(place: Allocation, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
    return View(place, dtype, place.start, shape, dense_strides(shape, dtype.itemsize))
