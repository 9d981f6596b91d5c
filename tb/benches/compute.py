"""The compute stage as a whole, on models of its buffers, against the golden device."""

import math
from dataclasses import replace

import cocotb
import pytest

from gemmate.devices.golden import GoldenCore
from gemmate.devices.golden_compute import Stop
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Source, Target
from gemmate_hw.spec.registers import Cause
from tb import stimuli
from tb.bench import Bench, each, with_and_without_stalls
from tb.follower import Follower


def steps(tasks):
    return sum(math.prod(task.counts) for task in tasks)


def gemm(bench, counts, **fields):
    config = bench.config
    task = Compute(
        opcode=Opcode.GEMM,
        counts=counts,
        lanes=config.block_out,
        valid=config.block_in,
        input=Pattern(bench.random.randrange(64), tuple(int(count > 1) for count in counts)),
        dest=Pattern(0, (0, 0, 0)),
        target=Target.ACC,
        low=-8,
        high=7,
    )
    return replace(task, **fields)


async def run(bench, tasks):
    pins = bench.pins
    follower = Follower(bench, stimuli.primed_core(bench), tasks)
    bench.source(pins.i, stimuli.payloads(bench, tasks))
    for buffer in (Buffer.INPUT, Buffer.WEIGHT, Buffer.ACC, Buffer.RESIDUAL, Buffer.SCALE):
        bench.add(follower.models[buffer].reader(getattr(pins, buffer.name.lower())))
    for port in pins.table:
        bench.add(follower.models[Buffer.TABLE].reader(port))
    follower.take_writes(pins.acc_write, Buffer.ACC, stalls=False)
    follower.take_writes(pins.output_write, Buffer.OUTPUT, stalls=False)
    follower.take_writes(pins.raw_write, Buffer.OUTPUT, stalls=False)
    follower.watch(pins.retire)

    @bench.add
    def one_output_write():
        assert not (pins.raw_write.valid.raw() and pins.output_write.valid.raw()), "writes collide"

    await bench.until(follower.finished, "the last instruction", cycles=1000 + 100 * steps(tasks))
    assert pins.range_fault.get().cause == Cause.NONE


@cocotb.test
@with_and_without_stalls
async def random_instructions(dut, stalls):
    async with Bench(dut, "compute", stalls=stalls) as bench:
        tasks, _ = stimuli.random_tasks(
            bench, 80, lambda task: isinstance(task, Compute) and steps([task]) <= 100
        )
        await run(bench, tasks)


@cocotb.test
async def accumulator_hazard(dut):
    """Sums into one address, at each distance, inside an instruction and across two."""
    async with Bench(dut, "compute", stalls=False) as bench:
        tasks = [
            gemm(bench, (1, 1, points, 1, 1, distance), source=Source.ACC, lanes=lanes)
            for distance in range(1, 10)
            for lanes in (1, bench.config.block_out)
            for points in (3, 1, 1)
        ]
        await run(bench, tasks)


@cocotb.test
async def raw_after_epilogue(dut):
    """A raw sum takes the shorter path, and must still land after an earlier activation."""
    async with Bench(dut, "compute", stalls=False) as bench:
        tasks = [
            gemm(bench, (1, 1, 1, 1, 1, distance), target=target)
            for distance in range(1, 24)
            for target in (Target.EPILOGUE, Target.RAW)
        ]
        await run(bench, tasks)


@cocotb.test
async def full_rate(dut):
    """One step a cycle, with no gap between reductions or between instructions."""
    async with Bench(dut, "compute", stalls=False) as bench:
        slices = bench.config.block_out // bench.geometry.slice_lanes
        tasks = [gemm(bench, (1, 2, 2, 1, 1, slices), target=Target.EPILOGUE) for _ in range(10)]
        retired_at = []
        bench.add(lambda: bench.pins.retire.raw() and retired_at.append(bench.cycle))
        await run(bench, tasks)
        assert retired_at[-1] - retired_at[0] == steps(tasks[1:])


TWO_POINTS = (1, 1, 2, 1, 1, 1)
USES = {
    "input_gemm": {},
    "input_gemm_whole_step": {"counts": (1, 1, 2, 1, 1, 2)},
    "input_depthwise": {"opcode": Opcode.DEPTHWISE},
    "input_alu": {"opcode": Opcode.ALU},
    "weight_gemm": {},
    "weight_depthwise": {"opcode": Opcode.DEPTHWISE},
    "dest_acc": {},
    "dest_raw": {"target": Target.RAW},
    "dest_epilogue": {"target": Target.EPILOGUE},
    "acc_operand": {"source": Source.ACC, "target": Target.RAW},
    "residual_operand": {"source": Source.RESIDUAL},
    "residual_add": {"target": Target.EPILOGUE, "add": True},
    "scale_epilogue": {"target": Target.EPILOGUE, "scaled": True},
}
"""Each way in which an instruction uses a pattern, whose name comes first."""


