"""A run as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

from pathlib import Path

import jinja2

from gemmate.flows.measures import arrays_text, milliseconds
from gemmate.program.files import replacing
from gemmate.program.program import image_of
from gemmate_hw.spec.errors import printable
from gemmate_hw.spec.memory import resolve_memory

from .figures import Figures, job_figures, layer_figures, port_figures
from .roofline import Roofline
from .run import Run
from .waits import MEANINGS, states_of


def write_page(path: Path, run: Run) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        printable=printable, number="{:,}".format, share=_share, error=_error
    )
    figures = layer_figures(run)
    page = environment.get_template("page.html.jinja").render(
        run=run,
        config=run.config,
        arrays=arrays_text(run.config),
        ports=port_figures(run),
        memory=resolve_memory(run.config.memory),
        milliseconds=milliseconds(run.activity.cycles, run.config),
        job=job_figures(run),
        layers=list(zip(image_of(run.program).layers, figures, strict=True)),
        roofline=Roofline(run.config, figures),
        meanings={state: MEANINGS[state] for state in states_of(run.config.cores)},
    )
    with replacing(path) as file:
        file.write(page.encode())


def _share(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"


def _error(figures: Figures) -> str:
    """Of the prediction: as a share of the cycles, unless that is too small to show."""
    excess = figures.predicted_cycles - figures.cycles
    if not excess:
        return "exact"
    share = excess / figures.cycles
    return f"{share:+.1%}" if abs(share) >= 0.001 else f"off by {abs(excess):,}"
