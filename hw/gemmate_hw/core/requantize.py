"""The epilogue's arithmetic. ``spec.arithmetic`` says what it means."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Const, Module, Mux, Value, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from ..parts import delay, lowest, register, wire
from ..spec.arithmetic import (
    ADD_FACTOR_BITS,
    ADD_SHIFT_BITS,
    MULTIPLIER_BITS,
    SHIFT_BITS,
    Rounding,
)

SCALE = data.StructLayout({"bias": signed(32), "multiplier": MULTIPLIER_BITS, "shift": SHIFT_BITS})

_LIMB_BITS = 17
"""An unsigned factor this wide fits the 18-bit signed side of any vendor's multiplier."""
_FINE_BITS = 3


def _plus_shifted(low: Value, high: Value, shift: int) -> Value:
    """``low + (high << shift)``, for an unsigned ``low`` or a signed one, with no adder below."""
    upper = low[shift:].as_signed() if low.shape().signed else low[shift:]
    total = upper + high
    joined = Cat(low[:shift], total)
    return joined.as_signed() if total.shape().signed else joined


def _shift_right(m: Module, value: Value, shift: Value, bits: int) -> tuple[Value, Value, Value]:
    """``value >> shift`` two cycles later, exact or else too large for ``bits + 1`` bits.

    Also the highest bit shifted out, and whether any below it was set. Whole bytes go first, and
    only a narrow window is kept, which is far smaller than a full shifter.
    """
    grain = 1 << _FINE_BITS
    window_bits, coarse, sign = bits + grain + 1, shift[_FINE_BITS:], value[-1]
    steps = 1 << len(coarse)
    # The bits of the bytes that are shifted out whole.
    gone = wire(m, lowest(Cat(Const(0, _FINE_BITS), coarse), grain * steps), "gone")
    guards = Cat(Const(0, 1), *(value[min(grain * k, len(value)) - 1] for k in range(1, steps)))
    above = Mux(sign, ~value, value)[window_bits - 1 :]
    stays = ~Cat(gone, Const(0, len(above)))[: len(above)]

    window = (value >> Cat(Const(0, _FINE_BITS), coarse))[:window_bits]
    s1_bits = register(m, Cat(guards.bit_select(coarse, 1), window).as_signed(), "s1_window")
    s1_overflow = register(m, (above & stays).any(), "s1_overflow")
    s1_sticky = register(m, (value & gone[1:]).any(), "s1_sticky")
    s1_sign, s1_fine = register(m, sign, "s1_sign"), register(m, shift[:_FINE_BITS], "s1_fine")

    moved = wire(m, s1_bits >> s1_fine, "moved")
    extreme = Cat((~s1_sign).replicate(window_bits - 1), s1_sign)
    sticky = s1_sticky | (s1_bits[:grain] & lowest(s1_fine, grain)).any()
    return (
        register(m, Mux(s1_overflow, extreme, moved[1:]).as_signed(), "s2_floor"),
        register(m, moved[0], "s2_half"),
        register(m, sticky, "s2_sticky"),
    )


def _clamp(value: Value, low: Value, high: Value) -> Value:
    """``min(max(value, low), high)``, with the comparisons side by side."""
    inside = value[: len(low)].as_signed()
    return Mux((value > high) | (low > high), high, Mux(value < low, low, inside))


def rescale_settings(bits: int) -> data.StructLayout:
    levels = dict.fromkeys(("output_zero_point", "low", "high"), signed(bits))
    return data.StructLayout({"rounding": range(len(Rounding)), **levels})


