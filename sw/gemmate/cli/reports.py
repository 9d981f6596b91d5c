"""What the commands say about a program and a run: as JSON, and as text made from that JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from gemmate.api.result import Result
from gemmate.flows.measures import milliseconds, traffic_bytes, utilization
from gemmate.graph.ports import Port
from gemmate.program.program import CONSTANTS_REGION, SCRATCH_REGION, Program, image_of
from gemmate_hw.spec.config import Config, config_to_dict

from .display import print_table
from .text import print_line


def program_report(program: Program) -> dict[str, Any]:
    image = image_of(program)
    return {
        "config": config_to_dict(program.config),
        "inputs": _ports(program.inputs),
        "outputs": _ports(program.outputs),
        "macs": sum(layer.macs for layer in image.layers),
        "instructions": len(image.instructions),
        "code_bytes": len(image.code),
        "constant_bytes": image.regions[CONSTANTS_REGION].size_bytes,
        "scratch_bytes": image.regions[SCRATCH_REGION].size_bytes,
        "layers": [
            {"name": layer.name, "kind": layer.kind, "macs": layer.macs, "plan": layer.plan}
            for layer in image.layers
        ],
    }


def print_program_report(report: Mapping[str, Any]) -> None:
    rows = [
        (str(number), layer["name"], layer["kind"], f"{layer['macs']:,}", layer["plan"])
        for number, layer in enumerate(report["layers"])
    ]
    if rows:
        print_table(("#", "Layer", "Kind", "MACs", "Plan"), rows, numeric=("#", "MACs"))
        click.echo()
    for side in ("input", "output"):
        for name, port in report[f"{side}s"].items():
            print_line(f"{side} {name}: {port['dtype']} {port['shape']}")
    click.echo(f"{report['macs']:,} MACs on a {_array(report['config'])} array")
    click.echo(
        f"{report['instructions']:,} instructions in {report['code_bytes']:,} bytes, "
        f"{report['constant_bytes']:,} bytes of constants, {report['scratch_bytes']:,} of scratch"
    )


def run_report(device: str, config: Config, program: Program, result: Result) -> dict[str, Any]:
    """On a device that keeps no time, every measured figure is ``None``."""
    macs = sum(layer.macs for layer in result.layers)
    return {
        "device": device,
        "config": config_to_dict(config),
        "outputs": _ports(program.outputs),
        "cycles": result.cycles,
        "predicted_cycles": None,
        "milliseconds": milliseconds(result.cycles, config),
        "macs": macs,
        "utilization": utilization(macs, result.cycles, config),
        "read_bytes": traffic_bytes(result.counters, "read"),
        "write_bytes": traffic_bytes(result.counters, "write"),
        "host_ops": [],  # The compiler refuses a node that the accelerator cannot run.
        "layers": [
            asdict(layer) | {"utilization": utilization(layer.macs, layer.cycles, config)}
            for layer in result.layers
        ],
        "counters": result.counters,
    }


def print_run_report(report: Mapping[str, Any]) -> None:
    if report["cycles"] is None:
        click.echo(f"{report['macs']:,} MACs; the {report['device']} device counts no cycles")
        return
    rows = [
        (str(number), layer["name"], layer["kind"], *cycle_cells(layer))
        for number, layer in enumerate(report["layers"])
    ]
    rows.append(("", "All", "", *cycle_cells(report)))
    print_table(("#", "Layer", "Kind", *CYCLE_COLUMNS), rows, numeric=("#", *CYCLE_COLUMNS))
    config = report["config"]
    click.echo(
        f"\nSimulated on {describe(config)}: "
        f"{report['milliseconds']:,.3f} ms at {config['clock_mhz']:g} MHz"
    )
    click.echo(f"DRAM: {report['read_bytes']:,} bytes read, {report['write_bytes']:,} written")


CYCLE_COLUMNS = ("MACs", "Cycles", "Utilization")


def cycle_cells(figures: Mapping[str, Any]) -> tuple[str, str, str]:
    """The cells under ``CYCLE_COLUMNS``."""
    share = f"{figures['utilization']:.1%}" if figures["utilization"] else ""
    return f"{figures['macs']:,}", f"{figures['cycles']:,}", share


def describe(config: Mapping[str, Any]) -> str:
    """What a cycle figure must be quoted with."""
    memory = config["memory"] if isinstance(config["memory"], str) else "config's own"
    return f"a {_array(config)} array with the {memory} memory"


def _array(config: Mapping[str, Any]) -> str:
    return f"{config['block_in']}x{config['block_out']}"


def _ports(ports: Mapping[str, Port]) -> dict[str, Any]:
    return {name: {"shape": list(p.shape), "dtype": p.dtype.name} for name, p in ports.items()}
