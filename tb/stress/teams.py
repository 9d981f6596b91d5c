"""What only a job of several cores has: followers, their part of the descriptor, and deadlocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from gemmate_hw.spec.bitfields import WORD_BITS, WORD_BYTES
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES, MAX_CORES, QUEUES, Stage
from gemmate_hw.spec.isa import Compute, Instruction, Wait
from gemmate_hw.spec.job import DESCRIPTOR, JOB_ALIGN_BYTES
from gemmate_hw.spec.registers import Cause
from gemmate_hw.spec.timing import DEADLOCK_CYCLES

from .bench import Hardware
from .errand import errand
from .faults import end_as_on_golden
from .jobs import Job, Stream, place, side_by_side, tasks_of
from .weather import CALM, Weather


def awaiting(config: Config, core: int, queue: Stage, peer: int, other: Stage, count: int) -> Wait:
    """``peer`` is a core's own number here."""
    return Wait(queue=queue, other=other, count=count, peer=(peer - core) % config.cores, core=core)


def slowed(stream: Stream, core: int, cycles: int) -> Stream:
    """With a core's last compute instruction done over and over, for at least so long."""
    instructions = list(stream.instructions)
    at = max(n for n, x in enumerate(instructions) if isinstance(x, Compute) and x.core == core)
    instructions[at] = replace(instructions[at], counts=(cycles, 1, 1, 1, 1, 1))
    return replace(stream, instructions=instructions)


def _fill(config: Config, core: int) -> Instruction:
    return replace(errand(config).instructions[0], core=core)


def teams_of_each_size(hardware: Hardware) -> None:
    """Back to back, in every order of sizes. A core with no instruction still joins."""
    config, rng = hardware.config, np.random.default_rng(0)
    sizes = range(1, config.cores + 1)
    for number, pair in enumerate(product(sizes, sizes)):
        jobs = side_by_side([errand(config, cores) for cores in pair], rng)
        with hardware.bench(Weather(number)) as bench:
            bench.load(*jobs)
            for job in jobs:
                bench.driver.start(job.descriptor)
            assert not bench.await_end(0)
            for job in jobs:
                bench.check_dram(job)
            for bank in range(1, config.cores):
                assert bool(bench.read("cycles_low", bank)) == (bank < max(pair))
                assert not any(bench.read(x, bank) for x in ("status", "irq_status", "jobs_ended"))
    with hardware.bench(CALM) as bench:
        for core in range(config.cores):
            alone = [replace(each, core=core) for each in errand(config, 1).instructions]
            bench.run_exactly(place(replace(errand(config), instructions=alone), rng))


def _bad_followers(config: Config, rng: np.random.Generator) -> Iterator[Job]:
    top, whole = 1 << config.address_bits, errand(config)
    size_bytes = len(place(whole, rng).dram) + 2 * AXI_PAGE_BYTES
    job = place(whole, rng, base=top - size_bytes)
    first = {field.name: offset // 8 for offset, field in DESCRIPTOR.offsets()}
    room = top - job.spans["code"].start
    for follower, (name, value) in product(
        range(MAX_CORES - 1),  # Those past the job's last are ignored.
        [
            *(("follower_offsets", x) for x in (1, JOB_ALIGN_BYTES // 2)),
            *(("follower_offsets", x) for x in (room - JOB_ALIGN_BYTES, room, room + size_bytes)),
            *(("follower_words", x) for x in (room // WORD_BYTES, (1 << WORD_BITS) - 1)),
        ],
    ):
        offset = first[name] + follower * WORD_BYTES
        yield job.patched("descriptor", offset, value.to_bytes(WORD_BYTES, "little"))
    for cores in range(1, config.cores + 1):
        stream = errand(config, cores)
        for core, peer in product(range(cores), range(1, MAX_CORES)):
            token = Wait(queue=Stage.LOAD, other=Stage.STORE, count=0, peer=peer, core=core)
            yield place(replace(stream, instructions=[token, *stream.instructions]), rng)


def bad_followers(hardware: Hardware) -> None:
    """Each follower's code is misplaced; and in a job of each size, each core names each peer."""
    jobs = list(_bad_followers(hardware.config, np.random.default_rng(0)))
    end_as_on_golden(hardware, jobs, {Cause.NONE, Cause.DESCRIPTOR, Cause.TOKEN})


def _deadlocks(config: Config, rng: np.random.Generator) -> Iterator[Job]:
    for cores in range(2, config.cores + 1):
        stream = errand(config, cores)
        ring: list[Instruction] = []
        for core in range(cores):
            ring += [awaiting(config, core, Stage.LOAD, (core + 1) % cores, Stage.LOAD, 1)]
            ring += [_fill(config, core)] * (1 + QUEUE_WORDS * (core % 2))  # Fetch stalls too.
        yield place(replace(stream, instructions=ring), rng)
        for (core, peer), more in product(permutations(range(cores), 2), (0, 1)):
            other = QUEUES[rng.integers(len(QUEUES))]
            count = tasks_of(other, stream.instructions, peer) + more
            tail = [awaiting(config, core, Stage.LOAD, peer, other, count), _fill(config, core)]
            yield place(replace(stream, instructions=[*stream.instructions, *tail]), rng)


def deadlocks(hardware: Hardware) -> None:
    """The cores wait in a ring; or one waits for all that another has, and then for one more."""
    jobs = list(_deadlocks(hardware.config, np.random.default_rng(0)))
    end_as_on_golden(hardware, jobs, {Cause.NONE, Cause.DEADLOCK})


def long_rests(hardware: Hardware) -> None:
    """No deadlock: one core is slow, or has nothing but a full queue of tokens to work through."""
    config, rng = hardware.config, np.random.default_rng(0)
    with hardware.bench(CALM) as bench:
        for core in range(config.cores):
            slow = slowed(errand(config), core, 2 * DEADLOCK_CYCLES)
            waiter = (core - 1) % config.cores
            count = tasks_of(Stage.STORE, slow.instructions, core)
            tail = [awaiting(config, waiter, Stage.LOAD, core, Stage.STORE, count)] * QUEUE_WORDS
            instructions = [*slow.instructions, *tail, _fill(config, waiter)]
            report = bench.run_exactly(place(replace(slow, instructions=instructions), rng))
            assert report.cycles > 2 * DEADLOCK_CYCLES + 2 * QUEUE_WORDS
