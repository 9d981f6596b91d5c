"""What each action costs on one tile, and how often a tiling takes it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gemmate.program.elements import elements_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import SCALE_RECORD
from gemmate_hw.spec.isa import TRANSFER_LOOPS
from gemmate_hw.spec.memory import LINE_BYTES, PORT_BURSTS, resolve_memory
from gemmate_hw.spec.timing import ACC_HAZARD_CYCLES

from ..layouts import bands
from ..pooling import halo
from ..shapes import Axis, ceil_div
from ..tiling import Loop
from .actions import Action, Cost, Operand
from .footprints import Footprints
from .space import Side, Tilings, lanes_of

_Loops = Sequence[tuple[Any, Any]]
"""Counts, and strides in bytes of DRAM, outermost first."""


class Demand(NamedTuple):
    """All of a layer's actions of one kind. Each field is a number, or an array of them."""

    cost: Cost
    times: Any
    volume: Any
    """The same in tiles of the full size, which those at the edges are not."""
    kept: Any = 1
    """Tiles that the first trip of a loop loads, and its later trips find on chip."""


class CostModel:
    def __init__(self, config: Config, tilings: Tilings, footprints: Footprints) -> None:
        self._config, self._geometry = config, elements_of(config).geometry
        self._memory = resolve_memory(config.memory)
        self._tilings, self._work, self._footprints = tilings, tilings.work, footprints
        self._lanes = lanes_of(config, tilings.work)
        pairs = zip(tilings.work.whole, tilings.tile, strict=True)
        ratios = [whole / part for whole, part in pairs]
        self._volumes = [math.prod(loop.of(ratios)) for loop in Loop]

    def demands(self) -> dict[Action, Demand]:
        t, work, item = self._tilings, self._work, self._geometry.element_bytes
        outputs = Loop.PIXELS, Loop.CHANNELS
        found = {Action.COMPUTE: self._compute()}
        if work.depth:
            found[Action.LOAD_INPUT] = self._reused(self._input(), Operand.INPUT, Loop.CHANNELS)
            found[Action.LOAD_WEIGHT] = self._reused(self._weights(), Operand.WEIGHT, Loop.PIXELS)
        else:
            found[Action.LOAD_INPUT] = self._over(self._input(), *Loop)
        if work.scaled:
            found[Action.LOAD_SCALE] = self._scales() if work.depth else self._one_scale()
        if work.residual:
            cost = self._image(work.output_shape, t.tile[:4], item, writes=False)
            found[Action.LOAD_RESIDUAL] = self._over(cost, *outputs)
        if work.pool:
            return found | dict(self._pooling())
        size = self._geometry.sum_bytes if work.raw else item
        found[Action.STORE] = self._over(self._image(work.output_shape, t.tile[:4], size), *outputs)
        if self._footprints.spills.any():
            rounds = (t.trips[Loop.REDUCTION] - 1) * self._footprints.spills
            for action in (Action.SPILL, Action.LOAD_SUMS):
                run = [(t.pixels * t.channels * self._geometry.sum_bytes, 1)]
                once = self._over(self._transfer(run, 1, action is Action.SPILL), *outputs)
                found[action] = Demand(once.cost, once.times * rounds, once.volume * rounds)
        return found

    def _over(self, cost: Cost, *loops: Loop) -> Demand:
        """Once for each point of some loops."""
        times = math.prod(self._tilings.trips[loop] for loop in loops)
        return Demand(cost, times, math.prod(self._volumes[loop] for loop in loops))

    def _reused(self, cost: Cost, operand: Operand, idle: Loop) -> Demand:
        """Each trip of ``idle`` needs the same tiles. It starts with those that are still there."""
        t = self._tilings
        once, needed = self._over(cost, *(x for x in Loop if x is not idle)), t.tiles_inside(idle)
        found = np.minimum(self._footprints.spaces[operand].slots / needed, 1)
        found = np.where(self._footprints.spills, np.floor(found), found)
        passes = 1 + (t.trips[idle] - 1) * (1 - found)
        kept = np.where((t.trips[idle] > 1) & (found == 1), needed, 1)
        return Demand(cost, once.times * passes, once.volume * passes, kept)

    def _compute(self) -> Demand:
        t, work, whole = self._tilings, self._work, self._work.whole
        chunks, passes = t.trips[Loop.REDUCTION], 1 + work.weight_zero_points
        steps = self._footprints.steps
        if work.depth:
            runs, length = self._footprints.weight_rows
            full, rest = np.divmod(whole.depth, t.depth)
            last = runs * ceil_div(length // t.depth * rest, self._config.block_in)
            steps = (steps * full + last) / (full + (rest > 0))
        kernel = (whole.kernel_rows / t.rows.taps) * (whole.kernel_columns / t.columns.taps)
        steps = steps * kernel * -(-whole.depth // t.depth) / chunks
        steps *= t.rows.tap_share * t.columns.tap_share
        slices = ceil_div(np.minimum(t.channels, self._lanes), self._geometry.slice_lanes)
        least = slices + ACC_HAZARD_CYCLES * (chunks * passes > 2)
        vectors = math.prod(whole[:3]) * ceil_div(whole.channels, self._lanes)
        cycles = vectors * chunks * passes * np.maximum(steps, least)
        nests = t.rows.parts * t.columns.parts * passes
        instructions = nests * self._nest(t.images, t.rows.outputs, t.columns.outputs, self._lanes)
        # A group of lanes takes as long however few of them are in use.
        groups = ceil_div(whole.channels, self._lanes) / ceil_div(t.channels, self._lanes)
        volume = self._volumes[Loop.PIXELS] * groups * self._volumes[Loop.REDUCTION]
        return self._computing(cycles, instructions, math.prod(t.trips), volume)

    def _computing(self, cycles: Any, instructions: Array, times: Any, volume: Any) -> Demand:
        """An instruction takes at least as long as its queue needs to gather its words."""
        gathering = times * instructions * (encoding_of(self._config).compute.words + 1)
        return Demand(Cost(np.maximum(cycles, gathering) / volume, instructions), times, volume)

    def _nest(self, images: Array, rows: Array, columns: Array, lanes: int) -> Array:
        """Instructions for four output loops, of which one holds three, and for spare lanes."""
        groups, spare = np.divmod(self._tilings.channels, lanes)
        shortest: Array = reduce(np.minimum, (images, rows, columns, groups))
        return shortest + (spare > 0)

    def _pooling(self) -> Iterator[tuple[Action, Demand]]:
        t, work, geometry = self._tilings, self._work, self._geometry
        assert work.pool
        down, across, scaled = work.pool
        outputs, lanes = (Loop.PIXELS, Loop.CHANNELS), geometry.lanewise_lanes
        rows, columns = self._footprints.pooled_pixels
        shape = work.images, down.outputs, across.outputs, work.channels
        taps = max(
            _taps_run(down) * _taps_run(across),
            math.prod(shape[1:3]) * lanes // geometry.slice_lanes,
        )
        parts = len(bands(across)) if across.is_padded else 1
        instructions = parts * self._nest(t.images, rows, columns, lanes)
        cycles = work.images * ceil_div(work.channels, lanes) * taps
        extra = halo(down) * (t.rows.outputs < down.pixels)
        size = t.images * (t.rows.outputs + extra) * t.columns.outputs * t.channels
        pieces = size * geometry.element_bytes / geometry.bus_bytes
        pieces += size / t.channels * (t.channels % geometry.slice_lanes > 0)
        copies = self._over(Cost(pieces, 1 + (extra > 0)), *outputs)
        yield Action.COPY, copies
        yield Action.POOL, self._computing(cycles, instructions, copies.times, copies.volume)
        height = ceil_div(down.outputs * t.rows.outputs, down.pixels)
        width = ceil_div(across.outputs * t.columns.outputs, across.pixels)
        tile = t.images, height, width, t.channels
        yield Action.STORE, self._over(self._image(shape, tile, geometry.element_bytes), *outputs)
        if scaled:
            yield Action.LOAD_POOL_SCALE, self._one_scale()

    def _input(self) -> Cost:
        t, work, item = self._tilings, self._work, self._geometry.element_bytes
        _, height, width, channels = work.input_shape
        pixel, held = channels * item, t.depth if work.depth else t.channels
        loops = [
            (t.images, height * width * pixel),
            *_grid_loops(t.rows, height, width * pixel),
            *_grid_loops(t.columns, width, pixel),
            (held, item),
        ]
        cost = self._transfer(loops, item, writes=False)
        # A stacked tile takes its pixels apart, and a piece ends where a beat does.
        run, bus = held * item, self._geometry.bus_bytes
        pieces = t.stacked * cost.size_bytes / run * (run + bus - np.minimum(run & -run, bus)) / bus
        blocks = (1 + t.rows.fills) * (1 + t.columns.fills)
        return cost._replace(
            cycles=np.maximum(cost.cycles, pieces), instructions=cost.instructions + blocks - 1
        )

    def _image(
        self, shape: Sequence[int], tile: Sequence[Array], item_bytes: int, writes: bool = True
    ) -> Cost:
        """A tile of outputs, to or from their tensor."""
        shape, sizes = list(shape), list(tile)
        if self._work.transposed:
            shape[2:], sizes[2:] = shape[:1:-1], sizes[:1:-1]
        strides = [math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))]
        cost = self._transfer(list(zip(sizes, strides, strict=True)), item_bytes, writes)
        if self._work.transposed:
            return cost._replace(cycles=cost.cycles + cost.size_bytes / item_bytes)
        # A piece ends where a beat does, and where a word of the buffer does.
        bus, run = self._geometry.bus_bytes, tile[3] * item_bytes
        offsets = run | strides[2] | bus
        apart = (tile[3] < shape[3]) | (tile[3] % self._geometry.slice_lanes > 0)
        words = apart * cost.size_bytes / run * ceil_div(run, bus)
        pieces = cost.size_bytes / bus + words * (1 - (offsets & -offsets) / bus)
        return cost._replace(cycles=np.maximum(cost.cycles, pieces))

    def _weights(self) -> Cost:
        t, (runs, length) = self._tilings, self._footprints.weight_rows
        runs = t.channels * (runs + self._work.weight_zero_points)
        run_bytes = ceil_div(length * self._config.weight_bits, 8)
        cost = self._transfer([(runs * run_bytes, 1)], 1, writes=False)
        # A piece lies in one beat and one word, so runs that are out of step take two a beat.
        astray = run_bytes % self._geometry.tile_row_bytes > 0
        pieces = astray * (runs + 2 * cost.size_bytes / self._geometry.bus_bytes)
        spare = (t.channels > self._lanes) & (t.channels % self._lanes > 0)
        return cost._replace(cycles=np.maximum(cost.cycles, pieces), instructions=1 + spare)

    def _one_scale(self) -> Demand:
        channels, record = self._tilings.channels, SCALE_RECORD.itemsize
        cost = self._transfer([(channels, record)], record, writes=False)
        pieces = channels + cost.size_bytes / self._geometry.bus_bytes
        return Demand(cost._replace(cycles=np.maximum(cost.cycles, pieces)), 1, 1)

    def _scales(self) -> Demand:
        t = self._tilings
        groups = t.trips[Loop.CHANNELS]
        missed = np.maximum(groups - self._footprints.spaces[Operand.SCALE].slots, 0)
        again = t.inside(Loop.CHANNELS, Loop.PIXELS) * (t.trips[Loop.PIXELS] - 1) * missed
        return self._one_scale()._replace(times=groups + again, volume=groups + again)

    def _transfer(self, loops: _Loops, item_bytes: int, writes: bool) -> Cost:
        run: Any = item_bytes
        runs: Any = 1
        instructions: Any = 1
        nested: Any = 0
        offsets: Any = LINE_BYTES
        for count, stride in reversed(loops):
            joins = (stride == run) & (nested == 0)
            apart = np.logical_not(joins) & (count > 1)
            run, trips = np.where(joins, run * count, run), np.where(apart, count, 1)
            runs, nested, offsets = runs * trips, nested + apart, offsets | apart * stride
            instructions = instructions * np.where(nested > TRANSFER_LOOPS, trips, 1)
        offsets = offsets | run
        align = offsets & -offsets

        def touched(unit: int) -> Any:
            return runs * (run + unit - np.minimum(align, unit)) / unit

        memory, beats = self._memory, touched(self._geometry.bus_bytes)
        latency = memory.write_latency_cycles if writes else memory.read_latency_cycles
        in_flight = (touched(self._geometry.burst_bytes) * latency + beats) / PORT_BURSTS
        return Cost(np.maximum(beats, in_flight), instructions, touched(LINE_BYTES), runs * run)


def _grid_loops(side: Side, pixels: int, pixel_bytes: int) -> _Loops:
    """The loops over the part of a grid that can lie in the image."""
    grid = (side.majors, side.major_pitch), (side.minors, side.minor_pitch)
    return [(np.minimum(count, -(-pixels // pitch)), pitch * pixel_bytes) for count, pitch in grid]


def _taps_run(axis: Axis) -> int:
    """Over all the outputs of a fused pooling."""
    if not axis.is_padded:
        return axis.outputs * axis.taps
    return sum(len(band.outputs) * len(band.taps) for band in bands(axis))
