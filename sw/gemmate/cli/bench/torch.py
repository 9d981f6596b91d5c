"""``gemmate bench torch``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import pretrained, torch_models

from ..reports import describe
from .cells import RUN_COLUMNS, Report, run_cells, table
from .request import Request, chosen

_CALIBRATIONS = {"Held out": "held_out", "As the demo": "as_demo"}


def measure(request: Request, progress: Progress) -> Report:
    names = chosen("network", request.network, torch_models.NETWORKS)
    return torch_models.measure(request.config, names, progress)


def show(report: Report) -> None:
    rows = [
        (run["name"], part, *run_cells(figures))
        for run in report["networks"]
        for part, figures in {**run["parts"], "Whole job": run}.items()
    ]
    table(["Network", "Layers"], RUN_COLUMNS, rows)
    click.echo(
        f"Simulated on {describe(report['config'])}, bit-exact with the golden device.\n"
        "MACs count taps on padding, which the array can skip, so utilization can pass 100%.\n"
        f"Photo: {pretrained.PHOTO_CREDIT}"
    )
    for run in report["networks"]:
        click.echo(
            f"{run['weights']}: class {run['top_class']}, and {run['float_top_class']} in float; "
            f"host ops: {', '.join(run['host_ops']) or 'none'}"
        )
    for run in report["networks"]:
        if "photos" in run:
            _show_photos(run["weights"], run["photos"])


def _show_photos(weights: str, photos: list[Report]) -> None:
    keys = _CALIBRATIONS.values()
    rows = [
        (row["photo"], str(row["float"]), f"{row['lead']:.2f}", *(str(row[key]) for key in keys))
        for row in photos
    ]
    same = (f"{sum(row[key] == row['float'] for row in photos)} of {len(photos)}" for key in keys)
    click.echo()
    table(["Photo"], ["Float", "Lead", *_CALIBRATIONS], [*rows, ("As in float", "", "", *same)])
    click.echo(
        f"Top classes of {weights}, in float and on the golden device.\n"
        "Lead is the float module's, in logits, over its second class.\n"
        f"Held out: calibrated on {len(torch_models.OTHER_PHOTOS)} other photos.\n"
        f"As the demo: calibrated on these photos, but for {pretrained.PHOTO}."
    )
