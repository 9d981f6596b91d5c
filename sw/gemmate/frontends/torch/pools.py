"""Adaptive average pools whose windows differ in size, or overlap. ONNX has no such pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def _as_products(x: torch.Tensor, sizes: Sequence[int]) -> Any:
    """A matrix product along each pooled axis."""
    axes = len(sizes)
    if not any(before % after for before, after in zip(x.shape[-axes:], sizes, strict=True)):
        return NotImplemented
    for after in reversed(sizes):
        before = x.shape[-1]
        i, o = torch.arange(before)[:, None], torch.arange(after)
        overlaps = (((i + 1) * after > o * before) & (i * after < (o + 1) * before)).float()
        x = (x @ (overlaps / overlaps.sum(0))).movedim(-1, -axes)
    return x


DECOMPOSITIONS = {
    torch.ops.aten.adaptive_avg_pool1d.default: _as_products,
    torch.ops.aten.adaptive_avg_pool2d.default: _as_products,
}
