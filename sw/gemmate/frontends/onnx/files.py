"""Reading a model's file and its tensors, neither of which is trusted."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper
from onnx.checker import MAXIMUM_PROTOBUF, ValidationError

from gemmate.graph.ports import check_name
from gemmate.graph.rules import check_size
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError, brief

MAX_NODES = 100_000
MAX_CONSTANT_ITEMS = 1 << 31
"""In all of a model's constants. One that several nodes share counts for each."""

_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8)
_CONSTANT_TYPES = (*_TYPES, TensorProto.INT32, TensorProto.INT64)


def load_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise GemmateError("not a regular file")
        if status.st_size > MAXIMUM_PROTOBUF:
            raise GemmateError(f"{status.st_size:,} bytes; the limit is {MAXIMUM_PROTOBUF:,}")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise GemmateError(error.strerror) from None
    except DecodeError:
        raise GemmateError("not an ONNX model, or a cut or corrupt one") from None
    if not model.graph.output or not model.opset_import:
        raise GemmateError("not an ONNX model, or a cut one: it lacks outputs or an opset")
    graph = model.graph
    if len(graph.node) > MAX_NODES:
        raise GemmateError(f"{len(graph.node):,} nodes; the limit is {MAX_NODES:,}")
    if graph.sparse_initializer:
        name = brief(graph.sparse_initializer[0].values.name)
        raise GemmateError(f"tensor {name} is sparse; only dense constants are supported")
    names = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    for name in names:
        if not isinstance(name, str):  # Protobuf hands over undecodable text as bytes.
            raise GemmateError(f"corrupt: the name {brief(name)} is not UTF-8")
        check_name(name)
    return model


def check_constants(initializers: Iterable[TensorProto], nodes: Sequence[onnx.NodeProto]) -> None:
    """Refuse too many constants by their declared shapes, before any is read or copied.

    Each node comes after those that it reads, and passes on the size of its first input.
    """
    tensors = {tensor.name: tensor for tensor in initializers}
    tensors |= {n.output[0]: a.t for n in nodes for a in n.attribute if a.HasField("t")}
    used = dict.fromkeys(name for node in nodes for name in node.input if name in tensors)
    sizes = {name: _items(f"tensor {name!r}", tensors[name]) for name in used}
    stored, read = sum(sizes.values()), 0
    for node in nodes:
        if node.input:
            first, *others = (sizes.get(name, 0) for name in node.input)
            sizes[node.output[0]] = first
            read += sum(others)
    if (total := max(stored, read)) > MAX_CONSTANT_ITEMS:
        raise GemmateError(
            f"its nodes read {total:,} constant elements; the limit is {MAX_CONSTANT_ITEMS:,}"
        )


def read_tensor(name: str, tensor: TensorProto, folder: Path) -> Array:
    """A constant's values. External data must lie within ``folder``."""
    what = f"tensor {name!r}"
    dtype = _dtype(what, tensor.data_type, _CONSTANT_TYPES)
    size_bytes = _items(what, tensor) * dtype.itemsize
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            _check_external(what, tensor, folder, size_bytes)
        return numpy_helper.to_array(tensor, str(folder))
    except (OSError, TypeError, ValueError, ValidationError) as error:
        raise GemmateError(f"{what} cannot be read: {str(error)!r:.300}") from None


def _items(what: str, tensor: TensorProto) -> int:
    check_size(what, [size or 1 for size in tensor.dims])
    items: int = math.prod(tensor.dims)
    return items


def _check_external(what: str, tensor: TensorProto, folder: Path, size_bytes: int) -> None:
    """Refuse data that lies outside the folder, or has another size than the tensor."""
    keys = {item.key: item.value for item in tensor.external_data}
    location = keys.get("location", "")
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise GemmateError(f"{what} has its data in {brief(location)}, outside the model's folder")
    problem = f"{what} cannot be read from {brief(location)}"
    if not os.path.isfile(path):
        raise GemmateError(f"{problem}: there is no such file beside the model")
    left_bytes = max(path.stat().st_size - int(keys.get("offset", 0)), 0)
    # ONNX reads to the file's end when the length is absent; some releases, when it is 0.
    found_bytes = min(int(keys.get("length", 0)) or left_bytes, left_bytes)
    if found_bytes != size_bytes:
        raise GemmateError(f"{problem}: found {found_bytes:,} bytes; expected {size_bytes:,}")


def declared_input(info: onnx.ValueInfoProto) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """An input's shape and type. A symbolic first size is taken as 1."""
    what, declared = f"input {info.name!r}", info.type.tensor_type
    dtype = _dtype(what, declared.elem_type, _TYPES)
    if not declared.HasField("shape"):
        raise GemmateError(f"{what} declares no shape")
    sizes = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in declared.shape.dim
    ]
    if None in sizes[1:]:
        axis = sizes.index(None, 1)
        raise GemmateError(
            f"{what} has the symbolic size {declared.shape.dim[axis].dim_param!r} on axis {axis}; "
            "only the batch may be symbolic"
        )
    shape = tuple(1 if size is None else size for size in sizes)
    check_size(what, shape)
    return shape, dtype


def _dtype(what: str, code: int, allowed: tuple[int, ...]) -> np.dtype[Any]:
    if code not in allowed:
        names = {value: name.lower() for name, value in TensorProto.DataType.items()}
        raise GemmateError(
            f"{what} has type {names.get(code, code)}; a model must be quantised to 8 bits, and "
            f"this must be one of {', '.join(names[code] for code in allowed)}"
        )
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))
