"""The registry of hand-written streams, which between them use the whole datapath.

``STREAMS[name](config, rng)`` gives a program, its inputs, and the outputs that plain numpy
expects. Each suits 8-bit configs from ``tiny`` up, and takes a few thousand cycles. Every public
function of the modules below is a stream.
"""

from functools import partial

import stream_arithmetic
import stream_layers
import stream_transfers
import stream_widths
from gemmate_hw.spec.geometry import Geometry
from stream_models import Bench


def _build(write, config, rng):
    bench = Bench(config, rng)
    write(bench, bench.asm, Geometry(config))
    return bench.asm.build(), bench.inputs, bench.expected


def _streams_of(*modules):
    return {
        name: partial(_build, value)
        for module in modules
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }


STREAMS = _streams_of(stream_layers, stream_arithmetic, stream_transfers, stream_widths)


def streams_for(config):
    """The names of the streams that suit a config's operand widths."""
    eight_bits = config.input_bits == config.weight_bits == 8
    return list(STREAMS if eight_bits else _streams_of(stream_widths))
