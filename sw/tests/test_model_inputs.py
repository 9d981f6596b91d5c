"""A model's inputs: their sizes, those that are constants, and what the source runtime gives."""

import numpy as np
import onnx
import pytest

import gemmate
from configs import TINY
from gemmate import GemmateError
from gemmate.frontends import formats
from gemmate.graph import reference
from onnx_models import run_onnxruntime
from text_models import CONSTANTS, IMAGE, conv, matching_runtime, parsed, rounded, sample, saved

LAYER = conv("x", "y")
SYMBOLIC = "float[batch, 4, height, width] x"


def test_a_symbolic_batch_is_one_unless_it_is_given(tmp_path):
    body = conv("x", "c") + rounded("other", "r") + "m = Mul(c, r)\n" + rounded("m", "y")
    path = saved(tmp_path, body, "float[n, 4, 3, 5] x, float[n, 4, 1, 1] other")
    for shapes, batch in ((None, 1), ({"x": [3, 4, 3, 5]}, 3)):
        graph = matching_runtime(path, shapes=shapes)
        for ports in (graph.interface.inputs, formats.declared_inputs(path, shapes)):
            assert [port.shape for port in ports.values()] == [(batch, 4, 3, 5), (batch, 4, 1, 1)]


@pytest.mark.parametrize("inputs", [SYMBOLIC, "float[] x"])
@pytest.mark.parametrize("name", ["x", ""])
def test_other_sizes_must_be_given(tmp_path, inputs, name):
    path = saved(tmp_path, LAYER, inputs)
    with pytest.raises(GemmateError, match=r"input 'x' .* --shape 'x=.*', or shapes="):
        formats.read(path)
    assert matching_runtime(path, shapes={name: (2, 4, 1, 7)}).outputs["y"].shape == (2, 4, 1, 7)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (1, 5, 3, 3)}, r"\[1, 5, 3, 3\], but the model declares \['batch', 4, 'height'"),
        ({"x": (1, 4, 3)}, "but the model declares"),
        ({"x": (1, 4, 0, 3)}, "every size must be at least 1"),
        ({"x": (1, 4, 2**40, 2**70)}, "the limit is"),
        ({"x": (1, 4, 3.0, 3)}, "must be an integer"),
        ({"y": (1, 4, 3, 3)}, r"'y' is not an input; the inputs are \['x'\]"),
        ((1, 4, 3, 3), "must be a dict"),
    ],
)
def test_bad_shapes(tmp_path, shapes, message):
    with pytest.raises(GemmateError, match=message):
        gemmate.compile(saved(tmp_path, LAYER, SYMBOLIC), TINY, shapes=shapes)


def test_unused_inputs_are_taken_and_ignored(tmp_path):
    graph = matching_runtime(saved(tmp_path, LAYER, f"int64[2] a, {IMAGE}, float[3] b"))
    assert (list(graph.interface.inputs), list(graph.inputs)) == (["a", "x", "b"], ["x"])


def test_weights_and_scales_that_are_inputs(tmp_path):
    path = saved(tmp_path, LAYER, f"int8[4, 4, 1, 1] wq, {IMAGE}, float s")
    assert formats.constant_inputs(path) == ["wq", "s"]
    inputs = sample(formats.declared_inputs(path))
    constants = {name: CONSTANTS[name] for name in ("wq", "s")}
    with pytest.raises(GemmateError, match=r"'s' must be .*--constants FILE.npz.*constants="):
        gemmate.compile(path, TINY, constants={"wq": constants["wq"]})
    with pytest.raises(GemmateError, match="every input is given as a constant; only 'wq', 's'"):
        gemmate.compile(path, TINY, constants=inputs | constants)
    gemmate.compile(path, TINY, constants=constants).save(tmp_path / "model.gmx")
    program = gemmate.load(tmp_path / "model.gmx")
    assert list(program.inputs) == ["x"]
    expected = run_onnxruntime(path, inputs | constants, fused=False)  # Fused, x86 may saturate.
    with gemmate.open_device("golden", TINY) as device:
        for given in (inputs, inputs | constants):
            np.testing.assert_equal(device.run(program, given).outputs, expected)
        with pytest.raises(GemmateError, match="input 's' differs from the constant"):
            device.run(program, inputs | {"s": np.float32(1)})


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"s": 0.5}, "constant 's' has type float64; expected float32"),
        ({"s": np.float32([1, 2])}, r"has shape \[2\], but the model declares \[\]"),
        ({"t": 1}, "'t' is not an input"),
        ({"s": [[1], [1, 2]]}, "is not an array"),
        ([1], "must be a dict"),
    ],
)
def test_bad_constants(tmp_path, constants, message):
    with pytest.raises(GemmateError, match=message):
        gemmate.compile(saved(tmp_path, LAYER, f"{IMAGE}, float s"), TINY, constants=constants)


def test_the_host_refuses_inputs_as_the_device_does(tmp_path):
    graph = formats.read(saved(tmp_path, "a = Sub(x, each)\n" + conv("a", "y"))).graph
    x = sample(graph.interface.inputs)["x"]
    np.testing.assert_equal(*(reference.run(graph, {"x": v}) for v in (x, x.astype(">f4"))))
    for bad, message in ((x[0], "has shape"), (x * np.nan, "has NaN"), (x > 0, "has type")):
        with pytest.raises(GemmateError, match=f"input 'x' {message}"):
            reference.run(graph, {"x": bad})


QOPERATORS = """
    q = QuantizeLinear(x, s, z)
    a = QLinearConv(q, s, z, wq, ws, wz, s, z)
    b = QLinearConv(a, s, z, wq, ws, wz, s, z)
    y = DequantizeLinear(b, s, z)
"""


@pytest.mark.parametrize("body", [conv("x", "c") + conv("c", "y"), QOPERATORS])
@pytest.mark.parametrize("zero_point", [np.int8(3), np.uint8(131)])
def test_the_runtime_gives_every_tap_without_saturating(tmp_path, body, zero_point):
    """Large weights and inputs overflow the 16-bit sums of x86 kernels that lack VNNI."""
    weights = np.full((4, 4, 1, 1), 127, np.int8)
    proto = parsed(body, z=zero_point, wq=weights, wz=np.int8(0), ws=np.float32(0.0019))
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    model = formats.read(path)
    inputs = sample(model.graph.interface.inputs)
    expected = model.runtime.run(inputs)
    tensors = reference.evaluate(model.plain, model.plain.interface.start(inputs).arrays)
    assert len(model.taps) >= 3
    for tap in model.taps:
        held = tap.view.nest.gather(tensors[tap.view.tensor], tap.view.shape)
        found = (held.astype(int) + 128 * (tap.dtype == np.uint8)).astype(tap.dtype)
        np.testing.assert_array_equal(found, expected[tap.source], strict=True)
    np.testing.assert_array_equal(reference.run(model.graph, inputs)["y"], expected["y"])
