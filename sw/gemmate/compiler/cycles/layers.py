"""From the cycles at which marked stores retire to the cycles of each layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gemmate.program.program import Layer


def layer_cycles(layers: Iterable[Layer], mark_cycles: Iterable[int]) -> Iterator[int]:
    """From the end of the layer before to each layer's last store; 0 for one with no store.

    It stops at the first layer whose mark is missing.
    """
    marks, previous = iter(mark_cycles), 0
    for layer in layers:
        end = next(marks, None) if layer.marks else previous
        if end is None:
            return
        yield end - previous
        previous = end
