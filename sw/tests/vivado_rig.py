"""Runs a board's script against the stand-ins in ``vivado/``, and checks the design it made."""

import json
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from gemmate.devices.bitstream import Bitstream
from gemmate.tools.programs import YOSYS, require
from gemmate_hw.spec.presets import read_toml
from gemmate_hw.spec.registers import BANK_BYTES

STAND_INS = Path(__file__).with_name("vivado")
MET = "0.061 0.000 0 75882 0.025 0.000 0 75882 0.750 0.000 0 27236"
GIB = 1 << 30

# From the two Technical Reference Manuals: the ports that meet at each of the DDR controller's.
CONTROLLER_PORTS = {
    "zynq_ultra_ps_e": [
        {"S_AXI_HPC0_FPD", "S_AXI_HPC1_FPD"},
        {"S_AXI_HP0_FPD"},
        {"S_AXI_HP1_FPD", "S_AXI_HP2_FPD"},
        {"S_AXI_HP3_FPD"},
    ],
    "processing_system7": [{"S_AXI_HP0", "S_AXI_HP1"}, {"S_AXI_HP2", "S_AXI_HP3"}],
}
BOOTED_BITS = {"zynq_ultra_ps_e": 128, "processing_system7": 64}


def pins_of(verilog):
    """Each pin's direction, width and attributes, as Yosys reads them."""
    return _pins(verilog.read_text(), verilog.stem)


@cache
def _pins(text, top):
    with TemporaryDirectory() as name:
        Path(name, "top.v").write_text(text)
        script = "read_verilog -lib top.v; write_json pins.json"
        require(YOSYS).run(["-q", "-p", script], folder=Path(name))
        module = json.loads(Path(name, "pins.json").read_text())["modules"][top]
    return {
        name: (port["direction"], len(port["bits"]), module["netnames"][name]["attributes"])
        for name, port in module["ports"].items()
    }


@dataclass
class Build:
    status: int
    output: str
    folder: Path
    top: str
    board: dict

    def rows(self, kind):
        lines = [line.split("|") for line in self.output.splitlines()]
        return [values for first, *values in lines if first == kind]

    def results(self):
        return sorted(path.name for path in (self.folder / "overlay").iterdir())

    def ports(self):
        """The processor's port for each of the accelerator's masters, in order."""
        routes = sorted(row for row in self.rows("route") if row[0].startswith(f"{self.top}/"))
        return [slave.partition("/")[2] for _, slave, _ in routes]


def build(folder, board_folder, *, top="gemmate", **settings):
    """Run the script in tclsh, from another folder."""
    board = read_toml(board_folder / "board.toml")
    keys = ("X_INTERFACE_INFO", "X_INTERFACE_PARAMETER")
    pins = [
        f"{name} {direction} {bits} " + " ".join(f"{{{said.get(key, '')}}}" for key in keys)
        for name, (direction, bits, said) in pins_of(folder / f"{top}.v").items()
    ]
    usual = {"pins": " ".join(pins), "installed": f"{board['board_part']}:1.3", "elsewhere": ""}
    usual |= {"argv": "", "mmcm_ratio": 1, "failing_run": "", "raises": 0, "summary": MET}
    script = folder / ("build.tcl" if top == "gemmate" else f"{top}_build.tcl")
    lines = [f"set {key} {{{value}}}" for key, value in (usual | settings).items()]
    lines += [f"source {{{path}}}" for path in (STAND_INS / "project.tcl", script)]
    with TemporaryDirectory() as work:
        Path(work, "run.tcl").write_text("\n".join(lines))
        command = [_tclsh(), "run.tcl"]
        ran = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=60)
        assert [path.name for path in Path(work).iterdir()] == ["run.tcl"]
    return Build(ran.returncode, ran.stdout + ran.stderr, folder, top, board)


@cache
def _tclsh():
    """Yosys needs Tcl, so the one that `gemmate setup` installs brings it."""
    found = shutil.which("tclsh", path=require(YOSYS).environment()["PATH"])
    assert found, "install Tcl"
    return found


