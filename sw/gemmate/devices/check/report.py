"""What to tell the user when hardware and the golden device differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gemmate.devices.layout import Layout
from gemmate.program.disassembler import Listing, indexed
from gemmate.program.elements import elements_of, pitch_bytes
from gemmate.program.hazards import Dram, Space, space_name
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import LIST_BREAK
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute

from .probes import Place, Prober, place_of, written
from .rig import Rig
from .search import Finding, find

_SPARE_CYCLES = 2_000_000


def explain(
    rig: Rig,
    config: Config,
    program: Program,
    layout: Layout,
    dram: Array,
    *,
    spare_cycles: int = _SPARE_CYCLES,
    cycles_of: Callable[[int], range] | None = None,
) -> str:
    """Say where a job that went wrong first does so. ``dram`` is as the job found it.

    ``cycles_of`` gives the cycles of the instruction at a position in the stream.
    """
    prober = Prober(rig, config, image_of(program), layout, dram)
    finding = find(prober, spare_cycles)
    if finding is None:
        return (
            "the RTL and the golden device differed, but not when the job ran again alone: the "
            "cause may be timing, or a read of buffer bytes that only an earlier job has written"
        )
    lines = list(_lines(prober, finding))
    if cycles_of:
        cycles = cycles_of(prober.positions[finding.task])
        lines.append(f"to see it: --waves FILE.fst --cycles {cycles.start}:{cycles.stop}")
    return LIST_BREAK.join(lines)


def _lines(prober: Prober, finding: Finding) -> Iterator[str]:
    image, position = prober.image, prober.positions[finding.task]
    listing = Listing(image)
    layers = [
        f", in layer {number} {layer.name!r}"
        for number, layer in enumerate(image.layers)
        if layer.start <= finding.task < layer.stop
    ]
    yield (
        f"the RTL and the golden device first differ at instruction {position} "
        f"({listing.slot(position)}){''.join(layers)}"
    )
    yield f"{image.tasks[finding.task].opcode.name.lower()} {listing.meaning(position)}"
    yield listing.fields(position)
    if finding.probe.failure is not None:
        yield f"the RTL does not finish it: {finding.probe.failure}"
    for place in finding.probe.wrong:
        yield _difference(prober, listing, finding, place)
    for doubted in sorted(finding.doubted):
        yield (
            f"{_name(prober, doubted)} also fails a test with known contents, so the fault may lie "
            "in any part that writes or reads it"
        )
    if not finding.surely_first:
        yield "earlier instructions leave DRAM right, but not all their results on chip were read"


def _name(prober: Prober, place: Place) -> str:
    return space_name(place.buffer) + f" of core {place.core}" * (prober.image.cores > 1)


def _difference(prober: Prober, listing: Listing, finding: Finding, place: Place | None) -> str:
    """The first wrong item of a buffer or the DRAM."""
    image, elements = prober.image, elements_of(prober.image.config)
    task, expected, found = (
        image.tasks[finding.task],
        *(side[place] for side in (finding.probe.expected, finding.probe.found)),
    )
    wrong = np.flatnonzero(expected != found)
    own_space, own = written(elements, task)
    space: Space
    dtype: np.dtype[Any]
    if place is None:
        starts = np.array(prober.layout.region_addresses) - prober.layout.base
        number = int(np.searchsorted(starts, wrong[0], "right")) - 1
        if number < 0 or wrong[0] - starts[number] >= image.regions[number].size_bytes:
            address = prober.layout.base + int(wrong[0])
            both = f"expected {expected[wrong[0]]:#04x}, found {found[wrong[0]]:#04x}"
            return f"DRAM address {address:#x}, outside every region: {both}"
        region, origin, space = image.regions[number], int(starts[number]), Dram(number)
        dtype = np.dtype(region.port.device_dtype if region.port else np.int8)
        where, pitch = f"{space_name(space)} ({region.label})", dtype.itemsize
    else:
        origin, space, dtype = 0, place.buffer, elements.dtypes[place.buffer][0]
        if isinstance(task, Compute) and place_of(task, own_space) == place:
            dtype = elements.targets[task.target][1]
        where, pitch = _name(prober, place), pitch_bytes(place.buffer, dtype)
    items = np.unique((wrong - origin) // pitch)
    address = int(items[0]) * pitch
    position = prober.positions[finding.task]
    name = indexed(*listing.locate(space, address, position, place.core if place else None))
    values = [
        side[origin + address :][: dtype.itemsize].view(dtype)[0] for side in (expected, found)
    ]
    if space is Buffer.SCALE:
        record = ", ".join(f"{key} {values[0][key]}" for key in dtype.names or ())
        what = f"expected {record}, found a record that scales differently"
    else:
        digits = 2 * dtype.itemsize
        what = "expected {}, found {}".format(
            *(f"{value} (0x{int(value) % 16**digits:0{digits}x})" for value in values)
        )
    if (own_space, place_of(task, own_space)) != (space, place) or wrong[0] - origin not in own:
        count = "this instruction should not write there"
    else:
        count = f"{len(items):,} of its {len(np.unique(own // pitch)):,} items differ"
    return f"byte {address} of {where}, {name}: {what}; {count}"
