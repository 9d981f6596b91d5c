import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gemmate
from configs import INPUT16_WEIGHT4, THREE_CORES, TINY, WIDE
from gemmate.devices.backend import Fault
from gemmate.devices.driver import Driver
from gemmate.devices.layout import Layout
from gemmate.devices.verilator import build
from gemmate.devices.verilator.simulator import Simulator
from gemmate.devices.verilator.training import training_job
from gemmate.program.program import image_of
from gemmate.tools.cache import cache_folder
from gemmate_hw.spec.job import JOB_ALIGN_BYTES
from stream_rigs import assert_outputs
from streams import STREAMS


def test_the_faster_signed_helpers_equal_verilators(compile_cxx, verilator_include, tmp_path):
    source, program = Path(__file__).with_name("sign_probe.cpp"), tmp_path / "probe"
    folders = ["-I", build.SIGN_HEADER.parent, "-isystem", verilator_include]
    compile_cxx("-std=c++17", "-O1", "-static-libstdc++", *folders, source, "-o", program)
    assert subprocess.check_output([program], text=True) == f"{64 * 110 + 32 * 120} 0"


def test_an_edit_to_any_source_names_another_library(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "ensure", lambda folder, _build: folder)
    monkeypatch.setattr(build, "verilog_file", lambda _config: tmp_path / "VERILOG")
    names = ["HARNESS", "MEMORY_HEADER", "SIGN_HEADER"]
    for name in names:
        monkeypatch.setattr(build, name, tmp_path / name)
    sources = [tmp_path / name for name in (*names, "VERILOG")]
    for source in sources:
        source.write_text("old")
    libraries = [build.harness_library(TINY)]
    for source in sources:
        source.write_text("new")
        libraries.append(build.harness_library(TINY))
    assert len(set(libraries)) == 5
    assert build.harness_library(TINY) == libraries[-1]
    assert libraries[-1].is_relative_to(cache_folder())


@pytest.mark.parametrize(("block_in", "block_out"), [(2, 64), (64, 2), (8, 64), (64, 8), (16, 32)])
def test_the_training_job_fits_the_least_buffers(block_in, block_out):
    weight_kib = max(4 * max(block_in, 8) * block_out >> 10, 1)
    buffers = {"input_kib": 1, "output_kib": 1, "weight_kib": weight_kib}
    config = replace(TINY, block_in=block_in, block_out=block_out, **buffers)
    with gemmate.open_device("golden", config) as device:
        assert np.any(device.run(training_job(config), {}).outputs["result"])


def test_the_training_job_gives_every_core_the_same_work():
    tasks = image_of(training_job(THREE_CORES)).tasks
    alone = [task.opcode for task in image_of(training_job(TINY)).tasks]
    assert [[task.opcode for task in tasks if task.core == k] for k in range(3)] == [alone] * 3


@pytest.mark.parametrize("config", [TINY, INPUT16_WEIGHT4, WIDE], ids=["32", "40", "64"])
def test_a_job_runs_alike_at_any_address(config):
    program, inputs, expected = STREAMS["round_trip"](config, np.random.default_rng(0))
    simulator = Simulator(config, build.harness_library(config))
    driver = Driver(simulator, config)

    def run(layout, base):
        dram = layout.dram(inputs)
        driver.settle()
        with simulator.attached(dram, base):
            report = driver.run(layout.descriptor_address, marks=0, on_poll=lambda _: None)
        assert_outputs(layout.read_outputs(dram), expected)
        return report.cycles

    high = 3 << 30
    assert run(Layout(program, high), high) == run(Layout(program), 0)
    # The top bit is set in part of the job, and a carry runs up to it from every line in turn.
    size_bytes, top = Layout(program).size_bytes, 1 << config.address_bits
    middles = range(top // 2 - size_bytes, top // 2, JOB_ALIGN_BYTES)
    for base in (*middles, top - size_bytes):
        run(Layout(program, base), base)
    with pytest.raises(Fault, match="DECERR"):
        run(Layout(program), high)
