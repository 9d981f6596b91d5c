"""What a failing bench leaves behind. A stand-in for the simulator spares a build with waves."""

import re
import shlex
from dataclasses import replace

import pytest

from configs import TINY, WIDE
from gemmate import Config
from gemmate_hw.spec.memory import MEMORIES
from tb import replay, sim
from tb.run import DEFAULT_SEED, Outcome, Verdict

FAILING = "fault_then_good_job/case=token"


@pytest.fixture
def runs(monkeypatch):
    """The options of each run. The second and the third test of the bench fail."""
    calls = []

    def run_bench(bench, config, folder, *, pattern=None, waves=False):
        calls.append((pattern, waves))
        folder.mkdir(parents=True)
        statuses = {"queued_jobs": "passed", FAILING: "failed", "highest_addresses": "failed"}
        verdicts = [
            Verdict(name=name, status=status, reason="why")
            for name, status in statuses.items()
            if re.search(pattern or "", f"tb.benches.{bench}.{name}")
        ]
        return Outcome(verdicts=verdicts, figures=[], log=folder / "log", waves=folder / "waves")

    monkeypatch.setattr(replay, "run_bench", run_bench)
    return calls


@pytest.mark.parametrize("config", [TINY, WIDE, replace(TINY, memory=MEMORIES["ideal"])])
def test_the_first_failure_runs_again_with_waves_and_its_command_is_given(runs, config, tmp_path):
    with pytest.raises(AssertionError, match=f"failed {FAILING}: why") as caught:
        replay.require_passes("top", config, tmp_path / "a case")
    [command] = re.findall(r"Replay: make sim (.+)", str(caught.value))
    variables = dict(word.split("=", 1) for word in shlex.split(command))
    assert Config.load(variables["CONFIG"]) == config
    assert (variables["CONFIG"] == "tiny") == (config == TINY)
    assert (variables["SEED"], variables["WAVES"]) == (str(DEFAULT_SEED), "1")
    assert variables["TEST"] == f"top.{FAILING}"
    assert runs == [(None, False), (sim.select(variables["TEST"])[1], True)]
    assert "Alone it passes" not in str(caught.value)
