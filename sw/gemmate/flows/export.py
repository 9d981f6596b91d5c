"""What a hardware engineer takes away: Verilog, its packages, a C header and the register map."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gemmate.program.files import making_folder, write_atomically
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.bitfields import Format
from gemmate_hw.spec.config import Config, config_to_dict
from gemmate_hw.spec.geometry import CONTROL_PORT, Geometry, memory_port_name
from gemmate_hw.spec.isa import REGIONS
from gemmate_hw.spec.job import DESCRIPTOR, REGION, fingerprint
from gemmate_hw.spec.registers import BANK_BYTES, CAUSES, REGISTERS

from . import tables
from .boards import Board
from .fit import check_fit
from .header import c_header
from .packages import fusesoc_core, vivado_script
from .vivado.project import check_no_project, project_files, warn_of_sharing


def export(config: Config, folder: Path, board: Board | None = None) -> list[Path]:
    """Write the files into ``folder``, and list them. The same config gives the same bytes.

    With a board, they include what builds its bitstream.
    """
    if board:
        check_fit(config, board)
        warn_of_sharing(config, board)
    else:
        check_no_project(config, folder)
    with making_folder(folder):
        files = {folder / name: text.encode() for name, text in _texts(config, board).items()}
        write_atomically(files)
    return list(files)


def _texts(config: Config, board: Board | None) -> dict[str, str]:
    verilog, prefix = verilog_file(config), config.module_prefix
    script = f"{prefix}_ip.tcl"
    # Exports with different prefixes can share a folder.
    registers = "registers" if prefix == Config.module_prefix else f"{prefix}_registers"
    return {
        verilog.name: verilog.read_text(encoding="utf-8"),
        script: vivado_script(config, verilog.name, script),
        f"{prefix}.core": fusesoc_core(config, verilog.name),
        f"{prefix}.h": c_header(config),
        f"{registers}.md": _markdown(config),
        f"{registers}.json": json.dumps(_description(config), indent=2) + "\n",
        **(project_files(config, board, verilog.name) if board else {}),
    }


def _markdown(config: Config) -> str:
    parts = [
        "# Register map",
        f"32-bit registers on `{CONTROL_PORT}`. `fingerprint` reads 0x{fingerprint(config):08X}.",
        "## Cores",
        "Each core has a copy of the registers, its *bank*. A job of several cores goes to bank 0.",
        tables.cores(config),
        "## Registers",
        "Offsets are from the start of a bank.",
        tables.registers(),
        "## Fields",
        tables.register_fields(),
        "## Causes of a fault",
        tables.causes(),
        "## Job descriptor",
        tables.format_fields(DESCRIPTOR),
        f"{REGIONS} regions follow it, each like this.",
        tables.format_fields(REGION),
    ]
    return "\n\n".join(parts) + "\n"


def _description(config: Config) -> dict[str, Any]:
    return {
        "fingerprint": fingerprint(config),
        "config": config_to_dict(config),
        "bank_bytes": BANK_BYTES,
        "cores": [
            {"bank_offset": core * BANK_BYTES, "ports": list(map(memory_port_name, ports))}
            for core, ports in enumerate(Geometry(config).core_ports)
        ],
        "registers": [
            {
                "name": register.name,
                "offset": register.offset,
                "access": register.access.value,
                "doc": register.doc,
                "fields": _fields(register.format) if register.format else [],
            }
            for register in REGISTERS.values()
        ],
        "causes": [{"name": c.name, "code": c.value, "doc": doc} for c, doc in CAUSES.items()],
        "descriptor": _fields(DESCRIPTOR),
        "regions": REGIONS,
        "region": _fields(REGION),
    }


def _fields(layout: Format) -> list[dict[str, Any]]:
    return [
        {"name": field.name, "lowest_bit": offset, "bits": field.bits, "doc": field.doc}
        | ({"repeat": field.repeat} if field.repeat else {})
        for offset, field in layout.offsets()
    ]
