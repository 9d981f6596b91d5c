"""Every way for a job to go wrong. Each must be named, leave the buses legal, and harm no other."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate, count, groupby, product

import numpy as np
import pytest

from gemmate.devices.backend import Fault
from gemmate.devices.golden_compute import addresses, chunks
from gemmate_hw.axi.signatures import Response
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.job import JOB_ALIGN_BYTES
from gemmate_hw.spec.registers import JOB_QUEUE_DEPTH, REGISTERS, Cause

from . import bad_streams
from .bench import Bench, Hardware
from .errand import errand_job
from .jobs import Job, code_name, ending, region_name, tasks_of, uses_dram
from .weather import CALM, Weather

Place = tuple[Stage, int, int]
"""A stage, an index and a core."""

_JOBS_PER_WEATHER = 40
_EDGE_TASKS = 40
_HALT_CYCLES = 4
"""From the response to an abort, to the last cycle in which a new burst may be offered.

A follower takes one more.
"""
_BEFORE_A_FAULT_CYCLES = 70


def _in_changing_weather(hardware: Hardware, items: Iterable[Job]) -> Iterator[tuple[Bench, Job]]:
    with hardware.bench(CALM) as bench:
        for number, item in enumerate(items):
            bench.rig.set_weather(Weather(number // _JOBS_PER_WEATHER * 5 + number % 2))
            yield bench, item


@cache
def _jobs(maker: Callable[..., Iterator[Job]], config: Config, *arguments: int) -> list[Job]:
    return list(maker(config, np.random.default_rng(0), *arguments))


def end_as_on_golden(
    hardware: Hardware, jobs: list[Job], causes: set[Cause], *, defined: bool = True
) -> None:
    """Between them, the jobs must show ``causes``. ``NONE`` is a job that ends well.

    Such a job must be exact, if its results are ``defined``: it reads only what it has set.
    """
    seen = set()
    for bench, job in _in_changing_weather(hardware, jobs):
        bench.load(job)
        found, due = ending(bench.drive(job)), ending(job.golden)
        assert found == due, f"the hardware ends with {found}, and the golden device with {due}"
        seen.add(due[0] if due else Cause.NONE)
        if due:
            bench.recover(job, job.golden)
        elif defined:
            bench.check_exact(job)
    assert seen == causes, f"the jobs end with {seen}"


def illegal_instructions(hardware: Hardware) -> None:
    jobs = _jobs(bad_streams.illegal_instructions, hardware.config)
    end_as_on_golden(hardware, jobs, {Cause.ILLEGAL})


def unmet_tokens(hardware: Hardware) -> None:
    end_as_on_golden(
        hardware, _jobs(bad_streams.unmet_tokens, hardware.config), {Cause.NONE, Cause.TOKEN}
    )


def bad_descriptors(hardware: Hardware) -> None:
    jobs = _jobs(bad_streams.bad_descriptors, hardware.config)
    end_as_on_golden(hardware, jobs, {Cause.NONE, Cause.DESCRIPTOR, Cause.FINGERPRINT})


def edges_of_regions_and_buffers(hardware: Hardware) -> None:
    jobs = _jobs(bad_streams.edges, hardware.config, _EDGE_TASKS)
    end_as_on_golden(hardware, jobs, {Cause.NONE, Cause.REGION, Cause.BUFFER}, defined=False)


def _users_of_beats(job: Job) -> dict[int, set[Place]]:
    """For each beat that the job moves, the first instruction of each stage that moves it."""
    config, instructions = job.stream.config, job.stream.instructions
    bus_bytes = Geometry(config).bus_bytes
    users: dict[int, dict[tuple[Stage, int], int]] = defaultdict(dict)

    def beats(span: range) -> range:
        return range(span.start - span.start % bus_bytes, span.stop, bus_bytes)

    def use(span: range, stage: Stage, index: int, core: int = 0) -> None:
        for beat in beats(span):
            users[beat].setdefault((stage, core), index)

    use(job.spans["descriptor"], Stage.FETCH, 0)  # The followers read it later.
    for core in range(job.stream.cores):
        ends = list(accumulate(len(encoding_of(config).encode([i])) for i in job.stream.of(core)))
        for beat in beats(code := job.spans[code_name(core)]):
            users[beat][Stage.FETCH, core] = bisect_right(ends, beat - code.start)
    for at, task in enumerate(instructions):
        if uses_dram(task):
            [runs] = chunks(task.counts, np.prod(task.counts))
            index = tasks_of(task.queue, instructions[:at], task.core)
            for offset in addresses(task.remote.base, task.remote.strides, runs):
                start = job.spans[region_name(task.region)].start + int(offset)
                use(range(start, start + task.length), task.queue, index, task.core)
    if job.notifies:
        use(job.spans["notify"], Stage.STORE, tasks_of(Stage.STORE, instructions))
    return {
        beat: {(stage, index, core) for (stage, core), index in first.items()}
        for beat, first in users.items()
    }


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
        assert ending(outcome) in due, f"{where} gave: {outcome}"
        bench.recover(job, outcome)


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
    # A read and a write of each core may be on offer to the arbiter of a port that it shares.
    held = [2 * len(cores) * (len(cores) > 1) for cores in Geometry(hardware.config).port_cores]
    for bench, job, wait, calm in _each_cycle(hardware):
        bench.flag("command", "abort")
        bench.rig.step(_HALT_CYCLES + (job.stream.cores > 1))
        most = np.add([port.bursts for port in bench.rig.traffic()], held)
        bench.await_interrupt()
        if not bench.fields("status")["fault"]:
            late += 1
            bench.check_exact(job)
            continue
        fault = Fault(**bench.fields("fault"), index=bench.read("fault_index"))
        assert ending(fault) == (Cause.ABORT, Stage.COMPUTE, fault.index, 0), f"at {wait}: {fault}"
        if calm:
            assert not late, (
                f"an abort after {wait} cycles stopped a job that an earlier one did not"
            )
            assert all(most >= [port.bursts for port in bench.rig.traffic()]), "a burst followed it"
            indices.append(fault.index)
        bench.recover(job, fault)
    computes = tasks_of(Stage.COMPUTE, job.stream.instructions)
    assert late and indices == sorted(indices) and set(indices) == set(range(computes + 1))


def reset_at_each_cycle(hardware: Hardware) -> None:
    """One cycle of reset is enough, whatever was under way."""
    for bench, _, _, _ in _each_cycle(hardware):
        bench.rig.reset(1)
        for bank in range(hardware.config.cores):
            assert not bench.read("status", bank) and not bench.read("jobs_queued", bank)
        bench.open_driver()
        bench.run_exactly(errand_job(hardware.config, 1))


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


def abort_races_a_fault(hardware: Hardware) -> None:
    """An abort stops the faulty job or the next, but for one cycle in which the fault takes it."""
    job, endings = errand_job(hardware.config, 0), []
    with hardware.bench(CALM) as bench:
        for wait in range(_BEFORE_A_FAULT_CYCLES):
            bench.load(job)
            bench.rig.spoil(job.descriptor + 2 * JOB_ALIGN_BYTES, Response.SLVERR)
            for _ in range(2):
                bench.driver.start(job.descriptor)
            bench.rig.step(wait)
            bench.flag("command", "abort")
            causes = []
            for _ in range(2):
                bench.await_interrupt()
                causes.append(bench.fields("fault")["cause"].name)
                bench.flag("irq_status", "done")
                bench.flag("command", "clear")
            endings.append(tuple(causes))
    runs = [(causes, len(list(same))) for causes, same in groupby(endings)]
    assert [causes for causes, _ in runs] == [
        ("ABORT", "SLVERR"),
        ("SLVERR", "SLVERR"),
        ("SLVERR", "ABORT"),
    ]
    assert runs[1][1] == 1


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
