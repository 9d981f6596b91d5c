"""Small parts that every block uses: layouts, pipeline registers and bit tricks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value, signed, unsigned
from amaranth.lib import data, wiring

from .spec.bitfields import Format
from .spec.geometry import log2


def layout_of(bits: Format, names: Iterable[str] | None = None) -> data.StructLayout:
    """The layout of a format, or of its named fields alone. Biased fields stay biased."""
    members = {}
    for field in bits.fields if names is None else [bits[name] for name in names]:
        shape = signed(field.bits) if field.signed else unsigned(field.bits)
        members[field.name] = data.ArrayLayout(shape, field.repeat) if field.repeat else shape
    return data.StructLayout(members)


def copy_fields(target: Any, source: Any, names: Iterable[str] | None = None) -> list[Any]:
    """Assignments of the named fields, by default all of the target's, from the source's."""
    return [target[name].eq(source[name]) for name in names or target.shape().members]


def wire(m: Module, value: Any, name: str) -> Any:
    """``value`` as a signal. Amaranth copies a bare expression's circuit for each use of it."""
    named = Signal.like(value, name=name)
    m.d.comb += named.eq(value)
    return named


def register(m: Module, value: Any, name: str, *, enable: Any = None) -> Any:
    """``value``, a cycle later. It has no reset, so it may not carry a valid bit."""
    held = Signal.like(value, name=name, reset_less=True)
    with nullcontext() if enable is None else m.If(enable):
        m.d.sync += held.eq(value)
    return held


def delay(m: Module, value: Any, cycles: int, name: str, *, enable: Any = None) -> Any:
    """``value``, through ``cycles`` registers."""
    for stage in range(1, cycles + 1):
        value = register(m, value, f"{name}_d{stage}", enable=enable)
    return value


def delay_valid(m: Module, valid: Value, cycles: int, name: str) -> Value:
    """A valid bit, ``cycles`` later. A reset clears those under way."""
    line = Signal(cycles, name=f"{name}_line")
    m.d.sync += line.eq(Cat(valid, line))
    return line[-1]


def under_way(m: Module, soon: Value, cycles: int, name: str) -> Signal:
    """High for ``cycles`` from the cycle after ``soon``: a clock enable for a pipeline that long.

    A pipeline that rests while it is empty draws less power, and is faster to simulate.
    """
    left, busy = Signal(range(cycles + 1), name=f"{name}_left"), Signal(name=f"{name}_busy")
    with m.If(soon):
        m.d.sync += [left.eq(cycles - 1), busy.eq(1)]
    with m.Elif(busy):
        m.d.sync += [left.eq(left - 1), busy.eq(left != 0)]
    return busy


def select(key: Value, choices: Mapping[Any, Any], default: Any = 0) -> Any:
    """The choice that ``key`` names."""
    for code, choice in choices.items():
        default = Mux(key == code, choice, default)
    return default


def lowest(count: Value, width: int) -> Value:
    """A mask of ``width`` bits, a power of two, of which the lowest ``count`` are set."""
    ones, bits = (1 << width) - 1, log2(width)
    some = Const(ones >> 1, width) >> ~count[:bits] if bits else Const(0, 1)
    return Mux(count[bits:].any(), ones, some) if len(count) > bits else some


def rotate_bytes(
    m: Module, word: Value, amount: Value, *, unit_bytes: int = 1, keep_bytes: int | None = None
) -> Value:
    """``word`` rotated right by ``amount * unit_bytes``; or the lowest ``keep_bytes`` of that."""
    for bit in reversed(range(len(amount))):
        step = unit_bytes << bit
        width = len(word) if keep_bytes is None else 8 * (keep_bytes + step - unit_bytes)
        turned = Mux(amount[bit], word.rotate_right(8 * step)[:width], word[:width])
        word = wire(m, turned, f"rotated{step}")
    return word if keep_bytes is None else word[: 8 * keep_bytes]


def next_in_turn(m: Module, previous: Value, asking: Sequence[Value], name: str) -> Signal:
    """The nearest after ``previous`` that is asking, round-robin."""
    chosen, count = Signal.like(previous, name=name), len(asking)
    for candidate in range(count):
        with m.If(previous == candidate):
            for distance in range(count, 0, -1):
                index = (candidate + distance) % count
                with m.If(asking[index]):
                    m.d.comb += chosen.eq(index)
    return chosen


def fires(link: Any) -> Value:
    """Whether a stream hands over its payload in this cycle."""
    return link.valid & link.ready


def pass_through(m: Module, inner: Any, outer: Any) -> None:
    """Connect a submodule's interface, or a list of them, to the same of its parent."""
    pairs = zip(inner, outer, strict=True) if isinstance(inner, list) else [(inner, outer)]
    for port, parent_port in pairs:
        wiring.connect(m, port, wiring.flipped(parent_port))
