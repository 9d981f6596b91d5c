"""The fetch stage on a reader: the descriptor, its regions, and the dispatch of a stream."""

from functools import partial

import cocotb
import numpy as np
from cocotbext.axi import AxiResp

from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.encoding import HEADER, encoding_of
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage
from gemmate_hw.spec.isa import REGIONS, Opcode, Wait
from gemmate_hw.spec.job import (
    DESCRIPTOR_VERSION,
    JOB_ALIGN_BYTES,
    fingerprint,
    pack_descriptor,
)
from gemmate_hw.spec.registers import Cause
from tb import stimuli
from tb.bench import Bench, each, with_and_without_stalls
from tb.field_values import field_cases
from tb.memory import PAGE_BYTES
from tb.pins import get_each
from tb.settings import simulated_config


class Job:
    """A random job. Change ``address``, ``fields`` or ``tail`` before it starts, to spoil it.

    The ``extra`` instructions follow its random ``tasks``.
    """

    def __init__(self, bench, tasks, extra=()):
        self.bench, random = bench, bench.random
        self.stream, self.counts = [], [0] * len(QUEUES)
        for task in [*stimuli.random_tasks(bench, tasks, lambda task: True)[0], *extra]:
            for other in random.choices(QUEUES, k=random.randrange(3)):
                count = random.choice([self.counts[other], random.randint(0, self.counts[other])])
                self.stream.append(Wait(queue=task.queue, other=other, count=count))
            self.stream.append(task)
            self.counts[task.queue] += 1
        self.encode = encoding_of(bench.config).encode
        self.code, self.tail = self.encode(self.stream), b""
        bench.dram.map(3 * PAGE_BYTES + len(self.code), bench.rng)
        # Both the descriptor and the code start just before a page's edge.
        self.address, code_address = (
            bench.dram.start + page * PAGE_BYTES - JOB_ALIGN_BYTES * random.randint(1, 4)
            for page in (1, 2)
        )
        bases = [bench.number(bench.config.address_bits, signed=False) for _ in range(REGIONS)]
        self.top = bench.dram.size
        self.regions = [(b, min(self.top - b, bench.number(32, signed=False))) for b in bases]
        self.fields = {
            "fingerprint": fingerprint(bench.config),
            "code_address": code_address,
            "regions": self.regions,
            "notify": (random.randrange(0, self.top, WORD_BYTES), random.getrandbits(32)),
        }
        self.version = DESCRIPTOR_VERSION

    def start(self, *, passes=True, spare=()):
        """Expect every word of the stream in its queue; or, unless it ``passes``, none.

        The first few of the ``spare`` words may follow.
        """
        bench, pins, code = self.bench, self.bench.pins, self.code + self.tail
        descriptor = pack_descriptor(**{"code_bytes": len(code)} | self.fields)
        descriptor = self.version.to_bytes(WORD_BYTES, "little") + descriptor[WORD_BYTES:]
        for address, data in ((self.fields["code_address"], code), (self.address, descriptor)):
            if bench.dram.start <= address <= bench.dram.end - len(data):
                bench.dram.put(address, data)
        pins.job.set(self.address)
        spare = list(spare)

        def take(due, tap, word):
            if not due and spare[:1] == [word]:
                del spare[0]
            else:
                tap(word)

        self.port, self.due, self.sinks = bench.memory_port(pins.bus), [], []
        for queue, stream in zip(QUEUES, pins.o, strict=True):
            own = self.encode(one for one in self.stream if passes and one.queue is queue)
            self.due.append(np.frombuffer(own, "<u4").tolist())
            tap = bench.scoreboard.expect(f"{queue.name.lower()} words", self.due[-1])
            self.sinks.append(bench.sink(stream, partial(take, self.due[-1], tap)))

    async def finish(self):
        pins = self.bench.pins
        await self.bench.until(pins.done.raw, "`done`", cycles=3000 + 5 * len(self.code))
        assert not any(self.due), "done, with words still to come"
        assert get_each(pins.dispatched) == self.counts
        assert pins.fault.get().cause == Cause.NONE and self.port.idle

    async def fail(self, cause, index):
        bench, fault = self.bench, self.bench.pins.fault
        await bench.until(lambda: fault.get().cause, "the fault", cycles=3000 + 5 * len(self.code))
        await bench.until(lambda: not any(self.due), "the words before the fault", cycles=1000)
        await bench.cycles(50)
        assert (fault.get().cause, fault.get().index, bench.pins.done.get()) == (cause, index, 0)


@cocotb.test
@with_and_without_stalls
@cocotb.parametrize(tasks=[0, 1, 60])
async def dispatch(dut, stalls, tasks):
    async with Bench(dut, "fetch", stalls=stalls) as bench:
        job, pins = Job(bench, tasks), bench.pins
        job.start()
        await job.finish()
        head = pins.head.get()
        assert (head.notify, head.notify_address, head.notify_value) == (1, *job.fields["notify"])
        for step in range(REGIONS):
            indices = [(step + 5 * port) % REGIONS for port in range(len(pins.regions))]
            for lookup, index in zip(pins.regions, indices, strict=True):
                lookup.index.set(index)
            await bench.cycles(1)
            found = [(lookup.base.get(), lookup.size_bytes.get()) for lookup in pins.regions]
            bench.scoreboard.check(f"regions {indices}", found, [job.regions[i] for i in indices])


