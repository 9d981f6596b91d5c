"""The table of supported operators. To add one, decorate its reader with :func:`operator`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from ..builder import GraphBuilder
from .values import Real, Value

STANDARD_DOMAINS = ("", "ai.onnx")
_CONTRIB_ALIASES = {("com.microsoft", "QuantizeLinear"), ("com.microsoft", "DequantizeLinear")}
"""ONNX Runtime's own operators that, on 8-bit values, mean what the standard ones do."""
_ADVICE = {
    ("QLinear", "QGemm"): "quantise in QDQ form",
    ("DynamicQuantize",): "quantise with quantize_static",
    ("BatchNormalization",): "fold it with quant_pre_process before quantising",
}
"""How to be rid of an operator, by the start of its name."""


@dataclass(frozen=True)
class Attribute:
    """An attribute's ONNX type, its default, and the values that are supported, if not all are."""

    kind: int
    default: Any = None
    supported: tuple[Any, ...] = ()


def only(*supported: int | float | str) -> Attribute:
    """An attribute with few supported values, of which the first is its default."""
    kinds = {int: AttributeProto.INT, float: AttributeProto.FLOAT, str: AttributeProto.STRING}
    return Attribute(kinds[type(supported[0])], supported[0], supported)


@dataclass(frozen=True)
class Call:
    """One node, as its operator's reader sees it. An input that is left out is None."""

    name: str
    inputs: Mapping[str, Value | None]
    attributes: Mapping[str, Any]
    builder: GraphBuilder
    folder: Path

    def value(self, role: str) -> Value:
        """An input of any kind."""
        if (value := self.inputs[role]) is None:
            raise GemmateError(f"lacks the input {role}")
        return value

    def real(self, role: str, rank: int | None = None) -> Real:
        """An input that must be a float activation."""
        value = self.value(role)
        if not isinstance(value, Real):
            raise GemmateError(
                f"{role} must be a dequantised activation, not a constant or integer"
            )
        if rank not in (None, len(value.shape)):
            raise GemmateError(
                f"{role} has shape {list(value.shape)}; only {rank} axes are supported"
            )
        return value

    def constant(self, role: str, *dtypes: str) -> Array:
        """An input that must be a plain constant, of one of ``dtypes``."""
        value = self.value(role)
        if not isinstance(value, np.ndarray):
            raise GemmateError(f"{role} must be a constant")
        if value.dtype.name not in dtypes:
            raise GemmateError(
                f"{role} has type {value.dtype.name}; supported: {', '.join(dtypes)}"
            )
        return value


@dataclass(frozen=True)
class Operator:
    """How to read one operator. ``inputs`` gives each input a role, by which messages name it."""

    read: Callable[[Call], Value]
    inputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]


OPERATORS: dict[str, Operator] = {}


def operator(
    op_type: str, *inputs: str, **attributes: Attribute
) -> Callable[[Callable[[Call], Value]], Callable[[Call], Value]]:
    """Register the function that gives the value of a node's only output."""

    def register(read: Callable[[Call], Value]) -> Callable[[Call], Value]:
        OPERATORS[op_type] = Operator(read, inputs, attributes)
        return read

    return register


def look_up(node: NodeProto) -> tuple[Operator, dict[str, str], dict[str, Any]]:
    """A node's operator, its inputs' names by role, and its attributes with defaults filled in."""
    standard = node.domain in STANDARD_DOMAINS or (node.domain, node.op_type) in _CONTRIB_ALIASES
    if not standard or node.op_type not in OPERATORS:
        advice = [text for start, text in _ADVICE.items() if node.op_type.startswith(start)]
        raise GemmateError("; ".join(["unsupported operator", *advice]))
    entry = OPERATORS[node.op_type]
    names = dict.fromkeys(entry.inputs, "") | dict(zip(entry.inputs, node.input, strict=False))
    if len(node.input) > len(names):
        raise GemmateError(f"has {len(node.input)} inputs; expected at most {len(names)}")
    attributes = {name: attribute.default for name, attribute in entry.attributes.items()}
    problems = []
    for given in node.attribute:
        attribute = entry.attributes.get(given.name)
        if attribute is None or given.type != attribute.kind or given.ref_attr_name:
            problems.append(f"unsupported attribute {given.name!r}")
            continue
        value = helper.get_attribute_value(given)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if attribute.supported and value not in attribute.supported:
            supported = ", ".join(map(repr, attribute.supported))
            problems.append(f"{given.name} = {value!r} (supported: {supported})")
        attributes[given.name] = value
    if problems:
        raise GemmateError("; ".join(problems))
    return entry, names, attributes
