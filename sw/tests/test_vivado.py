"""Each board's build script, run in Tcl against stand-ins for Vivado."""

import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest

from configs import INPUT4_WEIGHT16, INPUT16_WEIGHT4, TINY, WIDE
from gemmate import Config, GemmateError
from gemmate.flows.boards import board_names, load_board
from gemmate.flows.export import export
from gemmate.flows.vivado.project import port_map
from gemmate_hw.spec.presets import boards_folder
from vivado_rig import MET, build, check

PLATFORM = "gemmate_platform.xsa"
REPORTS = ["gemmate_timing.rpt", "gemmate_utilization.rpt"]
FOUR_PORTS = replace(INPUT16_WEIGHT4, bus_bits=64, address_bits=35, module_prefix="ps")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my $rtl [1]"


@pytest.fixture
def built(folder):
    """Exports, makes any edits to the files, and runs the script."""

    def run(name, config=TINY, edits=(), **settings):
        board = load_board(name)
        export(config, folder, board)
        for file, old, new in edits:
            text = (folder / file).read_text()
            assert old in text
            (folder / file).write_text(text.replace(old, new))
        return build(folder, board.folder, top=config.module_prefix, **settings)

    return run


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", board_names())
def test_each_board_builds_its_preset_with_no_port_shared(built, name):
    config = Config.load(name)
    if config.cores > 1:  # Large cores take long to generate, and the script is the same.
        keys = ("cores", "memory_ports", "bus_bits", "address_bits", "clock_mhz")
        config = replace(TINY, **{key: getattr(config, key) for key in keys})
    result = built(name, config)
    check(result, config)
    assert result.results() == ["gemmate.bit", "gemmate.hwh", "gemmate.json", PLATFORM, *REPORTS]
    has_constraints = (boards_folder() / name / "board.xdc").exists()
    assert result.rows("constrs_1") == [["gemmate_board.xdc"]] * has_constraints


@pytest.mark.parametrize(
    ("name", "config", "ports", "shared"),
    [
        ("kv260", WIDE, "HP1", None),
        ("kv260", INPUT4_WEIGHT16, "HP1 HP3", None),
        ("ultra96", TINY, "HP0 HP1 HP3", None),
        ("kv260", INPUT16_WEIGHT4, "HPC0 HP3 HP1 HP0", None),
        ("kv260", FOUR_PORTS, "HPC0 HP3 HP1 HP0", None),
        ("pynq-z2", WIDE, "HP0", None),
        ("pynq-z2", INPUT4_WEIGHT16, "HP0 HP2", None),
        ("pynq-z2", TINY, "HP3 HP0 HP2", "m_axi_0 with m_axi_2"),
        (
            "pynq-z2",
            FOUR_PORTS,
            "HP1 HP2 HP0 HP3",
            "m_axi_0 with m_axi_2, and m_axi_1 with m_axi_3",
        ),
    ],
)
def test_other_ports_widths_resets_and_prefixes(built, name, config, ports, shared):
    config = replace(config, clock_mhz=142.5)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", RuntimeWarning)
        result = built(name, config)
    check(result, config)
    assert [port.split("_")[2] for port in result.ports()] == ports.split()
    assert [str(w.message).split("share one: ")[1] for w in said] == [shared] * bool(shared)


@pytest.mark.parametrize(
    ("name", "cores", "ports"),
    [
        ("zcu104", 2, "HP1 HP0 HP3 HPC0"),  # Both cores' weights come first.
        ("zcu104", 2, "HP3 HP0 HP1"),  # The second core has but one port.
        ("zcu104", 3, "HP0 HPC0 HP1 HP3"),
        ("zcu104", 4, "HP1 HP3 HP0 HPC0"),
        ("zcu104", 4, "HP1 HP3 HP0"),  # Two cores share the first.
        ("pynq-z2", 2, "HP0 HP3 HP2 HP1"),
    ],
)
def test_the_busiest_ports_of_several_cores_get_the_best(name, cores, ports):
    config = replace(TINY, cores=cores, memory_ports=len(ports.split()))
    mapped = port_map(config, load_board(name)).values()
    assert [port.interface.split("_")[2] for port in mapped] == ports.split()


def script(old, new):
    return [("build.tcl", old, new)]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("gemmate.v", "m_axi_1", "m_axi_9")], "found no gemmate/m_axi_1"),
        ([("gemmate.v", "aresetn", "rst_n")], "found no gemmate/aresetn"),
        (script("S_AXI_HP3_FPD", "S_AXI_HP3"), "found no gemmate_ps/S_AXI_HP3 "),
        (script("SAXIGP3/HP1_", "SAXIGP1/HP1_"), "found no gemmate_ps/SAXIGP1/HP1_DDR_LOW"),
        (script("SAXIGP3/HP1_", "SAXIGP2/HP0_"), "m_axi_1 does not reach"),
        (script("DDR_LOW 0x0 0x80000000", "LPS_OCM 0xFF000000 0x1000000"), "addresses"),
        (script("0x0 0x80000000", "0x0 0x40000000"), "addresses"),
        (script("0xA0000000", "0x40000000"), "are outside"),
        (script("SAXIGP3__DATA_WIDTH 128", "SAXIGP3__DATA_WIDTH 32"), "width"),
        (script("SAXIGP3__DATA_WIDTH 128", "SAXIGP3__DATA_WIDTH 256"), "cannot be 256"),
        (script("PSU__USE__IRQ0", "PSU__USE_IRQ0"), "has no CONFIG.PSU__USE_IRQ0"),
        (script("join_pins $mmcm/clk_out1 $ps/$slave_clock", ""), "_fpd_aclk is not connected"),
        (script("$mmcm/clk_out1 $ps/$slave_", "$ps/$ps_clock $ps/$slave_"), "different clocks"),
        (script("join_pins $mmcm/locked $resets/dcm_locked", ""), "dcm_locked is not connected"),
        (script("reset_polarity low", "reset_polarity high"), "is a reset_high"),
        (script("join_pins $top/$interrupt $ps/$ps_interrupt", ""), "irq0 is not connected"),
        (script("SRCSEL IOPLL", "SRCSEL RPLL"), "96.969 MHz, over 0.1% from 100 MHz"),
        (
            script("GP2", "GP4")
            + script("M_AXI_GP4", "M_AXI_GP2")
            + script("HP0", "HP2")
            + script("hp0", "hp2"),
            "sharing",
        ),
    ],
)
def test_a_wrong_design_is_caught(built, edits, message):
    with pytest.raises(AssertionError) as caught:
        check(built("ultra96", edits=edits), TINY)
    assert message in str(caught.value).split("\nassert ")[0]


