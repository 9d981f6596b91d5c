import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from configs import RTL_CONFIGS, TINY, WIDE
from gemmate import GemmateError
from gemmate.cli.bench import command as bench
from gemmate.flows.bench import export as export_bench
from gemmate.flows.export import export
from gemmate.flows.header import c_header
from gemmate.tools.programs import VERILATOR, YOSYS, require
from gemmate_hw.spec.config import config_from_dict
from gemmate_hw.spec.job import fingerprint, pack_descriptor
from gemmate_hw.spec.registers import REGISTERS

USER_PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "gemmate.h"
#include "gemmate.h"

int main(void) {
  gemmate_descriptor job;
  memset(&job, 0, sizeof job);
  job.version = GEMMATE_DESCRIPTOR_VERSION;
  job.fingerprint = GEMMATE_FINGERPRINT;
  job.code_address = 0x1122334400;
  job.code_words = 7;
  job.notify = 1;
  job.notify_address = 0x5566778800;
  job.notify_value = 9;
  job.regions[1].base = 0x99AABBCC00;
  job.regions[1].size_bytes = 11;
  for (size_t i = 0; i < sizeof job; ++i) printf("%02x", ((unsigned char *)&job)[i]);
  unsigned stage = (0x0208 & GEMMATE_FAULT_STAGE_MASK) >> GEMMATE_FAULT_STAGE_SHIFT;
  unsigned cause = 0x0208 & GEMMATE_FAULT_CAUSE_MASK;
  printf(" %u %u %d %d", GEMMATE_REG_JOB, GEMMATE_STATUS_FAULT_MASK, GEMMATE_CONFIG_BLOCK_IN,
         stage == GEMMATE_STAGE_COMPUTE && cause == GEMMATE_CAUSE_DECERR);
  return 0;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "new" / "folder"
    export(TINY, path)
    return path


@pytest.mark.parametrize("name", RTL_CONFIGS)
def test_verilator_lints_it(name, tmp_path):
    export(RTL_CONFIGS[name], tmp_path)
    (tmp_path / "soc.v").write_text("`timescale 1ns / 1ps\nmodule soc;\nendmodule\n")
    arguments = ["--lint-only", "--top-module", "gemmate", "gemmate.v", "soc.v"]
    assert "%Warning" not in require(VERILATOR).run(arguments, folder=tmp_path)


def test_yosys_reads_it(folder):
    script = "read_verilog gemmate.v; hierarchy -check -top gemmate; select -assert-any c:array"
    require(YOSYS).run(["-q", "-p", script], folder=folder)


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_agrees_with_the_runtime(folder, tmp_path, compile_cxx, language, standard):
    source, program = tmp_path / "user.txt", tmp_path / "user"
    source.write_text(USER_PROGRAM)
    flags = [f"-std={standard}", "-pedantic", "-I", folder, "-x", language]
    compile_cxx(*flags, source, "-o", program)
    descriptor = pack_descriptor(
        fingerprint=fingerprint(TINY),
        code_address=0x1122334400,
        code_bytes=28,
        regions=[(0, 0), (0x99AABBCC00, 11)],
        notify=(0x5566778800, 9),
    )
    printed = subprocess.check_output([program], text=True)
    assert printed == f"{descriptor.hex()} {REGISTERS['job'].offset} 4 {TINY.block_in} 1"


def test_two_headers_can_be_included_together(folder, tmp_path, compile_cxx):
    header = c_header(replace(WIDE, module_prefix="npu_b"))
    assert "gemmate_" not in header.lower()
    (tmp_path / "npu_b.h").write_text(header)
    (tmp_path / "both.cpp").write_text(
        '#include "gemmate.h"\n#include "npu_b.h"\n'
        'static_assert(GEMMATE_FINGERPRINT != NPU_B_FINGERPRINT, "");\n'
        'static_assert(sizeof(gemmate_descriptor) == sizeof(npu_b_descriptor), "");\n'
    )
    compile_cxx("-fsyntax-only", "-I", folder, tmp_path / "both.cpp")


def test_the_register_maps_are_complete(folder):
    described = json.loads((folder / "registers.json").read_text())
    assert config_from_dict(described["config"]) == TINY
    assert described["fingerprint"] == fingerprint(TINY)
    offsets = {register["name"]: register["offset"] for register in described["registers"]}
    assert offsets == {name: register.offset for name, register in REGISTERS.items()}
    markdown = (folder / "registers.md").read_text()
    assert all(f"| 0x{offset:03X} | `{name}` |" in markdown for name, offset in offsets.items())


def test_another_process_with_another_cache_writes_the_same_bytes(folder, tmp_path):
    environment = os.environ | {"GEMMATE_CACHE": str(tmp_path / "cache"), "PYTHONHASHSEED": "1"}
    again = tmp_path / "again"
    command = [sys.executable, "-m", "gemmate.cli", "export", "--config", "tiny", "-o", again]
    subprocess.run(command, env=environment, check=True)
    names = [
        "gemmate.core",
        "gemmate.h",
        "gemmate.v",
        "gemmate_ip.tcl",
        "registers.json",
        "registers.md",
    ]
    assert sorted(path.name for path in again.iterdir()) == names
    assert [n for n in names if (again / n).read_bytes() != (folder / n).read_bytes()] == []
    places = (str(tmp_path), str(Path(__file__).parents[2]), sys.prefix)
    assert [n for n in names for place in places if place in (again / n).read_text()] == []


def test_the_benchmark_times_a_real_export(folder, monkeypatch):
    monkeypatch.setattr(export_bench, "RUNS", {TINY.block_in: 1})
    [row] = json.loads(CliRunner().invoke(bench, "export --config tiny --json").stdout)["exports"]
    assert row["verilog_bytes"] == (folder / "gemmate.v").stat().st_size
    assert row["seconds"] > 0 and row["cpu_seconds"] > 0


def test_the_benchmark_refuses_what_it_cannot_measure():
    assert "takes no --memory" in CliRunner().invoke(bench, "export --memory ideal").stderr
    with pytest.raises(GemmateError, match=r"cannot have a \d+x\d+ array"):
        export_bench.measure(WIDE, lambda *_: None)
