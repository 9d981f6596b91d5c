"""Cycle counts on ``tiny``, of one core or three, in calm weather. A loss of time shows here."""

from __future__ import annotations

from configs import THREE_CORES, TINY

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
_ERRAND_OF_THREE = {
    "cycles": 708,
    "marks": (448, 514, 703),
    "follower_marks": ((466, 543, 601), (552, 618, 683)),
    "load_busy_cycles": 460,
    "load_stall_cycles": 722,
    "weights_busy_cycles": 287,
    "weights_stall_cycles": 358,
    "compute_busy_cycles": 507,
    "compute_stall_cycles": 727,
    "store_busy_cycles": 226,
    "store_stall_cycles": 924,
    "fetch_busy_cycles": 914,
    "port0_read_bytes": 3016,
    "port0_write_bytes": 272,
    "port1_read_bytes": 1472,
    "port1_write_bytes": 200,
}
_PINNED = {
    TINY: (_ERRAND, [20946, 16802, 85223, 19290]),
    THREE_CORES: (_ERRAND_OF_THREE, [16714, 21002, 21332, 18525]),
}


def pinned_cycles(hardware: Hardware) -> None:
    errand, random_cycles = _PINNED[hardware.config]
    with hardware.bench(CALM) as bench:
        report = bench.run_exactly(errand_job(hardware.config, 0))
    found = {"cycles": report.cycles, "marks": report.mark_cycles, **report.counters}
    found["follower_marks"] = report.follower_marks
    assert {k: v for k, v in found.items() if v} == errand, found
    cases = [Case(hardware.config, seed, CALM.seed, tuple(range(60))) for seed in range(4)]
    assert (cycles := [case.run(hardware).cycles for case in cases]) == random_cycles, cycles
