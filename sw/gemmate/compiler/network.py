"""Compiles a whole graph into one job."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmate.graph.model import Graph
from gemmate.program.assembler import Assembler, add_input, add_output, attach_graph, describe_layer
from gemmate.program.handles import Handle
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from .emit import emit_layer
from .lower import Layer, lower
from .plan import Chooser, LayerPlan, Plan, plan_layers
from .planners import DEFAULT_PLANNER
from .search.slots import Buffers

MODEL_BITS = 8


def compile_graph(
    graph: Graph, config: Config, planner: str = DEFAULT_PLANNER, choose: Chooser | None = None
) -> Program:
    return emit_plan(graph, plan_graph(graph, config, planner, choose))


def check_widths(config: Config) -> None:
    """Refuse a config whose operands are not those of a model."""
    for key in ("input_bits", "weight_bits"):
        if (bits := getattr(config, key)) != MODEL_BITS:
            raise GemmateError(
                f"{key} = {bits}: models need {MODEL_BITS}-bit inputs and weights; "
                "other widths serve only `matmul` and the assembler"
            )


def plan_graph(
    graph: Graph, config: Config, planner: str = DEFAULT_PLANNER, choose: Chooser | None = None
) -> Plan:
    check_widths(config)
    return plan_layers(lower(graph), config, list(graph.outputs), planner, choose)


def emit_plan(graph: Graph, plan: Plan) -> Program:
    # A dry run, so that tensors that overfill the DRAM are refused before the slow part.
    for _ in _placed(Assembler(plan.config), graph, plan):
        pass
    asm, buffers = Assembler(plan.config), Buffers(plan.config)
    attach_graph(asm, graph)
    for step, tensors in _placed(asm, graph, plan):
        with _blamed(step.layer), asm.layer(step.layer.name, step.layer.macs):
            describe_layer(asm, step.layer.kind, str(step), step.pruning)
            emit_layer(asm, plan.config, buffers, step, *tensors)
    return asm.build()


def _placed(asm: Assembler, graph: Graph, plan: Plan) -> Iterator[tuple[LayerPlan, list[Handle]]]:
    """Each layer with its ``tensors``.

    A tensor between layers lies in scratch DRAM, from its layer to its last reader.
    """
    ports = {name: add_input(asm, port) for name, port in graph.inputs.items()}
    ports |= {name: add_output(asm, port) for name, port in graph.outputs.items()}
    tensors = dict(ports)
    last_use = {name: step for step in plan.layers for name in step.layer.tensors}
    for step in plan.layers:
        result = step.layer.result
        if result not in ports:
            with _blamed(step.layer):
                tensors[result] = asm.scratch(graph.tensors[result], "int8", result)
        yield step, [tensors[name] for name in step.layer.tensors]
        for name in dict.fromkeys(step.layer.tensors):
            if name not in ports and last_use[name] is step:
                asm.free(tensors.pop(name))


@contextmanager
def _blamed(layer: Layer) -> Iterator[None]:
    try:
        yield
    except GemmateError as error:
        raise GemmateError(f"node {layer.name!r}: {error}") from None