@cocotb.test
async def full_queue_leaves_the_port_free(dut):
    """Other stages may share the port, and it is they that empty the queue."""
    async with Bench(dut, "fetch", stalls=False) as bench:
        job = Job(bench, 120)
        job.start()
        job.sinks[Stage.COMPUTE].blocked = True
        await bench.cycles(1000)
        assert bench.pins.stalled.get() and bench.pins.quiet.get() and job.port.idle
        job.sinks[Stage.COMPUTE].blocked = False
        await job.finish()
        assert not bench.pins.stalled.get()


BAD_DESCRIPTORS = {
    "version": lambda job: vars(job).update(version=DESCRIPTOR_VERSION + 1),
    "fingerprint": lambda job: job.fields.update(fingerprint=job.fields["fingerprint"] ^ 1 << 31),
    "misaligned": lambda job: vars(job).update(address=job.address + WORD_BYTES),
    "too_high": lambda job: vars(job).update(address=job.top - JOB_ALIGN_BYTES),
    "misaligned_code": lambda job: job.fields.update(code_address=job.fields["code_address"] + 32),
    "high_code": lambda job: job.fields.update(code_address=job.fields["code_address"] + job.top),
    "misaligned_notify": lambda job: job.fields.update(notify=(2, 0)),
    "high_notify": lambda job: job.fields.update(notify=(job.top, 0)),
    "high_first_region": lambda job: job.fields.update(regions=[(job.top, 0), *job.regions[1:]]),
    "long_last_region": lambda job: job.fields.update(regions=[*job.regions[1:], (job.top - 8, 9)]),
}


@cocotb.test
@each("case", BAD_DESCRIPTORS)
async def bad_descriptor(dut, case):
    async with Bench(dut, "fetch") as bench:
        job = Job(bench, 2)
        BAD_DESCRIPTORS[case](job)
        job.start(passes=False)
        await job.fail(Cause.FINGERPRINT if case == "fingerprint" else Cause.DESCRIPTOR, 0)


@cocotb.test
@each("case", ["cut_short", "forward_token", "core_1", "core_2", "core_3"])
async def bad_instruction(dut, case):
    """All before it is dispatched, and nothing after."""
    async with Bench(dut, "fetch") as bench:
        job = Job(bench, 6)

        def token(**fields):
            return job.encode([Wait(queue=Stage.LOAD, other=Stage.STORE, **fields)]) + job.code

        header = HEADER.pack({"opcode": Opcode.GEMM, "queue": Stage.COMPUTE})
        job.tail, cause = {
            "cut_short": (header.to_bytes(WORD_BYTES, "little"), Cause.ILLEGAL),
            "forward_token": (token(count=job.counts[Stage.STORE] + 1), Cause.TOKEN),
            **{f"core_{core}": (token(count=0, peer=core), Cause.TOKEN) for core in (1, 2, 3)},
        }[case]
        job.start()
        await job.fail(cause, len(job.stream))


FIELDS = field_cases(Geometry(simulated_config()))


@cocotb.test
async def legal_fields(dut):
    """Every legal value of every field that also has illegal ones."""
    async with Bench(dut, "fetch", stalls=False) as bench:
        legal = [case for case in FIELDS.values() if case.legal]
        job = Job(bench, 0, extra=[case.instruction(bench) for case in legal])
        job.start()
        await job.finish()


@cocotb.test
@each("case", [name for name, case in FIELDS.items() if not case.legal])
async def illegal_field(dut, case):
    """All before it is dispatched, it never reaches its queue whole, and nothing follows it."""
    async with Bench(dut, "fetch", stalls=False) as bench:
        job, bad = Job(bench, 0, extra=[FIELDS[case].instruction(bench)]), FIELDS[case].code(bench)
        job.tail = bad + job.code
        job.start(spare=np.frombuffer(bad, "<u4").tolist()[:-1])
        await job.fail(Cause.ILLEGAL, len(job.stream))


@cocotb.test
@each("error", ["SLVERR", "DECERR"])
@each("part", ["descriptor", "code"])
async def bus_fault(dut, error, part):
    async with Bench(dut, "fetch") as bench:
        job = Job(bench, 2)
        bench.dram.error = AxiResp[error]
        if part == "code":
            job.fields["code_address"] = bench.dram.end
        else:
            job.address = bench.dram.end
        job.start(passes=False)
        await job.fail(Cause[error], 0)


@cocotb.test
@with_and_without_stalls
async def bus_fault_follows_the_instructions_before_it(dut, stalls):
    """The memory ends between two instructions."""
    async with Bench(dut, "fetch", stalls=stalls) as bench:
        job = Job(bench, 6)
        while len(job.code) % JOB_ALIGN_BYTES:
            job.stream.append(Wait(queue=Stage.LOAD, other=Stage.LOAD, count=0))
            job.code = job.encode(job.stream)
        address = bench.dram.end - len(job.code)
        job.fields |= {"code_address": address, "code_bytes": len(job.code) + WORD_BYTES}
        job.start()
        fault = bench.pins.fault
        await bench.until(lambda: fault.get().cause, "the fault", cycles=3000 + 5 * len(job.code))
        assert fault.get().index == len(job.stream), "the first report has the wrong instruction"
        await job.fail(Cause.DECERR, len(job.stream))
