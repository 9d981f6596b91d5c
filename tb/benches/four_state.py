"""The top in a simulator that has X and Z. ``tb/test_four_state.py`` runs it in Icarus."""

import cocotb
import pytest

from gemmate.devices.backend import Fault
from gemmate.program.program import image_of
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Opcode
from gemmate_hw.spec.registers import REGISTERS, Access, Cause
from stream_models import Bench as Writer
from stream_models import requantize
from stream_rigs import assert_outputs
from tb.jobs import SPARE, load, raw_program, store
from tb.top_bench import TopBench


class KnownBench(TopBench):
    """In each cycle after the reset, every bit of every output must be 0 or 1."""

    def __init__(self, dut):
        super().__init__(dut, stalls=False)
        outputs = [pin for pin in self.all_pins if not pin.is_input]

        @self.add
        def all_known():
            for pin in outputs:
                value = pin.handle.value
                assert value.is_resolvable, f"{pin.name} is {value} in cycle {self.cycle}"


def every_opcode(bench):
    """Tiles of odd sizes, so that each lies beside RAM that nothing has written."""
    writer = Writer(bench.config, bench.rng)
    asm, channels = writer.asm, 3
    a, b, taps = writer.random(2, 5), writer.random(channels, 5), writer.random(channels, 1, 1)
    x = writer.tile("input", a)
    asm.fill(x[1, 3:], 7)
    a[1, 3:] = 7
    scales = writer.random_scales(channels, shift=39)
    hidden, again = asm.alloc("output", (2, channels)), asm.alloc("input", (2, channels))
    asm.gemm(hidden, x, writer.weights(b), epilogue=asm.epilogue(writer.scales(*scales)))
    asm.store(again, hidden)
    acc = asm.alloc("acc", (2, channels))
    asm.depthwise(acc, again.reshape(2, 1, 1, channels), writer.weights(taps))
    values = requantize(a.astype(int) @ b.T, *scales)
    writer.expect(hidden, values)
    writer.expect_sums(acc, values * taps.ravel())
    return asm.build(), writer.inputs, writer.expected


async def exact_job(bench):
    program, inputs, expected = every_opcode(bench)
    assert {instruction.opcode for instruction in image_of(program).instructions} == set(Opcode)
    assert_outputs((await bench.execute(program, inputs, notify=True)).outputs, expected)


def place_raw(bench, stream):
    [layout] = bench.place([(raw_program(bench, stream), {})])
    bench.move_region(layout, SPARE, bench.dram.end - 64, 64)
    return layout.descriptor_address


@cocotb.test
async def no_output_is_unknown(dut):
    """From power-up, through every register, every opcode, a fault and an abort."""
    async with KnownBench(dut) as bench:
        registers = bench.registers

        async def read_all():
            for name, register in REGISTERS.items():
                if register.access is not Access.WRITE:
                    await registers.read(name)

        await read_all()
        await exact_job(bench)
        with pytest.raises(Fault) as fault:
            await bench.drive(place_raw(bench, [load(Buffer.INPUT, remote=60)]))
        assert fault.value.cause is Cause.REGION
        await registers.queue(place_raw(bench, [load(Buffer.INPUT, 64)] * 20))
        await bench.cycles(200)
        await registers.flag("command", "abort")
        await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=1000)
        assert (await registers.fields("fault"))["cause"] is Cause.ABORT
        await read_all()
        await exact_job(bench)


@cocotb.test
async def store_of_unwritten_ram(dut):
    """It must fail if the RAMs start as X, which shows that the check can."""
    async with KnownBench(dut) as bench:
        last = bench.geometry.size_bytes[Buffer.OUTPUT] - 8
        await bench.drive(place_raw(bench, [store(local=last)]))
