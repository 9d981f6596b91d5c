"""A program's place in a flat DRAM: the descriptor, the code, then each region."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from copy import copy

import numpy as np

from gemmate.program.program import CONSTANTS_REGION, Program, Region, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.job import JOB_ALIGN_BYTES, job_addresses, pack_descriptor


class Layout:
    """Addresses for one job, from ``base`` up. Element 0 of a DRAM array lies at ``base``.

    ``notify`` is the job's closing write, as (address, value).
    """

    def __init__(
        self, program: Program, base: int = 0, *, notify: tuple[int, int] | None = None
    ) -> None:
        if base % JOB_ALIGN_BYTES:
            raise GemmateError(f"base = {base:#x}: must be a multiple of {JOB_ALIGN_BYTES}")
        self._image = image = image_of(program)
        self.base = base
        self.descriptor_address, streams, self.region_addresses, end = image.addresses(base)
        self.code_address = streams[0]
        self.size_bytes = end - base
        top = 1 << image.config.address_bits
        if end > top:
            raise GemmateError(
                f"the program needs {self.size_bytes} bytes of DRAM; {top - base} can be addressed"
            )
        self._notify = notify

    def moved(
        self, base: int, region_addresses: Sequence[int], code_address: int | None = None
    ) -> Layout:
        """The descriptor at ``base``, and the rest where it is said to be, or else after that."""
        layout = copy(self)
        layout.base = layout.descriptor_address = base
        usual = self.code_address + base - self.base
        layout.code_address = usual if code_address is None else code_address
        layout.region_addresses = list(region_addresses)
        return layout

    def seen_from(self, base: int) -> Layout:
        """The same addresses, for a DRAM array whose element 0 lies at ``base``."""
        layout = copy(self)
        layout.base = base
        return layout

    def dram(self, inputs: Mapping[str, Array]) -> Array:
        """A new uint8 DRAM that holds the job and its inputs, and is zero elsewhere."""
        dram = np.zeros(self.size_bytes, np.uint8)
        self.write_program(dram)
        self.write_inputs(dram, inputs)
        return dram

    def write_program(self, dram: Array) -> None:
        """Write what stays the same from run to run."""
        self.write_code(dram, *self._image.streams)
        self._write(dram, self.region_addresses[CONSTANTS_REGION], self._image.constants)

    def write_code(self, dram: Array, *streams: bytes) -> None:
        """Write the descriptor and the cores' streams: the program's, or some no longer."""
        for address, stream in zip(self.write_descriptor(dram, streams), streams, strict=True):
            self._write(dram, address, stream)

    def write_descriptor(self, dram: Array, streams: Sequence[bytes]) -> list[int]:
        """Gives where each stream must be."""
        sizes = [len(stream) for stream in streams]
        offsets = job_addresses(0, sizes, ()).streams
        addresses = [self.code_address + offset - offsets[0] for offset in offsets]
        descriptor = pack_descriptor(
            fingerprint=self._image.fingerprint,
            code_address=self.code_address,
            code_bytes=sizes[0],
            followers=list(zip(addresses, sizes, strict=True))[1:],
            regions=[(address, region.size_bytes) for address, region in self._placed],
            notify=self._notify,
        )
        self._write(dram, self.descriptor_address, descriptor)
        return addresses

    def write_inputs(
        self, dram: Array, inputs: Mapping[str, Array], placed: Container[str] = ()
    ) -> None:
        """Write each input but those already ``placed``, in the device's shape and type."""
        names = [name for name in self._image.ports("input") if name not in placed]
        if set(inputs) != set(names):
            raise GemmateError(f"got the inputs {list(inputs)}; the program takes {names}")
        for address, region in self._placed:
            if region.port and region.kind == "input" and region.port.name in names:
                array = inputs[region.port.name]
                dtype, shape = np.dtype(region.port.device_dtype), region.port.device_shape
                if (array.dtype, array.shape) != (dtype, shape):
                    raise GemmateError(
                        f"{region.label} is {array.dtype} {array.shape}; must be {dtype} {shape}"
                    )
                self._write(dram, address, array.tobytes())

    def read_outputs(self, dram: Array) -> dict[str, Array]:
        """A copy of each output, in the device's shape and type."""
        return {
            region.port.name: np.array(self._span(dram, address, region.size_bytes))
            .view(region.port.device_dtype)
            .reshape(region.port.device_shape)
            for address, region in self._placed
            if region.port and region.kind == "output"
        }

    @property
    def _placed(self) -> list[tuple[int, Region]]:
        return list(zip(self.region_addresses, self._image.regions, strict=True))

    def _write(self, dram: Array, address: int, data: bytes) -> None:
        self._span(dram, address, len(data))[:] = np.frombuffer(data, np.uint8)

    def _span(self, dram: Array, address: int, size_bytes: int) -> Array:
        return dram[address - self.base : address - self.base + size_bytes]
