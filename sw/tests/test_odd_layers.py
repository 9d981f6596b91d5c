"""Odd layers from ONNX files, in RTL: bit-exact with golden, and within 1 LSB of ONNX Runtime."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

import gemmate
from configs import MODEL_CONFIGS
from onnx_models import QdqModel, lsb_error, run_onnxruntime


def conv(*args, **options):
    return lambda model, x: model.conv(x, *args, **options)


def max_pool(*args, **options):
    return lambda model, x: model.max_pool(x, *args, **options)


def dense(*args, **options):
    return lambda model, x: model.gemm(model.flatten(x), *args, **options)


def average(model, x):
    return model.global_average_pool(x)


def add(model, x):
    return model.add(x, model.input(x.value.shape, "other", scale=0.031, zero_point=83))


def residual(model, x):
    """The convolution weighs half as much as in its own output, so its 1 LSB cannot grow."""
    y = model.conv(x, x.value.shape[1], 3, pads=1)
    return model.add(x, y, scale=2 * y.scale, zero_point=5)


LAYERS = {
    "one of everything": ((1, 1, 1, 1), conv(1)),
    "one channel": ((1, 1, 9, 11), conv(1, 3, pads=1)),
    "thousands in": ((1, 3001, 2, 2), conv(3)),
    "thousands out": ((1, 3, 1, 2), conv(4099)),
    "thousands under a kernel": ((1, 1027, 3, 2), conv(2, 3, pads=1)),
    "1x1 image": ((1, 19, 1, 1), conv(21, 3, pads=1)),
    "long row": ((1, 3, 2, 1500), conv(2, (2, 3), pads=(0, 1, 0, 1))),
    "long column": ((1, 1, 4200, 1), conv(2, (15, 1), pads=(7, 0, 7, 0))),
    "kernel past a buffer": ((1, 2, 50, 49), conv(3, (49, 47))),
    "kernel past the image": ((1, 5, 2, 3), conv(6, 7, pads=3)),
    "oblong kernel": ((1, 1, 49, 10), conv(9, (10, 4), strides=2, pads=(4, 1, 5, 1))),
    "large stride": ((1, 3, 70, 90), conv(5, 3, strides=(33, 17))),
    "stride past the image": ((1, 6, 5, 5), conv(7, 2, strides=300)),
    "patches": ((1, 3, 33, 32), conv(10, 16, strides=16)),
    "uneven pads": ((1, 5, 8, 7), conv(9, 3, strides=2, pads=(0, 0, 1, 1))),
    **{
        f"{side} pad alone": ((1, 3, 4, 5), conv(5, 3, pads=[2 * (i == at) for i in range(4)]))
        for at, side in enumerate(["top", "left", "bottom", "right"])
    },
    "pads past the kernel": ((1, 3, 3, 3), conv(5, 2, pads=(5, 0, 3, 9))),
    "dilated": ((1, 3, 13, 15), conv(5, 3, dilations=(2, 5), strides=(3, 2), pads=(2, 1, 0, 4))),
    "batch": ((5, 7, 6, 5), conv(11, 3, pads=1, relu=True)),
    "large batch": ((301, 3, 2, 2), conv(2, 2, pads=(1, 0, 0, 1))),
    "weight zero points": ((2, 9, 5, 5), conv(7, 3, pads=1, weight_zero_point=True)),
    "one scale, no bias": ((1, 9, 5, 5), conv(7, 3, per_channel=False, bias=None)),
    "dense from thousands": ((1, 5003, 1, 1), dense(5)),
    "dense to thousands": ((1, 1, 1, 1), dense(2001)),
    "dense on a batch of images": ((7, 5, 3, 4), dense(13, transB=0)),
    "max of one channel": ((1, 1, 11, 9), max_pool(3, strides=2, pads=1)),
    "max of thousands": ((1, 2501, 3, 2), max_pool(2)),
    "max of a 1x1 image": ((1, 5, 1, 1), max_pool(3, pads=1)),
    "max of a long row": ((1, 3, 2, 1700), max_pool((2, 5), strides=(1, 3))),
    "max past a buffer": ((1, 3, 50, 47), max_pool((48, 47))),
    "max with uneven pads": ((3, 7, 8, 9), max_pool((3, 2), strides=(2, 5), pads=(0, 1, 2, 0))),
    "max rounded up": ((1, 5, 8, 10), max_pool(3, strides=2, ceil_mode=1)),
    "average of a 1x1 image": ((1, 7, 1, 1), average),
    "average of thousands": ((1, 2049, 2, 3), average),
    "average past a buffer": ((2, 1, 75, 71), average),
    "add of one element": ((1, 1, 1, 1), add),
    "add past a buffer": ((3, 7, 17, 19), add),
    "residual": ((2, 11, 9, 10), residual),
    "relu": ((2, 3, 31, 29), lambda model, x: model.relu(x)),
    "reshape": ((2, 6, 5, 7), lambda model, x: model.reshape(x, (1, 7, 10, 6))),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a layer's model, its file and ONNX Runtime's outputs. Every other model is uint8."""

    @cache
    def save(name):
        (shape, layer), seed = LAYERS[name], list(LAYERS).index(name)
        model = QdqModel(seed, (np.int8, np.uint8)[seed % 2])
        model.output(layer(model, model.input(shape)))
        path = model.save(tmp_path_factory.mktemp("layer") / "model.onnx")
        return model, path, run_onnxruntime(path, model.inputs)

    return save


@pytest.fixture(scope="module", params=MODEL_CONFIGS)
def devices(request):
    with ExitStack() as stack:
        config = MODEL_CONFIGS[request.param]
        yield [stack.enter_context(gemmate.open_device(n, config)) for n in ("verilator", "golden")]


@pytest.mark.parametrize("name", LAYERS)
def test_odd_layer(name, devices, saved):
    model, path, expected = saved(name)
    program = gemmate.compile(path, devices[0].config)
    rtl, golden = (device.run(program, model.inputs).outputs for device in devices)
    np.testing.assert_array_equal(rtl["output"], golden["output"])
    assert lsb_error(model.scales, rtl, expected) <= 1
