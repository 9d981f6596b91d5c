"""Whether a step of the array stays inside its buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from amaranth import Cat, Module, Mux, Value

from ..parts import delay, register, select
from ..spec.geometry import Buffer, Geometry, log2
from ..spec.isa import Opcode, Source, Target
from ..spec.timing import ADDRESS_CYCLES


def overruns(
    m: Module, geometry: Geometry, instruction: Any, valid: Value, addresses: Mapping[str, Value]
) -> Value:
    """Whether a step that takes ``valid`` inputs touches an item outside a buffer.

    ``addresses`` come ``ADDRESS_CYCLES`` after the rest, and the verdict a cycle after those. Each
    has a spare top bit, which the first step out of range sets whichever way it goes. A pattern
    that the instruction does not use may go anywhere.
    """
    opcode, target = instruction.opcode, instruction.target
    finished = target == Target.EPILOGUE
    operand = {source: instruction.source == source for source in Source}

    def early(value: Value, name: str) -> Value:
        return delay(m, value, ADDRESS_CYCLES, name)

    # How far past its address a step reaches. Every buffer holds a power of two of its items.
    tap, lane = (valid - 1)[: len(valid)], instruction.lanes[: log2(geometry.lanewise_lanes)]
    inputs = early(Mux(opcode == Opcode.GEMM, tap, Cat(lane, tap)), "more_inputs")
    slices = early(instruction.lanes[log2(geometry.slice_lanes) :], "more_slices")
    uses = {
        "input": (valid != 0, inputs),
        "weight": (opcode != Opcode.ALU, 0),
        "acc": (operand[Source.ACC], slices),
        "residual": (operand[Source.RESIDUAL] | finished & instruction.add, slices),
        "scale": (finished & instruction.scaled, slices),
    }
    verdicts = []
    for name, (used, reach) in uses.items():
        address = addresses[name]
        verdicts.append(early(used, f"uses_{name}") & (address + reach)[len(address) - 1 :].any())

    room = {
        Target.ACC: geometry.slices(Buffer.ACC),
        Target.RAW: geometry.slices(Buffer.OUTPUT),
        Target.EPILOGUE: geometry.activation_slices,
    }
    last = addresses["dest"] + slices
    past = {key: last[log2(count) :].any() for key, count in room.items()}
    verdicts.append(select(early(target, "target"), past))
    return register(m, Cat(verdicts), "overruns").any()
