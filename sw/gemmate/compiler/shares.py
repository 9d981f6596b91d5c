"""A part of a layer's outputs, as a layer of its own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gemmate.graph.model import window_span

from .layer import Layer, Place, can_pool
from .shapes import Axis, Box, Pooling, overlap, strides_of


def share(layer: Layer, outputs: Box) -> Layer | None:
    """``None`` if it would read only padding, or its pooling could not stay fused.

    Where a fused pooling's windows straddle two shares, both compute those pixels.
    """
    work, stored, pool = layer.work, outputs, None
    if layer.pool:
        pool = share(layer.pool, outputs)
        if not (pool and can_pool(pool.work)):
            return None
        outputs = _read(layer.pool, outputs)
    read = _read(layer, outputs)
    if not all(read):
        return None

    def part(place: Place, box: Box, strides: tuple[int, ...]) -> Place:
        offset = sum(items.start * stride for items, stride in zip(box, strides, strict=True))
        return Place(place.storage, place.offset + offset, tuple(map(len, box)), strides)

    source = part(layer.source, read, work.source_strides)
    result = part(layer.result, stored, work.result_strides)
    residual = layer.residual and part(layer.residual, outputs, work.residual_strides)
    rows, columns = map(_part_of_axis, (work.rows, work.columns), outputs[1:3], read[1:3])
    work = replace(
        work,
        images=len(outputs[0]),
        rows=rows,
        columns=columns,
        channels=len(outputs[3]),
        pool=Pooling.of(pool.work) if pool else None,
        source_layout=strides_of(source.shape, source.strides),
        result_layout=strides_of(result.shape, result.strides),
        residual_layout=residual and strides_of(residual.shape, residual.strides),
    )
    return replace(
        layer,
        macs=0 if any(items.start for items in stored) else layer.macs,
        work=work,
        source=source,
        result=result,
        residual=residual,
        pool=pool,
        nodes=(),
        **_constants(layer, outputs[3]),
    )


def _read(layer: Layer, outputs: Box) -> Box:
    work = layer.work
    rows, columns = map(_pixels_read, (work.rows, work.columns), outputs[1:3])
    return outputs[0], rows, columns, range(work.depth) if work.depth else outputs[3]


def _pixels_read(axis: Axis, outputs: range) -> range:
    if len(outputs) == axis.outputs:
        return range(axis.pixels)
    first, last = (outputs[end] * axis.stride - axis.pad for end in (0, -1))
    return overlap(range(first, last + window_span(axis.taps, axis.dilation)), range(axis.pixels))


def _part_of_axis(axis: Axis, outputs: range, pixels: range) -> Axis:
    pad = axis.pad + pixels.start - outputs.start * axis.stride
    return axis._replace(pixels=len(pixels), outputs=len(outputs), pad=pad)


def _constants(layer: Layer, channels: range) -> dict[str, Any]:
    """In a layer with no weights, all channels are alike."""
    if not layer.work.weighted:
        return {}
    own = slice(channels.start, channels.stop)
    fields: dict[str, Any] = {}
    if isinstance(layer.weights, Place):
        fields["weights"] = layer.weights.select(2, channels)
    elif layer.weights is not None:
        fields["weights"] = layer.weights[own]

    def cut(values: Any) -> Any:
        return np.broadcast_to(values, layer.work.channels)[own]

    if layer.weight_zero_points is not None:
        fields["weight_zero_points"] = cut(layer.weight_zero_points)
    if how := layer.requantize:
        bias, multiplier, shift = map(cut, (how.bias, how.multiplier, how.shift))
        fields["requantize"] = replace(how, bias=bias, multiplier=multiplier, shift=shift)
    return fields
