"""Two exports as a chain. It shares its simulator with ``test_pair``."""

from configs import TINY
from tb.pair_design import pair_sources
from tb.replay import RESULTS
from tb.run import run_bench


def test_a_network_runs_across_two_tops():
    outcome = run_bench("chain", TINY, RESULTS / "chain", sources=pair_sources())
    assert outcome.having("passed") == outcome.verdicts, f"Log: {outcome.log}"
