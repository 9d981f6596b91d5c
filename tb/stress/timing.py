"""Cycle counts on ``tiny`` in calm weather. A change that only costs time shows here."""

from __future__ import annotations

from .bench import Hardware
from .cases import Case
from .errand import errand_job
from .weather import CALM

_ERRAND = {
    "cycles": 413,
    "marks": (341, 408),
    "load_busy_cycles": 82,
    "weights_busy_cycles": 32,
    "weights_stall_cycles": 105,
    "compute_busy_cycles": 135,
    "compute_stall_cycles": 107,
    "store_busy_cycles": 52,
    "store_stall_cycles": 168,
    "fetch_busy_cycles": 234,
    "port0_read_bytes": 864,
    "port1_read_bytes": 368,
    "port2_write_bytes": 112,
}
_RANDOM_CYCLES = [20946, 16802, 85223, 19290]


def pinned_cycles(hardware: Hardware) -> None:
    with hardware.bench(CALM) as bench:
        report = bench.run_exactly(errand_job(hardware.config, 0))
    found = {"cycles": report.cycles, "marks": report.mark_cycles, **report.counters}
    assert (found := {k: v for k, v in found.items() if v}) == _ERRAND, found
    cases = [Case(hardware.config, seed, CALM.seed, tuple(range(60))) for seed in range(4)]
    assert (cycles := [case.run(hardware).cycles for case in cases]) == _RANDOM_CYCLES, cycles
