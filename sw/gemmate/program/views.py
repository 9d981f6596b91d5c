"""Strided views of allocated memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmate.graph.ports import MAX_RANK
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import SCALE_RECORD, Buffer

from .arguments import integer
from .elements import dtype_name


@dataclass(eq=False, kw_only=True)
class Allocation:
    """A block of a buffer or, where ``buffer`` is ``None``, of a region."""

    owner: object
    name: str | None
    kind: str
    """As in "input tile" or "constant"."""
    start: int
    stop: int
    buffer: Buffer | None = None
    region: int = 0
    core: int = 0
    """Whose buffer."""
    writable: bool = True
    lanes: int = 0
    """Of a weight tile: how many of its rows lie side by side, one in each lane."""
    written: bool = False
    """Whether any instruction has written any of it."""
    freed: bool = False

    def __str__(self) -> str:
        return self.kind if self.name is None else f"{self.kind} {self.name!r}"


class View(NamedTuple):
    """Items at ``offset + sum(index * stride)`` bytes.

    In a weight tile, axis 0 runs across the lanes and ``strides[0]`` leads from one group of
    lanes to the next. Offset and strides then count bytes of one lane.
    """

    allocation: Allocation
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.allocation} ({dtype_name(self.dtype)} {list(self.shape)})"

    @property
    def buffer(self) -> Buffer:
        """Where an on-chip view lies."""
        if self.allocation.buffer is None:
            raise GemmateError(f"{self} is not on chip")
        return self.allocation.buffer

    def indexed(self, key: Any) -> View:
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipses = [place for place, item in enumerate(keys) if item is Ellipsis]
        used = sum(item is not None for item in keys) - len(ellipses)
        if used > len(self.shape) or len(ellipses) > 1:
            raise GemmateError(f"too many indices for {self}")
        place = ellipses[0] if ellipses else len(keys)
        keys[place : place + 1] = [slice(None)] * (len(self.shape) - used)
        lanes = self.allocation.lanes
        if lanes and not isinstance(keys[0], slice):
            raise self._lanes_error()
        offset, axis = self.offset, 0
        axes: list[tuple[int, int]] = []
        for item in keys:
            if item is None:
                axes.append((1, 0))
                continue
            size, stride = self.shape[axis], self.strides[axis]
            if not isinstance(item, slice):
                index = integer(f"{self.allocation}: index on axis {axis}", item, (-size, size - 1))
                offset += index % size * stride
            else:
                picked = self._picked(axis, item)
                group = lanes if lanes and axis == 0 else 1
                if group > 1 and (picked.start % group or picked.step != 1):
                    raise GemmateError(
                        f"a slice of axis 0 of {self} starts at {picked.start} with step "
                        f"{picked.step}; it must start on a multiple of {group} and have step 1"
                    )
                offset += picked.start // group * stride
                axes.append((len(picked), stride * picked.step))
            axis += 1
        return self._with_axes(axes)._replace(offset=offset)

    def reshaped(self, shape: tuple[int, ...]) -> View:
        total, known = math.prod(self.shape), math.prod(size for size in shape if size != -1)
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(total // known if size == -1 else size for size in shape)
        if math.prod(shape) != total or min(shape, default=1) < 1:
            raise GemmateError(f"cannot reshape {self} to {list(shape)}")
        fixed = 1 if self.allocation.lanes else 0
        if shape[:fixed] != self.shape[:fixed]:
            raise self._lanes_error()
        chunks: list[tuple[int, int]] = []
        for size, stride in self._axes()[fixed:]:
            if size > 1:
                joins = chunks and chunks[-1][1] == size * stride
                chunks.append((chunks.pop()[0] * size if joins else size, stride))
        axes: list[tuple[int, int]] = []
        left, stride = 1, 0
        for size in reversed(shape[fixed:]):
            if left == 1 and size > 1:
                left, stride = chunks.pop()
            if left % size:
                raise GemmateError(
                    f"cannot reshape {self} to {list(shape)}: its items are not evenly spaced, "
                    "because of a slice, a transpose or the padding of its last axis"
                )
            axes.insert(0, (size, stride))
            left, stride = left // size, stride * size
        return self._with_axes(self._axes()[:fixed] + axes)

    def transposed(self, order: tuple[int, ...]) -> View:
        axes = [self._axis(axis) for axis in order]
        if sorted(axes) != list(range(len(self.shape))):
            raise GemmateError(f"axes = {order}: must name each axis of {self} once")
        if self.allocation.lanes and axes[0]:
            raise self._lanes_error()
        return self._with_axes([(self.shape[axis], self.strides[axis]) for axis in axes])

    def broadcast(self, shape: tuple[int, ...]) -> View:
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        if self.allocation.lanes and (extra or shape[0] != self.shape[0]):
            raise self._lanes_error()
        axes = [(1, 0)] * extra + self._axes()
        if extra < 0 or any(old not in (1, new) for (old, _), new in zip(axes, shape, strict=True)):
            raise GemmateError(f"cannot broadcast {self} to {list(shape)}")
        pairs = zip(axes, shape, strict=True)
        return self._with_axes([(new, stride if old == new else 0) for (old, stride), new in pairs])

    def retyped(self, dtype: np.dtype[Any]) -> View:
        old, new = self.dtype.itemsize, dtype.itemsize
        if self.dtype == SCALE_RECORD and self.allocation.buffer is not None:
            raise GemmateError(f"{self} cannot be viewed as another type")
        if old == new:
            return self._replace(dtype=dtype)
        if self.allocation.lanes and len(self.shape) == 1:
            raise self._lanes_error()
        if not self.shape or not self.runs_along_last_axis(old) or self.shape[-1] * old % new:
            raise GemmateError(
                f"cannot view {self} as {dtype}: its last axis must be contiguous, "
                f"and a multiple of {new} bytes long"
            )
        last = (self.shape[-1] * old // new, new)
        return self._with_axes([*self._axes()[:-1], last])._replace(dtype=dtype)

    def windowed(self, axis: int, size: int, stride: int, dilation: int) -> View:
        axis = self._axis(axis)
        if self.allocation.lanes and axis == 0:
            raise self._lanes_error()
        axes = self._axes()
        length, step = axes[axis]
        span = (size - 1) * dilation + 1
        if min(size, stride, dilation) < 1 or span > length:
            raise GemmateError(
                f"window of size {size}, stride {stride} and dilation {dilation}: each must be at "
                f"least 1, and it must fit axis {axis} of {self}"
            )
        positions = (length - span) // stride + 1
        axes[axis : axis + 1] = [(positions, step * stride), (size, step * dilation)]
        return self._with_axes(axes)

    def runs_along_last_axis(self, pitch_bytes: int) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == pitch_bytes

    def same_items(self, other: View) -> bool:
        """Whether two views of one shape have the same item at every index."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return (self.allocation, self.offset) == (other.allocation, other.offset) and all(
            size == 1 or mine == theirs for size, mine, theirs in steps
        )

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def _with_axes(self, axes: list[tuple[int, int]]) -> View:
        if len(axes) > MAX_RANK:
            raise GemmateError(f"a view with {len(axes)} axes; the limit is {MAX_RANK}")
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        return View(self.allocation, self.dtype, self.offset, shape, strides)

    def _axis(self, axis: int) -> int:
        rank = len(self.shape)
        return integer(f"{self.allocation}: axis", axis, (-rank, rank - 1)) % rank

    def _picked(self, axis: int, key: slice) -> range:
        try:
            picked = range(self.shape[axis])[key]
        except (TypeError, ValueError) as error:
            raise GemmateError(f"bad slice of axis {axis} of {self}: {error}") from None
        if not picked:
            raise GemmateError(f"{key} leaves nothing of axis {axis} of {self}")
        return picked

    def _lanes_error(self) -> GemmateError:
        return GemmateError(
            f"axis 0 of {self} runs across the lanes: it must stay first, and can only be sliced"
        )
