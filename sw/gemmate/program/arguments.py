"""Checks on the plain values that users pass to the assembler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from gemmate.graph.ports import MAX_RANK
from gemmate_hw.spec.errors import GemmateError

_T = TypeVar("_T")


def integer(what: str, value: Any, limits: tuple[int, int] | None = None) -> int:
    """``value`` as an int. ``limits`` are the least and the greatest allowed."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise GemmateError(f"{what} = {value!r:.80}: must be an integer")
    if limits and not limits[0] <= value <= limits[1]:
        raise GemmateError(f"{what} = {value}: must be from {limits[0]} to {limits[1]}")
    return int(value)


def integers(what: str, values: Any) -> tuple[int, ...]:
    """A tuple of ints, from one int or from a sequence."""
    items = values if isinstance(values, tuple | list | range) else (values,)
    if len(items) > MAX_RANK:
        raise GemmateError(f"{what} has {len(items)} axes; the limit is {MAX_RANK}")
    return tuple(integer(what, item) for item in items)


def shape_of(shape: Any) -> tuple[int, ...]:
    sizes = integers("shape", shape)
    if min(sizes, default=1) < 1:
        raise GemmateError(f"shape = {sizes}: every size must be at least 1")
    return sizes


def dtype_of(dtype: Any) -> np.dtype[Any]:
    """A little-endian integer type."""
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError):
        raise GemmateError(f"dtype = {dtype!r:.80}: not a numpy type") from None
    if parsed.kind not in "iu" or parsed.byteorder == ">":
        raise GemmateError(f"dtype = {parsed}: must be a little-endian integer type")
    return parsed


def array_of(what: str, values: Any) -> np.ndarray[Any, Any]:
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise GemmateError(f"{what} is not an array: {error}") from None


def choice(what: str, value: Any, options: Mapping[str, _T]) -> _T:
    if not isinstance(value, str) or value not in options:
        raise GemmateError(f"{what} = {value!r:.80}: must be one of {', '.join(options)}")
    return options[value]


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise GemmateError(f"{what} = {value!r:.80}: must be a string")
    return value
