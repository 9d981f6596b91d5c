"""Ports that answer late, or not at all."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import count, product

import numpy as np
import pytest

from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage, memory_port_name
from gemmate_hw.spec.registers import REGISTERS, Cause

from .bench import Hardware
from .errand import errand, errand_job
from .jobs import place
from .weather import CALM, CHANNELS

_SHORT_TIMEOUT_CYCLES = 300


def silent_ports(hardware: Hardware) -> None:
    """Each channel stops at some point of a job, and later answers again."""
    config, limit = hardware.config, _SHORT_TIMEOUT_CYCLES
    job, geometry, timeouts = errand_job(config, 0), Geometry(config), set()
    with hardware.bench(CALM) as bench:
        bench.open_driver(limit)
        cycles = bench.run_exactly(job).cycles
        for port, channel, wait in product(
            range(config.memory_ports), CHANNELS, range(0, cycles, 12)
        ):
            name, writes = memory_port_name(port), channel not in ("ar", "r")
            stages = [s for s in geometry.port_stages[port] if (s is Stage.STORE) == writes]
            if wait and not stages:
                continue
            bench.load(job)
            bench.driver.start(job.descriptor)
            bench.rig.step(wait)
            bench.rig.silence(port, channel)
            silenced = bench.rig.report.now
            bench.await_interrupt()
            if not bench.fields("irq_status")["timeout"]:
                bench.rig.silence(port, channel, False)
                bench.check_exact(job)
                continue
            assert limit < bench.rig.report.now - silenced < cycles + 2 * limit
            assert (
                bench.fields("status")["silent"] == 1 << port
                and not bench.fields("irq_status")["done"]
            )
            fault = bench.driver.fault()
            assert (fault.cause, fault.ports) == (Cause.TIMEOUT, (name,)) and fault.stage in stages
            if fault.stage in QUEUES:
                assert fault.index == bench.read(f"{fault.stage.name.lower()}_retired", fault.core)
            for bank in range(1, config.cores):  # Only the first bank tells of it.
                assert not bench.read("irq_status", bank) and not bench.read("fault", bank)
            with pytest.raises(GemmateError, match=f"{name} still does not answer"):
                bench.driver.settle()
            bench.rig.silence(port, channel, False)
            bench.await_interrupt()
            assert bench.driver.fault().args == fault.args and not bench.fields("status")["silent"]
            timeouts.add((fault.stage, channel))
            bench.recover(job, fault)
    assert {channel for _, channel in timeouts} == set(CHANNELS)
    assert {stage for stage, _ in timeouts} == set(Stage) - {Stage.COMPUTE}


def late_closing_write(hardware: Hardware) -> None:
    """It is answered in each cycle around the timeout. The interrupt and a fault go together."""
    limit, causes = _SHORT_TIMEOUT_CYCLES, set()
    stream = replace(errand(hardware.config, 1), instructions=[])
    job = next(j for seed in count() if (j := place(stream, np.random.default_rng(seed))).notifies)
    port = Geometry(hardware.config).port_of(Stage.STORE)
    with hardware.bench(CALM) as bench:
        bench.open_driver(limit)
        for wait in range(2 * limit - 10, 2 * limit + 10):
            bench.load(job)
            bench.rig.silence(port, "b")
            bench.driver.start(job.descriptor)
            bench.rig.step(wait)
            bench.rig.silence(port, "b", False)
            bench.rig.step(10)
            causes.add(cause := bench.fields("fault")["cause"])
            assert bench.fields("irq_status") == {"done": True, "timeout": cause is Cause.TIMEOUT}
    assert causes == {Cause.NONE, Cause.TIMEOUT}


def silence_after_a_fault(hardware: Hardware) -> None:
    """The first cause is kept, and the port that holds up the job's end is named beside it."""
    job = errand_job(hardware.config, 0)
    with hardware.bench(CALM) as bench:
        bench.open_driver(_SHORT_TIMEOUT_CYCLES)
        bench.load(job)
        bench.rig.silence(0, "r")
        bench.driver.start(job.descriptor)
        bench.rig.step(20)
        bench.flag("command", "abort")
        bench.await_interrupt()
        fault = bench.driver.fault()
        assert re.search(r"aborted the job; then .* does not answer \(m_axi_0\)", str(fault))
        bench.rig.silence(0, "r", False)
        bench.flag("irq_status", "timeout")
        bench.await_interrupt()
        bench.recover(job, fault)


def slow_ports(hardware: Hardware) -> None:
    """A silence as long as the timeout is no fault, and with a timeout of 0 nor is a longer one."""
    job, ports = errand_job(hardware.config, 0), range(hardware.config.memory_ports)
    with hardware.bench(CALM) as bench:
        for limit, silence in ((_SHORT_TIMEOUT_CYCLES, _SHORT_TIMEOUT_CYCLES - 2), (0, 3000)):
            bench.load(job)
            bench.rig.write(REGISTERS["timeout_cycles"].offset, limit)
            bench.driver.start(job.descriptor)
            for channel in CHANNELS * 1000:
                if bench.rig.report.interrupt:
                    break
                for silent, cycles in ((True, silence), (False, 5)):
                    for port in ports:
                        bench.rig.silence(port, channel, silent)
                    bench.rig.step(cycles)
            assert not any(bench.fields("status").values())
            bench.check_exact(job)
