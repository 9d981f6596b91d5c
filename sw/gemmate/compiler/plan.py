"""The plan: every decision about a graph, made before any instruction is emitted."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from .lower import Layer
from .shapes import Tiling
from .tiler import choose_tiling

MAX_STREAM_INSTRUCTIONS = 1_000_000
"""In a compiled program, as estimated from its plan. Tokens are not counted."""


@dataclass(frozen=True)
class LayerPlan:
    layer: Layer
    tiling: Tiling
    instructions: int
    """An estimate."""

    def __str__(self) -> str:
        order = "weights" if self.tiling.weights_outer else "inputs"
        text = f"{self.layer.work.whole} in tiles of {self.tiling.tile}"
        return f"{text}, {order} outer" if self.layer.work.depth else text


@dataclass(frozen=True)
class Plan:
    """Layers in the order in which they run."""

    config: Config
    layers: tuple[LayerPlan, ...]


def plan_layers(layers: Iterable[Layer], config: Config) -> Plan:
    """Tile each layer, and stop at the one that makes the stream too long."""
    plans, instructions = [], 0
    for layer in layers:
        tiling, estimate = choose_tiling(config, layer.work)
        instructions += estimate.instructions
        if instructions > MAX_STREAM_INSTRUCTIONS:
            raise GemmateError(
                f"node {layer.name!r} brings the program to about {instructions:,} instructions; "
                f"the limit is {MAX_STREAM_INSTRUCTIONS:,}. Larger buffers need fewer"
            )
        plans.append(LayerPlan(layer, tiling, estimate.instructions))
    return Plan(config, tuple(plans))
