"""Bar charts, saved as SVG or PNG."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemmate.program.files import replacing
from gemmate_hw.spec.errors import GemmateError

from ..options import check_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".svg", ".png")
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
"""Okabe and Ito's, which stay apart for colour-blind readers."""
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.dpi": 150,
    "svg.fonttype": "none",
    "svg.hashsalt": "gemmate",  # The same figures give the same file.
}
_GROUP_HEIGHT = 0.8


@dataclass(frozen=True)
class Panel:
    """Each series has a value, or ``None``, for each group. ``label`` formats one."""

    axis: str
    series: Mapping[str, Sequence[float | None]]
    label: str


@dataclass(frozen=True)
class Chart:
    """Panels side by side, with a row of bars for each group. They share their series' names."""

    title: str
    groups: Sequence[str]
    panels: Sequence[Panel]


def check_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise GemmateError(f"cannot write {path}: its name must end in {' or '.join(_SUFFIXES)}")
    check_output(path, path.suffix.lower(), sources=[])


def save(chart: Chart, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names = list(chart.panels[0].series)
    inches = (
        max(2 + 3.5 * len(chart.panels), 7.5),
        1.4 + len(chart.groups) * (0.12 + 0.14 * len(names)),
    )
    with matplotlib.rc_context(_STYLE):
        figure = Figure(inches, layout="constrained")
        [row] = figure.subplots(1, len(chart.panels), sharey=True, squeeze=False)
        for axes, panel in zip(row, chart.panels, strict=True):
            _draw(axes, panel)
        row[0].set_yticks(range(len(chart.groups)), chart.groups)
        row[0].set_ylim(len(chart.groups) - 0.5, -0.5)
        figure.suptitle(chart.title)
        if len(names) > 1:
            figure.legend(row[0].containers, names, loc="outside lower center", ncols=len(names))
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), metadata={"Date": None})


def _draw(axes: Axes, panel: Panel) -> None:
    height = _GROUP_HEIGHT / len(panel.series)
    for number, values in enumerate(panel.series.values()):
        offset = (number + 0.5) * height - _GROUP_HEIGHT / 2
        known = {group + offset: value for group, value in enumerate(values) if value is not None}
        bars = axes.barh(list(known), list(known.values()), height, color=_COLOURS[number])
        axes.bar_label(bars, fmt=panel.label, padding=2, fontsize=7.5)
    axes.set_xlabel(panel.axis)
    axes.margins(x=0.15)
    axes.tick_params(axis="y", length=0)
