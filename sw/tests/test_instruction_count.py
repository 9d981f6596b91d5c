"""A queue takes no more instructions than a token can count. The counters start near that limit."""

from unittest.mock import patch

import numpy as np
import pytest
from amaranth.sim import Simulator

from configs import TINY
from gemmate.devices import golden_job
from gemmate.devices.backend import Fault
from gemmate_hw.core.dispatch import Dispatcher
from gemmate_hw.spec.encoding import MAX_INSTRUCTIONS, encoding_of
from gemmate_hw.spec.geometry import Buffer, Geometry, Stage
from gemmate_hw.spec.isa import Opcode, Pattern, Transfer
from gemmate_hw.spec.registers import Cause

FILLS = [
    Transfer(
        opcode=Opcode.FILL, buffer=buffer, length=1, counts=(1, 1, 1), local=Pattern(0, (0, 0, 0))
    )
    for buffer in (Buffer.WEIGHT, Buffer.INPUT, Buffer.WEIGHT)
]
CODE = encoding_of(TINY).encode(FILLS)


def test_the_hardware_faults_at_one_too_many():
    dispatcher, faults = Dispatcher(geometry=Geometry(TINY)), []

    async def feed(context):
        context.set(dispatcher.dispatched[Stage.WEIGHTS], MAX_INSTRUCTIONS - 1)
        for queue in dispatcher.o:
            context.set(queue.ready, 1)
        context.set(dispatcher.i.valid, 1)
        for word in np.frombuffer(CODE, "<u4"):
            context.set(dispatcher.i.payload.data, int(word))
            await context.tick()
        faults.append(context.get(dispatcher.fault))

    simulator = Simulator(dispatcher)
    simulator.add_clock(1e-8)
    simulator.add_testbench(feed)
    simulator.run()
    assert [(fault.cause, fault.index) for fault in faults] == [(Cause.ILLEGAL, 2)]


@patch.object(golden_job, "MAX_INSTRUCTIONS", 1)
def test_so_does_the_golden_device():
    with pytest.raises(Fault) as fault:
        golden_job._decode(TINY, CODE, 0, 0)
    assert fault.value.args == (Cause.ILLEGAL, Stage.FETCH, 2)
