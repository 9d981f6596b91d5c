"""The hand-written streams on the top, against numpy and the golden device."""

import cocotb
import pytest

from stream_rigs import assert_outputs
from streams import STREAMS, streams_for
from tb.bench import each
from tb.settings import simulated_config
from tb.top_bench import TopBench


@cocotb.test
@each("name", STREAMS)
async def stream(dut, name):
    if name not in streams_for(simulated_config()):
        pytest.skip("it needs 8-bit operands")
    async with TopBench(dut) as bench:
        program, inputs, expected = STREAMS[name](bench.config, bench.rng)
        assert_outputs((await bench.execute(program, inputs)).outputs, expected)