def check(built, config):
    """Assert that the design suits the Verilog, the config and the board's description."""
    assert built.status == 0, built.output
    top, board = built.top, built.board
    pins = pins_of(built.folder / f"{top}.v")
    assert built.rows("part") == [[board["part"]]]
    assert built.rows("board")[0][0].startswith(f"{board['board_part']}:")
    assert built.rows("reference") == [[top, top]]
    cells = defaultdict(list)
    for cell, ip in built.rows("cell"):
        cells[ip].append(cell)
    [ps] = cells[board["processor"]]
    preset = {"apply_board_preset": "1"}
    if board["processor"] == "processing_system7":
        preset["make_external"] = "FIXED_IO, DDR"
    assert dict(built.rows("automation")) == preset

    description = Bitstream.read(built.folder / "overlay" / f"{top}.bit").description
    assert description.config == config
    assert list(description.power_rails) == board.get("power_rails", [])
    _check_nets(built, pins, cells, ps, description)
    _check_buses(built, pins, cells, ps, config.cores)


def _check_nets(built, pins, cells, ps, description):
    top, driver = built.top, dict(built.rows("net"))
    mhz = {pin: float(value) for pin, value in built.rows("mhz")}
    [mmcm], [resets] = cells["clk_wiz"], cells["proc_sys_reset"]
    roles = {said["X_INTERFACE_INFO"].split()[-1]: name for name, (_, _, said) in pins.items()}
    clock, reference = driver[f"{top}/{roles['CLK']}"], driver[f"{mmcm}/clk_in1"]
    assert clock == driver[f"{resets}/slowest_sync_clk"] == f"{mmcm}/clk_out1"
    assert mhz[clock] == pytest.approx(description.config.clock_mhz, rel=0.01)
    assert mhz[reference] == pytest.approx(description.reference_mhz, rel=0.001)
    assert driver[f"{resets}/dcm_locked"] == f"{mmcm}/locked"
    # An MMCM that the synchronised reset held would never lock, and so never end that reset.
    for pin in (f"{mmcm}/clk_in1", f"{mmcm}/resetn", f"{resets}/ext_reset_in"):
        assert driver[pin].startswith(f"{ps}/"), pin
    for pin in (f"{top}/{roles['RST']}", *(f"{cell}/aresetn" for cell in cells["smartconnect"])):
        assert driver[pin].startswith(f"{resets}/"), pin
    [line] = [to for to, source in driver.items() if source == f"{top}/{roles['INTERRUPT']}"]
    assert line.startswith(f"{ps}/")


def _check_buses(built, pins, cells, ps, cores):
    top, board, bits = built.top, built.board, dict(built.rows("bits"))
    routes = {master: (slave, first) for master, slave, first in built.rows("route")}
    # The protocols, widths and IDs differ, so no bus may go straight to its slave.
    assert all(first.split("/")[0] in cells["smartconnect"] for _, first in routes.values())
    mapped = defaultdict(set)
    for master, _, offset, size in built.rows("address"):
        mapped[master].add((int(offset, 0), int(size, 0)))

    dram_bytes = board["dram_mib"] << 20
    for pin, (direction, address_bits, _) in pins.items():
        if not pin.endswith("_araddr"):
            continue
        name = pin.removesuffix("_araddr")
        if direction == "input":
            [master] = [m for m, (slave, _) in routes.items() if slave == f"{top}/{name}"]
            [(_, size)] = mapped[master]
            assert master.startswith(f"{ps}/") and size == 1 << address_bits >= cores * BANK_BYTES
            continue
        slave, _ = routes[f"{top}/{name}"]
        assert slave.startswith(f"{ps}/")
        width = int(bits[slave])
        assert pins[f"{name}_rdata"][1] <= width == BOOTED_BITS[board["processor"]], "width"
        expected = {(0, min(dram_bytes, 2 * GIB))}
        if dram_bytes > 2 * GIB and address_bits >= 36:
            expected.add((32 * GIB, dram_bytes - 2 * GIB))
        assert mapped[f"{top}/{name}"] == expected, "addresses"

    ports, groups = set(built.ports()), CONTROLLER_PORTS[board["processor"]]
    used = [group for group in groups if group & ports]
    assert len(used) == min(len(ports), len(groups)), "sharing"
