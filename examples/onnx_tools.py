"""What the examples share: writing a float classifier as ONNX, quantising it and running it."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

Array: TypeAlias = NDArray[Any]

INPUT, OUTPUT = "input", "logits"

_OPSET, _IR_VERSION = 17, 8


class FloatModel:
    """Collects nodes, each named like its result. The last one gives the model's output."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def node(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, values: Array) -> str:
        self._constants.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def finish(self, input_shape: Sequence[Any], output_shape: Sequence[Any]) -> onnx.ModelProto:
        self._nodes[-1].output[0] = OUTPUT
        graph = helper.make_graph(
            self._nodes,
            "classifier",
            [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, input_shape)],
            [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, output_shape)],
            self._constants,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


class _Samples(CalibrationDataReader):
    def __init__(self, samples: Iterable[Array]) -> None:
        self._feeds = ({INPUT: sample} for sample in samples)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def quantize(model: onnx.ModelProto, samples: Iterable[Array], path: Path) -> None:
    """Write ``model`` in QDQ form: int8, a weight scale a channel, ranges from ``samples``."""
    logging.getLogger().setLevel(logging.ERROR)  # It advises optimising a model that needs none.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, path.name)
        onnx.save(model, source)
        reader = _Samples(samples)
        quantize_static(source, result, reader, quant_format=QuantFormat.QDQ, per_channel=True)
        result.replace(path)


def run_onnxruntime(path: Path, x: Array) -> Array:
    """The logits according to ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    # Without this, its int8 kernels saturate on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    logits: Array = session.run([OUTPUT], {INPUT: x})[0]
    return logits


def output_step(path: Path) -> float:
    """What one LSB of the logits is worth: the scale of the last DequantizeLinear."""
    graph = onnx.load(path).graph
    [last] = [node for node in graph.node if OUTPUT in node.output]
    [scale] = [tensor for tensor in graph.initializer if tensor.name == last.input[1]]
    return float(numpy_helper.to_array(scale))
