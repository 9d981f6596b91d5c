"""From a module, through ``torch.export``, to an ONNX file whose nodes are named for submodules."""

from __future__ import annotations

import ast
import io
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from inspect import BoundArguments
from pathlib import Path
from typing import Any, NamedTuple

import torch
from onnx.checker import MAXIMUM_PROTOBUF
from onnxscript import ir, optimizer
from torch.utils import _pytree as pytree

from gemmate_hw.spec.errors import GemmateError, printable

from .pools import DECOMPOSITIONS
from .tensors import named_leaves

_OPSET = 20
"""The first with Gelu."""
_MAX_REASON_CHARACTERS = 300


class Outputs(NamedTuple):
    """What a module returns: ``structure.unflatten`` makes it from the tensors of ``names``."""

    names: list[str]
    structure: pytree.TreeSpec


def export(module: torch.nn.Module, example: BoundArguments, path: Path) -> Outputs:
    """Write the model, and its weights beside it. Its inputs are named as by ``named_leaves``."""
    inputs = list(named_leaves(example.arguments))
    # The tracer would take a tensor that is given twice for one input.
    args, kwargs = pytree.tree_map(torch.clone, (example.args, example.kwargs))
    with _quiet(), torch.no_grad():
        with _blaming(module, "torch.export cannot trace"):
            exported = torch.export.export(module, args, kwargs)
            functional = exported.run_decompositions(DECOMPOSITIONS)
        _check_pure(functional, inputs)
        outputs = _outputs(functional, inputs)
        with _blaming(module, "PyTorch has no ONNX form for"):
            # Its optimiser would name a convolution for the batch normalisation after it.
            converted = torch.onnx.export(
                functional, opset_version=_OPSET, optimize=False, verbose=False
            )
        model = converted.model
        optimizer.fold_constants(model)
        optimizer.remove_unused_nodes(model)
        size_bytes = sum(x.const_value.nbytes for x in model.graph.initializers.values())
        if size_bytes > MAXIMUM_PROTOBUF:
            raise GemmateError(
                f"{size_bytes:,} bytes of weights; the limit is {MAXIMUM_PROTOBUF:,}"
            )
        _name_ports(model.graph, [*inputs, *outputs.names])
        _name_nodes(model.graph, module)
        _check_dropouts(model.graph)
        ir.save(model, path, external_data="weights")
    return outputs


def _outputs(exported: torch.export.ExportedProgram, inputs: Sequence[str]) -> Outputs:
    structure, root = exported.call_spec.out_spec, "output"
    while any(name.partition(".")[0] == root for name in inputs):
        root += "_"
    nodes = exported.graph.output_node().args[0]
    values = [node.meta["val"] if isinstance(node, torch.fx.Node) else node for node in nodes]
    leaves = named_leaves({root: structure.unflatten(values)})
    for name, value in leaves.items():
        if not isinstance(value, torch.Tensor):
            raise GemmateError(f"{name!r} is a {type(value).__name__}; it must return only tensors")
    if not leaves:
        raise GemmateError("it returns no tensor")
    return Outputs(list(leaves), structure)


def _check_pure(exported: torch.export.ExportedProgram, inputs: Sequence[str]) -> None:
    """A job changes nothing but its outputs, and ONNX would drop any other effect silently."""
    signature = exported.graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        raise GemmateError(f"it changes its own {name!r}, but a program keeps no state")
    for name in signature.user_inputs_to_mutate.values():
        raise GemmateError(
            f"it changes its input {inputs[signature.user_inputs.index(name)]!r} in place, which "
            "a program cannot do; set inplace=False there, or work on a clone"
        )


def _check_dropouts(graph: ir.Graph) -> None:
    """PyTorch leaves one in the graph only if it drops, and ONNX Runtime would remove it."""
    for node in graph:
        if node.op_type == "Dropout":
            raise GemmateError(
                f"{node.name!r} is in training mode even after .eval(); "
                "give it training=self.training"
            )


def _name_ports(graph: ir.Graph, names: Sequence[str]) -> None:
    """Any other value that has one of the names gives it up."""
    for value in (*graph.initializers.values(), *(x for node in graph for x in node.outputs)):
        if value.name in names:
            value.name += "'"
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[index] = copy.outputs[0]
            copy.outputs[0].type = value.type
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name


def _name_nodes(graph: ir.Graph, module: torch.nn.Module) -> None:
    """As ``block.conv`` for one of PyTorch's layers, and ``block.add`` for a call in a forward."""
    layers = {
        path
        for path, part in module.named_modules(remove_duplicate=False)
        if path and type(part).__module__.startswith("torch.nn.") and not any(part.children())
    }
    activations, uses = set(graph.inputs), Counter[str]()
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path, call = ["", *(scopes or [node.op_type])][-2:]
        name = path if path in layers else f"{path}.{call}".lstrip(".")
        if activations.isdisjoint(node.inputs):
            name += " (constant)"
        else:
            activations.update(node.outputs)
        uses[name] += 1
        node.name = name if uses[name] == 1 else f"{name}#{uses[name]}"


@contextmanager
def _blaming(module: torch.nn.Module, verdict: str) -> Iterator[None]:
    """PyTorch's own error runs to pages, and stays as the cause."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The module's own code may raise anything.
        cause: BaseException = error
        place = _place(module, cause)
        while cause.__cause__:
            cause = cause.__cause__
            place = _place(module, cause) or place
        reason = printable(str(cause).strip().partition("\n")[0][:_MAX_REASON_CHARACTERS])
        raise GemmateError(
            f"{verdict} {place or 'it'}: {type(cause).__name__}: {reason}"
        ) from error


def _place(module: torch.nn.Module, error: BaseException) -> str | None:
    """The innermost submodule that was running, or the operator that was being converted."""
    paths, place = {id(part): path for path, part in module.named_modules()}, None
    for frame, line in traceback.walk_tb(error.__traceback__):
        code, node = frame.f_code, frame.f_locals.get("node")
        part = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
        if code.co_name == "forward" and id(part) in paths:
            where = f"{Path(code.co_filename).name}, line {line}"
            place = f"{_called(paths[id(part)])} ({where})"
        elif isinstance(node, torch.fx.Node) and node.op == "call_function":
            stack: list[Any] = [("",), *node.meta.get("nn_module_stack", {}).values()]
            place = f"{node.target} in {_called(stack[-1][0])}"
    return place


def _called(path: str) -> str:
    return f"submodule {path!r}" if path else "its forward"


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log, warn and print about their own workings."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(sink), redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
