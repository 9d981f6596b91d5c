"""Models as ONNX Runtime's quantiser and tf2onnx write them."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quant_pre_process,
    quantize_dynamic,
    quantize_static,
)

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


def test_pre_processing_folds_batch_normalization(tmp_path):
    net, rng = FloatModel(), np.random.default_rng(2)
    x = net.node("Conv", "conv", INPUT, net.constant("kernel", rng.normal(0, 0.3, (4, 3, 3, 3))))
    statistics = [net.constant(f"s{index}", rng.uniform(0.5, 1.5, 4)) for index in range(4)]
    net.node("Relu", "relu", net.node("BatchNormalization", "norm", x, *statistics))
    source, path = tmp_path / "float.onnx", tmp_path / "model.onnx"
    onnx.save(net.finish([1, 3, 10, 10], [1, 4, 8, 8]), source)
    quantize_static(source, path, Samples())
    with pytest.raises(GemmateError, match=r"BatchNormalization 'norm'.*quant_pre_process"):
        frontend.read(path)
    quant_pre_process(source, tmp_path / "folded.onnx", skip_symbolic_shape=True)
    quantize_static(tmp_path / "folded.onnx", path, Samples(), per_channel=True)
    assert error_lsb(frontend.read(path), path, SAMPLES[0]) <= 1


def test_a_dynamic_model_is_told_to_use_static_ranges(tmp_path):
    quantize_dynamic(float_file(tmp_path, "flat"), tmp_path / "model.onnx")
    with pytest.raises(GemmateError, match=r"DynamicQuantizeLinear .*quantize_static"):
        frontend.read(tmp_path / "model.onnx")


def test_the_operator_form_is_told_to_use_qdq(tmp_path):
    path, form = tmp_path / "model.onnx", QuantFormat.QOperator
    quantize_static(float_file(tmp_path, "flat"), path, Samples(), quant_format=form, **UNSIGNED)
    with pytest.raises(GemmateError, match=r"(?s)QLinearConv.*QDQ form.*com\.microsoft\.QGemm"):
        frontend.read(path)


@pytest.mark.parametrize(
    ("name", "unsupported"),
    [
        ("tf2onnx_pretrainedResnet_quant.onnx", ["Transpose", "AveragePool", "MatMul", "Softmax"]),
        ("tf2onnx_kws_ref_model.onnx", ["Conv", "AveragePool", "MatMul", "Softmax"]),
    ],
)
def test_converted_mlperf_tiny_models_are_refused_by_name(name, unsupported):
    if "GEMMATE_TEST_DATA" not in os.environ:
        pytest.skip(f"set GEMMATE_TEST_DATA to a folder that holds {name}")
    with pytest.raises(GemmateError) as caught:
        frontend.read(Path(os.environ["GEMMATE_TEST_DATA"], name))
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:]] == unsupported
