"""Compiles a whole graph into one job."""

from __future__ import annotations

from gemmate.graph.model import Graph
from gemmate.program.assembler import Assembler, add_input, add_output, attach_graph, describe_layer
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

from .emit import emit_layer
from .lower import lower
from .plan import Plan, plan_layers

MODEL_BITS = 8


def compile_graph(graph: Graph, config: Config) -> Program:
    return emit_plan(graph, plan_graph(graph, config))


def check_widths(config: Config) -> None:
    """Refuse a config whose operands are not those of a model."""
    for key in ("input_bits", "weight_bits"):
        if (bits := getattr(config, key)) != MODEL_BITS:
            raise GemmateError(
                f"{key} = {bits}: models need {MODEL_BITS}-bit inputs and weights; "
                "other widths serve only `matmul` and the assembler"
            )


def plan_graph(graph: Graph, config: Config) -> Plan:
    check_widths(config)
    return plan_layers(lower(graph), config)


def emit_plan(graph: Graph, plan: Plan) -> Program:
    """A tensor between layers lies in scratch DRAM, from its layer to its last reader."""
    asm = Assembler(plan.config)
    attach_graph(asm, graph)
    ports = {name: add_input(asm, port) for name, port in graph.inputs.items()}
    ports |= {name: add_output(asm, port) for name, port in graph.outputs.items()}
    tensors = dict(ports)
    last_use = {
        name: step for step in plan.layers for name in (*step.layer.reads, step.layer.result)
    }
    for step in plan.layers:
        layer = step.layer
        try:
            if layer.result not in ports:
                shape = graph.tensors[layer.result]
                tensors[layer.result] = asm.scratch(shape, "int8", layer.result)
            source, *residual = (tensors[name] for name in layer.reads)
            with asm.layer(layer.name, layer.macs):
                describe_layer(asm, layer.kind, str(step))
                emit_layer(asm, plan.config, step, source, tensors[layer.result], *residual)
        except GemmateError as error:
            raise GemmateError(f"node {layer.name!r}: {error}") from None
        for name in dict.fromkeys((*layer.reads, layer.result)):
            if name not in ports and last_use[name] is step:
                asm.free(tensors.pop(name))
    return asm.build()
