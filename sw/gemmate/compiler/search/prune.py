"""From all the tilings of a layer to the few that are worth scheduling."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmate.program.program import Pruning
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config

from ..planners import PLANNERS
from ..shapes import Work
from ..tiling import Tiling
from .actions import Action, Cost, Operand, Space
from .costs import CostModel
from .estimate import Estimate, estimate
from .footprints import Footprints
from .space import Tilings, enumerate_tilings, lanes_of

MAX_STREAM_INSTRUCTIONS = 1_000_000
"""In a compiled program, as estimated from its plan. Tokens are not counted."""
INSTRUCTIONS_SCHEDULED = 40_000
"""Over all the survivors of a layer, which bounds the time that they take."""

_SURVIVORS = range(4, 33)
_CYCLES_A_SURVIVOR = 2_000
"""A short layer has little to gain, and gets fewer survivors."""
_MARGIN = 1.15
"""A tiling whose estimate is this many times the best is taken to be slower."""


class Candidate(NamedTuple):
    """A tiling, with all that its schedule follows from."""

    tiling: Tiling
    lanes: int
    spaces: dict[Operand, Space]
    costs: dict[Action, Cost]
    instructions: int
    """An estimate, without tokens."""
    estimated_cycles: float
    code_share: float
    charge_cycles: float


class Survivors(NamedTuple):
    candidates: list[Candidate]
    """By their estimates, the fastest first."""
    pruning: Pruning


@lru_cache(maxsize=1024)
def survivors(config: Config, work: Work, planner: str) -> Survivors:
    """None only for a fused pooling that no tiling has room for."""
    tilings = enumerate_tilings(config, work)
    total = int(tilings.orders.sum())
    # The first order needs the least room, but for a pooling's halo.
    if not work.pool:
        tilings = tilings[Footprints(config, tilings).fit()]
    tilings = tilings.in_every_order()
    tilings = tilings[Footprints(config, tilings).fit()]
    fitting = len(tilings)
    if not fitting:
        return Survivors([], Pruning(overflow=total))
    tilings = tilings[PLANNERS[planner](tilings)]

    footprints = Footprints(config, tilings)
    demands = CostModel(config, tilings, footprints).demands()
    figures = estimate(config, demands, footprints.spaces)
    chosen = _choose(tilings, figures)
    candidates = [
        Candidate(
            tilings.tiling(index, bool(footprints.spills[index])),
            lanes_of(config, work),
            {operand: Space(*_at(index, space)) for operand, space in footprints.spaces.items()},
            {action: Cost(*_at(index, demand.cost)) for action, demand in demands.items()},
            round(figures.instructions[index]),
            *_at(index, (figures.cycles, figures.code_share, figures.charge_cycles)),
        )
        for index in chosen
    ]
    pruning = Pruning(
        overflow=total - fitting,
        baseline=fitting - len(tilings),
        **_reasons(figures, chosen),
        scheduled=len(chosen),
    )
    return Survivors(candidates, pruning)


def _choose(tilings: Tilings, figures: Estimate) -> list[int]:
    """The best estimates. Estimates err alike for like tilings, so each family has its turn."""
    too_long = figures.instructions > max(MAX_STREAM_INSTRUCTIONS, figures.instructions.min())
    scores = np.where(too_long, np.inf, figures.cycles + figures.charge_cycles)
    best = scores.argmin()
    wanted = np.clip(scores[best] // _CYCLES_A_SURVIVOR, _SURVIVORS[0], _SURVIVORS[-1])
    count = int(np.clip(INSTRUCTIONS_SCHEDULED // figures.instructions[best], 1, wanted))
    near = np.flatnonzero(scores <= scores[best] * _MARGIN)
    near = near[scores[near].argsort(kind="stable")]
    families = np.stack([tilings.order[near], tilings.channels[near], tilings.depth[near]])
    leaders = near[np.sort(np.unique(families, axis=1, return_index=True)[1])]
    chosen = dict.fromkeys([*leaders[: count // 2], *near[:count]])
    return sorted(map(int, list(chosen)[:count]), key=lambda index: scores[index])


def _reasons(figures: Estimate, chosen: list[int]) -> dict[str, int]:
    """Why the others take longer than the best estimate."""
    bar = figures.cycles[chosen[0]]
    pruned = np.ones(len(figures.cycles), bool)
    pruned[chosen] = False
    underfill = pruned & (figures.array_cycles > bar)
    bursts = pruned & ~underfill & (figures.transfer_cycles > bar) & (figures.useful_cycles <= bar)
    masks = {"underfill": underfill, "bursts": bursts, "starve": pruned & ~underfill & ~bursts}
    return {reason: int(mask.sum()) for reason, mask in masks.items()}


def _at(index: int, columns: tuple[Array | float, ...]) -> list[Any]:
    return [x[index].item() if isinstance(x, np.ndarray) and x.ndim else x for x in columns]
