"""The epilogue: from a slice of sums to a slice of activations."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from ..parts import copy_fields, delay
from ..spec.arithmetic import signed_range
from ..spec.geometry import TABLE_INDEX_BITS, Buffer, Geometry
from ..spec.timing import EPILOGUE_CYCLES, RAM_CYCLES, RESCALE_CYCLES, RESIDUAL_CYCLES
from .buffers import buffer_read_port
from .requantize import SCALE, Rescale, ResidualAdd, residual_settings
from .sequencer import settings_layout


class Epilogue(wiring.Component):
    """Rescale each sum, add its residual, and look the result up in a table.

    One slice a cycle, in ``EPILOGUE_CYCLES``; it never stalls. All inputs are due together, so
    each slice may have its own settings. An addition that is off adds nothing, in the same time.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        lanes, level = geometry.slice_lanes, signed(geometry.config.input_bits)
        super().__init__(
            {
                "settings": In(settings_layout(geometry)),
                "sums": In(signed(geometry.sum_bits)).array(lanes),
                "scales": In(SCALE).array(lanes),
                "residuals": In(level).array(lanes),
                "table": Out(buffer_read_port(geometry, Buffer.TABLE)).array(lanes),
                "results": Out(level).array(lanes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry, settings = self._geometry, self.settings
        bits, offset_bits = geometry.config.input_bits, len(settings.add_offset)

        adding = Signal(residual_settings(bits, offset_bits))
        least, greatest = signed_range(bits)
        with m.If(settings.add):
            m.d.comb += copy_fields(adding, settings)
        with m.Else():
            m.d.comb += [
                adding.a_factor.eq(1),
                adding.add_low.eq(least),
                adding.add_high.eq(greatest),
            ]
        adding = delay(m, adding, RESCALE_CYCLES, "adding")
        residuals = delay(m, Cat(self.residuals), RESCALE_CYCLES, "residuals")
        table = delay(m, settings.table, RESCALE_CYCLES + RESIDUAL_CYCLES, "table")
        lookup = delay(m, settings.lookup, EPILOGUE_CYCLES, "lookup")

        for lane, (port, result) in enumerate(zip(self.table, self.results, strict=True)):
            m.submodules[f"rescale{lane}"] = rescale = Rescale(
                sum_bits=geometry.sum_bits, bits=bits
            )
            m.submodules[f"add{lane}"] = add = ResidualAdd(bits=bits, offset_bits=offset_bits)
            above_least = Cat(
                add.result[:-1], ~add.result[-1], Const(0, max(TABLE_INDEX_BITS - bits, 0))
            )
            plain = delay(m, add.result, RAM_CYCLES, f"plain{lane}")
            m.d.comb += [
                rescale.sum.eq(self.sums[lane]),
                rescale.scale.eq(self.scales[lane]),
                *copy_fields(rescale.settings, settings),
                add.a.eq(rescale.result),
                add.b.eq(residuals.word_select(lane, bits)),
                add.settings.eq(adding),
                port.index.eq(Cat(above_least[-TABLE_INDEX_BITS:], table)),
                result.eq(Mux(lookup, port.data, plain)),
            ]
        return m
