"""Cores that run jobs of their own, beside each other and between loans to the first."""

from __future__ import annotations

from dataclasses import replace
from itertools import permutations, product

import numpy as np

from gemmate_hw.axi.signatures import Response
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Buffer, Geometry, Stage
from gemmate_hw.spec.isa import Opcode, Pattern, Target, Wait
from gemmate_hw.spec.registers import Cause
from gemmate_hw.spec.timing import DEADLOCK_CYCLES

from .bench import Bench, Hardware
from .errand import errand, errand_job
from .jobs import Job, Stream, ending, place, region_name, side_by_side
from .programs import stream_of
from .teams import slowed
from .weather import CALM, Weather

_AROUND_CYCLES = 12
_SHORT_TIMEOUT_CYCLES = 300


def _own_and_team(config: Config, own: Stream | None = None) -> list[Job]:
    return side_by_side([own or errand(config, 1), errand(config)], np.random.default_rng(0))


def _ends_exactly(bench: Bench, bank: int, job: Job) -> None:
    fault = bench.await_end(bank)
    assert not fault, f"at bank {bank}, {fault}"
    bench.check_dram(job)


def unrelated_jobs(hardware: Hardware) -> None:
    """Each bank runs a random program. One may be aborted or meet an error, which harms no other.

    Each counts only its own core's bytes.
    """
    config, rng = hardware.config, np.random.default_rng(0)
    banks, causes = range(config.cores), set()
    streams = [stream_of(config, seed, range(10), cores=1) for seed in banks]
    for number, (victim, harm) in enumerate(product(banks, (None, "abort", "error"))):
        jobs = side_by_side([streams[at] for at in rng.permutation(config.cores)], rng)
        with hardware.bench(Weather(number)) as bench:
            bench.load(*jobs)
            if harm == "error":
                address = jobs[victim].spans[region_name(0)][-1]
                bench.rig.spoil(address - address % Geometry(config).bus_bytes, Response.SLVERR)
            for driver, job in zip(bench.drivers, jobs, strict=True):
                driver.start(job.descriptor)
            if harm == "abort":
                bench.rig.step(int(rng.integers(1000)))
                bench.flag("command", "abort", victim)
            for bank in banks:
                if harm and bank == victim:
                    fault = bench.await_end(bank)
                    assert fault and fault.core == 0
                    causes.add(fault.cause)
                else:
                    _ends_exactly(bench, bank, jobs[bank])
            for port, moved in enumerate(bench.rig.traffic()):
                for way, beats in {"read": moved.read_beats, "write": moved.write_beats}.items():
                    counted = sum(bench.read(f"port{port}_{way}_bytes", bank) for bank in banks)
                    assert counted == beats * Geometry(config).bus_bytes
            for bank in banks:  # The interrupt is high until the last is cleared.
                assert bench.rig.report.interrupt
                bench.flag("irq_status", "done", bank)
                bench.rig.step(2)
            assert not bench.rig.report.interrupt
    assert causes == {Cause.ABORT, Cause.SLVERR}


def only_the_first_core_leads(hardware: Hardware) -> None:
    """Another bank refuses a job of several cores, and a token for any core but its own."""
    config, rng = hardware.config, np.random.default_rng(0)
    alone = errand(config, 1)
    due = {place(errand(config, n + 1), rng): Cause.DESCRIPTOR for n in range(1, config.cores)}
    for peer in range(1, config.cores):
        token = Wait(queue=Stage.LOAD, other=Stage.STORE, count=0, peer=peer)
        due[place(replace(alone, instructions=[token]), rng)] = Cause.TOKEN
    with hardware.bench(CALM) as bench:
        for bank, (job, cause) in product(range(1, config.cores), due.items()):
            bench.load(job)
            bench.drivers[bank].start(job.descriptor)
            fault = bench.await_end(bank)
            assert ending(fault) == (cause, Stage.FETCH, 0, 0)
            assert np.array_equal(bench.dram, job.dram) and not bench.read("status")
            bench.recover(job, fault)


def loan_races_an_own_job(hardware: Hardware) -> None:
    """A follower's own job starts, or ends, in each cycle around the start and end of a loan."""
    config = hardware.config
    own, team = _own_and_team(config)
    with hardware.bench(CALM) as bench:
        own_cycles, team_cycles = (bench.run_exactly(job).cycles for job in (own, team))
        orders = set()
        for wait in range(-own_cycles, team_cycles + _AROUND_CYCLES):
            bank = 1 + wait % (config.cores - 1)
            starts = [(bank, own), (0, team)][:: 1 if wait < 0 else -1]
            bench.load(own, team)
            for (at, job), pause in zip(starts, (abs(wait), 0), strict=True):
                bench.drivers[at].start(job.descriptor)
                bench.rig.step(pause)
            for at, job in starts:
                _ends_exactly(bench, at, job)
            orders.add(bench.read("marks", bank))  # They tell whose job it ran last.
        assert len(orders) == 2


