"""Yosys's count of the resources that a config takes on an AMD FPGA."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.programs import YOSYS, require
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.config import Config

from . import netlist

DEFAULT_FAMILY = "xcup"

# How much of a resource each primitive takes. An inverter is a one-input LUT.
_LOGIC_LUTS = {"INV": 1, **{f"LUT{inputs}": 1 for inputs in range(1, 7)}}
_RAM_LUTS = {
    **dict.fromkeys(("RAM32X1S", "RAM64X1S"), 1),
    **dict.fromkeys(("RAM32X1D", "RAM64X1D", "RAM128X1S"), 2),
    **dict.fromkeys(("RAM32M", "RAM64M", "RAM128X1D", "RAM256X1S"), 4),
    **dict.fromkeys(("RAM32M16", "RAM32X16DR8", "RAM64M8", "RAM64X8SW"), 8),
    **dict.fromkeys(("RAM256X1D", "RAM512X1S"), 8),
}
_SHIFT_LUTS = {"SRL16E": 1, "SRLC32E": 1}
_FLIP_FLOPS = {"FDRE": 1, "FDSE": 1, "FDCE": 1, "FDPE": 1}
_DSPS = {"DSP48E1": 1, "DSP48E2": 1}
_BRAM18S = {"RAMB18E1": 1, "RAMB18E2": 1, "RAMB36E1": 2, "RAMB36E2": 2}
_URAMS = {"URAM288": 1}


@dataclass(frozen=True)
class Resources:
    """``lut`` is a total; the fields that start with its name are its parts."""

    lut: int
    lut_logic: int
    lut_ram: int
    lut_shift: int
    ff: int
    dsp: int
    bram36: float
    uram: int

    @staticmethod
    def of(cells: Mapping[str, int]) -> Resources:
        """From a count of each primitive."""

        def count(costs: Mapping[str, int]) -> int:
            return sum(cells.get(cell, 0) * cost for cell, cost in costs.items())

        return Resources(
            lut=count(_LOGIC_LUTS | _RAM_LUTS | _SHIFT_LUTS),
            lut_logic=count(_LOGIC_LUTS),
            lut_ram=count(_RAM_LUTS),
            lut_shift=count(_SHIFT_LUTS),
            ff=count(_FLIP_FLOPS),
            dsp=count(_DSPS),
            bram36=count(_BRAM18S) / 2,
            uram=count(_URAMS),
        )


@dataclass(frozen=True)
class Area:
    """The blocks, largest first, add up to the total."""

    total: Resources
    blocks: dict[str, Resources]


def synthesis_command(family: str) -> str:
    """With no ``-uram``, Yosys takes UltraRAM only for the RAMs that ask for it."""
    return f"synth_xilinx -family {family} -flatten"


def synthesize(config: Config, family: str = DEFAULT_FAMILY) -> Area:
    """Synthesise the exported Verilog. It takes minutes, so the result is cached."""
    require(YOSYS)
    return area_of(verilog_file(config), config.module_prefix, family)


def area_of(verilog: Path, top: str, family: str) -> Area:
    yosys = require(YOSYS)
    script = (
        f"hierarchy -top {top}",
        *netlist.TAG_REGISTERS,
        f"{synthesis_command(family)} -top {top}",
        "write_json netlist.json",
    )

    def run(folder: Path) -> None:
        yosys.run(["-q", "-f", "verilog", "-p", "; ".join(script), verilog], folder=folder)
        design = netlist.Netlist(folder / "netlist.json", top)
        (folder / "netlist.json").unlink()
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for name, block in design.blocks().items():
            counts[block][design.cells[name]["type"]] += 1
        (folder / "cells.json").write_text(json.dumps(counts), encoding="utf-8")

    key = digest(verilog.read_bytes(), script, yosys.version, Path(netlist.__file__).read_bytes())
    cells = json.loads((ensure(cache_folder() / "synth" / key, run) / "cells.json").read_bytes())
    blocks = {block: Resources.of(counts) for block, counts in cells.items()}
    used = {block: size for block, size in blocks.items() if size != Resources.of({})}
    return Area(
        total=Resources.of(sum(map(Counter, cells.values()), Counter())),
        blocks=dict(sorted(used.items(), key=lambda item: (-item[1].lut, item[0]))),
    )
