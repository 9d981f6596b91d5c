"""Loop nests over several operands: merging them, and fitting them into instructions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations, product
from typing import NamedTuple

from gemmate_hw.spec.encoding import MAX_COUNT, MAX_INSTRUCTIONS
from gemmate_hw.spec.errors import GemmateError


class Loop(NamedTuple):
    count: int  # type: ignore[assignment]
    strides: tuple[int, ...]
    """One for each operand."""

    def after(self, trips: int) -> tuple[int, ...]:
        """How far each operand has moved after so many trips."""
        return tuple([trips * stride for stride in self.strides])


def moved(bases: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
    return tuple([base + step for base, step in zip(bases, steps, strict=True)])


def merged(loops: Iterable[Loop]) -> list[Loop]:
    """The same points in the fewest loops: one that carries on from another joins it."""
    left = [loop for loop in loops if loop.count > 1]
    while True:
        for outer, inner in permutations(range(len(left)), 2):
            count, strides = left[inner]
            if left[outer].strides == left[inner].after(count):
                left[inner] = Loop(left[outer].count * count, strides)
                del left[outer]
                break
        else:
            return left


def padded(loops: Sequence[Loop], slots: int, operands: int) -> list[Loop]:
    """Exactly ``slots`` loops, with idle ones outermost."""
    return [Loop(1, (0,) * operands)] * (slots - len(loops)) + list(loops)


def fitted(
    bases: tuple[int, ...], loops: list[Loop], slots: int, keep_inner: int = 0
) -> Iterator[tuple[tuple[int, ...], list[Loop]]]:
    """Cover a nest with nests of ``slots`` loops, as (bases, loops).

    The longest loops stay, but the ``keep_inner`` innermost ones are preferred to them.
    """
    loops = [loop for loop in loops if loop.count > 1]
    for index, loop in enumerate(loops):
        if loop.count > MAX_COUNT:
            outside, inside = loops[:index], loops[index + 1 :]
            whole, rest = divmod(loop.count, MAX_COUNT)
            pair = [Loop(whole, loop.after(MAX_COUNT)), Loop(MAX_COUNT, loop.strides)]
            yield from fitted(bases, [*outside, *pair, *inside], slots, keep_inner)
            if rest:
                tail = [*outside, Loop(rest, loop.strides), *inside]
                yield from fitted(moved(bases, loop.after(whole * MAX_COUNT)), tail, slots)
            return
    inner = len(loops) - min(keep_inner, slots)
    ranked = sorted(range(len(loops)), key=lambda index: (index >= inner, loops[index].count))
    kept = padded([loops[index] for index in sorted(ranked[-slots:])], slots, len(bases))
    unrolled = [loops[index] for index in sorted(ranked[:-slots])]
    if (total := math.prod(loop.count for loop in unrolled)) > MAX_INSTRUCTIONS:
        raise GemmateError(f"it takes {total} instructions; the limit is {MAX_INSTRUCTIONS}")
    for trips in product(*(range(loop.count) for loop in unrolled)):
        start = bases
        for loop, trip in zip(unrolled, trips, strict=True):
            start = moved(start, loop.after(trip))
        yield start, kept


def factored(loop: Loop) -> list[Loop]:
    """The same trips exactly, in loops of at most ``MAX_COUNT``."""
    if loop.count <= MAX_COUNT:
        return [loop]
    inner = next(count for count in range(MAX_COUNT, 0, -1) if loop.count % count == 0)
    if inner == 1:
        raise GemmateError(
            f"a reduction of {loop.count} steps has no factor that fits a loop, whose limit is "
            f"{MAX_COUNT}; split it through the acc buffer"
        )
    return [*factored(Loop(loop.count // inner, loop.after(inner))), Loop(inner, loop.strides)]


def footprint(base: int, counts: Sequence[int], strides: Sequence[int], width: int) -> int:
    """A bit for each address that runs of ``width`` touch. None may be negative."""
    bits = (1 << width) - 1
    for count, stride in zip(counts, strides, strict=False):
        base += min(0, (count - 1) * stride)
        covered = 1
        while stride and covered < count:
            more = min(covered, count - covered)
            bits |= bits << more * abs(stride)
            covered += more
    return bits << base


def overlaps_itself(counts: Sequence[int], strides: Sequence[int], width: int) -> bool:
    """Whether runs of ``width`` touch any address twice."""
    axes = sorted((abs(s), n) for n, s in zip(counts, strides, strict=True) if n > 1)
    extent, nested = width, True
    for stride, count in axes:
        nested &= stride >= extent
        extent += (count - 1) * stride
    if nested:
        return False
    total = width * math.prod(counts)
    steps = [abs(stride) for stride in strides]
    return total > extent or footprint(0, counts, steps, width).bit_count() < total
