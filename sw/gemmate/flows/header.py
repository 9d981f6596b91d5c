"""The C header of an export and of a bundle. It is valid C99 and C++."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from functools import partial

from gemmate_hw.spec.bitfields import Format
from gemmate_hw.spec.config import Config, program_keys
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import REGIONS
from gemmate_hw.spec.job import (
    DESCRIPTOR,
    DESCRIPTOR_BYTES,
    DESCRIPTOR_VERSION,
    JOB_ALIGN_BYTES,
    REGION,
    fingerprint,
)
from gemmate_hw.spec.registers import (
    BANK_BYTES,
    CAUSES,
    JOB_QUEUE_DEPTH,
    MAGIC,
    MARK_DEPTH,
    REGISTERS,
    Cause,
)


def c_header(config: Config) -> str:
    """Registers, fields, causes and the job descriptor of one accelerator.

    Every name starts with the config's ``module_prefix``, so that two headers can be used together.
    """
    prefix = config.module_prefix
    guard, define = f"{prefix.upper()}_H", partial(_define, prefix)
    sections = [
        ["/* Gemmate's control port and job descriptor. Generated from a config. */"],
        [f"#ifndef {guard}", f"#define {guard}"],
        ["#include <stdint.h>"],
        [
            "/* The registers of the same names read as these. */",
            define("magic", f"0x{MAGIC:08X}u"),
            define("fingerprint", f"0x{fingerprint(config):08X}u"),
        ],
        [
            "/* The config. */",
            *(define(f"config_{key}", value) for key, value in program_keys(config).items()),
            define("config_address_bits", config.address_bits),
            define("config_clock_mhz", config.clock_mhz),
        ],
        [
            "/* Each core has a copy of the registers, its bank, at this times its number. */",
            define("bank_bytes", f"0x{BANK_BYTES:03X}u"),
        ],
        ["/* Byte offsets of a bank's 32-bit registers, and their fields. */", *_registers(prefix)],
        [
            "/* Values of the fault register's fields. */",
            *(define(f"cause_{cause.name}", cause.value, doc) for cause, doc in CAUSES.items()),
            *(define(f"stage_{stage.name}", stage.value) for stage in Stage),
            define("cause_names", _names(Cause), "In order, for an array"),
            define("stage_names", _names(Stage)),
        ],
        [
            "/* A job. Its descriptor is little-endian. */",
            define("descriptor_version", DESCRIPTOR_VERSION),
            define("descriptor_bytes", DESCRIPTOR_BYTES),
            define("job_align_bytes", JOB_ALIGN_BYTES, "Of a descriptor, and of its code"),
            define("job_queue_depth", JOB_QUEUE_DEPTH),
            define("mark_depth", MARK_DEPTH),
            define("regions", REGIONS),
        ],
        [f"typedef struct {prefix}_region {{", *_members(REGION), f"}} {prefix}_region;"],
        [
            f"typedef struct {prefix}_descriptor {{",
            *_members(DESCRIPTOR),
            f"  {prefix}_region regions[{prefix.upper()}_REGIONS];",
            f"}} {prefix}_descriptor;",
        ],
        ["#endif"],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _define(prefix: str, name: str, value: object, doc: str = "") -> str:
    return f"#define {prefix.upper()}_{name.upper()} {value}" + (f" /* {doc} */" if doc else "")


def _names(codes: type[IntEnum]) -> str:
    return ", ".join(f'"{codes(value).name}"' for value in range(len(codes)))


def _registers(prefix: str) -> Iterator[str]:
    for name, register in REGISTERS.items():
        doc = f"{register.access.value}: {register.doc}"
        yield _define(prefix, f"reg_{name}", f"0x{register.offset:03X}u", doc)
        for offset, field in register.format.offsets() if register.format else ():
            mask = (1 << field.bits) - 1 << offset
            yield _define(prefix, f"{name}_{field.name}_mask", f"0x{mask:08X}u", field.doc)
            yield _define(prefix, f"{name}_{field.name}_shift", offset)


def _members(layout: Format) -> Iterator[str]:
    for field in layout.fields:
        count = f"[{field.repeat}]" if field.repeat else ""
        yield f"  uint{field.bits}_t {field.name}{count}; /* {field.doc} */"
