"""The multipliers and adder trees."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Mux, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from ..parts import delay, lowest, register
from ..spec.geometry import Buffer, Geometry, log2
from ..spec.timing import OPERAND_CYCLES


def step_sum_bits(geometry: Geometry) -> int:
    """Bits that hold one lane's sum for one step."""
    config = geometry.config
    return config.input_bits + config.weight_bits + log2(config.block_in)


class MacArray(wiring.Component):
    """Each cycle, lane ``j`` sums ``(x[i] - zero_point) * w[j][i]`` over ``i < valid``.

    With ``lanewise``, it reads ``x[i * lanewise_lanes + j]`` instead, on the same multipliers. With
    ``unweighted``, ``w[j][0]`` is 1. The sums come ``array_cycles`` after ``x`` and the controls;
    ``w`` is due ``OPERAND_CYCLES`` after those. It never stalls.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        config = geometry.config
        super().__init__(
            {
                "x": In(8 * geometry.access_bytes[Buffer.INPUT]),
                "zero_point": In(signed(config.input_bits)),
                "valid": In(range(config.block_in + 1)),
                "lanewise": In(1),
                "unweighted": In(1),
                "w": In(8 * geometry.tile_row_bytes).array(config.block_out),
                "sums": Out(signed(step_sum_bits(geometry))).array(config.block_out),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry, config = self._geometry, self._geometry.config
        # |x - zero_point| < 2**input_bits, so a product needs no more bits than this.
        product_bits = config.input_bits + config.weight_bits

        s1_x = []
        for index in range(geometry.vector_elements):
            element = self.x.word_select(index, 8 * geometry.element_bytes)[: config.input_bits]
            s1_x.append(register(m, element.as_signed() - self.zero_point, f"s1_x{index}"))
        s1_counts = register(m, lowest(self.valid, config.block_in), "s1_counts")
        s1_lanewise = register(m, self.lanewise, "s1_lanewise")

        def operand(column: int, value: Any, name: str) -> Any:
            return register(m, Mux(s1_counts[column], value, 0), name)

        s2_x = [operand(column, s1_x[column], f"s2_x{column}") for column in range(config.block_in)]
        s2_unweighted = delay(m, self.unweighted, OPERAND_CYCLES, "unweighted")

        for lane, (row, total) in enumerate(zip(self.w, self.sums, strict=True)):
            inputs = list(s2_x)
            weights = [row.word_select(i, config.weight_bits) for i in range(config.block_in)]
            if lane < geometry.lanewise_lanes:
                weights[0] = Mux(s2_unweighted, 1, weights[0])
                for tap in range(geometry.depthwise_taps):
                    own = Mux(s1_lanewise, s1_x[tap * geometry.lanewise_lanes + lane], s1_x[tap])
                    inputs[tap] = operand(tap, own, f"s2_lane{lane}_x{tap}")

            terms = [
                register(m, (x * w.as_signed())[:product_bits].as_signed(), f"s3_lane{lane}_{i}")
                for i, (x, w) in enumerate(zip(inputs, weights, strict=True))
            ]
            for level in range(log2(config.block_in)):
                terms = [
                    register(m, a + b, f"s{4 + level}_lane{lane}_{i}")
                    for i, (a, b) in enumerate(zip(terms[::2], terms[1::2], strict=True))
                ]
            m.d.comb += total.eq(terms[0])
        return m
