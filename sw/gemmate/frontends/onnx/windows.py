"""The attributes that Conv and the pools share."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import AttributeProto

from gemmate.graph.model import Pads, Pair, Shape, window_positions, window_span
from gemmate.graph.rules import MAX_WINDOW, check_range, check_size
from gemmate_hw.spec.errors import GemmateError

from .registry import Attribute, Call, only

WINDOW_ATTRIBUTES = {
    "auto_pad": only("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "kernel_shape": Attribute(AttributeProto.INTS, ()),
    "strides": Attribute(AttributeProto.INTS, (1, 1)),
    "dilations": Attribute(AttributeProto.INTS, (1, 1)),
    "pads": Attribute(AttributeProto.INTS, (0, 0, 0, 0)),
}


@dataclass(frozen=True)
class Window:
    """A sliding window with explicit pads, and the NCHW shape of its result."""

    kernel: Pair
    strides: Pair
    dilations: Pair
    pads: Pads
    shape: Shape


def read_window(
    call: Call, source: tuple[int, ...], kernel: tuple[int, ...], channels: int
) -> Window:
    """The window over an NCHW ``source``, with ``auto_pad`` and ``ceil_mode`` turned into pads."""
    given = {**call.attributes, "kernel_shape": kernel}
    for key, length, least in (
        ("kernel_shape", 2, 1),
        ("strides", 2, 1),
        ("dilations", 2, 1),
        ("pads", 4, 0),
    ):
        if len(given[key]) != length:
            raise GemmateError(f"{key} = {list(given[key])}: must have {length} items")
        check_range(key, given[key], least, MAX_WINDOW)
    strides, dilations, mode = tuple(given["strides"]), tuple(given["dilations"]), given["auto_pad"]
    if mode != "NOTSET" and any(given["pads"]):
        raise GemmateError(f"has both auto_pad = {mode!r} and pads = {given['pads']}")

    def pads_along(axis: int) -> Pair:
        size, stride = source[axis + 2], strides[axis]
        span = window_span(kernel[axis], dilations[axis])
        if mode.startswith("SAME"):
            total = max((size - 1) // stride * stride + span - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            return before, total - before
        before, after = given["pads"][axis::2]
        if given.get("ceil_mode"):
            last_start = -((span - size - before - after) // stride) * stride
            if last_start >= size + before:  # No window may start in the far padding.
                last_start -= stride
            after = max(last_start + span - size - before, 0)
        return before, after

    (top, bottom), (left, right) = pads_along(0), pads_along(1)
    window = ((kernel[0], kernel[1]), strides, dilations, (top, left, bottom, right))
    shape = (source[0], channels, *window_positions((source[2], source[3]), *window))
    if min(shape[2:]) < 1:
        raise GemmateError(
            f"the {list(kernel)} window overhangs the padded {list(source[2:])} image"
        )
    check_size("the output", shape)
    return Window(*window, shape)
