from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmate
from configs import RTL_CONFIGS, TINY
from gemmate.compiler.matmul import compile_matmul
from random_graphs import configs

INT32_MAX = (1 << 31) - 1


def operand(rng, shape, bits, unsigned=False):
    """Random values that include the least and the greatest."""
    low = 0 if unsigned else -(1 << bits - 1)
    values = rng.integers(low, low + (1 << bits), shape, "uint16" if unsigned else "int16")
    values.flat[:1], values.flat[-1:] = low, low + (1 << bits) - 1
    return values


def check(device, a, b):
    c, expected = device.matmul(a, b), a.astype(np.int64) @ b.astype(np.int64)
    wide = 16 in (device.config.input_bits, device.config.weight_bits)
    assert (c.shape, c.dtype) == (expected.shape, np.int64 if wide else np.int32)
    np.testing.assert_array_equal(c, expected)


@pytest.fixture
def golden():
    with gemmate.open_device("golden", TINY) as device:
        yield device


@settings(max_examples=80)
@given(
    configs(bits=(4, 8, 16)),
    st.tuples(*[st.sampled_from([17, 1, 3, 64, 150])] * 3),
    st.tuples(st.booleans(), st.booleans()),
)
def test_every_width_and_sign_is_exact(config, sizes, unsigned):
    (m, k, n), rng = sizes, np.random.default_rng(sizes)
    a = operand(rng, (min(m, 40), k), config.input_bits, unsigned[0])
    b = operand(rng, (k, n), config.weight_bits, unsigned[1])
    with gemmate.open_device("golden", config) as device:
        check(device, a, b)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 4, 5), (5,)),
        ((2, 4, 5), (2, 5, 3)),
        ((2, 1, 3, 4, 5), (6, 3, 5, 7)),
        ((1, 2, 4, 5), (3, 1, 5, 7)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0,), (0,)),
        ((1, 4, 5), (0, 5, 3)),
    ],
    ids=str,
)
def test_shapes_follow_numpy(golden, shapes):
    rng = np.random.default_rng(0)
    check(golden, *(operand(rng, shape, 8) for shape in shapes))


def test_any_integer_type_and_any_strides(golden):
    values = np.arange(60).reshape(6, 10)
    for dtype in ("int8", "uint8", ">i4", "int64", "uint64"):
        check(golden, values.astype(dtype)[::-1, ::2], values.astype(dtype).T[:5])
    assert golden.matmul([[1, -2]], [[3], [4]]).tolist() == [[-5]]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((2, 3)), np.ones((3, 2), int), "a has type float64"),
        ([[1, 2]], [[1, 2]], "a's 2 columns must match b's 1 rows"),
        (np.ones((2, 1, 1), int), np.ones((3, 1, 1), int), "do not broadcast"),
        (1, [1], "at least one axis"),
        ([[1], [1, 2]], [1], "a "),
        ([128], [1], "a holds 128; input_bits = 8 takes -128 to 127"),
        ([1], [-129], "b holds -129; weight_bits = 8"),
        ([1], np.uint16([256]), "b holds 256"),
        (np.ones((1 << 16, 1), np.int8), np.ones((1, 1 << 16), np.int8), "result.*limit"),
        (np.ones((1 << 20, 1, 1), np.int8), np.ones((1 << 20, 1, 1), np.int8), "instructions"),
    ],
)
def test_bad_operands_are_refused(golden, a, b, message):
    with pytest.raises(gemmate.GemmateError, match=f"matmul: .*{message}"):
        golden.matmul(a, b)


def test_only_results_that_do_not_fit_are_refused():
    a = np.full((1 << 17) + 1, -128, np.int8)
    b = a.copy()
    a[-1], b[-1] = 1, -1
    with gemmate.open_device("golden", "ultra96") as device:
        assert device.matmul(a, b) == INT32_MAX
        b[-1] = 0
        with pytest.raises(gemmate.GemmateError, match="2,147,483,648; 32-bit sums"):
            device.matmul(a, b)


@pytest.mark.parametrize("name", ["golden", "verilator"])
def test_partial_sums_may_wrap(name):
    a = np.full(300_000, -128, np.int8)
    b = np.repeat(np.int8([-128, 127]), 150_000)
    with gemmate.open_device(name, TINY) as device:
        check(device, a, b)


def test_48_bit_sums_have_their_own_limit():
    a = np.full(1 << 17, -(1 << 15), np.int16)
    with gemmate.open_device("golden", replace(TINY, input_bits=16, weight_bits=16)) as device:
        check(device, a[1:], a[1:])
        with pytest.raises(gemmate.GemmateError, match="48-bit sums"):
            device.matmul(a, a)


@pytest.mark.parametrize("name", RTL_CONFIGS)
def test_in_rtl(name):
    config, rng = RTL_CONFIGS[name], np.random.default_rng(1)
    with gemmate.open_device("verilator", config) as device:
        for m, k, n, unsigned in [(1, 1, 1, 0), (33, 47, 29, 0), (5, 2500, 7, 0), (19, 301, 9, 1)]:
            a = operand(rng, (m, k), config.input_bits, unsigned)
            check(device, a, operand(rng, (k, n), config.weight_bits, unsigned))


def test_transfers_hide_behind_a_large_product():
    rng = np.random.default_rng(2)
    a, b = operand(rng, (96, 256), 8), operand(rng, (256, 96), 8)
    job = compile_matmul(a, b, TINY)
    with gemmate.open_device("verilator", TINY) as device:
        result = device.run(job.program, job.inputs)
    np.testing.assert_array_equal(job.product(result.outputs), a.astype(int) @ b)
    assert 0.95 < result.layers[0].macs / (16 * result.cycles) < 1
