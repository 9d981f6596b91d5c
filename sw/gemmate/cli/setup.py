"""``gemmate setup``."""

from __future__ import annotations

import click

from gemmate_hw.spec.config import Config

from .options import config_option, config_was_given
from .text import print_line


@click.command("setup")
@click.option("--synth", is_flag=True, help="Install Yosys too.")
@config_option
def command(synth: bool, config: Config) -> None:
    """Install Verilator into the cache, unless PATH has a new enough one.

    With --config, also build that accelerator's simulator, which its first run would otherwise do.
    """
    from gemmate.devices.verilator.build import harness_library
    from gemmate.devices.verilator.tracing import compressors
    from gemmate.tools.install import install
    from gemmate.tools.programs import VERILATOR, YOSYS, locate

    from .display import spinner

    for tool in (VERILATOR, YOSYS) if synth else (VERILATOR,):
        found = locate(tool)
        if not found:
            click.echo(f"Installing {tool.name} {tool.pinned_version} from conda-forge", err=True)
            found = install(tool)
            if tool is VERILATOR:
                compressors(found)  # So that `run --waves` needs no network later.
        print_line(f"{tool.name} {found.version}: {found.executable}")
    if config_was_given():
        with spinner("Building the simulator"):
            library = harness_library(config)
        print_line(f"simulator: {library}")
