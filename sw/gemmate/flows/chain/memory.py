"""Where a pipeline lies in the memory that its two accelerators share.

From the base up: each slot's busy word; for each half, each slot's descriptor and code, and the
constants; and then, outside the image, each half's scratch and each slot's tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmate.devices.layout import Layout
from gemmate.program.program import CONSTANTS_REGION, SCRATCH_REGION, Program, image_of
from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.job import JOB_ALIGN_BYTES
from gemmate_hw.spec.registers import CONTROL_ADDRESS_BITS, REGISTERS

HALVES = ("first", "second")
_CONTROL_BYTES = 1 << CONTROL_ADDRESS_BITS


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a chain must know of the system around it."""

    base: int
    second_control: int
    """The second's control port, as the first's store port sees it."""
    slots: int

    def check(self, configs: Sequence[Config], size_bytes: int = 1) -> None:
        """Refuse it for a chain of that size, or of any."""
        for name, align in (("base", JOB_ALIGN_BYTES), ("second_control", _CONTROL_BYTES)):
            if (address := getattr(self, name)) % align:
                raise GemmateError(f"{name} = {address:#x}: must be a multiple of {align:#x}")
        if self.second_control >> configs[0].address_bits:
            raise GemmateError(
                f"second_control = {self.second_control:#x}: "
                f"the first accelerator has address_bits = {configs[0].address_bits}"
            )
        last = self.base + size_bytes - 1
        span = f"the chain's memory, from {self.base:#x}" + f" to {last:#x}" * (size_bytes > 1)
        for half, config in zip(HALVES, configs, strict=True):
            if last >> config.address_bits:
                raise GemmateError(
                    f"{span}, is out of reach: "
                    f"the {half} accelerator has address_bits = {config.address_bits}"
                )
        if self.base - _CONTROL_BYTES < self.second_control <= last:
            raise GemmateError(f"{span}, overlaps second_control = {self.second_control:#x}")


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One frame's own memory."""

    busy_address: int
    """A word, to which the second job's closing write is 0."""
    descriptors: tuple[int, int]
    tensors: dict[str, int]
    """The address of each input and output of either half. One that both have lies once."""


@dataclass(frozen=True, kw_only=True)
class Placed:
    site: Site
    slots: list[Slot]
    image: bytes
    """What memory must hold from the base up."""
    size_bytes: int


def split_address(address: int) -> tuple[int, int]:
    """What to write to ``job_high``, and to ``job``."""
    return divmod(address, 1 << WORD_BITS)


def place(programs: Sequence[Program], site: Site) -> Placed:
    """An accelerator runs one job at a time, so its slots share their scratch."""
    end = site.base

    def take(size_bytes: int) -> int:
        nonlocal end
        start, end = end, end + size_bytes + -size_bytes % JOB_ALIGN_BYTES
        return start

    images, numbers = list(map(image_of, programs)), range(site.slots)
    busy = [take(JOB_ALIGN_BYTES) for _ in numbers]  # A cache line each.
    tables, constants = [], []
    for program, image in zip(programs, images, strict=True):
        job_bytes = Layout(program).region_addresses[CONSTANTS_REGION]
        tables.append([take(job_bytes) for _ in numbers])
        constants.append(take(image.regions[CONSTANTS_REGION].size_bytes))
    image_bytes = end - site.base
    scratch = [take(image.regions[SCRATCH_REGION].size_bytes) for image in images]
    sizes = {r.port.name: r.size_bytes for image in images for r in image.regions if r.port}
    slots = [
        Slot(busy_address=word, descriptors=(a, b), tensors={x: take(sizes[x]) for x in sizes})
        for word, a, b in zip(busy, *tables, strict=True)
    ]
    site.check([program.config for program in programs], end - site.base)
    for name, table in zip(HALVES, tables, strict=True):
        if split_address(table[0])[0] != split_address(table[-1])[0]:
            raise GemmateError(
                f"base = {site.base:#x} puts the {name} half's descriptors on both sides of a "
                "multiple of 4 GiB, so that no one `job_high` serves them"
            )

    dram = np.zeros(image_bytes, np.uint8)
    doorbell = site.second_control + REGISTERS["job"].offset
    for slot in slots:
        closings = (doorbell, split_address(slot.descriptors[1])[1]), (slot.busy_address, 0)
        for half, (program, image) in enumerate(zip(programs, images, strict=True)):
            ports = [slot.tensors[r.port.name] for r in image.regions if r.port]
            regions = constants[half], scratch[half], *ports
            layout = Layout(program, notify=closings[half]).moved(slot.descriptors[half], regions)
            layout.seen_from(site.base).write_program(dram)
    return Placed(site=site, slots=slots, image=dram.tobytes(), size_bytes=end - site.base)
