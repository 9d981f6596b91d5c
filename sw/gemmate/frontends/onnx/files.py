"""Reading a model's file and its tensors, neither of which is trusted."""

from __future__ import annotations

import stat
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper
from onnx.checker import MAXIMUM_PROTOBUF, ValidationError

from gemmate.graph.rules import check_size
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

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
    names = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    for name in names:
        if not isinstance(name, str):  # Protobuf hands over undecodable text as bytes.
            raise GemmateError(f"corrupt: the name {name!r} is not UTF-8")
    return model


def read_tensor(name: str, tensor: TensorProto, folder: Path) -> Array:
    """A constant's values. External data must lie within ``folder``."""
    what = f"tensor {name!r}"
    _dtype(what, tensor.data_type, _CONSTANT_TYPES)
    check_size(what, [size or 1 for size in tensor.dims])
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            location = {item.key: item.value for item in tensor.external_data}.get("location", "")
            if not (folder / location).resolve().is_relative_to(folder.resolve()):
                raise GemmateError(
                    f"{what} has its data in {location!r}, outside the model's folder"
                )
        return numpy_helper.to_array(tensor, str(folder))
    except (OSError, TypeError, ValueError, ValidationError) as error:
        raise GemmateError(f"{what} cannot be read: {str(error)!r}") from None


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
