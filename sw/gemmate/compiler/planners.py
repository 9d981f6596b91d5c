"""Our planner, and three baselines that are restrictions of its search.

Each takes the tilings of a layer that fit the buffers, and says which of them it allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError, brief

from .tiling import Loop

if TYPE_CHECKING:
    from .search.space import Tilings

Planner: TypeAlias = "Callable[[Tilings], Array]"

DEFAULT_PLANNER = "gemmate"
_OUTPUT_STATIONARY = Loop.PIXELS, Loop.CHANNELS, Loop.REDUCTION


def _gemmate(t: Tilings) -> Array:
    return np.ones(len(t), bool)


def _smartshuttle(t: Tilings) -> Array:
    """The largest tensor is the one that stays. Its tile grows first, as far as it can."""
    work = t.work
    inputs, outputs = math.prod(work.input_shape), math.prod(work.output_shape)
    weights = math.prod(work.whole[3:])
    if outputs >= max(inputs, weights):
        order, sizes = _OUTPUT_STATIONARY, (t.channels, t.pixels, t.depth)
    elif weights >= inputs:
        order, sizes = (Loop.CHANNELS, Loop.REDUCTION, Loop.PIXELS), (t.depth, t.channels, t.pixels)
    else:
        order, sizes = (Loop.PIXELS, Loop.REDUCTION, Loop.CHANNELS), (t.depth, t.pixels, t.channels)
    return _with_whole_rows(t, t.follow(order), *sizes)


def _ma(t: Tilings) -> Array:
    """As few parts of the reduction as fit, so that partial outputs are read back least."""
    return _with_whole_rows(t, -t.trips[Loop.REDUCTION])


def _zhang(t: Tilings) -> Array:
    return _with_whole_rows(t, t.follow(_OUTPUT_STATIONARY))


def _with_whole_rows(t: Tilings, *wishes: Array) -> Array:
    """Whole rows and whole kernels, or as much of each as fits; then the most of each wish."""
    if not t.work.depth:
        return _gemmate(t)  # The baselines are about convolutions.
    row, width = t.work.row, t.columns.outputs
    rows = np.where(width % row == 0, row, np.minimum(width, row - 1))
    allowed = _gemmate(t)
    for wish in (rows, t.rows.taps * t.columns.taps, *wishes):
        allowed &= wish == wish[allowed].max()
    return allowed


BASELINES: dict[str, Planner] = {"smartshuttle": _smartshuttle, "ma": _ma, "zhang": _zhang}
PLANNERS: dict[str, Planner] = {DEFAULT_PLANNER: _gemmate, **BASELINES}


def check_planner(name: object) -> None:
    if not isinstance(name, str) or name not in PLANNERS:
        raise GemmateError(f"planner = {brief(name)}: must be one of {', '.join(PLANNERS)}")
