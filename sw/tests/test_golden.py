"""What the golden device does around the arithmetic. Faults are checked against the RTL too."""

from dataclasses import replace

import numpy as np
import pytest

from configs import TINY
from gemmate import Assembler, GemmateError, open_device
from gemmate.devices import golden, golden_compute
from gemmate.devices.backend import Fault
from gemmate.devices.layout import Layout
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import Opcode, Pattern, Transfer, Wait
from gemmate_hw.spec.job import DESCRIPTOR, DESCRIPTOR_BYTES, fingerprint, pack_descriptor
from gemmate_hw.spec.registers import Cause
from stream_random import random_stream
from stream_rigs import assert_outputs, assert_same_dram, on_golden, on_rtl
from streams import STREAMS

DATA, CODE = DESCRIPTOR_BYTES, DESCRIPTOR_BYTES + 64
START = Pattern(0, (0, 0, 0))
LOAD = Transfer(opcode=Opcode.LOAD, buffer=Buffer.INPUT, length=8, counts=(1, 1, 1), local=START)
STORE = replace(LOAD, opcode=Opcode.STORE, buffer=Buffer.OUTPUT)
TOKEN = Wait(queue=Stage.STORE, other=Stage.LOAD, count=1)

on_both = pytest.mark.parametrize("run", [on_golden, on_rtl], ids=["golden", "rtl"])


def job(*stream, tail=b"", regions=((DATA, 64), (1 << 30, 64)), **head):
    """Region 0 is in the DRAM, and region 1 is past its end."""
    code = encoding_of(TINY).encode(stream) + tail
    descriptor = pack_descriptor(
        fingerprint=fingerprint(TINY), code_address=CODE, code_bytes=len(code), regions=regions
    )
    size = 4 * DESCRIPTOR.words
    head = DESCRIPTOR.unpack(int.from_bytes(descriptor[:size], "little")) | head
    descriptor = DESCRIPTOR.pack(head).to_bytes(size, "little") + descriptor[size:]
    return np.frombuffer(descriptor + bytes(64) + code + bytes(64), np.uint8)


def moved(task, **bases):
    return replace(task, **{name: replace(START, base=base) for name, base in bases.items()})


BAD_DESCRIPTOR = Cause.DESCRIPTOR, Stage.FETCH, 0
FAULTS = {
    "version": (job(version=2), *BAD_DESCRIPTOR),
    "misaligned code": (job(LOAD, code_address=CODE + 4), *BAD_DESCRIPTOR),
    "code too high": (job(LOAD, code_address=1 << 32), *BAD_DESCRIPTOR),
    "region wraps": (job(LOAD, regions=[((1 << 32) - 8, 9)]), *BAD_DESCRIPTOR),
    "notify of 2": (job(LOAD, notify=2), *BAD_DESCRIPTOR),
    "misaligned notify": (job(LOAD, notify=1, notify_address=DATA + 2), *BAD_DESCRIPTOR),
    "fingerprint": (job(fingerprint=fingerprint(TINY) ^ 1), Cause.FINGERPRINT, Stage.FETCH, 0),
    "code outside": (job(LOAD, code_address=1 << 30), Cause.DECERR, Stage.FETCH, 0),
    "cleared memory": (job(LOAD, TOKEN, tail=bytes(4)), Cause.ILLEGAL, Stage.FETCH, 2),
    "cut short": (job(LOAD, tail=bytes([Opcode.LOAD, 0, 0, 0])), Cause.ILLEGAL, Stage.FETCH, 1),
    "token ahead": (job(STORE, TOKEN, LOAD), Cause.TOKEN, Stage.FETCH, 1),
    "other core": (job(LOAD, replace(TOKEN, peer=1)), Cause.TOKEN, Stage.FETCH, 1),
    "load past region": (job(LOAD, moved(LOAD, remote=57)), Cause.REGION, Stage.LOAD, 1),
    "store past region": (job(LOAD, TOKEN, moved(STORE, remote=57)), Cause.REGION, Stage.STORE, 0),
    "unused region": (job(replace(LOAD, region=2)), Cause.REGION, Stage.LOAD, 0),
    "load past buffer": (job(moved(LOAD, local=4089)), Cause.BUFFER, Stage.LOAD, 0),
    "weights past buffer": (
        job(moved(replace(LOAD, buffer=Buffer.WEIGHT), local=4089)),
        *(Cause.BUFFER, Stage.WEIGHTS, 0),
    ),
    "copy past buffer": (
        job(moved(replace(STORE, opcode=Opcode.COPY), remote=4089)),
        *(Cause.BUFFER, Stage.STORE, 0),
    ),
    "store past DRAM": (job(STORE, replace(STORE, region=1)), Cause.DECERR, Stage.STORE, 1),
}


@on_both
@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, run):
    dram, *expected = FAULTS[name]
    with pytest.raises(Fault) as caught:
        run(TINY, dram)
    assert [caught.value.cause, caught.value.stage, caught.value.index] == expected


@on_both
@pytest.mark.parametrize("stream", [[], [LOAD]], ids=["empty", "load"])
def test_the_closing_write(stream, run):
    dram = job(*stream, notify=1, notify_address=DATA + 4, notify_value=0x04030201)
    expected = dram.copy()
    expected[DATA + 4 : DATA + 8] = 1, 2, 3, 4
    np.testing.assert_array_equal(run(TINY, dram), expected)


def test_the_size_of_a_chunk_does_not_matter(monkeypatch):
    program, inputs = random_stream(TINY, np.random.default_rng(5), 80)
    dram = Layout(program).dram(inputs)
    expected = on_golden(TINY, dram)
    monkeypatch.setattr(golden, "CHUNK_ITEMS", 50)
    monkeypatch.setattr(golden_compute, "CHUNK_ITEMS", 50)
    monkeypatch.setattr(golden_compute, "_CHUNK_STEPS", 3)
    assert_same_dram(program, on_golden(TINY, dram), expected)


def test_sums_wrap_at_32_bits():
    asm, steps = Assembler(TINY), 40_000
    x, w, out = asm.alloc("input", 4), asm.alloc("weight", (1, 1, 4)), asm.alloc("output", 1, "i4")
    asm.fill(x, -128)
    asm.fill(w, -128)
    asm.gemm(out, x.broadcast_to(steps, 4), w.broadcast_to(1, steps, 4), zero_point=1)
    asm.store(asm.output("sum", 1, np.int32), out)
    with open_device("golden", TINY) as device:
        assert device.run(asm.build(), {}).outputs["sum"][0] == steps * 4 * 129 * 128 - 2**32


def test_a_program_runs_at_any_base():
    program, inputs, expected = STREAMS["matmul"](TINY, np.random.default_rng(0))
    layout = Layout(program, base=0x7000_0040)
    dram = layout.dram(inputs)
    golden.GoldenCore(TINY).run(dram, layout.descriptor_address, layout.base)
    assert_outputs(layout.read_outputs(dram), expected)
    with pytest.raises(GemmateError, match="must be a multiple of 64"):
        Layout(program, base=4)
    with pytest.raises(GemmateError, match=f"needs {layout.size_bytes} bytes of DRAM; 64 can be"):
        Layout(program, base=(1 << 32) - 64)


def test_progress_counts_every_task():
    program, inputs, _ = STREAMS["one_element"](TINY, np.random.default_rng(0))
    calls = []
    with open_device("golden", TINY, progress=lambda *call: calls.append(call)) as device:
        assert device.run(program, inputs).cycles is None
    assert calls == [(1, 4), (2, 4), (3, 4), (4, 4)]
