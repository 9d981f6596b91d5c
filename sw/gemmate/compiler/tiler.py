"""Chooses each layer's tiling: the cheapest of a short list that fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice

from gemmate.program.pools import round_up
from gemmate_hw.spec.config import Config

from .cost import CostModel, Estimate
from .shapes import Layout, Tile, Tiling, Work, ceil_div

_SIZES_TRIED = 4
"""On each loop over pixels, counting down from the largest that fits."""
_REDUCTIONS_TRIED = 6


@lru_cache(maxsize=1024)
def choose_tiling(config: Config, work: Work) -> tuple[Tiling, Estimate]:
    """There is always one: a config's rules leave room for two tiles of a single step."""
    model = CostModel(config, work)
    judged = ((tiling, model.estimate(tiling)) for tiling in _candidates(config, work, model))
    return min(judged, key=lambda pair: pair[1])


def _candidates(config: Config, work: Work, model: CostModel) -> Iterator[Tiling]:
    whole = work.whole
    least = Tile(1, 1, 1, min(model.lanes, whole.channels), 1, 1, 1)

    def fitting(tiles: Iterable[Tile], most: int | None) -> Iterator[Tile]:
        return islice((tile for tile in tiles if model.fits(_tightest(work, tile))), most)

    def along(tile: Tile, loop: str, most: int = _SIZES_TRIED) -> Iterator[Tile]:
        sizes = _sizes(getattr(whole, loop), 1)
        return fitting((tile._replace(**{loop: size}) for size in sizes), most)

    reductions = [
        fitting((Tile(*least[:4], *sizes) for sizes in order), _REDUCTIONS_TRIED)
        for order in _reductions(whole, config.block_in)
    ]
    for reduction in dict.fromkeys(chain(*reductions)):
        sizes = _sizes(whole.channels, model.lanes)
        for vector in fitting((reduction._replace(channels=size) for size in sizes), None):
            for row in along(vector, "columns"):
                for image in along(row, "rows"):
                    whole_image = image[1:3] == whole[1:3]
                    for tile in along(image, "images") if whole_image else [image]:
                        yield from _tilings(work, tile, model)


def _tilings(work: Work, tile: Tile, model: CostModel) -> Iterator[Tiling]:
    """A tile's layouts and loop orders."""
    tight = _tightest(work, tile)
    tilings = [tight]
    if tight.columns.step != 1:
        # Gaps shorter than a line cost less to load than to skip.
        dense = tight._replace(columns=Layout(work.columns, 1))
        tilings += filter(model.fits, [dense])
    yield from tilings
    if work.depth and tile.channels < work.channels and tile[:3] != work.whole[:3]:
        yield from (tiling._replace(weights_outer=True) for tiling in tilings)


def _tightest(work: Work, tile: Tile) -> Tiling:
    rows = Layout.tightest(work.rows, tile.rows, tile.kernel_rows)
    columns = Layout.tightest(work.columns, tile.columns, tile.kernel_columns)
    return Tiling(tile, rows, columns, weights_outer=False)


def _reductions(whole: Tile, block_in: int) -> list[list[tuple[int, int, int]]]:
    """Ever smaller parts of the reduction: cutting the channels first, and cutting them last."""
    height, width, depth = whole[4:]
    heights, widths, depths = _halves(height, 1), _halves(width, 1), _halves(depth, block_in)
    return [
        [
            *((height, width, size) for size in depths),
            *((size, width, depths[-1]) for size in heights[1:]),
            *((1, size, depths[-1]) for size in widths[1:]),
        ],
        [
            *((size, width, depth) for size in heights),
            *((1, size, depth) for size in widths[1:]),
            *((1, 1, size) for size in depths[1:]),
        ],
    ]


def _halves(extent: int, unit: int) -> list[int]:
    """``extent``, then about half as much each time, in multiples of ``unit`` and down to it."""
    sizes = [extent]
    while sizes[-1] > unit:
        sizes.append(round_up(ceil_div(sizes[-1], 2), unit))
    return sizes


@lru_cache(maxsize=1024)
def _sizes(extent: int, unit: int) -> list[int]:
    """Sizes in falling order: even shares of ``extent`` and, for channels, powers of two.

    Those keep the runs of a transfer on the edges of lines.
    """
    third = min(round_up(ceil_div(extent, 3), unit), extent)
    sizes = {*_halves(extent, unit), *_halves(third, unit)}
    if unit > 1:
        sizes.update(unit << power for power in range((extent // unit).bit_length()))
    return sorted(sizes, reverse=True)
