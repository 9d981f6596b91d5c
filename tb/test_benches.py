"""The benches, on small configs. ``test_sim`` runs the workloads."""

from dataclasses import replace

import pytest

from configs import THREE_CORES, TINY, WIDE
from tb.replay import RESULTS, require_passes
from tb.run import BLOCK_BENCHES, CORES_BENCH

LONG = replace(TINY, address_bits=64, burst_beats=256, macs_per_dsp=1, input_bits=16, bus_bits=32)
"""Its sums are wider than its bus."""

CASES = {
    **{f"{name}-4x4": (name, TINY, None) for name in (*BLOCK_BENCHES, "streams", "top", "field")},
    "three-cores": (CORES_BENCH, THREE_CORES, None),
    "top-2x8-1-port": ("top", WIDE, None),
    "top-16-bits-long-bursts": ("top", LONG, None),
    "field-wide-sums": ("field", LONG, "inside_an_element"),
}


@pytest.mark.parametrize("case", CASES)
def test_bench(case):
    bench, config, pattern = CASES[case]
    require_passes(bench, config, RESULTS / case, pattern=pattern)
