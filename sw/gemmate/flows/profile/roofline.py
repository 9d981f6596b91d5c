"""Where the parts of a roofline plot go, in pixels from its top left corner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.memory import LINE_BYTES, resolve_memory

from .figures import Figures

_WIDTH, _HEIGHT = 1000, 340
_MARGIN = 1.4
"""The factor between the extreme values and the ends of an axis."""
_RADII = 4, 11
_DIGIT_WIDTH, _LINE_HEIGHT = 7, 12


@dataclass(frozen=True)
class Axis:
    """A logarithmic scale, on which ``low`` lies at pixel ``start`` and ``high`` at ``stop``."""

    low: float
    high: float
    start: int
    stop: int

    def place(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.stop - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        """Powers of ten, and on a short axis also twice and five times those."""
        first, last = (math.floor(math.log10(end)) for end in (self.low, self.high))
        factors = (1, 2, 5) if last - first < 5 else (1,)
        values = (f * 10.0**power for power in range(first, last + 1) for f in factors)
        return [value for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Dot:
    """A layer, by its number. That is shown at ``label``, if there is room."""

    layer: int
    x: float
    y: float
    radius: float
    label: tuple[float, float] | None


class Roofline:
    """MACs a cycle over MACs a byte, for the layers that have all three."""

    def __init__(self, config: Config, layers: Sequence[Figures]) -> None:
        self.peak_macs = Geometry(config).peak_macs
        self.peak_bytes = _peak_bytes(config)
        self.ridge = self.peak_macs / self.peak_bytes
        points = {
            number: (layer.macs / layer.moved_bytes, layer.macs / layer.cycles)
            for number, layer in enumerate(layers)
            if layer.macs and layer.moved_bytes
        }
        corners = [(self.ridge / 2, self.peak_macs / 2), (self.ridge * 2, self.peak_macs)]
        xs, ys = zip(*corners, *points.values(), strict=True)
        self.x = Axis(min(xs) / _MARGIN, max(xs) * _MARGIN, 0, _WIDTH)
        self.y = Axis(min(ys) / _MARGIN, max(ys) * _MARGIN, _HEIGHT, 0)
        self.foot = max(self.x.low, self.y.low / self.peak_bytes)
        """The MACs a byte at which the memory's roof enters the plot."""

        self.dots: list[Dot] = []
        """The longest layer is first, so it hides no other, and has the first pick of labels."""
        longest = max((layers[number].cycles for number in points), default=1)
        centres = {n: (self.x.place(x), self.y.place(y)) for n, (x, y) in points.items()}
        taken = list(centres.values())
        for number in sorted(points, key=lambda n: -layers[n].cycles):
            x, y = centres[number]
            radius = max(_RADII[0], round(_RADII[1] * (layers[number].cycles / longest) ** 0.5, 1))
            self.dots.append(Dot(number, x, y, radius, _label(number, x, y, radius, taken)))


def _label(
    number: int, x: float, y: float, radius: float, taken: list[tuple[float, float]]
) -> tuple[float, float] | None:
    """Take a place below or above a dot that is clear of the other dots and labels."""
    width = _DIGIT_WIDTH * (len(str(number)) + 1)
    for side in (1, -1):
        at = y + side * (radius + _LINE_HEIGHT * 0.7)
        if all(abs(x - a) >= width or abs(at - b) >= _LINE_HEIGHT * 0.9 for a, b in taken):
            taken.append((x, at))
            return x, round(at, 1)
    return None


def _peak_bytes(config: Config) -> float:
    """The most that can move in a cycle: by the DRAM's rate, its one line, or the ports' beats."""
    ports = Geometry(config).port_stages
    channels = sum(len({stage is Stage.STORE for stage in stages}) for stages in ports)
    rate = resolve_memory(config.memory).bytes_per_cycle
    return min(rate, LINE_BYTES, channels * Geometry(config).bus_bytes)
