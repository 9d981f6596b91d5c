"""The files with which Vivado's IP catalogue and FuseSoC take in an export."""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib.metadata import version
from itertools import product

from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import CLOCK_PIN, CONTROL_PORT, memory_port_name
from gemmate_hw.spec.registers import BANK_BYTES, CONTROL_ADDRESS_BITS, REGISTERS, Access

from .vivado import tcl

_VENDOR, _LIBRARY = "gemmate", "ip"
_ACCESS = {Access.READ: "read-only", Access.WRITE: "write-only", Access.BOTH: "read-write"}

_CORE_FILE = """\
CAPI=2:
# Written by `gemmate export`.
name: {vendor}:{library}:{top}:{version}
description: "{description}"

filesets:
  rtl:
    files: ["{verilog}"]
    file_type: verilogSource-2005

targets:
  default:
    filesets: [rtl]
    toplevel: "{top}"
  lint:
    description: Lint with Verilator
    filesets: [rtl]
    toplevel: "{top}"
    flow: lint
    flow_options:
      tool: verilator
"""

_HEADING = """\
Packages {verilog} for Vivado's IP catalogue. Written by `gemmate export`.

  vivado -mode batch -source {script} [-tclargs FOLDER [PART]]

The IP goes into FOLDER/{top}; FOLDER is `ip` beside this script unless given.
Add FOLDER to a project's IP repositories. Any installed PART serves: the IP suits every family.
"""


def fusesoc_core(config: Config, verilog: str) -> str:
    """A core file, to lie beside the file named ``verilog``."""
    return _CORE_FILE.format(verilog=verilog, version=_release(3), **_identity(config))


def vivado_script(config: Config, verilog: str, script: str) -> str:
    """The text of the Tcl file named ``script``, to lie beside the one named ``verilog``."""
    variables = {
        "verilog": verilog,
        **_identity(config),
        "version": _release(2),
        "clock": CLOCK_PIN,
        "control": CONTROL_PORT,
        "control_bytes": 1 << CONTROL_ADDRESS_BITS,
        "register_bits": WORD_BITS,
        "masters": " ".join(map(memory_port_name, range(config.memory_ports))),
        "memory_bytes": 1 << config.address_bits,
        "bus_bits": config.bus_bits,
        "registers": "".join(f"\n{register}" for register in _registers(config.cores)) + "\n",
    }
    heading = _HEADING.format(verilog=verilog, script=script, top=config.module_prefix)
    return tcl.script("package.tcl", heading, variables)


def _identity(config: Config) -> dict[str, str]:
    cores = f"{config.cores} cores of " if config.cores > 1 else ""
    return {
        "vendor": _VENDOR,
        "library": _LIBRARY,
        "top": config.module_prefix,
        "description": f"Gemmate GEMM accelerator, {cores}{config.block_in}x{config.block_out}",
    }


def _release(parts: int) -> str:
    """Gemmate's version as plain numbers, which is all that either tool takes."""
    return ".".join(re.findall(r"\d+", version("gemmate"))[:parts])


def _registers(cores: int) -> Iterator[str]:
    """Each core's bank. All but the first have the core's number before their names."""
    for core, register in product(range(cores), REGISTERS.values()):
        fields = [
            f"\n        {field.name} {offset} {field.bits} {{{field.doc}}}"
            for offset, field in (register.format.offsets() if register.format else ())
        ]
        listed = "".join(fields) + "\n    " * bool(fields)
        name = f"core{core}_{register.name}" if core else register.name
        address, access = core * BANK_BYTES + register.offset, _ACCESS[register.access]
        yield f"    {name} 0x{address:03X} {access} {{{register.doc}}} {{{listed}}}"
