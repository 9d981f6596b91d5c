"""From each core's marks to the ends of the layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gemmate_hw.spec.isa import Transfer

from .program import Image


def marking_cores(image: Image) -> list[list[int]]:
    """For each layer that has marks, the core of each."""
    spans = (image.tasks[layer.start : layer.stop] for layer in image.layers if layer.marks)
    return [[x.core for x in tasks if isinstance(x, Transfer) and x.mark] for tasks in spans]


def joint_marks(marking: Iterable[Sequence[int]], marks: Sequence[Iterable[int]]) -> Iterator[int]:
    """When each of those layers, and all before it, had ended. It stops where a mark is missing."""
    left, end = [iter(own) for own in marks], 0
    for cores in marking:
        found = [next(left[core], -1) for core in cores]
        if min(found) < 0:
            return
        yield (end := max(end, *found))
