"""The accumulators, and the path by which finished sums leave them."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Mux, Signal, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import copy_fields, lowest, register
from ..spec.arithmetic import Reduce
from ..spec.geometry import Geometry, log2
from .array import step_sum_bits
from .sequencer import SLICE_PATTERNS, result_layout


class Accumulators(wiring.Component):
    """Reduce each lane's step sums, and shift the finished totals out, a slice a cycle.

    The first slice comes ``ACCUMULATE_CYCLES`` after the step with ``finish``, and the next
    reduction goes on meanwhile. It never stalls: finishes must be a cycle apart for each slice.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "valid": In(1),
                "first": In(1),
                "finish": In(1),
                "reduce": In(range(len(Reduce))),
                "sums": In(signed(step_sum_bits(geometry))).array(geometry.config.block_out),
                "slice": Out(signed(geometry.sum_bits)).array(geometry.slice_lanes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry = self._geometry
        shape, value_bits = signed(geometry.sum_bits), geometry.config.input_bits + 1
        finished = register(m, self.valid & self.finish, "finished")
        leaving = [
            Signal(shape, name=f"leaving{i}", reset_less=True) for i in range(len(self.sums))
        ]
        summing = self.reduce == Reduce.SUM

        for lane, term in enumerate(self.sums):
            total = Signal(shape, name=f"total{lane}", reset_less=True)
            takes = self.first | summing
            if lane < geometry.lanewise_lanes:  # Only single activations are compared.
                less = term[:value_bits].as_signed() < total[:value_bits].as_signed()
                takes |= less == (self.reduce == Reduce.MIN)
            with m.If(self.valid & takes):
                m.d.sync += total.eq(Mux(summing & ~self.first, total, 0) + term)

            behind = lane + geometry.slice_lanes
            shifted = Mux(finished, total, leaving[behind]) if behind < len(leaving) else total
            m.d.sync += leaving[lane].eq(shifted)
        m.d.comb += [out.eq(value) for out, value in zip(self.slice, leaving, strict=False)]
        return m


def slice_layout(geometry: Geometry) -> data.StructLayout:
    """Where one slice goes. ``lanes`` has a bit for each lane in use."""
    return data.StructLayout({**result_layout(geometry).members, "lanes": geometry.slice_lanes})


class Slicer(wiring.Component):
    """Give a finished reduction's addresses for each of its slices, one a cycle, from the next.

    It never stalls: results must be a cycle apart for each slice.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "i": In(stream.Signature(result_layout(geometry), always_ready=True)),
                "o": Out(stream.Signature(slice_layout(geometry), always_ready=True)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width, out = self._geometry.slice_lanes, self.o.payload
        rest = Signal.like(self.i.payload, reset_less=True)
        more = rest.lanes[log2(width) :].any()
        m.d.sync += self.o.valid.eq(self.i.valid | self.o.valid & more)
        with m.If(self.i.valid):
            m.d.sync += rest.eq(self.i.payload)
        with m.Elif(self.o.valid):
            m.d.sync += rest.lanes.eq(rest.lanes - width)
            m.d.sync += [rest[name].eq(rest[name] + 1) for name in SLICE_PATTERNS]
        m.d.comb += [
            *copy_fields(out, rest, ("settings", *SLICE_PATTERNS)),
            out.lanes.eq(lowest(rest.lanes + 1, width)),
            out.last.eq(rest.last & ~more),
        ]
        return m
