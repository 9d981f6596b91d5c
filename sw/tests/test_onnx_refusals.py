"""What the front end refuses, and how it says so."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from gemmate.frontends import onnx as frontend
from gemmate.graph import reference
from gemmate.graph.rules import check_graph
from gemmate.graph.serialize import graph_to_dict
from gemmate_hw.spec.errors import GemmateError
from onnx_models import QdqModel, Tensor, residual_net


@pytest.fixture
def refusal(tmp_path):
    def message(model):
        path = tmp_path / "model.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        with pytest.raises(GemmateError) as caught:
            frontend.read(path)
        assert str(path) in str(caught.value)
        return str(caught.value)

    return message


def nodes(proto, op_type):
    return [node for node in proto.graph.node if node.op_type == op_type]


def set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def weights(proto):
    return next(tensor for tensor in proto.graph.initializer if len(tensor.dims) == 4)


def test_one_message_lists_every_unsupported_node(refusal):
    proto = residual_net().proto()
    first, second = nodes(proto, "Conv")
    for node in (first, second):
        set_attribute(node, "group", 2)
    (pool,), (gemm,) = nodes(proto, "MaxPool"), nodes(proto, "Gemm")
    pool.op_type, pool.name = "LpPool", "red\x1b[31m"
    set_attribute(gemm, "alpha", 0.5)
    set_attribute(gemm, "transA", 1)
    assert refusal(proto).splitlines()[1:] == [
        f"  Conv {first.name!r}, {second.name!r}: group = 2 (supported: 1)",
        "  LpPool 'red\\x1b[31m': unsupported operator",
        f"  Gemm {gemm.name!r}: alpha = 0.5 (supported: 1.0); transA = 1 (supported: 0)",
    ]


@pytest.mark.parametrize(
    ("op_type", "name", "value", "text"),
    [
        ("Conv", "strides", [0, 1], "strides = 0: must be from 1"),
        ("Conv", "strides", [1], "strides = [1]: must have 2 items"),
        ("Conv", "strides", 2, "unsupported attribute 'strides'"),
        ("Conv", "pads", [-1, 0, 0, 0], "pads = -1"),
        ("Conv", "pads", [2**40] * 4, "to 65,536"),
        ("Conv", "pads", [60_000] * 4, "the limit is 268,435,456 elements"),
        ("Conv", "dilations", [9, 9], "overhangs"),
        ("Conv", "kernel_shape", [5, 5], "weights have [3, 3]"),
        ("Conv", "auto_pad", "SAME", "auto_pad = 'SAME'"),
        ("Conv", "auto_pad", "SAME_UPPER", "both auto_pad"),
        ("Conv", "colour", 1, "unsupported attribute 'colour'"),
        ("MaxPool", "pads", [3, 0, 0, 0], "wholly in the padding"),
        ("Gemm", "transA", 1, "transA = 1"),
        ("Gemm", "beta", 0.0, "beta = 0.0"),
        ("Gemm", "transB", 0, "along the output channels"),
        ("Flatten", "axis", 5, "axis = 5"),
        ("QuantizeLinear", "block_size", 4, "block_size = 4"),
    ],
)
def test_attributes(refusal, op_type, name, value, text):
    proto = residual_net().proto()
    node = nodes(proto, op_type)[0]
    set_attribute(node, name, value)
    line = refusal(proto).splitlines()[1]
    assert line.startswith(f"  {op_type} {node.name!r}: ")
    assert text in line


def broadcast(model, x):
    return model.add(x, model.global_average_pool(x))


def constant_operand(model, x):
    return model.add(x, model.constant(np.ones(1, np.float32)))


def float_weights(model, x):
    return model.layer("Conv", x, model.constant(np.ones((2, 4, 1, 1), np.float32)))


def no_quantize_between(model, x):
    return model.global_average_pool(model.conv(x, 4, quantized=False))


def float_output(model, x):
    return model.conv(x, 4, quantized=False)


def one_axis(model, x):
    return model.layer("MaxPool", model.reshape(x, (1, 4, 25)), kernel_shape=[2])


def quantized_twice(model, x):
    return model.add(x, model.quantize(Tensor("input", x.value), scale=0.5))


def unbalanced_add(model, x):
    return model.add(x, x, scale=1e-7, zero_point=0)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (broadcast, "adds shapes [1, 4, 5, 5] and [1, 4, 1, 1]"),
        (constant_operand, "b must be a dequantised activation"),
        (float_weights, "weights must be an int8 or uint8 constant"),
        (no_quantize_between, "x is float, with no QuantizeLinear"),
        (float_output, "output 'output' is float"),
        (one_axis, "only 4 axes"),
        (quantized_twice, "'input' is quantised in two ways"),
        (unbalanced_add, "200000 times the output's"),
    ],
)
def test_structures(refusal, build, text):
    model = QdqModel()
    model.output(build(model, model.input((1, 4, 5, 5))))
    assert text in refusal(model.proto())


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_bad_scales(refusal, scale):
    model = residual_net()
    model.constants[model.nodes[0].input[1]] = np.float32(scale)
    assert f"QuantizeLinear {model.nodes[0].name!r}: scale" in refusal(model.proto())


def test_the_largest_sum_runs_and_the_next_is_refused(refusal, tmp_path):
    def dense(depth):
        model = QdqModel()
        x = model.input((1, depth), quantized=True, scale=1, zero_point=-128)
        model.inputs["input"][:] = 127
        matrix = model.quantized_constant(np.full((depth, 1), 127, np.int8), 1, 0)
        model.output(model.layer("Gemm", x, matrix, scale=2**25, zero_point=0), quantized=True)
        return model

    most = (2**31 - 1) // (255 * 127)
    model = dense(most)
    graph = frontend.read(model.save(tmp_path / "largest.onnx"))
    assert reference.run(graph, model.inputs)["output"] == 64
    message = refusal(dense(most + 1).proto())
    assert "Gemm 'gemm" in message
    assert f"a sum could reach {(most + 1) * 255 * 127:,}" in message


def test_declared_inputs(refusal):
    proto = residual_net().proto()
    declared = proto.graph.input[0].type.tensor_type
    declared.shape.dim[2].dim_value = 2**40
    assert "input 'input' has shape [1, 3, 1099511627776, 12]; the limit" in refusal(proto)
    declared.shape.dim[2].dim_param = "height"
    assert "symbolic size 'height' on axis 2" in refusal(proto)
    declared.elem_type = TensorProto.FLOAT16
    assert "input 'input' has type float16" in refusal(proto)


def test_a_constant_larger_than_its_data(refusal):
    proto = residual_net().proto()
    tensor = weights(proto)
    tensor.dims[0] = 2**40
    assert f"tensor {tensor.name!r} has shape [1099511627776, 3, 3, 3]" in refusal(proto)
    tensor.dims[0] = 9
    assert f"tensor {tensor.name!r} cannot be read" in refusal(proto)


def test_broken_wiring(refusal):
    proto = residual_net().proto()
    conv = nodes(proto, "Conv")[0]
    conv.input[0] = "nowhere"
    assert "'nowhere' is not an input" in refusal(proto)
    conv.input[0] = "output"
    assert "in a cycle" in refusal(proto)


@pytest.mark.parametrize(
    "case", ["inside", "parent", "absolute", "link", "folder link", "missing", "short"]
)
def test_external_data(tmp_path, case):
    folder, outside = tmp_path / "model", tmp_path / "outside.bin"
    folder.mkdir()
    proto = residual_net().proto()
    tensor = weights(proto)
    data = tensor.raw_data
    outside.write_bytes(data)
    (folder / "inside.bin").write_bytes(data)
    (folder / "short.bin").write_bytes(data[:-1])
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    paths = {"parent": "../outside.bin", "absolute": str(outside), "folder link": "up/outside.bin"}
    location = paths.get(case, f"{case}.bin")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    path = folder / "model.onnx"
    path.write_bytes(proto.SerializeToString())
    if case == "inside":
        assert frontend.read(path).nodes[0].weights.transpose(0, 3, 1, 2).tobytes() == data
    else:
        text = "cannot be read" if case in ("missing", "short") else "outside the model's folder"
        with pytest.raises(GemmateError, match=text):
            frontend.read(path)


def test_tensors_may_share_a_data_file(tmp_path):
    path = tmp_path / "model.onnx"
    inside = frontend.read(residual_net().save(path))
    onnx.save(residual_net().proto(), path, save_as_external_data=True, size_threshold=0)
    np.testing.assert_equal(graph_to_dict(frontend.read(path)), graph_to_dict(inside))


def test_files_that_are_not_models(refusal, tmp_path):
    data = residual_net().proto().SerializeToString()
    for content in (b"", b"plain text\n", data[:100], data[: len(data) // 2], data[:-1]):
        assert "not an ONNX model" in refusal(content)
    with pytest.raises(GemmateError, match="No such file"):
        frontend.read(tmp_path / "absent.onnx")
    with pytest.raises(GemmateError, match="not a regular file"):
        frontend.read(tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_corrupt_byte_gives_a_refusal_or_a_valid_graph(tmp_path):
    data = residual_net(size=4, channels=2).proto().SerializeToString()
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    for _ in range(500):
        corrupt = bytearray(data)
        corrupt[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(corrupt)
        graph = None
        with contextlib.suppress(GemmateError):
            graph = frontend.read(path)
        if graph is not None:
            check_graph(graph)
