"""Markdown tables of what ``spec/`` defines, for the docs and for an export's register map."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields, replace
from enum import Enum

from gemmate_hw.spec.arithmetic import ALU_OPS
from gemmate_hw.spec.bitfields import Field, Format
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import (
    BUFFER_QUEUE,
    MAX_CORES,
    PORT_STAGES,
    Geometry,
    memory_port_name,
)
from gemmate_hw.spec.isa import OPCODES
from gemmate_hw.spec.memory import MEMORIES, Memory
from gemmate_hw.spec.presets import DEFAULT_PRESET, preset_files
from gemmate_hw.spec.registers import BANK_BYTES, CAUSES, REGISTERS

_FIELD_COLUMNS = ("Bits", "Field", "Values", "Meaning")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _names(members: Iterable[Enum]) -> str:
    return ", ".join(member.name.lower() for member in members)


def _field_row(offset: int, field: Field) -> tuple[str, ...]:
    low, high = field.limits
    if issubclass(field.kind, Enum):
        values = ", ".join(f"{c.value} `{c.name}`" for c in field.kind if c.value <= high)
    elif field.bias:
        values = f"{low} to {high}, stored less {field.bias}"
    else:
        values = "flag" if field.kind is bool else "signed" if field.signed else "unsigned"
    if field.repeat:
        values = f"{field.repeat} x {field.bits} bits, {values}"
    bits = f"{offset + field.total_bits - 1}:{offset}" if field.total_bits > 1 else str(offset)
    return bits, f"`{field.name}`", values, field.doc


def format_fields(layout: Format) -> str:
    rows = [_field_row(offset, field) for offset, field in layout.offsets()]
    size = "One 32-bit word" if layout.words == 1 else f"{layout.words} 32-bit words"
    return f"{size}.\n\n{table(_FIELD_COLUMNS, rows)}"


def registers() -> str:
    rows = [(f"0x{r.offset:03X}", f"`{r.name}`", r.access.value, r.doc) for r in REGISTERS.values()]
    return table(("Offset", "Register", "Access", "Meaning"), rows)


def register_fields() -> str:
    rows = [
        (f"`{register.name}`", *_field_row(offset, field))
        for register in REGISTERS.values()
        if register.format
        for offset, field in register.format.offsets()
    ]
    return table(("Register", *_FIELD_COLUMNS), rows)


def cores(config: Config) -> str:
    geometry = Geometry(config)

    def use(port: int) -> str:
        return f"`{memory_port_name(port)}` ({_names(geometry.port_stages[port])})"

    rows = [
        (core, f"0x{core * BANK_BYTES:03X}", ", ".join(map(use, own)))
        for core, own in enumerate(geometry.core_ports)
    ]
    return table(("Core", "Bank", "Memory ports"), rows)


def causes() -> str:
    rows = [(cause.value, f"`{cause.name}`", doc) for cause, doc in CAUSES.items()]
    return table(("Code", "Cause", "Meaning"), rows)


def opcodes() -> str:
    rows = [
        (op.value, f"`{op.name}`", _names(queues), doc) for op, (queues, doc) in OPCODES.items()
    ]
    return table(("Code", "Opcode", "Queues", "Meaning"), rows)


def alu_operations() -> str:
    rows = [(op.value, f"`{op.name}`", doc) for op, (doc, _) in ALU_OPS.items()]
    return table(("Code", "Operation", "Result"), rows)


def buffers(config: Config) -> str:
    size_bytes = Geometry(config).size_bytes
    rows = [
        (buffer.value, f"`{buffer.name}`", queue.name.lower(), f"{size_bytes[buffer]:,}")
        for buffer, queue in BUFFER_QUEUE.items()
    ]
    return table(("Code", "Buffer", "Queue", "Byte addresses"), rows)


def config_keys() -> str:
    rows = [(f"`{k.name}`", k.metadata["doc"], k.metadata["rule"].text) for k in fields(Config)]
    return table(("Key", "Meaning", "Values"), rows)


def presets() -> str:
    configs = {name: Config.load(name) for name in sorted(preset_files())}
    rows = [
        (f"`{key.name}`", *(getattr(config, key.name) for config in configs.values()))
        for key in fields(Config)
    ]
    return table(("Key", *(f"`{name}`" for name in configs)), rows)


def memories() -> str:
    rows = [(f"`{name}`", *astuple(memory)) for name, memory in MEMORIES.items()]
    return table(("Name", *(f"`{key.name}`" for key in fields(Memory))), rows)


def ports() -> str:
    indices, config = range(max(PORT_STAGES)), Config.load(DEFAULT_PRESET)
    rows = [
        (count, *(_names(stages[index]) if index < count else "" for index in indices))
        for count, stages in PORT_STAGES.items()
    ]

    def shares(cores: int, count: int) -> str:
        own = Geometry(replace(config, cores=cores, memory_ports=count)).core_ports
        return " / ".join(", ".join(map(str, ports)) for ports in own)

    cores = [(n, *(shares(n, count) for count in PORT_STAGES)) for n in range(1, MAX_CORES + 1)]
    return "\n\n".join(
        [
            table(("A core's ports", "First", "Second", "Third", "Fourth"), rows),
            "Each core has these of the ports `m_axi_0` and up. A `/` stands between cores.",
            table(("`cores`", *(f"`memory_ports = {count}`" for count in PORT_STAGES)), cores),
        ]
    )
