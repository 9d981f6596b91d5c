"""Float models, which ONNX Runtime's quantiser turns into ones that the accelerator runs."""

import logging
import tracemalloc
from functools import partial
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_static

import gemmate
from configs import TINY
from gemmate import GemmateError
from gemmate.frontends import formats
from gemmate.frontends.onnx.calibration import quantize
from gemmate.graph import reference
from gemmate.graph.model import Add, Conv, MatMul
from onnx_models import run_onnxruntime
from text_models import IMAGE, conv, parsed, sample, saved

RNG = np.random.default_rng(0)
WEIGHTS = {
    "w": RNG.normal(0, 0.5, (4, 4, 1, 1)).astype(np.float32),
    "short": np.ones((4, 4, 1, 1), np.float16),
    "b": np.float32([0.5, -1, 0.25, 1]),
    "v": np.float32([0.5, 1, 2, 1.5]),
    "dense": RNG.normal(0, 0.5, (4, 6)).astype(np.float32),
    "image": np.int64([2, 3]),
    "flat": np.int64([1, -1]),
    "scales": np.float32([1, 1, 2, 2]),
    "half": np.float32(0.5),
    "top": np.float32(2),
    "big": np.float32(320),
    "ramp": np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1),
}
FIRST = "c = Conv(x, w, b)\n"
MIDDLES = [
    *(f"{op}(c)" for op in "Relu HardSwish HardSigmoid Tanh Sigmoid Gelu LeakyRelu".split()),  # noqa: SIM905
    "com.microsoft.QuickGelu(c)",
    "Sub(c, x)",
    "Div(c, each)",
    "Clip(c, half, top)",
    "BatchNormalization(c, v, b, b, v)",
    "ReduceMean(c, image)",
    "AveragePool<kernel_shape = [2, 2]>(c)",
    "Concat<axis = 2>(c, x)",
    "ConvTranspose<strides = [2, 2]>(c, w, b)",
    'Resize(c, "", scales)',
]


def calibrated(path, tolerance=0.04, **arguments):
    """The model, whose outputs are within ``tolerance`` of the float ones' range."""
    ports = formats.declared_inputs(path, **arguments)
    model = formats.read(path, calibration=(sample(ports, n) for n in range(4)), **arguments)
    inputs = sample(ports)
    found, quantized = reference.run(model.graph, inputs), model.runtime.run(inputs)
    assert {tap.source for tap in model.taps} <= quantized.keys()
    for name, expected in run_onnxruntime(path, inputs).items():
        assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype)
        for values in (found[name], quantized[name]):
            assert np.abs(values - expected).max() <= tolerance * np.ptp(expected)
    return model


@pytest.mark.parametrize("middle", MIDDLES)
def test_all_that_the_accelerator_runs_is_quantised(tmp_path, middle):
    body = f"{FIRST}m = {middle}\n y = Conv(m, w)"
    assert not calibrated(saved(tmp_path, body, opset=20, **WEIGHTS)).graph.interface.host_ops


