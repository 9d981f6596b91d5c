"""Two exports as a chain. It shares its simulator with ``test_pair``."""

from configs import TINY
from tb.replay import RESULTS, require_passes


def test_a_network_runs_across_two_tops():
    require_passes("chain", TINY, RESULTS / "chain")
