"""MaxPool and GlobalAveragePool."""

from __future__ import annotations

from gemmate.graph.model import Pool
from gemmate.graph.ports import INT8_MIN
from gemmate_hw.spec.arithmetic import Reduce

from ..arithmetic import Grid, requantize, single
from ..builder import device_shape
from .registry import Call, only, operator
from .values import Real, Value
from .windows import WINDOW_ATTRIBUTES, read_window


@operator("MaxPool", "x", ceil_mode=only(0, 1), storage_order=only(0, 1), **WINDOW_ATTRIBUTES)
def _max_pool(call: Call) -> Value:
    x, builder = call.real("x", rank=4), call.builder
    window = read_window(call, x.shape, tuple(call.attributes["kernel_shape"]), x.shape[1])

    def emit(grid: Grid, low: int) -> str:
        # Quantising keeps order, so a value that is on no grid yet can go straight to this one.
        source = x.grid or grid
        unchanged = source == grid and low == INT8_MIN
        pool = Pool(
            name=call.name,
            input=builder.view(call.name, x.quantize(source), device_shape(x.shape)),
            output=builder.tensor(call.name, device_shape(window.shape)),
            reduce=Reduce.MAX,
            kernel=window.kernel,
            strides=window.strides,
            dilations=window.dilations,
            pads=window.pads,
            zero_point=0 if unchanged else source.zero_point,
            requantize=None if unchanged else requantize(source.scale, grid, low),
        )
        return builder.add(pool)

    return Real(window.shape, emit, x.grid)


@operator("GlobalAveragePool", "x")
def _global_average_pool(call: Call) -> Value:
    x, builder = call.real("x", rank=4), call.builder
    n, channels, height, width = x.shape
    tensor, source = x.exact("x")
    tensor = builder.view(call.name, tensor, device_shape(x.shape))

    def emit(grid: Grid, low: int) -> str:
        divisor = Grid(float(single(grid.scale * height * width)), grid.zero_point)
        pool = Pool(
            name=call.name,
            input=tensor,
            output=builder.tensor(call.name, (n, 1, 1, channels)),
            reduce=Reduce.SUM,
            kernel=(height, width),
            zero_point=source.zero_point,
            requantize=requantize(source.scale, divisor, low),
        )
        return builder.add(pool)

    return Real((n, channels, 1, 1), emit)