def abort_before_a_loan(hardware: Hardware) -> None:
    """The job waits for a busy follower, with no deadlock. An abort ends it, and spares the other.

    It comes in each cycle around the end of the follower's own job.
    """
    config, bank = hardware.config, hardware.config.cores - 1
    own, team = _own_and_team(config, slowed(errand(config, 1), 0, 2 * DEADLOCK_CYCLES))
    with hardware.bench(CALM) as bench:

        def start_both() -> None:
            bench.load(own, team)
            bench.drivers[bank].start(own.descriptor)
            bench.driver.start(team.descriptor)

        start_both()
        started = bench.rig.report.now
        bench.await_interrupt()
        own_cycles = bench.rig.report.now - started
        _ends_exactly(bench, 0, team)
        joined = set()
        for wait in (
            own_cycles // 2,
            *range(own_cycles - _AROUND_CYCLES, own_cycles + _AROUND_CYCLES),
        ):
            start_both()
            bench.rig.step(wait)
            bench.flag("command", "abort")
            fault = bench.await_end(0)
            assert fault and fault.cause is Cause.ABORT
            assert bench.fields("status", bank)["busy"] or wait > own_cycles // 2
            _ends_exactly(bench, bank, own)
            joined.add(bench.read("cycles_low", bank) < DEADLOCK_CYCLES)
            bench.run_exactly(errand_job(config, 1))
        assert joined == {False, True}


def loan_of_a_faulted_core(hardware: Hardware) -> None:
    """It serves as well as any. Its bank keeps that fault, and holds back its next job."""
    config = hardware.config
    own, team = _own_and_team(config)
    with hardware.bench(CALM) as bench:
        for bank, wait in product(range(1, config.cores), range(0, 100, 3)):
            bench.load(own, team)
            bench.rig.spoil(own.spans["code"].start, Response.DECERR)
            for at, job in ((bank, own), (bank, own), (0, team)):
                bench.drivers[at].start(job.descriptor)
                bench.rig.step(wait)
            _ends_exactly(bench, 0, team)
            assert ending(bench.await_end(bank)) == (Cause.DECERR, Stage.FETCH, 0, 0)
            assert np.array_equal(bench.dram_of(own), own.dram)
            bench.rig.spoil(0, Response.OKAY)
            bench.flag("command", "clear", bank)
            _ends_exactly(bench, bank, own)


def hogging(config: Config, cycles: int) -> Stream:
    """Compute writes the accumulators for so long, while a load's beats wait on the port."""
    alone = errand(config, 1)
    [load] = [x for x in alone.instructions if getattr(x, "buffer", None) is Buffer.ACC]
    [alu] = [x for x in alone.instructions if x.opcode is Opcode.ALU]
    hog = replace(alu, target=Target.ACC, counts=(cycles, 1, 1, 1, 1, 1))
    load = replace(load, counts=(1, 1, 64), local=Pattern(load.length, (0, 0, 0)))
    delay = Wait(queue=Stage.LOAD, other=Stage.COMPUTE, count=1)
    return replace(alone, instructions=[alu, hog, delay, load])


def busy_neighbour(hardware: Hardware) -> None:
    """A core that holds up a shared port, here for many timeouts, makes no other time out."""
    config, geometry = hardware.config, Geometry(hardware.config)
    streams = hogging(config, 10 * _SHORT_TIMEOUT_CYCLES), errand(config, 1)
    jobs = side_by_side(streams, np.random.default_rng(0))
    with hardware.bench(CALM) as bench:
        bench.open_driver(_SHORT_TIMEOUT_CYCLES)
        for banks in (pair for cores in geometry.port_cores for pair in permutations(cores, 2)):
            bench.load(*jobs)
            for bank, job in zip(banks, jobs, strict=True):
                bench.drivers[bank].start(job.descriptor)
                bench.rig.step(2 * _SHORT_TIMEOUT_CYCLES)
            _ends_exactly(bench, banks[1], jobs[1])
            assert not bench.await_end(banks[0])
            assert bench.read("cycles_low", banks[1]) > 5 * _SHORT_TIMEOUT_CYCLES, "it was not held"
