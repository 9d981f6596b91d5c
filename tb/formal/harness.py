"""Stating what to assume, prove and reach, in Amaranth."""

from __future__ import annotations

from enum import Enum
from typing import Any

from amaranth import Const, Module, Signal, Value
from amaranth.hdl import Fragment, MemoryInstance
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from gemmate_hw.parts import wire
from gemmate_hw.spec.geometry import Geometry

FORGOTTEN = "formal_forgotten"
"""The attribute of a RAM whose reads may give anything."""


class Kind(Enum):
    """What a statement is for. A lemma is proved too, but only so that induction succeeds."""

    ASSUME = "assume"
    CHECK = "check"
    LEMMA = "lemma"
    COVER = "cover"


def implies(condition: Any, *consequences: Any) -> Value:
    return ~Value.cast(condition).bool() | all_of(*consequences)


def all_of(*conditions: Any) -> Value:
    result = Const(1)
    for condition in conditions:
        result &= Value.cast(condition).bool()
    return result


class Inside:
    """An elaborated block. ``inside["name"]`` is a signal that it drives, for lemmas to read."""

    def __init__(self, fragment: Fragment) -> None:
        self._fragment = fragment

    @property
    def block(self) -> Any:
        return self._fragment.origins[0]

    def __getitem__(self, name: str) -> Signal:
        groups = self._fragment.statements.values()
        found = [signal for group in groups for signal in group._lhs_signals()]
        found = [signal for signal in found if signal.name == name]
        if len(found) != 1:
            raise KeyError(f"{type(self.block).__name__} drives {len(found)} signals named {name}")
        return found[0]

    def part(self, *path: str) -> Inside:
        """A submodule, or one of its own."""
        fragment = self._fragment
        for name in path:
            fragment = {label: part for part, label, _ in fragment.subfragments}[name]
        return Inside(fragment)

    @property
    def ram(self) -> MemoryInstance:
        """The block, which is a memory."""
        return self._fragment

    def word(self, m: Module, address: Any) -> Signal:
        """What the block, a memory, holds at an address."""
        at = Signal(range(self.block.depth))
        word = Signal(Value.cast(self.block.data[0]).shape())
        m.d.comb += at.eq(address)
        self.ram.read_port(domain="comb", addr=at, data=word, en=Const(1), transparent_for=())
        return word

    def forget(self) -> None:
        """Let the reads of the block, a memory, give anything. That only adds behaviours."""
        self.ram._attrs[FORGOTTEN] = 1


class Harness:
    """Blocks under proof, their free inputs, and named statements about them.

    Every register and RAM starts with any value. One cycle of reset follows, and the statements
    apply from the next cycle on.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.m = Module()
        self.inputs: dict[str, Signal] = {}
        self.constants: set[str] = set()
        self.statements: dict[str, tuple[Kind, Value]] = {}

    def add(self, name: str, block: wiring.Component) -> Inside:
        self.m.submodules[name] = fragment = Fragment.get(block, platform=None)
        return Inside(fragment)

    def add_free(self, block: wiring.Component) -> Inside:
        """Add the block under proof. Each of its inputs may take any value in any cycle."""
        for path, member, value in block.signature.flatten(block):
            if member.flow is In:
                pin = Value.cast(value)
                self.m.d.comb += pin.eq(self.free("_".join(map(str, path)), len(pin)))
        return self.add("block", block)

    def free(self, name: str, bits: int = 1) -> Signal:
        """Any value in any cycle."""
        if f"any_{name}" in self.inputs:
            raise ValueError(f"two free values are named {name}")
        self.inputs[f"any_{name}"] = signal = Signal(bits, name=name)
        return signal

    def constant(self, name: str, bits: int) -> Signal:
        """Any value, but the same in every cycle."""
        self.constants.add(f"any_{name}")
        return self.free(name, bits)

    def wire(self, name: str, value: Any) -> Any:
        return wire(self.m, value, name)

    def past(self, name: str, value: Any, *, when: Any = 1) -> Any:
        """``value`` in the last earlier cycle with ``when``. Zero if there was none."""
        held = Signal.like(self.wire(f"{name}_next", value), name=name)
        with self.m.If(when):
            self.m.d.sync += held.eq(value)
        return held

    def count(self, name: str, bits: int, up: Any, *, down: Any = 0, clear: Any = 0) -> Signal:
        count = Signal(bits, name=name)
        self.m.d.sync += count.eq(count + up - down)
        with self.m.If(clear):
            self.m.d.sync += count.eq(0)
        return count

    def state(self, kind: Kind, name: str, *conditions: Any) -> None:
        label = f"{kind.value}_{name}"
        if label in self.statements:
            raise ValueError(f"two statements are named {label}")
        self.statements[label] = (kind, all_of(*conditions))

    def assume(self, name: str, *conditions: Any) -> None:
        self.state(Kind.ASSUME, name, *conditions)

    def check(self, name: str, *conditions: Any) -> None:
        self.state(Kind.CHECK, name, *conditions)

    def lemma(self, name: str, *conditions: Any) -> None:
        self.state(Kind.LEMMA, name, *conditions)

    def cover(self, name: str, *conditions: Any) -> None:
        self.state(Kind.COVER, name, *conditions)

    def labels(self, *kinds: Kind) -> list[str]:
        return [label for label, (kind, _) in self.statements.items() if kind in kinds]


class Pins(wiring.Component):
    """A finished harness, with an input for each free value and an output for each statement."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        inputs = {name: In(len(signal)) for name, signal in harness.inputs.items()}
        super().__init__(inputs | dict.fromkeys(harness.statements, Out(1)))

    def elaborate(self, platform: Any) -> Module:
        m = self._harness.m
        for name, signal in self._harness.inputs.items():
            m.d.comb += signal.eq(getattr(self, name))
        for label, (_, condition) in self._harness.statements.items():
            m.d.comb += getattr(self, label).eq(condition)
        return m
