"""A board's Vivado project: which port goes where, and the script that builds it."""

from __future__ import annotations

import os
import warnings
from itertools import combinations
from pathlib import Path

from gemmate.devices.bitstream import Description
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import (
    CLOCK_PIN,
    CONTROL_PORT,
    INTERRUPT_PIN,
    Geometry,
    Stage,
    log2,
    memory_port_name,
)
from gemmate_hw.spec.registers import CONTROL_ADDRESS_BITS

from ..boards import Board
from . import tcl
from .processors import MemoryPort, Window

REFERENCE_MHZ = 100
"""The processor's first fabric clock. Its PLLs cannot make most frequencies, so an MMCM does."""
RESULTS = "overlay"
"""The folder, beside the script, that it leaves the bitstream in."""

_TRAFFIC = {Stage.WEIGHTS: 8, Stage.LOAD: 4, Stage.STORE: 2, Stage.FETCH: 1}
"""Only to rank the ports: each stage counts for more than all those after it."""
_HEADING = """\
Builds {top}.bit, .hwh and .json in {results}/, beside this script.
Written by `gemmate export --board {board}`.

  vivado -mode batch -source {script} [-tclargs BOARD_FILES]

BOARD_FILES is a folder of board files, for a board that Vivado does not know.
"""


def script_name(config: Config) -> str:
    """Exports with different prefixes can share a folder."""
    prefix = config.module_prefix
    return "build.tcl" if prefix == Config.module_prefix else f"{prefix}_build.tcl"


def check_no_project(config: Config, folder: Path) -> None:
    """An earlier export's script would build the new Verilog with the old clock and config."""
    names = script_name(config), _description_name(config)
    if all(os.path.exists(folder / name) for name in names):
        raise GemmateError(
            f"{folder} holds the build script of a board; give --board again, or another folder"
        )


def _description_name(config: Config) -> str:
    return f"{config.module_prefix}.json"


def project_files(config: Config, board: Board, verilog: str) -> dict[str, str]:
    """The name and the text of each file, to lie beside the one named ``verilog``."""
    top = config.module_prefix
    description = Description(
        config=config, board=board.name, reference_mhz=REFERENCE_MHZ, power_rails=board.power_rails
    )
    texts = {_description_name(config): description.to_json()}
    names = {"verilog": verilog, "description": _description_name(config)}
    for kind in ("tcl", "xdc"):
        names[f"board_{kind}"] = ""
        if (own := board.folder / f"board.{kind}").exists():
            names[f"board_{kind}"] = name = f"{top}_board.{kind}"
            try:
                texts[name] = own.read_text(encoding="utf-8")
            except UnicodeDecodeError:
                raise GemmateError(f"{own}: not UTF-8 text; save it as UTF-8") from None
    script = script_name(config)
    heading = _HEADING.format(top=top, results=RESULTS, board=board.name, script=script)
    return texts | {script: tcl.script("build.tcl", heading, names | _variables(config, board))}


def port_map(config: Config, board: Board) -> dict[str, MemoryPort]:
    """The processor's port for each of the accelerator's. The busiest gets the best."""
    geometry = Geometry(config)
    traffic = [
        len(cores) * sum(_TRAFFIC[stage] for stage in stages)
        for cores, stages in zip(geometry.port_cores, geometry.port_stages, strict=True)
    ]
    ranked = sorted(range(config.memory_ports), key=traffic.__getitem__, reverse=True)
    ports = board.system.memory_ports
    return {memory_port_name(i): ports[ranked.index(i)] for i in range(config.memory_ports)}


def warn_of_sharing(config: Config, board: Board) -> None:
    shared = [
        f"{a} with {b}"
        for (a, one), (b, other) in combinations(port_map(config, board).items(), 2)
        if one.controller_port == other.controller_port
    ]
    if shared:
        independent = len({port.controller_port for port in board.system.memory_ports})
        warnings.warn(
            f"memory_ports = {config.memory_ports}: the {board.name} has only {independent} ways "
            f"into its DDR controller, so ports share one: {', and '.join(shared)}",
            RuntimeWarning,
            stacklevel=2,
        )


def _windows(config: Config, board: Board) -> list[tuple[Window, int]]:
    """Those that hold DRAM within the accelerator's reach, and the bytes to map of each."""
    left, mapped = board.dram_mib << 20, []
    for window in board.system.windows:
        size_bytes = min(1 << log2(left), window.size_bytes)  # Vivado maps powers of two.
        if left > 0 and window.base + size_bytes <= 1 << config.address_bits:
            mapped.append((window, size_bytes))
        left -= window.size_bytes
    return mapped


def _variables(config: Config, board: Board) -> dict[str, object]:
    system, ports, windows = board.system, port_map(config, board), _windows(config, board)
    properties = {**system.properties, system.clock_property: REFERENCE_MHZ}
    for port in (system.control, *ports.values()):
        properties[port.enable] = 1
        # Always the full width: on a Zynq-7000, PYNQ leaves a port as wide as it booted.
        if port.width:
            properties[port.width] = system.port_bits
    for window, _ in windows:
        properties |= window.properties
    return {
        "results": RESULTS,
        "top": config.module_prefix,
        "part": board.part,
        "board_part": board.board_part,
        "reference_mhz": REFERENCE_MHZ,
        "clock_mhz": config.clock_mhz,
        "clock": CLOCK_PIN,
        "reset": Geometry(config).reset_pin,
        "reset_polarity": config.reset_polarity,
        "interrupt": INTERRUPT_PIN,
        "control": CONTROL_PORT,
        "control_base": f"0x{system.control_base:X}",
        "control_bytes": f"0x{1 << CONTROL_ADDRESS_BITS:X}",
        "ps_ip": board.processor,
        "ps_automation": system.automation,
        "ps_properties": tcl.table((f"CONFIG.{key}", value) for key, value in properties.items()),
        "ps_clock": system.clock,
        "ps_reset": system.reset,
        "ps_interrupt": system.interrupt,
        "ps_control": system.control.interface,
        "ps_control_clock": system.control.clock,
        "memory_ports": tcl.table(
            (name, port.interface, port.clock, port.segments) for name, port in ports.items()
        ),
        "dram": tcl.table((w.segment, f"0x{w.base:X}", f"0x{size:X}") for w, size in windows),
    }
