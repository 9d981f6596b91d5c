"""The names of the arrays that a program's addresses point into."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmate_hw.spec.geometry import MAX_CORES, Buffer
from gemmate_hw.spec.isa import REGIONS

from .arguments import choice, integer, integers, text
from .hazards import Dram, Space
from .views import View


@dataclass(frozen=True)
class Label:
    """An array at bytes ``start`` up to ``stop``; in the weight buffer, of each lane.

    It lies there from task ``since`` on, until another takes its place.
    """

    name: str
    space: Space
    start: int
    stop: int
    strides: tuple[int, ...]
    since: int
    core: int = 0
    """Whose buffer it lies in."""

    @staticmethod
    def of(view: View, since: int) -> Label:
        """For the whole of a new allocation. One with no name is called after its kind."""
        place = view.allocation
        name = place.kind.replace(" ", "_") if place.name is None else place.name
        space = Dram(place.region) if place.buffer is None else place.buffer
        return Label(name, space, place.start, place.stop, view.strides, since, place.core)

    def index(self, address: int) -> list[int]:
        """Of the item that holds a byte. In a weight tile, axis 0 counts groups of lanes."""
        index, left = [], address - self.start
        for stride in self.strides:
            position, left = divmod(left, stride)
            index.append(position)
        return index


class Labels:
    """Finds what lay at an address. Arrays that share a name become ``x.0``, ``x.1`` and so on."""

    def __init__(self, labels: Sequence[Label]) -> None:
        totals, seen = Counter(label.name for label in labels), Counter[str]()
        self._spaces: dict[tuple[Space, int], list[Label]] = defaultdict(list)
        for label in labels:
            name = f"{label.name}.{seen[label.name]}" if totals[label.name] > 1 else label.name
            seen[label.name] += 1
            self._spaces[label.space, label.core].append(replace(label, name=name))

    def at(self, space: Space, address: int, task: int, core: int = 0) -> Label | None:
        """The array that held a byte when a task of that core ran."""
        labels = self._spaces[space, 0 if isinstance(space, Dram) else core]
        for index in reversed(range(bisect_right(labels, task, key=lambda label: label.since))):
            if labels[index].start <= address < labels[index].stop:
                return labels[index]
        return None


def labels_to_json(labels: Iterable[Label]) -> list[list[Any]]:
    """A buffer goes by name, and a region by number. Core 0 is left out."""
    return [
        [
            x.name,
            _space_to_json(x.space),
            x.start,
            x.stop,
            x.strides,
            x.since,
            *filter(None, [x.core]),
        ]
        for x in labels
    ]


def labels_from_json(rows: Any) -> tuple[Label, ...]:
    """The inverse of :func:`labels_to_json`."""
    labels, sizes = [], (0, 1 << 63)
    for name, space, start, stop, strides, since, *core in rows:
        steps = integers("a label's strides", strides)
        labels.append(
            Label(
                text("a label's name", name),
                _space_from_json(space),
                integer("a label's start", start, sizes),
                integer("a label's stop", stop, sizes),
                tuple(integer("a label's stride", step, (1, sizes[1])) for step in steps),
                integer("a label's first task", since, sizes),
                *(integer("a label's core", each, (0, MAX_CORES - 1)) for each in core),
            )
        )
    return tuple(labels)


def _space_to_json(space: Space) -> int | str:
    return space.region if isinstance(space, Dram) else space.name


def _space_from_json(value: Any) -> Space:
    if isinstance(value, str):
        return choice("a label's buffer", value, Buffer.__members__)
    return Dram(integer("a label's region", value, (0, REGIONS - 1)))
