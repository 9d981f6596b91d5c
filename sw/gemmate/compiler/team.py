"""The cores that a job takes, and the ways in which they can share a layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, pairwise, product
from typing import NamedTuple

from gemmate.graph.model import Graph
from gemmate.program.program import APART, MODES
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, brief
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.memory import resolve_memory

from .layer import Layer
from .search.space import lanes_of
from .shapes import Box, ceil_div

AXES = "images", "rows", "columns", "channels"


def check_mode(mode: object) -> None:
    if mode is not None and (not isinstance(mode, str) or mode not in MODES):
        raise GemmateError(f"mode = {brief(mode)}: must be {' or '.join(MODES)}, or None")


class Team(NamedTuple):
    cores: int = 1
    mode: str | None = None

    @staticmethod
    def of(graph: Graph, config: Config, mode: str) -> Team:
        """Apart, a job takes no more cores than its batch has images."""
        batch = max((graph.tensors[name][0] for name in graph.inputs), default=1)
        return Team(min(config.cores, batch) if mode == APART else config.cores, mode)

    def by_images(self, layer: Layer) -> bool:
        """A copy, or a layer after a reshape, may have no axis that counts the batch's images."""
        return self.mode == APART and layer.work.images >= self.cores

    def splits(self, config: Config, layer: Layer) -> Iterator[list[Box]]:
        """Each way to give two or more cores a part of the layer's outputs."""
        shape = layer.work.stored_shape
        units = 1, 1, 1, lanes_of(config, layer.work)
        if self.by_images(layer):
            grids = [{0: self.cores}]
        else:
            pixels = next((axis for axis in (1, 2) if shape[axis] > 1), 1)
            grids = [
                {pixels: count, 3: self.cores // count}
                for count in range(1, self.cores + 1)
                if self.cores % count == 0
            ]
        for grid in grids:
            cuts = (_evenly(shape[axis], units[axis], grid.get(axis, 1)) for axis in range(4))
            if len(boxes := list(product(*cuts))) > 1:
                yield boxes

    def deal(self, layers: Sequence[Layer]) -> dict[Layer, int]:
        """A core for each layer of a node that has enough alike, such as a stack's products.

        Those ``in_place`` are left to be split, since dealt out they would wait for each other.
        """
        homes: dict[Layer, int] = {}
        for _, group in groupby(layers, lambda layer: (layer.name, layer.work)):
            alike = list(group)
            each = len(alike) // self.cores if self.cores > 1 and not alike[0].in_place else 0
            homes |= {layer: at // each for at, layer in enumerate(alike[: each * self.cores])}
        return homes


@lru_cache(maxsize=64)
def one_of(config: Config, cores: int) -> Config:
    """A single core with the ports and the DRAM that the least of so many can count on."""
    geometry = Geometry(config)
    ports = len(geometry.core_ports[cores - 1])
    alone = replace(config, cores=1, memory_ports=ports)
    if cores == 1:
        return alone
    sharers = ceil_div(cores, config.memory_ports)
    port_bytes = geometry.bus_bytes / sharers if sharers > 1 else math.inf
    return replace(alone, memory=resolve_memory(config.memory).shared(cores, port_bytes))


def _evenly(extent: int, unit: int, count: int) -> list[range]:
    """At most ``count`` parts of whole units, the longest first."""
    units = ceil_div(extent, unit)
    each, spare = divmod(units, count := min(count, units))
    edges = (min((part * each + min(part, spare)) * unit, extent) for part in range(count + 1))
    return [range(start, stop) for start, stop in pairwise(edges)]
