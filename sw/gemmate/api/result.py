"""What a run returns."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, repeat

from gemmate.compiler.cycles.layers import layer_cycles
from gemmate.devices.backend import Execution
from gemmate.devices.power import Power
from gemmate.graph.host import Started
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array


@dataclass(frozen=True, kw_only=True)
class LayerResult:
    """One layer's share of a run."""

    name: str
    kind: str
    macs: int
    cycles: int | None
    """From the end of the layer before to this layer's last store."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """One run. The golden device keeps no time: its cycles are ``None``, and it has no counters."""

    outputs: dict[str, Array]
    """By name, in the shapes and types that the program declares."""
    cycles: int | None
    counters: dict[str, int]
    """Busy and stall cycles of each stage, and bytes of each port, by register name."""
    layers: tuple[LayerResult, ...]
    host_ops: tuple[str, ...] = ()
    """The model's nodes that ran on the host, other than to convert its inputs and outputs."""
    power: Power | None = None
    """What a board's rails gave, if that was asked for."""
    core: int = 0
    """The first of the cores that it ran on."""
    on_device: tuple[str, ...] = ()
    """The inputs that it read where an earlier job had left them."""


def result_of(
    program: Program,
    started: Started,
    execution: Execution,
    power: Power | None = None,
    on_device: tuple[str, ...] = (),
) -> Result:
    layers, interface = image_of(program).layers, image_of(program).interface
    spent = () if execution.cycles is None else layer_cycles(layers, execution.mark_cycles)
    return Result(
        outputs=interface.finish(started, execution.outputs),
        host_ops=interface.host_ops,
        power=power,
        core=execution.core,
        on_device=on_device,
        cycles=execution.cycles,
        counters=execution.counters,
        layers=tuple(
            LayerResult(name=layer.name, kind=layer.kind, macs=layer.macs, cycles=cycles)
            for layer, cycles in zip(layers, chain(spent, repeat(None)), strict=False)
        ),
    )