def summary(old, new):
    return {"summary": MET.replace(old, new)}


@pytest.mark.parametrize(
    ("settings", "messages"),
    [
        (
            summary("0.061 0.000 0", "-0.330 -12.500 71"),
            ["Setup timing is missed by 0.330 ns at 333.000 MHz, on 71 of", "clock_mhz = 300 or"],
        ),
        (summary("0.061 0.000 0", "-0.000 -0.000 1"), ["Setup timing is missed by 0.000 ns"]),
        (summary("0.025 0.000 0", "-0.012 -0.020 2"), ["Hold timing is missed by 0.012 ns"]),
        (summary("0.750 0.000 0", "-0.100 -0.400 4"), ["Pulse-width timing is missed by 0.100"]),
        (summary("0.061 0.000 0 75882", "NA NA NA NA"), ["Setup timing was not analysed"]),
        ({"failing_run": "synth_1"}, ["Synthesis failed", "synth_1/runme.log"]),
        ({"failing_run": "impl_1"}, ["Implementation failed", "impl_1/runme.log"]),
        ({"failing_run": "impl_1", "raises": 1}, ["Implementation failed"]),
        ({"mmcm_ratio": 0.989}, ["329.337 MHz, over 1% from 333 MHz"]),
        ({"mmcm_ratio": 1.011}, ["over 1% from 333 MHz"]),
        ({"installed": "xilinx.com:zcu104:part0:1.1"}, ["no board files for avnet.com:ultra96v2"]),
    ],
)
def test_a_failed_build_says_why_and_leaves_no_bitstream(built, settings, messages):
    assert "gemmate.bit" in built("ultra96").results()
    failed = built("ultra96", **settings)
    assert failed.status != 0
    assert [message for message in messages if message not in failed.output] == []
    assert failed.results() == (REPORTS if "summary" in settings else [])


def test_a_clock_within_a_percent_passes_and_board_files_can_be_named(built, tmp_path):
    files = f"{{{tmp_path / 'board files'}}}"
    settings = {"installed": "", "elsewhere": f"{files} avnet.com:ultra96v2:part0:1.2"}
    result = built("ultra96", argv=files, mmcm_ratio=0.991, **settings)
    check(result, TINY)
    assert "meets timing at 330.003 MHz" in result.output


def test_board_files_from_the_store_are_found(built):
    store = "/xilinx_board_store avnet.com:ultra96v2:part0:1.2"
    check(built("ultra96", installed="", elsewhere=store), TINY)


@pytest.mark.parametrize("others", ["", "avnet.com:ultra96v2:part0:1.2"])
def test_board_files_of_another_vendor_serve_if_they_must(built, others):
    renamed = "Avnet-tria:Ultra96v2:part0:1.3"
    result = built("ultra96", installed=f"avnet.com:ultra96v1:part0:1.2 {others} {renamed}")
    assert (result.status, result.rows("board")) == (0, [[others or renamed]])


def test_an_export_with_no_board_leaves_no_stale_script(built, folder):
    built("kv260")
    before = (folder / "gemmate.v").read_bytes()
    with pytest.raises(GemmateError, match="holds the build script of a board; give --board"):
        export(WIDE, folder)
    assert (folder / "gemmate.v").read_bytes() == before


def test_two_prefixes_share_a_folder(built):
    built("kv260")
    assert {"gemmate.bit", "ps.bit"} < set(built("kv260", FOUR_PORTS).results())


def test_a_new_board_is_one_folder(folder, tmp_path):
    boards = shutil.copytree(boards_folder(), tmp_path / "gemmate_boards")
    new = boards / "zybo"
    (new / "presets").mkdir(parents=True)
    (new / "presets" / "zybo.toml").write_text('base = "tiny"\nclock_mhz = 80')
    (new / "board.toml").write_text(
        'part = "xc7z010clg400-1"\nlut = 17600\nff = 35200\ndsp = 80\nbram36 = 60\n'
        'board_part = "digilentinc.com:zybo-z7-10:part0"\nprocessor = "processing_system7"\n'
        'dram_mib = 1024\npower_rails = ["VIN"]'
    )
    (new / "board.tcl").write_text("record own [get_bd_cells $ps]")
    command = [sys.executable, "-m", "gemmate.cli", "export", "--board", "zybo", "-o", folder]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ran.stdout.endswith(f"vivado -mode batch -source '{folder}/build.tcl'\n")
    assert ran.stderr.startswith("gemmate: warning: memory_ports = 3: the zybo has only 2 ways")
    result = build(folder, new)
    check(result, replace(TINY, clock_mhz=80))
    assert result.rows("own") == [["gemmate_ps"]]
