"""``gemmate bench ports``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import ports
from gemmate.flows.measures import arrays_text
from gemmate_hw.spec.config import config_from_dict

from .cells import RUN_COLUMNS, Report, run_cells, table
from .charts import Chart, Panel
from .request import Request


def measure(request: Request, progress: Progress) -> Report:
    memories = dict.fromkeys([request.config.memory, request.memory or ports.FAST_MEMORY])
    return ports.measure(request.config, list(memories), progress)


def show(report: Report) -> None:
    rows = [
        (
            run["name"],
            _memory(run),
            str(run["memory_ports"]),
            *run_cells(run),
            f"{run['speedup']:.3f}",
        )
        for run in report["runs"]
    ]
    table(["Workload", "Memory"], ["Ports", *RUN_COLUMNS, "Speed-up"], rows)
    click.echo(f"Simulated on {_hardware(report)}, bit-exact. Speed-ups are over one port.")


def chart(report: Report) -> Chart:
    series: dict[str, list[float]] = {}
    for run in report["runs"]:
        name = "1 port" if run["memory_ports"] == 1 else f"{run['memory_ports']} ports"
        series.setdefault(name, []).append(100 * run["utilization"])
    groups = dict.fromkeys(f"{run['name']}\n{_memory(run)} memory" for run in report["runs"])
    title = f"Memory ports, simulated on {_hardware(report)}"
    return Chart(title, list(groups), [Panel("Utilization, %", series, "{:.1f}")])


def _memory(run: Report) -> str:
    return run["memory"] if isinstance(run["memory"], str) else "config's own"


def _hardware(report: Report) -> str:
    config = config_from_dict(report["config"])
    return f"{arrays_text(config)} with {config.bus_bits}-bit ports"
