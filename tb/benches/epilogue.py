"""The epilogue against ``spec.arithmetic``, with new settings in every cycle."""

import cocotb
import numpy as np

from gemmate.program.elements import elements_of
from gemmate_hw.spec import arithmetic
from gemmate_hw.spec.arithmetic import MULTIPLIER_BITS, SHIFT_BITS, Rounding, signed_range, wrap
from gemmate_hw.spec.geometry import TABLE_INDEX_BITS, TABLES, Buffer
from gemmate_hw.spec.timing import EPILOGUE_CYCLES
from tb.bench import Bench, each
from tb.buffer_models import BufferModel
from tb.pins import get_each, set_each

SLICES = 500


def any_lane(bench):
    """A sum and its scale. Most such results saturate, or vanish."""
    scale = {
        "bias": bench.number(32),
        "multiplier": bench.number(MULTIPLIER_BITS, signed=False),
        "shift": bench.random.randrange(1 << SHIFT_BITS),
    }
    return bench.number(bench.geometry.sum_bits), scale


def visible_lane(bench):
    """The same, with a shift that brings the result near the range of an activation."""
    total, scale = any_lane(bench)
    size = abs((total + scale["bias"]) * scale["multiplier"]).bit_length()
    shift = size - bench.config.input_bits + bench.random.randint(-1, 4)
    return total, scale | {"shift": min(max(shift, 0), (1 << SHIFT_BITS) - 1)}


def tied_lane(bench):
    """A product on a half, or as near to one as can be, at the shift or at bit 31."""
    random, bits = bench.random, bench.config.input_bits
    shift = random.randint(1, 61 - bits)
    power = random.randint(max(shift + bits - 31, 0), min(shift - 1, MULTIPLIER_BITS - 1))
    product = (2 * random.randint(*signed_range(bits - 1)) + 1) << shift - 1
    if shift > MULTIPLIER_BITS:
        product += random.choice([0, 1, -1]) << MULTIPLIER_BITS - 1
    biased = (product >> power) + random.choice([0, 0, 1, -1, 1 << random.randrange(shift - power)])
    bias = bench.number(30)
    return biased - bias, {"bias": bias, "multiplier": 1 << power, "shift": shift}


def any_settings(bench):
    layout, random = bench.pins.settings.shape, bench.random
    settings = {
        name: bench.number(field.width, signed=field.shape.signed) for name, field in layout
    }
    return settings | {"rounding": random.choice(list(Rounding))}


def open_settings(bench, **chosen):
    """Random settings whose clamps hide nothing."""
    low, high = signed_range(bench.config.input_bits)
    clamps = {"low": low, "high": high, "add_low": low, "add_high": high}
    zero_point = bench.number(bench.config.input_bits - 2)
    return any_settings(bench) | clamps | {"output_zero_point": zero_point} | chosen


def residual_settings(bench):
    """The same, with factors and an offset that suit the shift."""
    shift = bench.random.randrange(1 << arithmetic.ADD_SHIFT_BITS)
    factor_bits = min(shift + 1, arithmetic.ADD_FACTOR_BITS)
    factors = {name: bench.number(factor_bits) for name in ("a_factor", "b_factor")}
    offset = bench.number(shift + bench.config.input_bits - 1)
    return open_settings(bench, add=1, lookup=0, add_shift=shift, add_offset=offset, **factors)


def model(bench, tables, settings, sums, scales, residuals):
    def column(name):
        return np.array([scale[name] for scale in scales])

    def clamp(values, prefix):
        return np.minimum(np.maximum(values, settings[f"{prefix}low"]), settings[f"{prefix}high"])

    bits, biased = bench.config.input_bits, np.array(sums) + column("bias")
    levels = arithmetic.rescale(biased, column("multiplier"), column("shift"), settings["rounding"])
    levels = clamp(levels + settings["output_zero_point"], "")
    if settings["add"]:
        constants = (settings[name] for name in ("a_factor", "b_factor", "add_offset", "add_shift"))
        levels = clamp(arithmetic.add_residual(levels, np.array(residuals), *constants), "add_")
    if settings["lookup"]:
        entries = levels - signed_range(bits)[0] >> max(bits - TABLE_INDEX_BITS, 0)
        levels = wrap(tables[settings["table"], entries].astype(np.int64), bits)
    return levels.tolist()


async def run(bench, make_settings, make_lane):
    pins, geometry = bench.pins, bench.geometry
    contents = bench.rng.integers(0, 256, geometry.size_bytes[Buffer.TABLE], np.uint8)
    tables = contents.view(elements_of(bench.config).activation).reshape(TABLES, -1)
    for port in pins.table:
        bench.add(BufferModel(geometry, Buffer.TABLE, contents).reader(port))
    cases = []
    for _ in range(SLICES):
        sums, scales = zip(*(make_lane(bench) for _ in pins.sums), strict=True)
        residuals = [bench.number(bench.config.input_bits) for _ in pins.sums]
        case = make_settings(), sums, scales, residuals
        cases.append((case, model(bench, tables, *case)))

    def drive(case):
        pins.settings.set(case[0])
        for lanes, values in zip((pins.sums, pins.scales, pins.residuals), case[1:], strict=True):
            set_each(lanes, values)

    await bench.pipeline(
        cases, drive=drive, sample=lambda: get_each(pins.results), latency=EPILOGUE_CYCLES
    )


@cocotb.test
@each("rounding", Rounding.__members__)
@each("products", ["ties", "random"])
async def rescale(dut, rounding, products):
    async with Bench(dut, "epilogue") as bench:
        chosen = {"rounding": Rounding[rounding], "add": 0, "lookup": 0}
        lane = tied_lane if products == "ties" else visible_lane
        await run(bench, lambda: open_settings(bench, **chosen), lane)


@cocotb.test
async def saturation(dut):
    async with Bench(dut, "epilogue") as bench:
        await run(bench, lambda: open_settings(bench, add=0, lookup=0), any_lane)


@cocotb.test
async def residual(dut):
    async with Bench(dut, "epilogue") as bench:
        await run(bench, lambda: residual_settings(bench), visible_lane)


@cocotb.test
async def table(dut):
    async with Bench(dut, "epilogue") as bench:
        await run(bench, lambda: residual_settings(bench) | {"lookup": 1}, visible_lane)


@cocotb.test
async def extreme_settings(dut):
    """Every field at any value, with clamps that may be narrow or cross."""
    async with Bench(dut, "epilogue") as bench:
        await run(bench, lambda: any_settings(bench), visible_lane)
