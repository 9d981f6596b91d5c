"""The formal proofs hold, and can fail."""

import inspect
import sys
import textwrap
from dataclasses import replace

import pytest

from configs import THREE_CORES
from gemmate.tools.verilog import verilog_file
from gemmate_hw.axi.reader import Reader
from gemmate_hw.axi.slave import LiteSlave
from gemmate_hw.streams import Skid
from tb import ROOT
from tb.formal.paths import combinational_outputs
from tb.formal.proofs import PROOFS, SOURCES, holds
from tb.formal.runner import Verdict, run


def _case(name):
    return pytest.param(name, marks=() if PROOFS[name].quick else pytest.mark.budget)


@pytest.mark.parametrize("name", [_case(name) for name in PROOFS])
def test_proof(name, tmp_path):
    result = run(PROOFS[name], tmp_path / name)
    assert result.verdict is Verdict.PROVED, str(result)


def _break(monkeypatch, block, right, wrong):
    source = textwrap.dedent(inspect.getsource(block.elaborate))
    assert source.count(right) == 1
    names = dict(vars(sys.modules[block.__module__]))
    exec(source.replace(right, wrong), names)
    monkeypatch.setattr(block, "elaborate", names["elaborate"])


@pytest.mark.parametrize(
    ("name", "block", "right", "wrong", "culprit"),
    [
        ("reader2", Reader, "previous.eq(index)", "previous.eq(0)", "has_its_turn"),
        ("slave", LiteSlave, "asked & ~bus.rvalid", "asked", "check_"),
    ],
    ids=["unfair-arbiter", "read-overwrites-a-stalled-one"],
)
def test_a_broken_block_gives_a_counterexample(
    name, block, right, wrong, culprit, monkeypatch, tmp_path
):
    _break(monkeypatch, block, right, wrong)
    result = run(PROOFS[name], tmp_path / name)
    assert result.verdict is Verdict.FAILED
    assert any(culprit in label for label in result.culprits)
    assert "$enddefinitions" in result.trace.read_text()


def test_the_mutation_hook_sees_this_process(monkeypatch):
    assert holds("skid")
    _break(monkeypatch, Skid, "Mux(full, spare, self.i.payload)", "self.i.payload")
    assert not holds("skid")


def test_an_assumption_that_rules_out_all_work_is_noticed(tmp_path):
    def idle_skid(h):
        PROOFS["skid"].build(h)
        h.assume("nothing_comes", ~h.inputs["any_i_valid"])

    result = run(replace(PROOFS["skid"], build=idle_skid), tmp_path / "idle")
    assert (result.verdict, result.covers_reached) == (Verdict.EMPTY, 0)


def test_the_covered_sources_exist():
    assert all((ROOT / source).is_file() for sources in SOURCES.values() for source in sources)


def test_no_path_through_the_export_is_combinational(tmp_path):
    """It has a port that one core owns, and one that two share."""
    source = verilog_file(THREE_CORES)
    assert combinational_outputs(source, THREE_CORES.module_prefix, tmp_path) == []


def test_a_combinational_path_is_found(tmp_path):
    source = tmp_path / "leaky.v"
    source.write_text("""
        module gate(input a, b, output y); assign y = a & b; endmodule
        module leaky(input clock, a, output gated, looked_up, wired, output reg held, read);
          reg ram [0:1];
          always @(posedge clock) begin held <= a; ram[held] <= a; read <= ram[a]; end
          gate gate(a, held, gated);
          assign looked_up = ram[a], wired = a;
        endmodule
    """)
    assert combinational_outputs(source, "leaky", tmp_path) == ["gated", "looked_up", "wired"]
