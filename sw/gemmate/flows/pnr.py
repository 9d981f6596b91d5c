"""Place-and-route on a Lattice ECP5 with nextpnr: an open stand-in for a vendor's timing."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.programs import YOSYS, require, require_nextpnr
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import CLOCK_PIN, Buffer, Geometry

from . import netlist

PART = "ECP5-85k, speed grade 8"
PRESET = "ecp5"

_PART_FLAGS = ("--85k", "--speed", "8", "--package", "CABGA381")
_TARGET_MHZ = 100
_RING, _INSTANCE = "pnr__ring", "dut"  # No module prefix has two underscores together.

_RESOURCES = {
    "TRELLIS_COMB": ("lut4", 83_640),
    "TRELLIS_FF": ("ff", 83_640),
    "MULT18X18D": ("multiplier", 156),
    "DP16KD": ("block_ram", 208),
}
"""Each of nextpnr's cells: its name here, and how many the part has."""
_BLOCK_RAM_KIB = 2

_KINDS = {
    "TRELLIS_FF": "flip-flop",
    "CCU2C": "carry chain",
    "MULT18X18D": "multiplier",
    "DP16KD": "block RAM",
    "TRELLIS_DPR16X4": "LUT RAM",
}


@dataclass(frozen=True)
class Step:
    """A cell on a path, which a signal has passed ``ns`` after the clock. Not all have names."""

    ns: float
    kind: str
    block: str
    signal: str


@dataclass(frozen=True)
class Routing:
    """``ecp5`` has what is used and what the part has, the ring's share included."""

    fmax_mhz: float
    logic_ns: float
    routing_ns: float
    critical_path: list[Step]
    ecp5: dict[str, tuple[int, int]]


def place_and_route(config: Config, *, seed: int) -> Routing:
    """Route the exported Verilog inside a ring of registers, which stands in for an SoC.

    An ECP5's 18x18 multiplier has no room for two MACs, so the array is built with one to each.
    """
    config, geometry = replace(config, macs_per_dsp=1, uram_blocks=0), Geometry(config)
    buffer_bytes = sum(n for buffer, n in geometry.size_bytes.items() if buffer is not Buffer.SCALE)
    least = {
        "MULT18X18D": geometry.peak_macs,
        "DP16KD": config.cores * (buffer_bytes >> 10) // _BLOCK_RAM_KIB,
    }
    _check_fit(least, config.cores)
    return routing_of(verilog_file(config), config.module_prefix, seed=seed)


def routing_of(verilog: Path, top: str, *, seed: int) -> Routing:
    """Route any design with one clock. It takes minutes, so the result is cached."""
    yosys, nextpnr = require(YOSYS), require_nextpnr()

    def run(folder: Path) -> None:
        def run_yosys(*script: str) -> None:
            yosys.run(["-q", "-f", "verilog", "-p", "; ".join(script), verilog], folder=folder)

        run_yosys(f"hierarchy -top {top}", "blackbox *", "write_json ports.json")
        ports = json.loads((folder / "ports.json").read_bytes())["modules"][top]["ports"]
        (folder / "ring.v").write_text(_ring(top, ports), encoding="utf-8")
        run_yosys(
            "read_verilog ring.v",
            f"hierarchy -top {_RING}",
            *netlist.TAG_REGISTERS,
            f"synth_ecp5 -top {_RING} -json netlist.json",
        )
        design = netlist.Netlist(folder / "netlist.json", _RING, inside=_INSTANCE)
        _check_fit(Counter(cell["type"] for cell in design.cells.values()))
        files = ("--json", "netlist.json", "--report", "report.json", "--log", "nextpnr.log")
        goal = ("--freq", str(_TARGET_MHZ), "--timing-allow-fail", "--seed", str(seed))
        nextpnr.run([*_PART_FLAGS, *files, *goal, "--quiet"], folder=folder)
        routing = _routing(json.loads((folder / "report.json").read_bytes()), design)
        (folder / "netlist.json").unlink()
        (folder / "routing.json").write_text(json.dumps(asdict(routing)), encoding="utf-8")

    sources = [Path(path).read_bytes() for path in (verilog, __file__, netlist.__file__)]
    key = digest(sources, seed, yosys.version, nextpnr.version)
    found = json.loads((ensure(cache_folder() / "pnr" / key, run) / "routing.json").read_bytes())
    steps = [Step(**step) for step in found["critical_path"]]
    resources = {name: tuple(counts) for name, counts in found["ecp5"].items()}
    return Routing(**found | {"critical_path": steps, "ecp5": resources})


def _check_fit(cells: Mapping[str, int], cores: int = 1) -> None:
    advice = {
        "MULT18X18D": ("multipliers", "a smaller array or fewer epilogue_lanes"),
        "DP16KD": (f"block RAMs of {_BLOCK_RAM_KIB} KiB", "smaller buffers"),
    }
    fewer = "fewer cores or " * (cores > 1)
    for cell, (what, remedy) in advice.items():
        if cells.get(cell, 0) > (available := _RESOURCES[cell][1]):
            raise GemmateError(
                f"this config needs at least {cells[cell]:,} {what}, and the ECP5-85k has "
                f"{available}; use {fewer}{remedy}, as the preset {PRESET} does"
            )


def _ring(top: str, ports: dict[str, Any]) -> str:
    """The design with a register on every pin, and few enough pins of its own to fit a package."""
    widths, connections = {"input": 0, "output": 0}, [f".{CLOCK_PIN}(clock)"]
    for name, port in ports.items():
        if name != CLOCK_PIN:
            side, width = port["direction"], len(port["bits"])
            connections.append(f".{name}({side}s[{widths[side]} +: {width}])")
            widths[side] += width
    return f"""\
module {_RING}(input clock, serial_in, output serial_out);
  reg [{widths["input"] - 1}:0] inputs;
  wire [{widths["output"] - 1}:0] outputs;
  reg [{widths["output"] - 1}:0] caught, chain;
  always @(posedge clock) begin
    inputs <= {{inputs, serial_in}};
    caught <= outputs;
    chain <= chain >> 1 ^ caught;
  end
  assign serial_out = chain[0];
  {top} {_INSTANCE}({", ".join(connections)});
endmodule
"""


def _routing(report: dict[str, Any], design: netlist.Netlist) -> Routing:
    [clock] = report["fmax"].values()
    [arcs] = [path["path"] for path in report["critical_paths"] if path["from"] == path["to"]]
    blocks, steps, total_ns = design.blocks(), [], 0.0
    for arc in arcs:
        total_ns += arc["delay"]
        # nextpnr splits some of Yosys's cells, and names the parts with a suffix.
        name = arc["to"]["cell"]
        name = name if name in design.cells else name.rpartition("$")[0]
        if arc["type"] != "routing" and name in design.cells:
            kind = _KINDS.get(design.cells[name]["type"], "LUT")
            steps.append(Step(round(total_ns, 2), kind, blocks[name], design.name_of(name)))
    chains = groupby(enumerate(steps), lambda at: at[1].kind == _KINDS["CCU2C"] or str(at[0]))
    routing_ns = sum(arc["delay"] for arc in arcs if arc["type"] == "routing")
    usage = report["utilization"]
    return Routing(
        fmax_mhz=round(clock["achieved"], 2),
        logic_ns=round(total_ns - routing_ns, 2),
        routing_ns=round(routing_ns, 2),
        critical_path=[[*chain][-1][1] for _, chain in chains],
        ecp5={name: (usage[cell]["used"], has) for cell, (name, has) in _RESOURCES.items()},
    )
