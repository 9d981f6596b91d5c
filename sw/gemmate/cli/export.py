"""``gemmate export``."""

from __future__ import annotations

from pathlib import Path

import click

from gemmate_hw.spec.config import Config

from .options import config_option
from .text import print_line


@click.command("export")
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The folder to write into.",
)
@config_option
def command(output: Path, config: Config) -> None:
    """Write the Verilog, its IP packages, a C header and the register map."""
    from gemmate.flows.export import export

    from .display import spinner

    with spinner("Generating the Verilog"):
        paths = export(config, output)
    for path in paths:
        print_line(str(path))
