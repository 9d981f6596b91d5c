"""``gemmate bench cores``."""

from __future__ import annotations

from dataclasses import replace

import click

from gemmate.api.arguments import with_memory
from gemmate.devices.backend import Progress
from gemmate.flows.bench import cores
from gemmate.flows.bench.ports import FAST_MEMORY, PORT_COUNTS
from gemmate_hw.spec.config import Config

from ..reports import describe
from .cells import Report, count, table
from .charts import Chart, Panel
from .request import Request, chosen

_ON_PRESETS = "resnet18"


def measure(request: Request, progress: Progress) -> Report:
    """Unless a config is given, the cores have every port and a DRAM that can feed them."""
    names = chosen("network", request.network, [*cores.WORKLOADS, _ON_PRESETS])
    config, presets = request.config, {"given": request.config}
    if not request.config_given:
        memory = request.memory or FAST_MEMORY
        config = replace(config, memory=memory, memory_ports=max(PORT_COUNTS))
        presets = {x: with_memory(Config.load(x), request.memory) for x in cores.PRESETS}
    scaled = [name for name in names if name != _ON_PRESETS]
    return cores.measure(config, scaled, presets if _ON_PRESETS in names else {}, progress)


def show(report: Report) -> None:
    if report["runs"]:
        figures = ["Convolutions", "Utilization", "Speed-up", "Dense", "All", "Overall", "Error"]
        table(["Network", "Cores"], figures, map(_row, report["runs"]))
        click.echo(f"Cycles simulated, bit-exact. {_hardware(report)}.")
        click.echo("Speed-ups are over one core. The error is the prediction's, for a job alone.")
    if report["presets"]:
        click.echo()
        rows = [
            (
                run["name"],
                describe(run["config"]),
                count(run["cycles"]),
                f"{run['utilization']:.1%}",
                _error(run),
            )
            for run in report["presets"]
        ]
        table(["Config", "ResNet-18, simulated on"], ["Cycles", "Utilization", "Error"], rows)


def chart(report: Report) -> Chart:
    runs = [run for run in report["runs"] if run["cores"] > 1]
    if not runs:
        series = {"ResNet-18": [run["cycles"] / 1e6 for run in report["presets"]]}
        names = [run["name"] for run in report["presets"]]
        return Chart("ResNet-18, simulated", names, [Panel("Million cycles", series, "{:.2f}")])
    groups = list(dict.fromkeys(run["name"] for run in runs))

    def panel(axis: str, key: str) -> Panel:
        found = {(f"{x['cores']} cores, {x['mode']}", x["name"]): x[key] for x in runs}
        series = {team: [found.get((team, name)) for name in groups] for team, _ in found}
        return Panel(axis, series, "{:.2f}")

    panels = [
        panel("Speed-up of the convolutions", "convolution_speedup"),
        panel("With the dense layers", "speedup"),
    ]
    return Chart(f"Cores, simulated. {_hardware(report)}", groups, panels)


def _row(run: Report) -> tuple[str, ...]:
    team = f"{run['cores']} {run['mode'] or ''}" + f", {run['jobs']} jobs" * (run["jobs"] > 1)
    return (
        run["name"],
        team,
        count(run["convolution_cycles"]),
        f"{run['convolution_utilization']:.1%}",
        f"{run['convolution_speedup']:.3f}",
        count(run["dense_cycles"]),
        count(run["cycles"]),
        f"{run['speedup']:.3f}",
        _error(run),
    )


def _error(run: Report) -> str:
    return "" if run["error"] is None else f"{abs(run['error']):.3%}"


def _hardware(report: Report) -> str:
    config = report["config"]
    return f"Each is {describe({**config, 'cores': 1})}, on {config['memory_ports']} ports in all"
