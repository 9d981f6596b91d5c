"""Ways to run a job that give back all of its DRAM."""

from functools import cache

import numpy as np

from gemmate.devices.driver import Driver
from gemmate.devices.golden import GoldenCore
from gemmate.devices.golden_job import Job
from gemmate.devices.layout import Layout
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.simulator import Simulator
from gemmate.program.hazards import queue_number
from gemmate.program.program import image_of
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage
from gemmate_hw.spec.isa import Wait


def on_golden(config, dram):
    """Each of these runs the job whose descriptor is at address 0, on a copy of ``dram``."""
    dram = dram.copy()
    GoldenCore(config).run(dram, 0)
    return dram


@cache
def _hardware(config):
    """One for all tests, so that each job meets the buffers that the last one left."""
    simulator = Simulator(config, harness_library(config))
    return simulator, Driver(simulator, config)


def on_rtl(config, dram):
    (simulator, driver), dram = _hardware(config), dram.copy()
    driver.settle()
    with simulator.attached(dram):
        driver.run(0, marks=0, on_poll=lambda retired: None)
    return dram


def dirty_core(config, rng):
    core = GoldenCore(config)
    for buffer in core.buffers.values():
        buffer[:] = rng.integers(0, 256, len(buffer), np.uint8)
    return core


def out_of_order(config, dram, eager, rng, base=0, descriptor=0):
    """On dirty buffers, with the queue numbered ``eager`` as far ahead as the tokens allow."""
    job, geometry = Job(config, dram := dram.copy(), base, descriptor), Geometry(config)
    cores = [dirty_core(config, rng) for _ in job.streams]
    queues = [[i for i in own if i.queue is queue] for own in job.streams for queue in QUEUES]
    retired = [0] * len(queues)

    def is_met(token):
        core = geometry.peer_core(token.core, token.peer)
        return retired[queue_number(core, token.other)] >= token.count

    while any(queues):
        heads = [(at, queues[at][0]) for at in (eager, *rng.permutation(len(queues))) if queues[at]]
        at, head = next((at, i) for at, i in heads if not isinstance(i, Wait) or is_met(i))
        del queues[at][0]
        if not isinstance(head, Wait):
            cores[head.core].execute(head, job)
            retired[at] += 1
    job.notify(retired[Stage.STORE])
    return dram


def assert_outputs(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, err_msg=name, strict=True)


def assert_same_dram(program, found, expected):
    wrong = np.flatnonzero(found != expected)
    if len(wrong):
        starts, first = Layout(program).region_addresses, wrong[0]
        index = max(np.searchsorted(starts, first, "right") - 1, 0)
        raise AssertionError(
            f"{len(wrong)} bytes differ, from offset {first - starts[index]} of region {index} "
            f"({image_of(program).regions[index].label}): "
            f"found {found[first : first + 8]}, expected {expected[first : first + 8]}"
        )
