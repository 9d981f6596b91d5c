"""Models as ONNX Runtime's quantiser writes them."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

import digits_data
from gemmate.frontends import onnx as frontend
from gemmate.graph import reference
from gemmate.graph.model import Add, Conv, Pool, Reshape
from gemmate_hw.spec.errors import GemmateError
from onnx_models import lsb_error, run_onnxruntime
from onnx_tools import INPUT, OUTPUT, FloatModel

SAMPLES = np.random.default_rng(0).normal(0.3, 1, (8, 1, 3, 10, 10)).astype(np.float32)
UNSIGNED = {"activation_type": QuantType.QUInt8}
VARIANTS = {
    "default": {},
    "per channel": {"per_channel": True},
    "uint8 activations": {**UNSIGNED, "per_channel": True},
    "uint8 weights": {**UNSIGNED, "weight_type": QuantType.QUInt8},
    "reduced range": {**UNSIGNED, "weight_type": QuantType.QUInt8, "reduce_range": True},
    "external data": {"use_external_data_format": True},
    "symmetric": {"extra_options": {"ActivationSymmetric": True}},
    "asymmetric weights": {"extra_options": {"WeightSymmetric": False}},
    "float weights": {"extra_options": {"AddQDQPairToWeight": True}},
    "float bias": {"extra_options": {"QuantizeBias": False}},
    "dedicated pairs": {"extra_options": {"DedicatedQDQPair": True}},
    "relu kept": {"extra_options": {"QDQKeepRemovableActivations": True}},
    "contrib operators": {"extra_options": {"UseQDQContribOps": True}},
}


class Samples(CalibrationDataReader):
    def __init__(self):
        self.feeds = ({INPUT: sample} for sample in SAMPLES)

    def get_next(self):
        return next(self.feeds, None)


def float_file(folder, head):
    net, rng = FloatModel(), np.random.default_rng(1)

    def operands(name, *shape):
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        bias = rng.normal(0, 0.2, shape[0])
        return net.constant(f"{name}.weight", weights), net.constant(f"{name}.bias", bias)

    x = net.node("Conv", "conv1", INPUT, *operands("conv1", 16, 3, 3, 3), pads=[1] * 4)
    x = net.node(
        "MaxPool", "pool", net.node("Relu", "relu1", x), kernel_shape=[2, 2], strides=[2, 2]
    )
    y = net.node("Conv", "conv2", x, *operands("conv2", 16, 16, 3, 3), pads=[1] * 4)
    x = net.node("Relu", "relu2", net.node("Add", "add", y, x))
    if head == "pooled":
        x = net.node("GlobalAveragePool", "mean", x)
    dense = operands("fc", 10, 16 if head == "pooled" else 400)
    net.node("Gemm", "fc", net.node("Flatten", "flatten", x), *dense, transB=1)
    onnx.save(net.finish(["batch", 3, 10, 10], ["batch", 10]), folder / "float.onnx")
    return folder / "float.onnx"


def error_lsb(graph, path, x):
    found, expected = reference.run(graph, {INPUT: x}), run_onnxruntime(path, {INPUT: x})
    return lsb_error({OUTPUT: graph.outputs[OUTPUT].scale}, found, expected)


@pytest.mark.parametrize("head", ["pooled", "flat"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_quantize_static(tmp_path, variant, head):
    path = tmp_path / "model.onnx"
    quantize_static(float_file(tmp_path, head), path, Samples(), **VARIANTS[variant])
    graph = frontend.read(path)
    assert graph.inputs[INPUT].shape == (1, 3, 10, 10)
    layers = [Conv, Pool, Conv, Add, Pool if head == "pooled" else Reshape, Conv]
    assert [type(node) for node in graph.nodes] == layers
    assert max(error_lsb(graph, path, x) for x in SAMPLES[:3]) <= 4


def test_a_float_model_is_told_what_to_run(tmp_path):
    with pytest.raises(GemmateError, match=r"float\.onnx: a float model.*quantize_static"):
        frontend.read(float_file(tmp_path, "flat"))


def test_the_operator_form_is_told_to_use_qdq(tmp_path):
    path, form = tmp_path / "model.onnx", QuantFormat.QOperator
    quantize_static(float_file(tmp_path, "flat"), path, Samples(), quant_format=form, **UNSIGNED)
    with pytest.raises(GemmateError, match=r"(?s)QLinearConv.*QDQ form.*com\.microsoft\.QGemm"):
        frontend.read(path)


def test_the_digits_model_reads_held_out_digits():
    graph = frontend.read(digits_data.MODEL_PATH)
    images, labels = digits_data.held_out()
    logits = np.concatenate([reference.run(graph, {INPUT: x[None]})[OUTPUT] for x in images])
    expected = run_onnxruntime(digits_data.MODEL_PATH, {INPUT: images})
    assert lsb_error({OUTPUT: graph.outputs[OUTPUT].scale}, {OUTPUT: logits}, expected) <= 4
    assert (logits.argmax(1) == labels).mean() >= 0.97
