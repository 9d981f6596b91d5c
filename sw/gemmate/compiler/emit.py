"""Turns one layer's plan into calls on the assembler, which derives the tokens between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from gemmate.program.assembler import Assembler, placed_tile
from gemmate.program.elements import elements_of
from gemmate.program.epilogue import Epilogue
from gemmate.program.handles import Handle
from gemmate_hw.spec.arithmetic import Reduce
from gemmate_hw.spec.config import Config

from .lower import Layer
from .plan import LayerPlan
from .pooling import pool_layout
from .search.actions import BUFFERS, Action, Operand
from .search.operations import Operation, Ranges, operations
from .search.schedule import stream_order
from .search.slots import Buffers, Slot
from .shapes import cut
from .weights import WeightKey, slices, weight_tiles
from .windows import Extent, Part, Windows

_TILE_NAMES = {
    Operand.INPUT: "x",
    Operand.WEIGHT: "w",
    Operand.SCALE: "s",
    Operand.RESIDUAL: "r",
    Operand.SUMS: "sums",
    Operand.OUTPUT: "y",
    Operand.POOL_INPUT: "pool_x",
    Operand.POOL_SCALE: "pool_s",
}


def emit_layer(
    asm: Assembler,
    config: Config,
    buffers: Buffers,
    plan: LayerPlan,
    source: Handle,
    result: Handle,
    residual: Handle | None = None,
) -> None:
    """The handles are dense arrays in DRAM, of the right size but of any shape."""
    graph = operations(plan.layer.work, plan.candidate)
    slots = dict.fromkeys(slot for operation in graph for slot in operation.slots.values())
    addresses = buffers.place(plan.candidate.spaces, slots)
    emitter = _Emitter(asm, config, plan, addresses, source, result, residual)
    for operation in stream_order(config, plan.candidate, graph):
        emitter.emit(operation)


class _Emitter:
    def __init__(
        self,
        asm: Assembler,
        config: Config,
        plan: LayerPlan,
        addresses: dict[Slot, int],
        source: Handle,
        result: Handle,
        residual: Handle | None,
    ) -> None:
        self._asm, self._elements, self._addresses = asm, elements_of(config), addresses
        self._layer, self._tiling = layer, tiling = plan.layer, plan.candidate.tiling
        self._work = work = layer.work
        self._source = source.reshape(work.input_shape)
        self._residual = residual and residual.reshape(work.output_shape)
        images, rows, columns, channels = shape = (layer.pool or layer).work.output_shape
        if work.transposed:
            self._result = result.reshape(images, rows, channels, columns).transpose(0, 1, 3, 2)
        else:
            self._result = result.reshape(shape)
        self._weights = self._place_weights()
        self._scales = self._place_scales(layer, channels if work.depth else tiling.tile.channels)
        self._pool_scales = layer.pool and self._place_scales(layer.pool, tiling.tile.channels)
        self._tiles: dict[Slot, Handle] = {}
        self._pooling: dict[Slot, Ranges] = {}
        self._spilt: dict[Ranges, Handle] = {}

    def emit(self, op: Operation) -> None:
        asm, tile = self._asm, op.tile
        match op.action:
            case Action.LOAD_INPUT:
                # Padding gets the value that adds nothing to the reduction.
                sums = self._layer.reduce is Reduce.SUM
                padding = self._layer.zero_point if sums else self._elements.levels[0]
                windows = self._windows(tile)
                x = self._new(op, Operand.INPUT, windows.stored_shape)
                windows.load(asm, x, self._source, padding)
            case Action.LOAD_WEIGHT:
                self._load(op, Operand.WEIGHT, self._weights[tile[3:]])
            case Action.LOAD_SCALE if self._scales:
                records = self._scales[slices(tile[3:4])] if self._work.depth else self._scales
                self._load(op, Operand.SCALE, records)
            case Action.LOAD_POOL_SCALE if self._pool_scales:
                self._load(op, Operand.POOL_SCALE, self._pool_scales)
            case Action.LOAD_RESIDUAL if self._residual:
                self._load(op, Operand.RESIDUAL, self._residual[slices(tile[:4])])
            case Action.LOAD_SUMS:
                self._load(op, Operand.SUMS, sums_in_dram := self._spilt.pop(tile[:4]))
                asm.free(sums_in_dram)
            case Action.COMPUTE:
                self._compute(op)
            case Action.POOL:
                self._pool(op)
            case Action.STORE:
                asm.store(self._result[slices(tile)], self._tile(op, Operand.OUTPUT))
            case Action.SPILL:
                out = self._tile(op, Operand.OUTPUT)
                self._spilt[tile[:4]] = asm.scratch(out.shape, out.dtype, "spilt")
                asm.store(self._spilt[tile[:4]], out)
            case Action.COPY:
                self._copy(op)

    def _place_weights(self) -> dict[WeightKey, Handle]:
        layer, work = self._layer, self._work
        if layer.weights is None:
            return {}
        keys = list(product(*map(cut, work.whole[3:], self._tiling.tile[3:])))
        weights = layer.weights.reshape(work.whole[3:])
        zero_points = layer.weight_zero_points if work.weight_zero_points else None
        tiles = list(weight_tiles(self._elements, self._tiling, weights, zero_points, keys))
        packed = np.concatenate([tile.ravel() for tile in tiles])
        constant = self._asm.constant(packed, f"{layer.name}.weights")
        handles, start = {}, 0
        for key, tile in zip(keys, tiles, strict=True):
            handles[key] = constant[start : start + tile.size].reshape(tile.shape)
            start += tile.size
        return handles

    def _place_scales(self, layer: Layer, channels: int) -> Handle | None:
        """Where all channels are alike, one tile's records serve every tile."""
        if not (how := layer.requantize):
            return None
        bias = np.broadcast_to(how.bias, channels)
        return self._asm.scales(bias, how.multiplier, how.shift, f"{layer.name}.scales")

    def _compute(self, op: Operation) -> None:
        """All passes but a tile's last leave their sums in the acc buffer."""
        shape = [len(part) for part in op.tile[:4]]
        if Operand.SUMS in op.slots and not op.resumes:
            self._new(op, Operand.SUMS, shape)
        if Operand.OUTPUT in op.slots:
            dtype = self._result.dtype if op.finishes else self._elements.sum
            self._new(op, Operand.OUTPUT, shape, dtype)
        final = Operand.OUTPUT if Operand.OUTPUT in op.slots else Operand.SUMS
        for part in self._windows(op.tile).parts(self._tile(op, Operand.INPUT)):
            passes = list(self._passes(op, part))
            for index, (compute, join) in enumerate(passes, 1):
                more: dict[str, Any] = {}
                if op.resumes or index > 1:
                    more |= {"op": join, "operand": self._tile(op, Operand.SUMS)[part.outputs]}
                if op.finishes and index == len(passes) and not self._work.raw:
                    more["epilogue"] = self._epilogue(op, part)
                out = self._tile(op, final if index == len(passes) else Operand.SUMS)
                compute(out[part.outputs], **more)

    def _passes(self, op: Operation, part: Part) -> Iterator[tuple[Callable[..., None], str]]:
        """A part's computations, and how each joins the sums."""
        layer, tiling, x = self._layer, self._tiling, part.x
        if layer.weights is None:
            reduce = layer.reduce.name.lower()
            alu = partial(self._asm.alu, x=x, reduce=reduce, zero_point=layer.zero_point)
            yield alu, "add" if layer.reduce is Reduce.SUM else reduce
            return
        tile = self._tile(op, Operand.WEIGHT)
        runs, _ = tiling.weight_rows(*map(len, op.tile[4:]))
        w, (rows, columns), depth = tile[:, :runs], part.taps, len(op.tile[-1])
        if not tiling.columns.taps_adjacent and not tiling.stacked:
            w = w.reshape(len(op.tile[3]), *map(len, op.tile[4:6]), -1)[:, rows, columns]
        elif tiling.stacked:
            x = x.transpose(0, 1, 2, 4, 3, 5).reshape(*x.shape[:3], 1, -1)
        else:
            x, w = x.reshape(*x.shape[:4], -1), w[:, rows]
            if tiling.columns.skips:
                w = w[..., columns.start * depth : columns.stop * depth]
        gemm = partial(self._asm.gemm, x=x, zero_point=layer.zero_point)
        yield partial(gemm, w=w), "add"
        if self._work.weight_zero_points:
            levels = tile[:, runs:, : w.shape[-1]].reshape(w.shape[0], *[1] * len(w.shape[2:]), -1)
            yield partial(gemm, w=levels.broadcast_to(w.shape)), "sub"

    def _epilogue(self, op: Operation, part: Part) -> Epilogue:
        epilogue = self._rescaling(op, self._layer, Operand.SCALE)
        if not (add := self._layer.add):
            return epilogue
        residual = self._tile(op, Operand.RESIDUAL)[part.outputs]
        return epilogue.add(
            residual, add.a_factor, add.b_factor, add.offset, add.shift, (add.low, add.high)
        )

    def _rescaling(self, op: Operation, layer: Layer, scales: Operand) -> Epilogue:
        if not (how := layer.requantize):
            return self._asm.epilogue()
        records = self._tile(op, scales)[: len(op.tile[3])]
        rounding = how.rounding.name.lower()
        return self._asm.epilogue(records, rounding, how.zero_point, (how.low, how.high))

    def _copy(self, op: Operation) -> None:
        windows, slot = self._pool_windows(op.pooled), op.slots[Operand.POOL_INPUT]
        if self._pooling.get(slot) != op.pooled:
            self._pooling[slot] = op.pooled
            self._new(op, Operand.POOL_INPUT, windows.stored_shape)
        windows.copy(self._asm, self._tiles[slot], self._tile(op, Operand.OUTPUT), *op.tile[1:3])

    def _pool(self, op: Operation) -> None:
        pool = self._layer.pool
        assert pool
        out = self._new(op, Operand.OUTPUT, [len(part) for part in op.tile])
        epilogue, reduce = self._rescaling(op, pool, Operand.POOL_SCALE), pool.reduce.name.lower()
        for x, outputs, _ in self._pool_windows(op.tile).parts(self._tile(op, Operand.POOL_INPUT)):
            self._asm.alu(out[outputs], x, reduce, zero_point=pool.zero_point, epilogue=epilogue)

    def _windows(self, tile: Ranges) -> Windows:
        images, rows, columns, channels, kernel_rows, kernel_columns, depth = tile
        down = Extent(self._tiling.rows, rows, kernel_rows)
        across = Extent(self._tiling.columns, columns, kernel_columns)
        read = depth if self._work.depth else channels
        return Windows(images, down, across, read, self._tiling.stacked)

    def _pool_windows(self, tile: Ranges) -> Windows:
        assert self._work.pool
        down, across = (
            Extent(pool_layout(axis), outputs, range(axis.taps))
            for axis, outputs in zip(self._work.pool[:2], tile[1:3], strict=True)
        )
        return Windows(tile[0], down, across, tile[3], stacked=False)

    def _load(self, op: Operation, operand: Operand, source: Handle) -> None:
        self._asm.load(self._new(op, operand, source.shape), source)

    def _new(
        self, op: Operation, operand: Operand, shape: Sequence[int], dtype: Any = None
    ) -> Handle:
        """A tile in place of the one that the operation's slot held."""
        slot = op.slots[operand]
        place = BUFFERS[operand], self._addresses[slot]
        self._tiles[slot] = placed_tile(self._asm, *place, shape, dtype, _TILE_NAMES[operand])
        return self._tiles[slot]

    def _tile(self, op: Operation, operand: Operand) -> Handle:
        return self._tiles[op.slots[operand]]
