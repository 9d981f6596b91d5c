"""Every way for a job to go wrong. Each must be named, leave the buses legal, and harm no other."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate, count, product

import numpy as np
import pytest

from gemmate.devices.backend import Fault
from gemmate.devices.golden_compute import addresses, chunks
from gemmate_hw.axi.signatures import Response
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import PORT_STAGES, QUEUES, Geometry, Stage, memory_port_name, port_of
from gemmate_hw.spec.isa import Wait
from gemmate_hw.spec.registers import JOB_QUEUE_DEPTH, REGISTERS, Cause

from . import bad_streams
from .bench import Bench, Hardware
from .errand import errand, errand_job
from .jobs import Job, place, region_name, tasks_of, uses_dram
from .weather import CALM, CHANNELS, Weather

Place = tuple[Stage, int]

_JOBS_PER_WEATHER = 40
_EDGE_TASKS = 40
_HALT_CYCLES = 4
"""From the response to an abort, to the last cycle in which a new burst may be offered."""
_SHORT_TIMEOUT_CYCLES = 300


def _recover(bench: Bench, job: Job, fault: Fault) -> None:
    bench.check_stopped(job, fault)
    bench.run_exactly(errand_job(job.stream.config, 1))


def _in_changing_weather(hardware: Hardware, items: Iterable[Job]) -> Iterator[tuple[Bench, Job]]:
    with hardware.bench(CALM) as bench:
        for number, item in enumerate(items):
            bench.rig.set_weather(Weather(number // _JOBS_PER_WEATHER * 5 + number % 2))
            yield bench, item


@cache
def _jobs(maker: Callable[..., Iterator[Job]], config: Config, *arguments: int) -> list[Job]:
    return list(maker(config, np.random.default_rng(0), *arguments))


def _end_as_on_golden(
    hardware: Hardware, jobs: list[Job], causes: set[Cause], *, defined: bool = True
) -> None:
    """Between them, the jobs must show ``causes``. ``NONE`` is a job that ends well.

    Such a job must be exact, if its results are ``defined``: it reads only what it has set.
    """
    seen = set()
    for bench, job in _in_changing_weather(hardware, jobs):
        bench.load(job)
        found, due = (
            x.args if isinstance(x, Fault) else None for x in (bench.drive(job), job.golden)
        )
        assert found == due, f"the hardware ends with {found}, and the golden device with {due}"
        seen.add(due[0] if due else Cause.NONE)
        if due:
            _recover(bench, job, Fault(*due))
        elif defined:
            bench.check_exact(job)
    assert seen == causes


def illegal_instructions(hardware: Hardware) -> None:
    jobs = _jobs(bad_streams.illegal_instructions, hardware.config)
    _end_as_on_golden(hardware, jobs, {Cause.ILLEGAL})


def unmet_tokens(hardware: Hardware) -> None:
    _end_as_on_golden(
        hardware, _jobs(bad_streams.unmet_tokens, hardware.config), {Cause.NONE, Cause.TOKEN}
    )


def bad_descriptors(hardware: Hardware) -> None:
    jobs = _jobs(bad_streams.bad_descriptors, hardware.config)
    _end_as_on_golden(hardware, jobs, {Cause.NONE, Cause.DESCRIPTOR, Cause.FINGERPRINT})


def edges_of_regions_and_buffers(hardware: Hardware) -> None:
    jobs = _jobs(bad_streams.edges, hardware.config, _EDGE_TASKS)
    _end_as_on_golden(hardware, jobs, {Cause.NONE, Cause.REGION, Cause.BUFFER}, defined=False)


def _users_of_beats(job: Job) -> dict[int, set[Place]]:
    """For each beat that the job moves, the first instruction of each stage that moves it."""
    config, instructions = job.stream.config, job.stream.instructions
    bus_bytes = Geometry(config).bus_bytes
    users: dict[int, dict[Stage, int]] = defaultdict(dict)

    def use(span: range, stage: Stage, index_at: Callable[[int], int]) -> None:
        for beat in range(span.start - span.start % bus_bytes, span.stop, bus_bytes):
            users[beat].setdefault(stage, index_at(beat))

    ends = list(accumulate(len(encoding_of(config).encode([i])) for i in instructions))
    code, retired = job.spans["code"], dict.fromkeys(QUEUES, 0)
    use(job.spans["descriptor"], Stage.FETCH, lambda _: 0)
    use(code, Stage.FETCH, lambda beat: bisect_right(ends, beat - code.start))
    for task in (task for task in instructions if not isinstance(task, Wait)):
        if uses_dram(task):
            [runs] = chunks(task.counts, np.prod(task.counts))
            for offset in addresses(task.remote.base, task.remote.strides, runs):
                start = job.spans[region_name(task.region)].start + int(offset)
                use(
                    range(start, start + task.length),
                    task.queue,
                    lambda _, t=task: retired[t.queue],
                )
        retired[task.queue] += 1
    if job.notifies:
        use(job.spans["notify"], Stage.STORE, lambda _: retired[Stage.STORE])
    return {beat: set(stages.items()) for beat, stages in users.items()}


def error_on_each_beat(hardware: Hardware) -> None:
    """SLVERR and DECERR on each beat that a job moves. One on a beat beside those does no harm."""
    job = next(j for seed in count(2) if (j := errand_job(hardware.config, seed)).notifies)
    users, bus_bytes = _users_of_beats(job), Geometry(hardware.config).bus_bytes
    beats = sorted({beat + step for beat in users for step in (-bus_bytes, 0, bus_bytes)})
    cases = product(beats, (Response.SLVERR, Response.DECERR))
    for bench, (beat, response) in _in_changing_weather(hardware, cases):
        bench.load(job)
        bench.rig.spoil(beat % (1 << hardware.config.address_bits), response)
        outcome, where = bench.drive(job), f"{response.name} at {job.locate(beat - job.base)}"
        if beat not in users:
            assert not isinstance(outcome, Fault), f"{where} stopped the job: {outcome}"
            bench.check_exact(job)
            continue
        due = [(Cause[response.name], *user) for user in users[beat]]
        assert isinstance(outcome, Fault) and outcome.args in due, f"{where} gave: {outcome}"
        _recover(bench, job, outcome)


def _each_cycle(hardware: Hardware) -> Iterator[tuple[Bench, Job, int, bool]]:
    """A job that has run for each number of cycles in calm weather, and for some in storms."""
    job = next(j for seed in count(2) if (j := errand_job(hardware.config, seed)).notifies)
    for weather in (CALM, *map(Weather, range(1, 5))):
        with hardware.bench(weather) as bench:
            cycles, calm = bench.run_exactly(job).cycles + 10, weather is CALM
            for wait in range(0, cycles, 1 if calm else cycles // 25):
                bench.load(job)
                bench.driver.start(job.descriptor)
                bench.rig.step(wait)
                yield bench, job, wait, calm


def abort_at_each_cycle(hardware: Hardware) -> None:
    """The job stops with the count of compute instructions that it finished, or else ends well."""
    indices, late = [], 0
    for bench, job, wait, calm in _each_cycle(hardware):
        bench.flag("command", "abort")
        bench.rig.step(_HALT_CYCLES)
        bursts = [port.bursts for port in bench.rig.traffic()]
        bench.await_interrupt()
        if not bench.fields("status")["fault"]:
            late += 1
            bench.check_exact(job)
            continue
        fault = Fault(**bench.fields("fault"), index=bench.read("fault_index"))
        assert (fault.cause, fault.stage) == (Cause.ABORT, Stage.COMPUTE), f"at {wait}: {fault}"
        if calm:
            assert not late, (
                f"an abort after {wait} cycles stopped a job that an earlier one did not"
            )
            assert bursts == [port.bursts for port in bench.rig.traffic()], "a burst followed it"
            indices.append(fault.index)
        _recover(bench, job, fault)
    computes = tasks_of(Stage.COMPUTE, job.stream.instructions)
    assert late and indices == sorted(indices) and set(indices) == set(range(computes + 1))


def reset_at_each_cycle(hardware: Hardware) -> None:
    """One cycle of reset is enough, whatever was under way."""
    for bench, _, _, _ in _each_cycle(hardware):
        bench.rig.reset(1)
        assert not any(bench.fields("status").values()) and not bench.read("jobs_queued")
        bench.open_driver()
        bench.run_exactly(errand_job(hardware.config, 1))


def silent_ports(hardware: Hardware) -> None:
    """Each channel stops at some point of a job, and later answers again."""
    config, limit = hardware.config, _SHORT_TIMEOUT_CYCLES
    job, timeouts = errand_job(config, 0), set()
    with hardware.bench(CALM) as bench:
        bench.open_driver(limit)
        cycles = bench.run_exactly(job).cycles
        for port, channel, wait in product(
            range(config.memory_ports), CHANNELS, range(0, cycles, 60)
        ):
            name, writes = memory_port_name(port), channel not in ("ar", "r")
            stages = [
                s for s in PORT_STAGES[config.memory_ports][port] if (s is Stage.STORE) == writes
            ]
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
                assert fault.index == bench.read(f"{fault.stage.name.lower()}_retired")
            with pytest.raises(GemmateError, match=f"{name} still does not answer"):
                bench.driver.settle()
            bench.rig.silence(port, channel, False)
            bench.await_interrupt()
            assert bench.driver.fault().args == fault.args and not bench.fields("status")["silent"]
            timeouts.add((fault.stage, channel))
            _recover(bench, job, fault)
    assert {channel for _, channel in timeouts} == set(CHANNELS)


def late_closing_write(hardware: Hardware) -> None:
    """It is answered in each cycle around the timeout. The interrupt and a fault go together."""
    limit, causes = _SHORT_TIMEOUT_CYCLES, set()
    stream = replace(errand(hardware.config), instructions=[])
    job = next(j for seed in count() if (j := place(stream, np.random.default_rng(seed))).notifies)
    port = port_of(Stage.STORE, hardware.config.memory_ports)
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
        _recover(bench, job, fault)


def aborts_with_jobs_waiting(hardware: Hardware) -> None:
    """Each abort stops one job: the running one, and then the next before it has begun."""
    job = errand_job(hardware.config, 0)
    with hardware.bench(CALM) as bench:
        bench.load(job)
        for _ in range(3):
            bench.driver.start(job.descriptor)
        for ended in (1, 2):
            bench.flag("command", "abort")
            if ended == 2:
                bench.flag("command", "clear")
            bench.await_interrupt()
            assert bench.driver.fault().cause is Cause.ABORT and bench.read("jobs_ended") == ended
            bench.flag("irq_status", "done")
        assert not any(port.write_beats for port in bench.rig.traffic())
        bench.flag("command", "clear")
        bench.await_interrupt()
        bench.check_exact(job)
        for _ in range(1 + JOB_QUEUE_DEPTH):
            bench.driver.start(job.descriptor)
        bench.run_exactly(errand_job(hardware.config, 1))  # The driver first stops them all.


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


def full_job_queue(hardware: Hardware) -> None:
    """The job that does not fit is refused with its cause, and all the others run."""
    job, taken = errand_job(hardware.config, 0), 1 + JOB_QUEUE_DEPTH
    with hardware.bench(Weather(1)) as bench:
        bench.load(job)
        bench.rig.silence(0, "r")
        for _ in range(taken):
            bench.driver.start(job.descriptor)
        with pytest.raises(GemmateError, match="the job queue was full"):
            bench.driver.start(job.descriptor)
        assert not bench.fields("status")["refused"]
        assert bench.rig.access(REGISTERS["job"].offset, 0)[0] is Response.SLVERR
        fault = bench.driver.fault()
        assert fault.args == (Cause.FULL, Stage.FETCH, 0) and bench.fields("status")["refused"]
        bench.rig.silence(0, "r", False)
        while bench.fields("status")["busy"]:
            bench.flag("irq_status", "done")
            bench.rig.pause(100)
        assert bench.read("jobs_queued") == bench.read("jobs_ended") == taken
        assert np.array_equal(bench.dram, job.golden) and not bench.fields("status")["fault"]
        hardware.witness(job, fault)
        bench.run_exactly(errand_job(hardware.config, 1))
        assert bench.fields("fault")["cause"] is Cause.NONE
