"""All the commands."""

from __future__ import annotations

import click

from . import bench, compile, export, inspect, run, setup, synth


@click.group(
    commands=[module.command for module in (setup, export, compile, run, inspect, synth, bench)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="gemmate", message="gemmate %(version)s")
def gemmate() -> None:
    """Generate a GEMM accelerator, compile networks for it, and run them in its RTL."""