ROWS = "float[3, 4] x"
PRODUCTS = {
    "bias as a row": ("m = MatMul(x, dense)\n y = Add(m, row)", ROWS, 1),
    "one bias": ("y = Gemm(x, dense, single)", ROWS, 1),
    "scalar bias": ("y = Gemm<beta = 2.0>(x, dense, half)", ROWS, 1),
    "bias for each item": ("y = Gemm<beta = 0.5>(x, dense, table)", ROWS, 2),
    "residual": ("a = MatMul(x, dense)\n m = MatMul(x, other)\n y = Add(m, a)", ROWS, 3),
    "scaled residual": ("a = MatMul(x, dense)\n y = Gemm<beta = -2.0>(x, other, a)", ROWS, 3),
    "two activations": ("y = Gemm<transA = 1>(x, x, b)", ROWS, 2),
    "weights first": ("y = MatMul(dense, x)", "float[6, 5] x", 1),
    "weights first, with a bias": ("m = MatMul(other, x)\n y = Add(m, b)", "float[6, 4] x", 2),
    "stacked weights": ("y = MatMul(x, stack)", "float[2, 3, 4] x", 1),
}
MATRICES = {
    name: RNG.normal(0, 1, shape).astype(np.float32)
    for name, shape in {
        "row": (1, 6),
        "single": 1,
        "table": (3, 6),
        "other": (4, 6),
        "stack": (2, 4, 6),
    }.items()
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_matrix_products_with_any_addend(tmp_path, name):
    body, inputs, layers = PRODUCTS[name]
    graph = calibrated(saved(tmp_path, body, inputs, **WEIGHTS, **MATRICES)).graph
    assert not graph.interface.host_ops
    assert sum(isinstance(node, Conv | MatMul | Add) for node in graph.nodes) == layers


@pytest.mark.parametrize("clamp", ["Relu(d)", "Clip(d, nought, top)", "Clip(d, half, top)"])
def test_a_clamp_that_no_sample_gets_past_still_clamps(tmp_path, clamp):
    body = f"{FIRST}d = Conv(x, w, dead)\n r = {clamp}\n y = Add(r, c)"
    constants = {"dead": np.full(4, -50, np.float32), "nought": np.float32(0)}
    calibrated(saved(tmp_path, body, **WEIGHTS, **constants))


@pytest.mark.parametrize("node", ["Relu(x)", "Clip(x, half, top)", "Clip(x, least, top)"])
def test_a_clamp_alone(tmp_path, node):
    calibrated(saved(tmp_path, f"y = {node}", least=np.float32(-1), **WEIGHTS))


CLASSIFIER = """
    n = Sub(x, each)
    d = Div(n, each)
    c = Conv(d, w, b)
    r = Relu(c)
    g = GlobalAveragePool(r)
    f = Flatten(g)
    m = MatMul(f, dense)
    y = Softmax(m)
"""


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_a_classifier_of_any_age_size_and_storage(tmp_path, opset, capfd, caplog):
    proto = parsed(CLASSIFIER, "float[n, 4, h, w] x", "float[n, 6] y", opset, **WEIGHTS)
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    files = set(tmp_path.iterdir())
    with caplog.at_level(logging.INFO):
        model = calibrated(path, shapes={"x": (2, 4, 5, 5)})
    assert model.graph.interface.host_ops == ("n", "d", "y")
    assert (capfd.readouterr(), caplog.records, set(tmp_path.iterdir())) == (("", ""), [], files)


def test_a_detector_keeps_its_scores_beside_its_boxes(tmp_path):
    for boxes in ("e = Identity(c)", "p = Softmax<axis = 1>(c)\n e = Conv(p, ramp)"):
        body = f"{FIRST}{boxes}\n u = Mul(e, big)\n o = Sigmoid(c)\n y = Concat<axis = 1>(u, o)"
        model = calibrated(path := saved(tmp_path, body, **WEIGHTS))
        inputs = sample(model.graph.interface.inputs)
        error = reference.run(model.graph, inputs)["y"] - run_onnxruntime(path, inputs)["y"]
        assert np.abs(error[:, -4:]).max() < 0.02


def test_an_output_before_a_relu_keeps_its_range(tmp_path):
    calibrated(saved(tmp_path, FIRST + "r = Relu(c)\n y = Conv(r, w)", outputs="c, y", **WEIGHTS))


def test_the_scales_are_those_of_quantize_static(tmp_path):
    weights = RNG.normal(0, 0.1, (32, 32, 3, 3)).astype(np.float32)
    body = "c = Conv(x, w)\n r = Relu(c)\n y = Conv(r, other)"
    path = saved(tmp_path, body, "float[1, 32, 9, 9] x", w=weights, other=-weights)
    samples = [sample(formats.declared_inputs(path), n) for n in range(20)]
    reader = SimpleNamespace(get_next=partial(next, iter(samples), None))
    quantize_static(path, tmp_path / "theirs.onnx", reader, per_channel=True)
    ours, theirs = (
        {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        for model in (quantize(onnx.load(path), samples), onnx.load(tmp_path / "theirs.onnx"))
    )
    for name in ("w_quantized", "other_quantized"):
        assert np.abs(ours.pop(name).astype(int) - theirs.pop(name)).max() == 1
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("node", "shape", "weights_shape", "axis"),
    [
        ("Conv(x, w)", [1, 40, 3, 3], (7, 40, 3, 3), 0),
        ("Conv<group = 7>(x, w)", [1, 7, 5], (7, 1, 5), 0),
        ("Conv(x, w)", [1, 1, 4, 4], (7, 1, 4, 4), 0),
        ("Gemm<transB = 1>(x, w)", [1, 300], (7, 300), 0),
        ("Gemm(x, w)", [1, 300], (300, 7), 1),
        ("MatMul(x, w)", [1, 2, 50_000], (50_000, 7), 1),
    ],
)
def test_rounding_errors_cancel(tmp_path, node, shape, weights_shape, axis):
    weights = np.random.default_rng(0).normal(0, 1, weights_shape).astype(np.float32)
    rows = np.moveaxis(weights, axis, 0)
    rows[0], rows[1], rows[2] = 0, 0.3, rows[2].clip(0)  # Dead, all ties, and pruned.
    rows[1].flat[0] = 127
    path = saved(tmp_path, f"y = {node}", f"float{shape} x", w=weights)
    model = quantize(onnx.load(path), [sample(formats.declared_inputs(path))])
    found = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    kernels = (*rows.shape[:2], -1)
    steps = np.moveaxis(found["w_quantized"], axis, 0).reshape(kernels)
    errors = steps - rows.reshape(kernels) / found["w_scale"][:, None, None].astype(float)
    assert not steps[rows.reshape(kernels) == 0].any()
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(2)).max() < 1
    assert np.abs(errors.sum((1, 2))).max() < 0.55  # A half, and the scale's own rounding.


