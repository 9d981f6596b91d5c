"""An export as Vivado and FuseSoC take it in. FuseSoC is the real one; Vivado is stood in for."""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from configs import TINY
from gemmate import GemmateError
from gemmate.flows.export import export
from gemmate.flows.packages import vivado_script
from gemmate.tools.programs import VERILATOR, YOSYS, require
from gemmate_hw.spec.registers import BANK_BYTES, REGISTERS
from vivado_rig import STAND_INS, pins_of

CONFIG = replace(
    TINY, module_prefix="npu", reset_polarity="high", address_bits=64, id_bits=3, burst_beats=8
)
MASTERS = ("m_axi_0", "m_axi_1", "m_axi_2")

# From the AXI4 specification: the pins that a master drives, then those that a slave drives.
ADDRESS = {"ID": 3, "ADDR": 64, "LEN": 8, "SIZE": 3, "BURST": 2, "LOCK": 1, "CACHE": 4, "PROT": 3}
AXI = (
    {f"{a}{name}": bits for a in ("AW", "AR") for name, bits in (ADDRESS | {"QOS": 4}).items()}
    | {"WDATA": 64, "WSTRB": 8, "WLAST": 1},
    {"BID": 3, "BRESP": 2, "RID": 3, "RDATA": 64, "RRESP": 2, "RLAST": 1},
)
LITE = (
    {"AWADDR": 12, "AWPROT": 3, "ARADDR": 12, "ARPROT": 3, "WDATA": 32, "WSTRB": 4},
    {"BRESP": 2, "RDATA": 32, "RRESP": 2},
)
HANDSHAKES = (
    dict.fromkeys(("AWVALID", "WVALID", "BREADY", "ARVALID", "RREADY"), 1),
    dict.fromkeys(("AWREADY", "WREADY", "BVALID", "ARREADY", "RVALID"), 1),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("packages") / "my $ip [1]"
    export(CONFIG, path)
    return path


@pytest.fixture(scope="module")
def pins(folder):
    return pins_of(folder / "npu.v")


def interfaces_of(pins):
    """The pins of each interface, by its type and name; and its parameters, by its name."""
    roles, parameters = defaultdict(dict), {}
    for pin, (direction, bits, attributes) in pins.items():
        kind, name, role = attributes["X_INTERFACE_INFO"].split()
        assert pin in (name, f"{name}_{role.lower()}")
        roles[kind, name][role] = direction, bits
        if listed := attributes.get("X_INTERFACE_PARAMETER"):
            assert name not in parameters
            parameters[name] = dict(item.split() for item in listed.split(", "))
    return roles, parameters


def bus(halves, directions):
    return {
        role: (direction, bits)
        for half, handshakes, direction in zip(halves, HANDSHAKES, directions, strict=True)
        for role, bits in (half | handshakes).items()
    }


def test_every_pin_has_its_role_in_a_whole_interface(pins):
    axi = "xilinx.com:interface:aximm:1.0"
    assert interfaces_of(pins)[0] == {
        ("xilinx.com:signal:clock:1.0", "aclk"): {"CLK": ("input", 1)},
        ("xilinx.com:signal:reset:1.0", "areset"): {"RST": ("input", 1)},
        ("xilinx.com:signal:interrupt:1.0", "interrupt"): {"INTERRUPT": ("output", 1)},
        (axi, "s_axi_control"): bus(LITE, ("input", "output")),
        **{(axi, name): bus(AXI, ("output", "input")) for name in MASTERS},
    }


def test_the_parameters_follow_the_config(pins):
    parameters = interfaces_of(pins)[1]
    buses = ":".join(["s_axi_control", *MASTERS])
    assert parameters["aclk"] == {"ASSOCIATED_BUSIF": buses, "ASSOCIATED_RESET": "areset"}
    assert parameters["areset"] == {"POLARITY": "ACTIVE_HIGH"}
    assert parameters["interrupt"] == {"SENSITIVITY": "LEVEL_HIGH"}
    assert parameters["s_axi_control"]["PROTOCOL"] == "AXI4LITE"
    common = {"PROTOCOL": "AXI4", "MAX_BURST_LENGTH": "8", "SUPPORTS_NARROW_BURST": "0"}
    common |= {"ADDR_WIDTH": "64", "DATA_WIDTH": "64", "ID_WIDTH": "3"}
    reader = common | {"READ_WRITE_MODE": "READ_ONLY", "NUM_READ_OUTSTANDING": "8"}
    writer = common | {"READ_WRITE_MODE": "WRITE_ONLY", "NUM_WRITE_OUTSTANDING": "8"}
    assert [parameters[name] for name in MASTERS] == [reader, reader, writer]


def package(folder, pins, work, *arguments):
    """Run the script in Yosys's Tcl interpreter, and give each object's properties."""
    listed = " ".join(f"{way} {{{said['X_INTERFACE_INFO']}}}" for way, _, said in pins.values())
    lines = [f"set pins {{{listed}}}", f"set argv {{{' '.join(f'{{{a}}}' for a in arguments)}}}"]
    lines += [f"source {{{path}}}" for path in (STAND_INS / "packaging.tcl", folder / "npu_ip.tcl")]
    (work / "run.tcl").write_text("\n".join(lines))
    objects = defaultdict(dict)
    for line in require(YOSYS).run(["-q", "-c", "run.tcl"], folder=work).splitlines():
        if "|" in line:
            name, key, value = line.split("|")
            objects[name][key] = value
    return objects


def test_the_script_packages_every_bus_and_register(folder, pins, tmp_path):
    objects = package(folder, pins, tmp_path)
    assert objects["project"]["file"] == str(folder / "npu.v")
    assert objects["fileset"]["top"] == objects["core"]["name"] == "npu"
    assert objects["core"]["root_dir"] == str(folder / "ip" / "npu")
    assert objects["core"]["last_step"] == "save_core"
    for name in MASTERS:
        assert objects[f"core/bus={name}"] == {"clock": "aclk", "master_address_space_ref": name}
        _, address_bits, _ = pins[f"{name}_araddr"]
        assert objects[f"core/space={name}"] == {"range": str(1 << address_bits), "width": "64"}
    control = "s_axi_control"
    assert objects[f"core/bus={control}"] == {"clock": "aclk", "slave_memory_map_ref": control}
    block = f"core/map={control}/block=reg0"
    assert int(objects[block]["range"]) == 1 << pins[f"{control}_araddr"][1]

    for register in json.loads((folder / "npu_registers.json").read_text())["registers"]:
        path = f"{block}/register={register['name']}"
        assert int(objects[path]["address_offset"], 16) == register["offset"]
        assert objects[path]["description"] == register["doc"]
        assert ("read" in objects[path]["access"]) == ("read" in register["access"])
        assert ("write" in objects[path]["access"]) == ("write" in register["access"])
        for field in register["fields"]:
            found = objects[f"{path}/field={field['name']}"]
            assert int(found["bit_offset"]) == field["lowest_bit"]
            assert int(found["bit_width"]) == field["bits"]


def test_the_script_packages_each_cores_bank(pins, tmp_path):
    script = vivado_script(replace(CONFIG, cores=4), "npu.v", "npu_ip.tcl")
    (tmp_path / "npu_ip.tcl").write_text(script)
    (tmp_path / "npu.v").touch()
    objects = package(tmp_path, pins, tmp_path)
    block = "core/map=s_axi_control/block=reg0"
    offsets = {
        path.removeprefix(f"{block}/register="): int(found["address_offset"], 16)
        for path, found in objects.items()
        if "address_offset" in found
    }
    assert offsets == {
        prefix + name: core * BANK_BYTES + register.offset
        for core, prefix in enumerate(("", "core1_", "core2_", "core3_"))
        for name, register in REGISTERS.items()
    }
    assert max(offsets.values()) < int(objects[block]["range"])


def test_the_script_takes_a_folder_and_a_part(folder, pins, tmp_path):
    objects = package(folder, pins, tmp_path, "my repository", "xc7z020clg400-1")
    assert objects["core"]["root_dir"] == str(tmp_path / "my repository" / "npu")
    assert objects["project"]["part"] == "xc7z020clg400-1"


def test_the_script_stops_if_a_bus_was_not_inferred(folder, pins, tmp_path):
    fewer = {name: pin for name, pin in pins.items() if not name.startswith("m_axi_1")}
    with pytest.raises(GemmateError, match="Vivado found no bus m_axi_1"):
        package(folder, fewer, tmp_path)


def test_fusesoc_lints_it_and_sees_a_fault(tmp_path):
    cores = tmp_path / "my cores"
    verilog, *_ = export(CONFIG, cores)
    # FuseSoC keeps its settings and its cache under these.
    homes = {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}

    def lint():
        fusesoc = Path(sys.executable).with_name("fusesoc")
        command = [fusesoc, "--cores-root", cores, "run", "--target", "lint", "gemmate:ip:npu"]
        environment = require(VERILATOR).environment() | homes
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    clean = lint()
    assert clean.returncode == 0, clean.stdout + clean.stderr
    verilog.write_text(verilog.read_text().replace("endmodule", "wire x = missing; endmodule", 1))
    broken = lint()
    assert broken.returncode and "missing" in broken.stdout + broken.stderr
