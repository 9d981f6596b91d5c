"""``gemmate bench resnet18``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import resnet18

from ..reports import describe
from .cells import RUN_COLUMNS, Report, count, run_cells, table
from .charts import Chart, Panel
from .request import Request

_VTA_COLUMNS = dict(zip(("VTA, board", "VTA, simulated"), resnet18.VTA_KEYS, strict=True))


def measure(request: Request, progress: Progress) -> Report:
    return resnet18.measure(request.config, progress)


def show(report: Report) -> None:
    common = [layer["name"] for layer in report["layers"] if layer["vta_rtl_cycles"]]
    named = {
        **{layer["name"]: layer for layer in report["layers"]},
        f"{common[0]} to {common[-1]}": report["common"],
        "All": report,
        "Whole network": report["whole"],
    }
    rows = [
        (
            name,
            count(run.get("times")),
            *run_cells(run),
            *(count(run.get(key)) for key in _VTA_COLUMNS.values()),
        )
        for name, run in named.items()
    ]
    table(["Layer"], ["Times", *RUN_COLUMNS, *_VTA_COLUMNS], rows)
    click.echo(
        f"Simulated on {describe(report['config'])}, bit-exact, with random weights.\n"
        "Each layer is a job of its own. The whole network is one, with its pooling and adds.\n"
        "VTA's cycles are for 16x16: measured on an Ultra96, and simulated on the ultra96 memory.\n"
        "Simulated cycles are not board measurements."
    )


def chart(report: Report) -> Chart:
    layers, keys = report["layers"], {"Gemmate, simulated": "cycles", **_VTA_COLUMNS}
    series = {
        name: [layer[key] and layer[key] / 1000 for layer in layers] for name, key in keys.items()
    }
    return Chart(
        f"ResNet-18 on {describe(report['config'])}, beside VTA's 16x16\n"
        f"The whole network, as one job: {report['whole']['cycles']:,} simulated cycles",
        [layer["name"] for layer in layers],
        [Panel("Thousands of cycles", series, "{:,.0f}")],
    )
