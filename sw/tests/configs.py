"""The configs that tests run in RTL. Each costs a simulator build, so share them.

Between them they take every bus width, port count and operand width, and vary every other key.
"""

from dataclasses import replace

from gemmate import Config

TINY = Config.load("tiny")
"""4x4, with 3 ports of 64 bits."""
THREE_CORES = replace(TINY, cores=3, memory_ports=2)
"""Cores 0 and 2 share a port."""
SQUARE_ONE_PORT = replace(TINY, memory_ports=1, bus_bits=512, epilogue_lanes=4, depthwise_taps=4)
WIDE = replace(
    TINY,
    block_in=2,
    block_out=8,
    memory_ports=1,
    bus_bits=32,
    input_kib=1,
    weight_kib=1,
    address_bits=64,
    id_bits=6,
    reset_polarity="high",
)
DEEP = replace(
    TINY,
    block_in=8,
    block_out=2,
    bus_bits=256,
    acc_kib=1,
    output_kib=1,
    residual_kib=2,
    scale_channels=256,
    depthwise_taps=3,
    burst_beats=2,
)
INPUT4_WEIGHT16 = replace(
    TINY,
    input_bits=4,
    weight_bits=16,
    memory_ports=2,
    bus_bits=32,
    epilogue_lanes=1,
    burst_beats=64,
)
INPUT16_WEIGHT4 = replace(
    TINY,
    input_bits=16,
    weight_bits=4,
    memory_ports=4,
    bus_bits=128,
    depthwise_taps=1,
    address_bits=40,
)

MODEL_CONFIGS = {"4x4-3": TINY, "2x8-1": WIDE, "8x2-3": DEEP, "4x4-1": SQUARE_ONE_PORT}
"""Those with 8-bit operands, by array and ports."""
RTL_CONFIGS = MODEL_CONFIGS | {"i4-w16": INPUT4_WEIGHT16, "i16-w4": INPUT16_WEIGHT4}
