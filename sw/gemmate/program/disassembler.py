"""A program as text."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import Any

from gemmate_hw.spec.arithmetic import AluOp
from gemmate_hw.spec.geometry import QUEUES, Buffer, Stage
from gemmate_hw.spec.isa import (
    OUTPUT_LOOPS,
    Compute,
    Opcode,
    Pattern,
    Source,
    Target,
    Transfer,
    Wait,
)

from .elements import elements_of
from .program import Image, Layer, Region
from .symbolic import given_fields


def disassemble(image: Image) -> str:
    """One line an instruction: its place in the stream, its place in its queue, and its fields.

    ``base(strides)`` is an address over the loops that run more than once, outermost first.
    """
    return "".join(f"{_printable(line)}\n" for line in _lines(image))


def _lines(image: Image) -> Iterator[str]:
    config = image.config
    yield (
        f"; {config.block_in}x{config.block_out} array, fingerprint {image.fingerprint:#010x}, "
        f"{len(image.instructions)} instructions in {len(image.code)} bytes"
    )
    for index, region in enumerate(image.regions):
        yield f"; region {index}: {_region(region)}"
    layers = list(reversed(image.layers))
    queued: dict[Stage, list[str]] = {queue: [] for queue in QUEUES}
    done, stop = 0, -1
    for position, instruction in enumerate(image.instructions):
        if done == stop and not (layers and layers[-1].start == done):
            yield from ("", "; outside any layer")
            stop = -1
        while layers and layers[-1].start == done:
            stop = layers[-1].stop
            yield from ("", _heading(layers.pop()))
        place, name = instruction.queue.name.lower(), instruction.opcode.name.lower()
        if isinstance(instruction, Wait):
            count, other = instruction.count, instruction.other
            body = f"until {other.name.lower()}#{count - 1} retires" if count else "for nothing"
            note = queued[other][count - 1] if count else ""
        else:
            place += f"#{len(queued[instruction.queue])}"
            note = image.notes[done]
            queued[instruction.queue].append(f"{name} at {position}{note and ': '}{note}")
            done += 1
            if isinstance(instruction, Transfer):
                body = _transfer(instruction)
            else:
                body = _compute(image, instruction)
        yield f"{position:6}  {place:13} {name:9} {body}{note and '  ; '}{note}"


def _region(region: Region) -> str:
    port = region.port
    held = f", {port.device_dtype} {list(port.device_shape)}" if port else ""
    return f"{region.label}{held}, {region.size_bytes} bytes"


def _heading(layer: Layer) -> str:
    plan = f": {layer.plan}" if layer.plan else ""
    return f"; layer {layer.name!r} ({layer.kind}, {layer.macs} MACs){plan}"


def _address(pattern: Pattern, counts: tuple[int, ...]) -> str:
    strides = [str(s) for s, count in zip(pattern.strides, counts, strict=False) if count > 1]
    return f"{pattern.base}({','.join(strides)})" if strides else str(pattern.base)


def _trips(counts: tuple[int, ...]) -> str:
    return "x".join(str(count) for count in counts if count > 1) or "1"


def _transfer(task: Transfer) -> str:
    local = f"{task.buffer.name.lower()}@{_address(task.local, task.counts)}"
    space = Buffer.INPUT.name.lower() if task.opcode is Opcode.COPY else f"region{task.region}"
    remote = f"{space}@{_address(task.remote, task.counts)}"
    if task.opcode is Opcode.FILL:
        flow = f"{local} <- {task.pattern:#06x}"
    elif task.opcode is Opcode.LOAD:
        flow = f"{local} <- {remote}" + (f" xor {task.pattern:#06x}" if task.pattern else "")
    else:
        flow = f"{remote} <- {local}"
    return f"{flow}, {_trips(task.counts)} of {task.length} bytes{', mark' * task.mark}"


def _compute(image: Image, task: Compute) -> str:
    shown = (given_fields(task).keys() | _in_use(task)) - {"opcode", "counts", "dest", "target"}
    values = {name: value for name, value in vars(task).items() if name in shown}
    buffer, dtype = elements_of(image.config).targets[task.target]
    points, steps = _trips(task.counts[:OUTPUT_LOOPS]), _trips(task.counts[OUTPUT_LOOPS:])
    rest = " ".join(_field(name, value, task.counts) for name, value in values.items())
    dest = f"{buffer.name.lower()}@{_address(task.dest, task.counts)} as {dtype}"
    return f"{dest}, {points} of {steps} steps, {rest}"


def _in_use(task: Compute) -> set[str]:
    """Fields that say something even at their defaults."""
    uses = {
        ("weight",): task.opcode is not Opcode.ALU,
        ("acc",): task.source is Source.ACC,
        ("residual",): task.source is Source.RESIDUAL or task.add,
        ("immediate",): task.source is Source.IMMEDIATE and task.op is not AluOp.ADD,
        ("scale", "rounding"): task.scaled,
        ("low", "high"): task.target is Target.EPILOGUE,
        ("add_low", "add_high"): task.add,
        ("table",): task.lookup,
    }
    return {name for names, used in uses.items() if used for name in names}


def _field(name: str, value: Any, counts: tuple[int, ...]) -> str:
    if isinstance(value, Pattern):
        return f"{name}@{_address(value, counts)}"
    if value is True:
        return name
    return f"{name}={value.name.lower() if isinstance(value, Enum) else value}"


def _printable(line: str) -> str:
    """Users' names cannot break a line or steer a terminal."""
    return (
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    )