def moving(task, name, base, stride):
    """With a pattern that takes one stride, between the task's two points."""
    strides = (0, 0, stride, 0, 0, 0)[: len(getattr(task, name).strides)]
    return replace(task, **{name: Pattern(base, strides)})


def last_address(geometry, task, name):
    """The highest at which a pattern keeps all that the task touches inside its buffer."""
    config, size = geometry.config, geometry.size_bytes
    if name == "weight":
        return geometry.weight_tiles - 1
    if name == "input":
        taps = (task.valid - 1) * geometry.lanewise_lanes + task.lanes
        row = config.block_in if task.counts[-1] > 1 else task.valid
        reach = row if task.opcode is Opcode.GEMM else taps
        return size[Buffer.INPUT] // geometry.element_bytes - reach
    if name != "dest":
        slices = geometry.slices(Buffer[name.upper()])
    elif task.target is Target.EPILOGUE:
        slices = geometry.activation_slices
    else:
        slices = geometry.slices(Buffer.ACC if task.target is Target.ACC else Buffer.OUTPUT)
    return slices - math.ceil(task.lanes / geometry.slice_lanes)


@cocotb.test
@each("use", USES)
@each("end", ["bottom", "top", "top_by_reach"])
async def range_fault(dut, use, end):
    """Instructions that touch a buffer's very ends pass, and the first to go one item on faults."""
    async with Bench(dut, "compute", stalls=False) as bench:
        geometry, name, fault = bench.geometry, use.partition("_")[0], bench.pins.range_fault
        task = replace(gemm(bench, TWO_POINTS, input=Pattern(0, (0,) * 6)), **USES[use])
        lanes, valid = {
            Opcode.GEMM: (bench.config.block_out, bench.config.block_in),
            Opcode.DEPTHWISE: (geometry.lanewise_lanes, geometry.depthwise_taps),
            Opcode.ALU: (geometry.lanewise_lanes, 1),
        }[task.opcode]
        shapes = [(1, 1), (geometry.slice_lanes, 1), (lanes, valid)]
        shapes.append((min(geometry.slice_lanes + 1, lanes), min(2, valid)))
        tasks = [replace(task, lanes=lanes, valid=valid) for lanes, valid in shapes]
        inside = [moving(one, name, 1, -1) for one in tasks]
        inside += [moving(one, name, last_address(geometry, one, name) - 1, 1) for one in tasks]
        task = tasks[-1 if end == "top_by_reach" else 0]
        base, stride = (0, -1) if end == "bottom" else (last_address(geometry, task, name), 1)
        outside = moving(task, name, base, stride)
        with pytest.raises(Stop):
            GoldenCore(bench.config).execute(outside, None)

        source = bench.source(bench.pins.i, stimuli.payloads(bench, [*inside, outside, outside]))
        await bench.until(lambda: not source.items, "the last instruction", cycles=1000)
        await bench.cycles(30)
        assert (fault.get().cause, fault.get().index) == (Cause.BUFFER, len(inside))


@cocotb.test
async def unused_patterns_may_stray(dut):
    async with Bench(dut, "compute", stalls=False) as bench:
        unused = [
            ("input", {"opcode": Opcode.ALU, "valid": 0}),
            ("weight", {"opcode": Opcode.ALU, "valid": 1}),
            ("acc", {"source": Source.RESIDUAL}),
            ("acc", {"source": Source.IMMEDIATE}),
            ("residual", {"target": Target.EPILOGUE, "source": Source.ACC}),
            ("residual", {"target": Target.RAW, "add": True}),
            ("scale", {"target": Target.EPILOGUE}),
            ("scale", {"target": Target.ACC, "scaled": True}),
        ]
        tasks = []
        for name, fields in unused:
            task = gemm(bench, TWO_POINTS, lanes=bench.geometry.lanewise_lanes, **fields)
            top = (1 << encoding_of(bench.config).compute[f"{name}_base"].bits) - 1
            tasks += [moving(task, name, 0, -1), moving(task, name, top, 1)]
        await run(bench, tasks)
