"""Whether a tiling fits the buffers, and roughly what it costs.

The estimate only ranks the tilings of one layer. It is not a prediction of the RTL's cycles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmate.program.elements import elements_of
from gemmate.program.pools import round_up
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import MAX_COUNT, encoding_of
from gemmate_hw.spec.geometry import BUFFER_QUEUE, SCALE_PITCH_BYTES, SCALE_RECORD, Buffer, Stage
from gemmate_hw.spec.isa import OUTPUT_LOOPS, TRANSFER_LOOPS
from gemmate_hw.spec.memory import LINE_BYTES, PORT_BURSTS, resolve_memory
from gemmate_hw.spec.timing import ACC_HAZARD_CYCLES

from .shapes import Layout, Tiling, Work, ceil_div

_IMPERFECT_OVERLAP = 0.02
"""The share of its memory time that a layer is charged even when compute hides it."""
_INSTRUCTION_CYCLES = 2
"""A charge for each instruction, so that of two equal tilings the shorter stream wins."""
_TILES_IN_FLIGHT = 8
"""About as far as the instruction queues let transfers run ahead of compute."""


class Estimate(NamedTuple):
    cycles: float
    instructions: int


class _Transfer(NamedTuple):
    """The movement of one whole tile."""

    lines: float
    cycles: float
    """At its port, were the DRAM to serve no other."""
    instructions: int


class CostModel:
    """Judges tilings of one layer's work on one config."""

    def __init__(self, config: Config, work: Work) -> None:
        elements, encoding = elements_of(config), encoding_of(config)
        self._config, self._work, self._whole = config, work, work.whole
        self._geometry = geometry = elements.geometry
        self._memory = resolve_memory(config.memory)
        self._capacity = {buffer: elements.capacity_bytes(buffer) for buffer in Buffer}
        self._compute_words, self._transfer_words = encoding.compute.words, encoding.transfer.words
        self._line_cycles = max(LINE_BYTES / self._memory.bytes_per_cycle, 1)
        self._input_bytes = geometry.element_bytes
        self._output_bytes = geometry.sum_bytes if work.raw else geometry.element_bytes
        self._slice_lanes = geometry.slice_lanes
        self.lanes = config.block_out if work.depth else geometry.lanewise_lanes
        """Output channels that a step works on."""

    def fits(self, tiling: Tiling) -> bool:
        """Whether two of each tile fit at once. Only compute uses the partial sums, so one does."""
        return self._steps(tiling) <= MAX_COUNT and all(
            size * (1 if buffer is Buffer.ACC else 2) <= self._capacity[buffer]
            for buffer, size in self._footprints(tiling).items()
        )

    def estimate(self, tiling: Tiling) -> Estimate:
        """The slowest of compute, the DRAM and each queue, plus the first load and last store."""
        compute_cycles, computes = self._compute(tiling)
        footprints = self._footprints(tiling)
        queue_cycles = dict.fromkeys(Stage, 0.0)
        slowest, exposed, lines, transfers = compute_cycles, 0.0, 0.0, 0
        for buffer, (transfer, moves, volume) in self._traffic(tiling).items():
            queue = BUFFER_QUEUE[buffer]
            latency = self._latency_cycles(buffer)
            alone = max(transfer.cycles, transfer.lines * self._line_cycles)
            lines += volume * transfer.lines
            transfers += moves * transfer.instructions
            queue_cycles[queue] += volume * transfer.cycles
            exposed += alone
            # A tile holds its space while it moves and while compute uses it.
            slots = min(self._capacity[buffer] // footprints[buffer], _TILES_IN_FLIGHT)
            slowest = max(slowest, (moves * latency + volume * alone + compute_cycles) / slots)
        words = computes * self._compute_words + transfers * self._transfer_words
        dram_cycles = (lines + words * WORD_BYTES / LINE_BYTES) * self._line_cycles
        slowest = max(slowest, dram_cycles, words, *queue_cycles.values())
        charges = dram_cycles * _IMPERFECT_OVERLAP + (computes + transfers) * _INSTRUCTION_CYCLES
        return Estimate(slowest + exposed + charges, computes + transfers)

    def _steps(self, tiling: Tiling) -> int:
        """Cycles of the array for one output vector of a whole tile."""
        runs, length = tiling.weight_rows(*tiling.tile[4:])
        return runs * ceil_div(length, self._config.block_in if self._work.depth else 1)

    def _footprints(self, tiling: Tiling) -> dict[Buffer, int]:
        """Bytes of each buffer (of each lane's, for weights) that a tile takes."""
        work, tile = self._work, tiling.tile
        rows = tiling.rows.grid(tile.rows, tile.kernel_rows)
        columns = tiling.columns.grid(tile.columns, tile.kernel_columns)
        pixels = tile.images * rows[0] * rows[1] * columns[0] * columns[1]
        channels = round_up(tile.channels, self._slice_lanes)
        outputs = tile.images * tile.rows * tile.columns * channels
        sizes = {
            Buffer.INPUT: pixels
            * (tile.depth if work.depth else tile.channels)
            * self._input_bytes,
            Buffer.OUTPUT: outputs * self._output_bytes,
        }
        if work.depth:
            runs, length = tiling.weight_rows(*tile[4:])
            steps = (runs + work.weight_zero_points) * ceil_div(length, self._config.block_in)
            groups = ceil_div(tile.channels, self.lanes)
            sizes[Buffer.WEIGHT] = groups * steps * self._geometry.tile_row_bytes
        if work.scaled:
            sizes[Buffer.SCALE] = channels * SCALE_PITCH_BYTES
        if work.residual:
            sizes[Buffer.RESIDUAL] = outputs * self._input_bytes
        if work.weight_zero_points or tile[4:] != self._whole[4:]:
            sizes[Buffer.ACC] = outputs * self._geometry.sum_bytes
        return sizes

    def _counts(self, tiling: Tiling) -> tuple[int, int, int]:
        """Tiles over the pixels, over the output channels, and over the reduction."""
        n, h, w, c, kh, kw, k = map(ceil_div, self._whole, tiling.tile)
        return n * h * w, c, kh * kw * k

    def _compute(self, tiling: Tiling) -> tuple[float, int]:
        """Cycles and instructions."""
        whole, tile = self._whole, tiling.tile
        places, groups, chunks = self._counts(tiling)
        passes = 1 + self._work.weight_zero_points
        chunk_steps = self._steps(tiling)
        # The last chunks are smaller, but each takes at least a step.
        steps = max(chunk_steps * math.prod(whole[4:]) / math.prod(tile[4:]) / chunks, 1)
        slices = ceil_div(min(tile.channels, self.lanes), self._slice_lanes)
        least = max(slices, ACC_HAZARD_CYCLES + 1) if chunks * passes > 1 else slices
        vectors = math.prod(whole[:3]) * ceil_div(whole.channels, self.lanes)
        loops = (*tile[:3], max(tile.channels // self.lanes, 1))
        ragged = tile.channels > self.lanes and tile.channels % self.lanes > 0
        instructions = places * groups * chunks * passes * (_unrolled(loops, OUTPUT_LOOPS) + ragged)
        return vectors * chunks * passes * max(steps, least), instructions

    def _traffic(self, tiling: Tiling) -> dict[Buffer, tuple[_Transfer, int, float]]:
        """By buffer: a whole tile's transfer, how often one moves, and that in whole tiles."""
        work, tile = self._work, tiling.tile
        places, groups, chunks = self._counts(tiling)
        n, h, w, c, kh, kw, k = (
            whole / part for whole, part in zip(self._whole, tile, strict=True)
        )
        place_share, chunk_share = n * h * w, kh * kw * k
        output = self._output(tiling), places * groups, place_share * c
        traffic = {Buffer.OUTPUT: output}
        if work.residual:
            traffic[Buffer.RESIDUAL] = output
        # A tile stays on chip for as long as the loops inside it do not change it.
        inputs_stay = work.depth and chunks == 1 and (places == 1 or not tiling.weights_outer)
        input_passes = 1 if inputs_stay else groups
        traffic[Buffer.INPUT] = (
            self._input(tiling),
            input_passes * places * chunks,
            (input_passes if work.depth else c) * place_share * chunk_share,
        )
        channel_passes = 1 if groups == 1 or tiling.weights_outer else places
        if work.depth:
            passes = channel_passes if chunks == 1 else places
            moves = passes * groups * chunks
            traffic[Buffer.WEIGHT] = self._weights(tiling), moves, passes * c * chunk_share
        if work.scaled:
            moves = channel_passes * groups if work.depth else 1
            scales = self._transfer([(tile.channels, SCALE_RECORD.itemsize)], SCALE_RECORD.itemsize)
            traffic[Buffer.SCALE] = scales._replace(cycles=2 * tile.channels), moves, moves
        return traffic

    def _input(self, tiling: Tiling) -> _Transfer:
        work, tile, item = self._work, tiling.tile, self._input_bytes
        _, height, width, channels = work.input_shape
        pixel = channels * item
        loops = [
            (tile.images, height * width * pixel),
            *_grid_loops(tiling.rows, tile.rows, tile.kernel_rows, width * pixel),
            *_grid_loops(tiling.columns, tile.columns, tile.kernel_columns, pixel),
            (tile.depth if work.depth else tile.channels, item),
        ]
        lines, cycles, instructions = self._transfer(loops, item)
        fills = work.rows.is_padded + work.columns.is_padded
        return _Transfer(lines, cycles, instructions + fills)

    def _output(self, tiling: Tiling) -> _Transfer:
        tile, item = tiling.tile, self._output_bytes
        shape, sizes = list(self._work.output_shape), list(tile[:4])
        if self._work.transposed:
            shape[2:], sizes[2:] = shape[:1:-1], sizes[:1:-1]
        loops = [(size, math.prod(shape[axis + 1 :]) * item) for axis, size in enumerate(sizes)]
        transfer = self._transfer(loops, item)
        pieces = 0
        if self._work.transposed:
            pieces = math.prod(sizes)
        elif tile.channels % self._slice_lanes:
            pieces = math.prod(sizes[:3])
        return transfer._replace(cycles=transfer.cycles + pieces)

    def _weights(self, tiling: Tiling) -> _Transfer:
        runs, length = tiling.weight_rows(*tiling.tile[4:])
        runs = tiling.tile.channels * (runs + self._work.weight_zero_points)
        run_bytes = ceil_div(length * self._config.weight_bits, 8)
        lines, cycles, _ = self._transfer([(runs * run_bytes, 1)], 1)
        pieces = runs if run_bytes % self._geometry.tile_row_bytes else 0
        return _Transfer(lines, cycles + pieces, 1 + (tiling.tile.channels % self.lanes > 0))

    def _transfer(self, loops: Sequence[tuple[int, int]], item_bytes: int) -> _Transfer:
        """``loops`` are (count, stride in bytes) in DRAM, outermost first."""
        run, align = item_bytes, LINE_BYTES
        counts: list[int] = []
        for count, stride in reversed(loops):
            if stride == run and not counts:
                run *= count
            elif count > 1:
                counts.append(count)
                align = math.gcd(align, stride)
        align, runs, bus = math.gcd(align, run), math.prod(counts), self._geometry.bus_bytes

        def touched(unit: int) -> float:
            return runs * (run + unit - min(align, unit)) / unit

        in_flight = touched(self._geometry.burst_bytes) / PORT_BURSTS
        cycles = max(touched(bus), in_flight * self._memory.read_latency_cycles)
        return _Transfer(touched(LINE_BYTES), cycles, _unrolled(counts, TRANSFER_LOOPS))

    def _latency_cycles(self, buffer: Buffer) -> int:
        memory = self._memory
        return (
            memory.write_latency_cycles if buffer is Buffer.OUTPUT else memory.read_latency_cycles
        )


def _grid_loops(layout: Layout, outputs: int, taps: int, pixel_bytes: int) -> list[tuple[int, int]]:
    """The loops over the part of a grid that can lie in the image."""
    return [
        (min(count, ceil_div(layout.axis.pixels, pitch)), pitch * pixel_bytes)
        for count, pitch in zip(layout.grid(outputs, taps), layout.pitches, strict=True)
    ]


def _unrolled(counts: Sequence[int], slots: int) -> int:
    """Instructions for a nest, when the longest ``slots`` loops go in each."""
    return math.prod(sorted(counts)[:-slots])
