"""A simulated module's pins, arranged and typed as its Amaranth signature declares them."""

from __future__ import annotations

from functools import cached_property
from types import SimpleNamespace
from typing import Any

from amaranth import Shape
from amaranth.lib import data, wiring

from gemmate_hw.spec.arithmetic import wrap

_UNKNOWN_IS_LOW = str.maketrans("XZ", "00")


class Pin:
    """After a clock edge, a read gives the value from just before it."""

    def __init__(self, dut: Any, name: str, member: wiring.Member) -> None:
        self.name, self.shape, self._dut = name, member.shape, dut
        self.is_input = member.flow is wiring.In
        plain = Shape.cast(member.shape)
        self.bits, self._signed = plain.width, plain.signed
        self._mask = (1 << plain.width) - 1

    @cached_property
    def handle(self) -> Any:
        return self._dut[self.name]

    def raw(self) -> int:
        return int(self.handle.value)

    def ones(self) -> int:
        """Like ``raw``, but a bit that is X or Z counts as low."""
        return int(str(self.handle.value).translate(_UNKNOWN_IS_LOW), 2)

    def get(self) -> Any:
        """An int, or for a layout an object with its fields."""
        return self.decode(self.raw())

    def decode(self, raw: int) -> Any:
        if isinstance(self.shape, data.Layout):
            return self.shape.from_bits(raw)
        return wrap(raw, self.bits) if self._signed else raw

    def set(self, value: Any) -> None:
        """From an int, or for a layout from a dict of its fields."""
        raw = self.shape.const(value).as_bits() if isinstance(value, dict) else int(value)
        self.handle.value = raw & self._mask


def pins_of(dut: Any, signature: wiring.Signature, prefix: str = "") -> tuple[Any, list[Pin]]:
    """A tree of namespaces and lists with a pin at each leaf; and all those pins."""
    leaves = []

    def branch(member: wiring.Member, path: tuple[str, ...], dimensions: tuple[int, ...]) -> Any:
        if dimensions:
            return [branch(member, (*path, str(i)), dimensions[1:]) for i in range(dimensions[0])]
        if member.is_signature:
            members = member.signature.members.items()
            return SimpleNamespace(**{k: branch(v, (*path, k), v.dimensions) for k, v in members})
        leaves.append(Pin(dut, prefix + "_".join(path), member))
        return leaves[-1]

    tree = branch(wiring.Out(signature), (), ())
    return tree, [pin for pin in leaves if pin.bits]  # Verilog has no pin of no bits.


def set_each(pins: list[Pin], values: Any) -> None:
    for pin, value in zip(pins, values, strict=True):
        pin.set(value)


def get_each(pins: list[Pin]) -> list[Any]:
    return [pin.get() for pin in pins]