def test_balanced_rounding_beats_the_nearest_on_smooth_images(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 1, (16, 32, 3, 3)).astype(np.float32)
    weights[:, 0, 0, 0] = 30  # So that the weights' steps are the coarsest.
    path = saved(tmp_path, "y = Conv(x, w)", "float[1, 32, 6, 6] x", w=weights)
    x = rng.uniform(0, 1, (1, 32, 1, 1)) + rng.uniform(0, 0.1, (1, 32, 6, 6))
    inputs = {"x": x.astype(np.float32)}

    def error():
        graph = formats.read(path, calibration=[inputs]).graph
        return np.std(reference.run(graph, inputs)["y"] - run_onnxruntime(path, inputs)["y"])

    balanced = error()
    monkeypatch.setattr("gemmate.frontends.onnx.calibration.round_weights", lambda *_: None)
    assert balanced < error() / 2


def test_every_sample_counts_and_none_is_kept(tmp_path):
    path, x = saved(tmp_path, "y = Conv(x, w)", **WEIGHTS), np.ones((1, 4, 3, 5), np.float32)

    def peak_bytes(count):
        samples = ({"x": x * (255 if n == 5 else 1)} for n in range(count))
        tracemalloc.start()
        try:
            assert formats.read(path, calibration=samples).graph.inputs["x"].scale == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(6)  # Imports.
    assert peak_bytes(1000) < 2 * peak_bytes(40)


X = np.ones((1, 4, 3, 5), np.float32)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "a float model: .*`gemmate compile MODEL --calibrate FOLDER.FILE.npy`"),
        ([], "the calibration data is empty"),
        ({"x": X}, "calibration is a dict; it must be an iterable of samples"),
        ("photos/", "calibration is a str"),
        ([X], "sample 0: inputs are a ndarray"),
        ([{"x": X}, {"x": X[0]}], r"sample 1: input 'x' has shape \[4, 3, 5\]"),
        ([{"in": X}], r"sample 0: got the inputs \['in'\]"),
        ([{"x": X * np.nan}], "sample 0: input 'x' has NaN"),
        (repeat({"x": X * 3e38}, 2), "makes 'y' infinite or NaN"),
    ],
)
def test_bad_calibration(tmp_path, calibration, message):
    path = saved(tmp_path, "y = Conv(x, w)", w=np.ones((4, 4, 1, 1), np.float32))
    with pytest.raises(GemmateError, match=message):
        gemmate.compile(path, TINY, calibration=calibration)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (conv("x", "y"), "quantised already"),
        ("y = Softmax(x)", "none of its nodes can run on the accelerator"),
        (FIRST + "n = LRN<size = 3>(c)\n y = Conv(n, w)", "LRN 'n': unsupported operator"),
        (FIRST + "n = Odd(c)\n y = Hardmax(n)", "(?s)Odd 'n': unsupported.*Hardmax 'y': unsupp"),
        ("h = Cast<to = 10>(x)\n y = Conv(h, short)", "'short' has type float16; export the model"),
        ("y = Conv(x, dense)", "ONNX Runtime cannot"),
    ],
)
def test_a_model_that_calibration_cannot_help(tmp_path, body, message):
    with pytest.raises(GemmateError, match=message):
        gemmate.compile(saved(tmp_path, body, IMAGE, **WEIGHTS), TINY, calibration=[{"x": X}])
