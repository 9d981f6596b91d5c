"""The exported Verilog in Icarus. Verilator has no X, so only this can see one reach a pin."""

import os
import re

import pytest
from cocotb_tools.runner import get_runner

from configs import TINY
from gemmate.tools.install import install
from gemmate.tools.programs import Tool
from gemmate.tools.verilog import verilog_file
from tb.replay import RESULTS
from tb.run import DEFAULT_SEED, run_built
from tb.watched import watched_sources

ICARUS = Tool("iverilog", "13.0", "13.0", "make test")


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """Runs one test of a bench on a text of the export, and gives its verdict."""
    monkeypatch.setenv("PATH", str(install(ICARUS).executable.parent), prepend=os.pathsep)

    def run_text(text, bench, pattern):
        runner, export = get_runner("icarus"), tmp_path / "export.v"
        export.write_text(text)
        sources, folder = watched_sources(TINY, export), RESULTS / request.node.name
        where = {"hdl_toplevel": sources[0].stem, "build_dir": tmp_path}
        runner.build(sources=sources, timescale=("1ns", "1ns"), **where)
        options = {"seed": DEFAULT_SEED, "test_filter": pattern, **where}
        [verdict] = run_built(runner, bench, TINY, folder, **options).verdicts
        return verdict

    return run_text


def without(pattern, keep=""):
    """The export's text, less something that it has many times."""
    text, count = re.subn(pattern, keep, verilog_file(TINY).read_text())
    assert count > 10
    return text


def test_no_output_is_unknown(run):
    verdict = run(verilog_file(TINY).read_text(), "four_state", "no_output_is_unknown")
    assert verdict.status == "passed", verdict.reason


def test_the_reset_alone_makes_every_output_known(run):
    """No register has an initial value."""
    text = without(r"(\breg [^=;,\n]+) = [^;,\n]+", keep=r"\1")
    verdict = run(text, "four_state", "no_output_is_unknown")
    assert verdict.status == "passed", verdict.reason


def test_an_unknown_output_is_caught(run):
    """Without the loops that clear the RAMs for such a simulator, a store can show an X."""
    verdict = run(without(r"for \(start_word.*\n.*;"), "four_state", "store_of_unwritten_ram")
    assert re.match(r"m_axi_2_wdata is X{64} in cycle \d+", verdict.reason)


def test_unwritten_ram_does_not_spoil_the_digits(run):
    verdict = run(verilog_file(TINY).read_text(), "workloads", "digits.*False")
    assert verdict.status == "passed", verdict.reason
