"""The store stage: from the output buffer to DRAM, or back to the input buffer."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from ..axi.writer import write_beat
from ..parts import copy_fields, delay, delay_valid, fires, register, rotate_bytes, wire
from ..spec.geometry import Buffer, Geometry, Stage, log2
from ..spec.timing import RAM_CYCLES, STORE_CYCLES
from ..streams import Queue
from .buffers import buffer_read_port, write_port
from .pieces import Cutter, byte_lanes
from .runs import FAULT, region_lookup, transfer_layout

_QUEUED_BEATS = 2 * STORE_CYCLES


class Store(wiring.Component):
    """Run ``STORE`` and ``COPY`` instructions, one piece a cycle, and pack the pieces into beats.

    The pipeline never stalls: a piece enters only if the queue behind it has room for all that
    is under way. A ``COPY`` writes ``input``, which must always be ready; its beats go out of ``o``
    too, so that it retires in order with the stores.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "i": In(stream.Signature(transfer_layout(geometry))),
                "o": Out(stream.Signature(write_beat(geometry))),
                "region": Out(region_lookup(geometry)),
                "output": Out(buffer_read_port(geometry, Buffer.OUTPUT)),
                "input": Out(write_port(geometry.bus_bytes)),
                "range_fault": Out(FAULT),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus_bytes = self._geometry.bus_bytes
        lane_bits = log2(bus_bytes)
        m.submodules.cutter = cutter = Cutter(geometry=self._geometry, queue=Stage.STORE)
        m.submodules.beats = beats = Queue(write_beat(self._geometry), depth=_QUEUED_BEATS)
        wiring.connect(m, wiring.flipped(self.i), cutter.i)
        wiring.connect(m, wiring.flipped(self.region), cutter.region)
        wiring.connect(m, beats.o, wiring.flipped(self.o))
        m.d.comb += [
            self.range_fault.eq(cutter.fault),
            cutter.o.ready.eq(beats.level < _QUEUED_BEATS - STORE_CYCLES),
            self.output.index.eq(cutter.o.payload.local[lane_bits:]),
        ]

        read = delay(m, cutter.o.payload, RAM_CYCLES, "read")
        read_valid = delay_valid(m, fires(cutter.o), RAM_CYCLES, "read")
        rotation = wire(
            m, (read.local[:lane_bits] - read.remote[:lane_bits])[:lane_bits], "rotation"
        )

        def turn(value: Any, name: str) -> Any:
            return register(m, value, name, enable=read_valid)

        turned, turned_valid = turn(read, "turned"), delay_valid(m, read_valid, 1, "turned")
        turned_data = turn(rotate_bytes(m, self.output.data, rotation), "turned_data")
        lanes = turn(byte_lanes(read.remote[:lane_bits], read.length), "turned_lanes")

        # Lanes outside the strobes are zero, so that no stale byte reaches the bus.
        beat, packed = beats.i.payload, beats.i.valid
        begun = Signal()
        mask = Cat(lane.replicate(8) for lane in lanes)
        m.d.sync += packed.eq(turned_valid & turned.beat_end)
        with m.If(turned_valid):
            m.d.sync += [
                begun.eq(~turned.beat_end),
                beat.data.eq(Mux(begun, beat.data, 0) | turned_data & mask),
                beat.strobe.eq(Mux(begun, beat.strobe, 0) | lanes),
                beat.address[lane_bits:].eq(turned.remote[lane_bits:]),
                beat.end.eq(turned.burst_end),
                beat.ending.retire.eq(turned.last),
                beat.ending.mark.eq(turned.last & turned.mark),
                beat.ending.on_chip.eq(turned.on_chip),
            ]
        m.d.sync += self.input.valid.eq(turned_valid & turned.beat_end & turned.on_chip)
        m.d.comb += copy_fields(self.input.payload, beat)
        return m
