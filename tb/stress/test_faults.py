"""Faults and races on ``tiny``, and that the rig can see each kind of failure."""

from itertools import product

import numpy as np
import pytest

from configs import THREE_CORES, TINY
from gemmate_hw.spec.geometry import QUEUES
from stream_rigs import out_of_order
from tb.stress.bench import Hardware
from tb.stress.build import rig_library
from tb.stress.races import weakened, weathers_of
from tb.stress.suite import DIRECTED_TESTS
from tb.stress.timing import pinned_cycles


@pytest.fixture(scope="module")
def hardware():
    return Hardware(TINY, rig_library(TINY))


@pytest.mark.parametrize("test", [*DIRECTED_TESTS, pinned_cycles])
def test_directed(hardware, test):
    test(hardware)


@pytest.mark.parametrize(("config", "seed"), [*product([TINY], range(12)), (THREE_CORES, 1)])
def test_weakened_streams_stay_exact_with_each_queue_as_far_ahead_as_it_can_be(config, seed):
    job, rng = weakened(config, seed).accepted, np.random.default_rng(seed)
    for eager in range(job.stream.cores * len(QUEUES)):
        found = out_of_order(config, job.dram, eager, rng, job.base, job.descriptor)
        assert np.array_equal(found, job.golden)


@pytest.mark.parametrize(
    ("config", "share"),
    [(TINY, 1 / 2), pytest.param(THREE_CORES, 1 / 3, marks=pytest.mark.regress)],
)
def test_the_weather_shows_a_race_in_many_streams_that_lack_a_token(config, share):
    """Not in all: the checker bounds each access by an interval, and a value may go unused.

    A race between cores also needs one of them to fall behind the other.
    """
    hardware = Hardware(config, rig_library(config))

    def goes_wrong(job, weather):
        with hardware.bench(weather) as bench:
            bench.load(job)
            bench.drive(job)
            return not np.array_equal(bench.dram, job.golden)

    jobs = {seed: weakened(config, seed).refused for seed in range(12)}
    wrong = [any(goes_wrong(job, w) for w in weathers_of(seed)) for seed, job in jobs.items()]
    assert sum(wrong) > len(jobs) * share
