"""The one form that every node takes: a window that slides over an image in DRAM."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gemmate.graph.model import Add, Node, Requantize
from gemmate.graph.nests import Nest, dense_strides
from gemmate_hw.spec.arithmetic import Array, Reduce

from .layouts import can_skip_padding
from .shapes import Pooling, Work, strides_of


class Place(NamedTuple):
    """Where an [N, H, W, C] array lies, in items of a named block of DRAM."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(storage: str, shape: tuple[int, ...]) -> Place:
        return Place(storage, 0, shape, dense_strides(shape))

    @property
    def nest(self) -> Nest:
        return Nest.of(self.offset, zip(self.shape, self.strides, strict=True))

    @property
    def repeats(self) -> int:
        """The axes along which it is broadcast."""
        return sum(not stride for _, stride in self.nest.loops)

    def select(self, axis: int, items: range) -> Place:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + items.start * strides[axis]
        shape[axis], strides[axis] = len(items), strides[axis] * items.step
        return Place(self.storage, offset, tuple(shape), tuple(strides))


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """One pass over DRAM. Of each place, only the storage and the offset count: see ``work``."""

    name: str
    kind: str
    macs: int = 0
    work: Work
    source: Place
    result: Place
    residual: Place | None = None
    """The second operand of an addition or a multiplication."""
    zero_point: int = 0
    reduce: Reduce = Reduce.SUM
    weights: Array | Place | None = field(default=None, repr=False)
    """In the order [channels, kernel rows, kernel columns, depth]; or an activation's rows."""
    weight_zero_points: Array | None = field(default=None, repr=False)
    factor_zero_point: int | None = None
    """Where the sums are multiplied by the residual, its zero point."""
    requantize: Requantize | None = None
    add: Add | None = None
    """Its ``a`` is the value in the epilogue, and its ``b`` the residual."""
    table: Array | None = field(default=None, repr=False)
    pool: Layer | None = None
    """The pooling or depthwise convolution that takes the epilogue's values on chip."""
    nodes: tuple[Node, ...] = field(default=(), repr=False)
    """What it computes, if a graph of these nodes alone would have the same work."""

    @staticmethod
    def between(
        source: Place, result: Place, residual: Place | None, work: Work, **fields: Any
    ) -> Layer:
        """``work`` gets the places' strides."""
        work = replace(
            work,
            residual=residual is not None,
            source_layout=strides_of(source.shape, source.strides),
            result_layout=strides_of(result.shape, result.strides),
            residual_layout=residual and strides_of(residual.shape, residual.strides),
        )
        return Layer(work=work, source=source, result=result, residual=residual, **fields)

    @property
    def storages(self) -> list[str]:
        places = self.source, self.result, self.residual, self.weights
        return [place.storage for place in places if isinstance(place, Place)]

    @property
    def in_place(self) -> bool:
        """Whether it reads one part of a storage and writes another, as in a concatenation."""
        return self.storages.count(self.result.storage) > 1


def can_pool(work: Work) -> bool:
    """Whether it is a lane-wise window that can take a convolution's output on chip."""
    return (
        not (work.depth or work.residual or work.weight_zero_points or work.raw)
        and (work.depthwise or not (work.rows.is_pointwise and work.columns.is_pointwise))
        and all(
            axis.dilation == 1 and (can_skip_padding(axis) or not axis.is_padded)
            for axis in (work.rows, work.columns)
        )
    )


def pooled(conv: Layer, pool: Layer) -> Layer | None:
    """The two as one layer, if ``pool`` slides over all that ``conv`` writes, lane by lane."""
    work = pool.work
    if not (conv.work.depth and pool.source == conv.result and can_pool(work)):
        return None
    return replace(
        conv,
        kind=f"{conv.kind}+{pool.kind}",
        macs=conv.macs + pool.macs,
        work=replace(conv.work, pool=Pooling.of(work), result_layout=work.result_layout),
        result=pool.result,
        pool=pool,
        nodes=(*conv.nodes, *pool.nodes) if conv.nodes and pool.nodes else (),
    )
