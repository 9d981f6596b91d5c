"""Single random instructions, and ways to watch one run that owe nothing to ``hazards.py``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from gemmate.devices.golden import GoldenCore
from gemmate.devices.golden_compute import Stop
from gemmate.devices.golden_job import Job
from gemmate.devices.layout import Layout
from gemmate.program.checker import check_compute
from gemmate.program.hazards import Dram, Space, Task
from gemmate.program.program import Program
from gemmate.program.turns import encode_turns
from gemmate_hw.spec.arithmetic import AluOp, Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import TABLES, Buffer
from gemmate_hw.spec.isa import Compute, Instruction, Opcode, Pattern, Target, Wait
from stream_random import StreamMaker

Member = Opcode | AluOp
State = dict[Space, Array]
"""The bytes of each buffer and region. The weight buffer has a row for each lane."""


class Sampler:
    """Draws instructions, and runs each on the golden device from a state that it is given."""

    def __init__(self, config: Config) -> None:
        self._maker = maker = StreamMaker(config, np.random.default_rng(0))
        self.elements = maker.elements
        maker.set_buffers()
        self._job = Job(config, Layout(maker.program(serial)).dram(maker.inputs), 0, 0)
        self._core = GoldenCore(config)
        self._live: State = {}
        self.start: State = {}
        """A random state."""
        for buffer, data in self._core.buffers.items():
            shape = (config.block_out, -1) if buffer is Buffer.WEIGHT else (-1,)
            self._live[buffer] = data.reshape(shape)
            self.start[buffer] = np.frombuffer(maker.contents(buffer), np.uint8).reshape(shape)
        for index, (base, size) in enumerate(self._job.regions):
            self._live[Dram(index)] = self._job.dram[base : base + size]
            self.start[Dram(index)] = maker.rng.integers(0, 256, size, np.uint8)

    def after(self, task: Task, state: State) -> State:
        for space, data in self._live.items():
            data[:] = state[space]
        self._core.execute(task, self._job)
        return {space: data.copy() for space, data in self._live.items()}

    def is_legal(self, task: Task) -> bool:
        """Whether the checker allows its fields, and the golden device stays in bounds."""
        try:
            if isinstance(task, Compute):
                check_compute(self.elements, task)
            encoding = encoding_of(self.elements.config)
            encoding.decode(encoding.encode([task]))
            self.after(task, self.start)
        except (GemmateError, Stop):
            return False
        return True

    def samples(self, member: Member, count: int) -> list[Task]:
        """Legal instructions that use ``member``, and nothing else that could be new."""
        return list(islice(filter(self.is_legal, self.drafts(member)), count))

    def drafts(self, member: Member) -> Iterator[Task]:
        opcode, op = (member, AluOp.ADD) if isinstance(member, Opcode) else (Opcode.ALU, member)
        for _ in range(20_000):
            try:
                task = self._maker.draft(opcode)
            except GemmateError:
                continue
            yield replace(task, op=op) if isinstance(task, Compute) else task
        raise AssertionError(f"{member!r} is hardly ever legal with the fields of `StreamMaker`")


def using(task: Task, member: Member) -> Task:
    """The same instruction with another opcode, or another ALU operation."""
    return replace(task, **{"opcode" if isinstance(member, Opcode) else "op": member})


def serial(config: Config, tasks: Sequence[Task], regions: object) -> dict[str, object]:
    """Code in which each task waits for the one before, whatever they touch."""
    stream: list[Instruction] = [tasks[0]]
    counts: Counter[int] = Counter()
    for before, task in pairwise(tasks):
        counts[before.queue] += 1
        if task.queue is not before.queue:
            stream.append(Wait(queue=task.queue, other=before.queue, count=counts[before.queue]))
        stream.append(task)
    return encode_turns(config, stream)


def observed(config: Config, tasks: Sequence[Task]) -> tuple[Program, Array]:
    """A job and its DRAM. It sets every buffer, runs the tasks, and stores what they changed."""
    maker = StreamMaker(config, np.random.default_rng(0))
    maker.set_buffers()
    maker.tasks += tasks
    maker.log_buffers()
    for probe, size_bytes in _probes(maker):
        maker.tasks.append(probe)
        maker.log(0, size_bytes)
    program = maker.program(serial)
    return program, Layout(program).dram(maker.inputs)


def _probes(maker: StreamMaker) -> Iterator[tuple[Compute, int]]:
    """Weights, scales and tables cannot be stored, but the results of using them can."""
    config, geometry, (low, high) = maker.config, maker.geometry, maker.elements.levels
    lanes, still = geometry.slice_lanes, (0,) * 6
    yield (
        Compute(
            opcode=Opcode.GEMM,
            counts=(1, 1, 1, 1, 1, geometry.weight_tiles),
            lanes=config.block_out,
            valid=config.block_in,
            input=Pattern(0, (*still[1:], 1)),
            weight=Pattern(0, (*still[1:], 1)),
            dest=Pattern(0, (0, 0, 0)),
            target=Target.RAW,
        ),
        config.block_out * geometry.sum_bytes,
    )
    channels = config.scale_channels
    copy = Compute(
        opcode=Opcode.ALU,
        counts=(1, 1, channels // lanes, 1, 1, 1),
        lanes=lanes,
        valid=1,
        input=Pattern(0, (0, 0, lanes, 0, 0, 0)),
        dest=Pattern(0, (0, 0, 1)),
        target=Target.EPILOGUE,
        low=low,
        high=high,
    )
    size_bytes = channels * geometry.element_bytes
    yield replace(copy, scaled=True, scale=copy.dest), size_bytes
    for table in range(TABLES):
        yield replace(copy, lookup=True, table=table), size_bytes
