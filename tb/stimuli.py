"""Instructions, regions and buffer contents for the benches of single stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import cocotb

from gemmate.devices.golden import GoldenCore
from gemmate.devices.layout import Layout
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Instruction, Opcode, Pattern, Transfer
from stream_random import StreamMaker

from .bench import Bench
from .memory import PAGE_BYTES

Regions = list[tuple[int, int]]
"""The address and size of each."""


def random_tasks(
    bench: Bench, count: int, wanted: Callable[[Any], bool]
) -> tuple[list[Any], list[int]]:
    """Random instructions that the checker accepts, and the sizes of the regions that they use."""
    maker = StreamMaker(bench.config, bench.rng)
    tasks = list(islice(filter(wanted, iter(maker.task, None)), count))
    return tasks, [region.size_bytes for region in maker.regions()]


def primed_core(bench: Bench) -> GoldenCore:
    """A golden core with random buffers, in which few sums and scales saturate."""
    maker, core = StreamMaker(bench.config, bench.rng), GoldenCore(bench.config)
    maker.set_buffers()
    layout = Layout(maker.program())
    core.run(layout.dram(maker.inputs), layout.descriptor_address)
    output = core.buffers[Buffer.OUTPUT]
    output[:] = bench.rng.integers(0, 256, len(output))
    return core


def transfer(
    opcode: Opcode,
    buffer: Buffer,
    length: int,
    *,
    local: int = 0,
    remote: int = 0,
    rows: int = 1,
    **fields: Any,
) -> Transfer:
    """Runs that follow each other with no gap, on both sides."""
    strides = (0, 0, length if rows > 1 else 0)
    places = {"local": Pattern(local, strides), "remote": Pattern(remote, strides)}
    counts = (1, 1, rows)
    return Transfer(opcode=opcode, buffer=buffer, length=length, counts=counts, **places, **fields)


def near_page_edges(bench: Bench) -> Iterator[tuple[int, int]]:
    """Runs, as (offset, length), from every byte of the beats beside a page's edge.

    Each has an edge of its own, in a region that starts on one.
    """
    beat, burst = bench.geometry.bus_bytes, bench.geometry.burst_bytes
    for page, shift in enumerate(3 * [*range(-beat - 1, beat)], 1):
        to_edge = [length for length in (-shift - 1, -shift, 1 - shift) if length > 0]
        length = bench.random.choice([1, beat - 1, beat, beat + 1, burst, burst + 1, *to_edge])
        yield page * PAGE_BYTES + shift, min(length, min(bench.geometry.size_bytes.values()))


def map_regions(bench: Bench, sizes: Sequence[int], *, aligned: bool = False) -> Regions:
    """Map a DRAM in which each region has guard bytes on both sides, and spans a page's edge."""
    offsets, end = [], 0
    for size in sizes:
        edge = end + -end % PAGE_BYTES + 2 * PAGE_BYTES
        offsets.append(edge if aligned else edge - bench.random.randint(0, min(size, PAGE_BYTES)))
        end = offsets[-1] + size
    bench.dram.map(end + PAGE_BYTES, bench.rng)
    return [(bench.dram.start + offset, size) for offset, size in zip(offsets, sizes, strict=True)]


def golden_job(bench: Bench, regions: Regions) -> Any:
    """What the golden core needs to run transfers, on a copy of the DRAM."""
    return SimpleNamespace(regions=regions, dram=bench.dram.bytes.copy(), base=bench.dram.start)


def serve_regions(lookup: Any, regions: Regions) -> None:
    """Answer a stage's look-ups, within the cycle."""

    async def serve() -> None:
        while True:
            index = lookup.index.raw()
            base, size_bytes = regions[index] if index < len(regions) else (0, 0)
            lookup.base.set(base)
            lookup.size_bytes.set(size_bytes)
            await lookup.index.handle.value_change

    cocotb.start_soon(serve())


def payloads(bench: Bench, instructions: Sequence[Instruction]) -> list[int]:
    encoding = encoding_of(bench.config)
    return [int.from_bytes(encoding.encode([one]), "little") for one in instructions]
