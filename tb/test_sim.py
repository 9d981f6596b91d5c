"""The command behind ``make sim``, and through it the ``workloads`` bench."""

import re

import pytest
from click.testing import CliRunner

from configs import TINY
from tb import sim
from tb.replay import RESULTS, require_passes
from tb.run import Outcome, Verdict


@pytest.fixture
def run(tmp_path):
    def invoke(*arguments):
        arguments = ["--config", "tiny", "--out", str(tmp_path), *arguments]
        return CliRunner().invoke(sim.main, arguments, catch_exceptions=False)

    return invoke


def test_the_workloads_report_results_cycles_and_utilization(run):
    result = run()
    if result.exit_code:  # This leaves the waves of the failure.
        require_passes("workloads", TINY, RESULTS / "workloads")
    assert result.exit_code == 0, result.output
    assert "sums equal numpy's" in result.stdout and "logits equal numpy's" in result.stdout
    rows = re.findall(r"(?:none|random) +([\d,]+) +([\d,]+) +([\d.]+)%", result.stdout)
    assert len(rows) == 4 and result.stdout.endswith("4 passed\n")
    for row in rows:
        macs, cycles, percent = (float(cell.replace(",", "")) for cell in row)
        assert percent == pytest.approx(100 * macs / (4 * 4 * cycles), abs=0.05)


@pytest.mark.parametrize(
    ("name", "ran"),
    [("streams.matmul", "stream/name=matmul"), ("alu.extremes", "extremes")],
)
def test_one_test_runs_alone(run, name, ran):
    result = run("--test", name)
    assert result.exit_code == 0 and result.stdout.endswith(f"\n\npassed  {ran}\n1 passed\n")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--test", "nope", r"Benches: workloads.*round_trip.*no test is named 'nope'"),
        ("--test", "alu.nope", r"Tests: extremes random_operands\n.*no test named 'nope'"),
        ("--test", "streams.nope", r"round_trip.*no test named 'nope'"),
        ("--seed", "abc", r"'abc' is not a valid integer\."),
        ("--seed", "-1", r"-1 is not in the range"),
        ("--config", "nope", r"neither a file nor a preset"),
    ],
)
def test_a_mistake_is_named(run, option, value, message):
    result = run(option, value)
    assert result.exit_code and re.search(message, result.stderr, re.DOTALL)


@pytest.mark.parametrize("statuses", [("passed", "failed"), ("skipped",)])
def test_a_failure_or_no_pass_fails_the_command(run, monkeypatch, tmp_path, statuses):
    log = tmp_path / "cocotb.log"
    log.touch()
    verdicts = [Verdict(name="one", status=status, reason="why") for status in statuses]
    outcome = Outcome(verdicts=verdicts, figures=[], log=log, waves=None)
    monkeypatch.setattr(sim, "run_bench", lambda *_, **__: outcome)
    result = run()
    assert result.exit_code == 1 and "one: why" in result.stdout