class Rescale(wiring.Component):
    """In each lane: add the bias, multiply, shift and round, add the zero point, and clamp.

    One slice a cycle, in ``RESCALE_CYCLES``; it never stalls. All inputs are due together.
    """

    def __init__(self, *, lanes: int, sum_bits: int, bits: int) -> None:
        self._bits = bits
        super().__init__(
            {
                "sums": In(signed(sum_bits)).array(lanes),
                "scales": In(SCALE).array(lanes),
                "settings": In(rescale_settings(bits)),
                "results": Out(signed(bits)).array(lanes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        settings = self.settings
        s6_even = delay(m, settings.rounding == Rounding.EVEN, 6, "even")
        s6_zero_point = delay(m, settings.output_zero_point, 6, "zero_point")
        s7_low, s7_high = delay(m, settings.low, 7, "low"), delay(m, settings.high, 7, "high")

        for index, (total, scale) in enumerate(zip(self.sums, self.scales, strict=True)):
            m.submodules[f"lane{index}"] = lane = Module()
            twice = (settings.rounding == Rounding.TWICE) & (scale.shift > MULTIPLIER_BITS)
            s4_product = self._multiply(
                lane,
                register(lane, total + scale.bias, "biased"),
                register(lane, scale.multiplier, "multiplier"),
                register(lane, twice, "twice"),
            )
            s4_shift = delay(lane, scale.shift, 4, "shift")
            s6_floor, s6_half, s6_sticky = _shift_right(lane, s4_product, s4_shift, self._bits)
            up = s6_half & (~s6_even | s6_sticky | s6_floor[0])
            s7_level = register(lane, s6_floor + s6_zero_point + up, "level")
            s8_level = register(lane, _clamp(s7_level, s7_low, s7_high), "clamped")
            m.d.comb += self.results[index].eq(s8_level)
        return m

    @staticmethod
    def _multiply(m: Module, biased: Value, multiplier: Value, twice: Value) -> Value:
        """The product, three cycles later. ``twice`` moves it 2**30 away from zero."""
        *lower, top = [biased[at : at + _LIMB_BITS] for at in range(0, len(biased), _LIMB_BITS)]
        half = 1 << MULTIPLIER_BITS - 1 - _LIMB_BITS
        nudge = register(m, Mux(twice, Mux(biased[-1], -half, half), 0), "nudge")
        rows = []
        for index, limb in enumerate([*lower, top.as_signed()]):
            low = register(m, limb * multiplier[:_LIMB_BITS], f"low_product{index}")
            high = register(m, limb * multiplier[_LIMB_BITS:], f"high_product{index}")
            row = _plus_shifted(low, high if index else high + nudge, _LIMB_BITS)
            row_bits = len(limb) + len(multiplier) + (not limb.shape().signed)
            rows.append(register(m, row[:row_bits].as_signed(), f"row{index}"))
        product = rows.pop()
        for row in reversed(rows):
            product = _plus_shifted(row, product, _LIMB_BITS)
        return register(m, product[: len(biased) + len(multiplier)].as_signed(), "product")


def residual_settings(bits: int, offset_bits: int) -> data.StructLayout:
    return data.StructLayout(
        {
            **dict.fromkeys(("a_factor", "b_factor"), signed(ADD_FACTOR_BITS)),
            "add_offset": signed(offset_bits),
            "add_shift": ADD_SHIFT_BITS,
            **dict.fromkeys(("add_low", "add_high"), signed(bits)),
        }
    )


class ResidualAdd(wiring.Component):
    """In each lane: ``(a * a_factor + b * b_factor + add_offset) >> add_shift``, clamped.

    One slice a cycle, in ``RESIDUAL_CYCLES``; it never stalls. All inputs are due together.
    """

    def __init__(self, *, lanes: int, bits: int, offset_bits: int) -> None:
        self._bits = bits
        super().__init__(
            {
                "a": In(signed(bits)).array(lanes),
                "b": In(signed(bits)).array(lanes),
                "settings": In(residual_settings(bits, offset_bits)),
                "results": Out(signed(bits)).array(lanes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        settings = self.settings
        s1_offset = register(m, settings.add_offset, "offset")
        s2_shift = delay(m, settings.add_shift, 2, "shift")
        s4_low = delay(m, settings.add_low, 4, "low")
        s4_high = delay(m, settings.add_high, 4, "high")

        for index, (a, b) in enumerate(zip(self.a, self.b, strict=True)):
            m.submodules[f"lane{index}"] = lane = Module()
            s1_a = register(lane, a * settings.a_factor, "a_term")
            s1_b = register(lane, b * settings.b_factor, "b_term")
            s2_total = register(lane, s1_a + s1_b + s1_offset, "total")
            s4_floor, _, _ = _shift_right(lane, s2_total, s2_shift, self._bits)
            s5_level = register(lane, _clamp(s4_floor, s4_low, s4_high), "clamped")
            m.d.comb += self.results[index].eq(s5_level)
        return m
