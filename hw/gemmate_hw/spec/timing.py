"""Latencies, in cycles, and the depths of queues. The hardware and the cycle model share them.

The compute pipeline never stalls once a step has issued.
"""

from __future__ import annotations

from .encoding import QUEUE_WORDS
from .geometry import Geometry, log2

ADDRESS_CYCLES = 2
"""From a point of the nest to its addresses."""
RAM_CYCLES = 2
"""Address to data: the RAM and its output register."""
INPUT_CYCLES = RAM_CYCLES + 2
"""The same for the input buffer, which also rotates."""
OPERAND_CYCLES = 2
"""Subtracting the zero point, then masking and steering."""
WEIGHT_DUE_CYCLES = OPERAND_CYCLES - 1
"""Activations to their weights, which take one cycle to be packed."""
ACCUMULATE_CYCLES = 2
"""A step's sum to the first slice of the finished reduction."""
ALU_OPERAND_CYCLES = RAM_CYCLES + 1
ALU_CYCLES = 2
RESCALE_CYCLES = 9
RESIDUAL_CYCLES = 7
EPILOGUE_CYCLES = RESCALE_CYCLES + RESIDUAL_CYCLES + RAM_CYCLES

ACC_HAZARD_CYCLES = ALU_OPERAND_CYCLES + ALU_CYCLES
"""Idle cycles between a slice that writes the accumulator buffer and one that reads it."""
RAW_HAZARD_CYCLES = EPILOGUE_CYCLES
"""Idle cycles between a slice that takes the epilogue and a raw one, which would overtake it."""

STORE_CYCLES = RAM_CYCLES + 2
"""A piece of a store to its packed beat."""
LUT_RAM_DEPTH = 128
"""A deeper queue is built of block RAM."""

_PIECES_AHEAD = 512
_FETCH_AHEAD_BYTES = 512

# These count registers that the hardware spells out one by one. The cycle model's tests hold them
# to it.
START_CYCLES = 2
"""A job's first cycle to the request for its descriptor."""
DESCRIPTOR_CYCLES = 5
"""The descriptor's last word, as it leaves its beat, to the request for the code."""
DISPATCH_CYCLES = 3
"""A word of the code, as it leaves its beat, to its instruction queue."""
SKID_ITEMS = 2
"""What a skid buffer holds."""
DISPATCH_WORDS = SKID_ITEMS + 2
"""Words that wait between their beats and a full instruction queue."""
CUTTER_CYCLES = 8
"""A transfer to its first piece."""
CUTTER_RUNS = 7
"""Runs that the cutter holds behind its loop nest."""
LOAD_WRITE_CYCLES = 2
"""A piece of a load, as it meets its beat, to the buffer."""
FINISH_CYCLES = 3
"""The last instruction retired, to the end of the job."""
ARBITER_CYCLES = 1
"""An address's way through the arbiter of a shared port."""
JOIN_CYCLES = 1
"""The first core's request for its code, to the first cycle of a follower that was idle."""
PEER_CYCLES = 2
"""How much later a token sees another core's queue than one of its own."""
FOLLOWER_CYCLES = 2
"""How much later the job's end follows a follower's last instruction than the first core's."""

DEADLOCK_CYCLES = 8 * QUEUE_WORDS
"""For which all of a job's cores may rest: longer than a queue full of tokens takes to empty."""


def array_cycles(geometry: Geometry) -> int:
    """Activations to sums: the operands, the multipliers and each level of the adder tree."""
    return OPERAND_CYCLES + 1 + log2(geometry.config.block_in)


def step_sum_cycles(geometry: Geometry) -> int:
    """A step's addresses to its sums."""
    return INPUT_CYCLES + array_cycles(geometry)


def slicer_cycles(geometry: Geometry) -> int:
    """The addresses of a reduction's last step to the slicer, which runs ahead of the sums."""
    return step_sum_cycles(geometry) + ACCUMULATE_CYCLES - ALU_OPERAND_CYCLES - 1


def queue_cycles(depth: int) -> int:
    """An item's way through an empty queue."""
    return 1 if depth <= LUT_RAM_DEPTH else 3


def queue_items(depth: int) -> int:
    """What a queue holds. Block RAM has two registers behind it."""
    return depth if depth <= LUT_RAM_DEPTH else depth + 2


def pieces_ahead(geometry: Geometry) -> int:
    """The depth of a load stage's queue of pieces.

    A burst is asked for only once all its pieces are queued, and they may be single bytes.
    """
    return max(_PIECES_AHEAD, geometry.burst_bytes)


def fetch_bursts(geometry: Geometry) -> int:
    """Bursts that fetch has room for."""
    return max(2, _FETCH_AHEAD_BYTES // geometry.burst_bytes)


def writer_beats(geometry: Geometry) -> int:
    """The depth of the writer's queue of beats: it gathers one burst while it sends another."""
    return 2 * geometry.burst_beats
