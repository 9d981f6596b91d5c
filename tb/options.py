"""What the testbench's commands have in common."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from gemmate_hw.spec.presets import DEFAULT_PRESET

from . import ROOT

command = click.command(
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
config_option = click.option(
    "--config", "source", default=DEFAULT_PRESET, help="A preset, or a TOML file."
)


def out_option(name: str, text: str) -> Any:
    """``--out``, a folder that is ``build/<name>`` by default."""
    return click.option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        default=ROOT / "build" / name,
        show_default=f"build/{name}",
        help=text,
    )
