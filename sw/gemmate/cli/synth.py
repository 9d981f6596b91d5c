"""``gemmate synth``."""

from __future__ import annotations

from dataclasses import asdict

import click

from gemmate_hw.spec.config import Config

from .options import config_option, json_option
from .text import print_json


@click.command("synth")
@config_option
@json_option
def command(config: Config, as_json: bool) -> None:
    """Count LUTs, flip-flops, DSPs and block RAM with Yosys."""
    from gemmate.flows.synth import SYNTHESIS, synthesize

    from .display import print_table, spinner

    with spinner("Synthesising; this takes minutes"):
        used = synthesize(config)
    if as_json:
        print_json(asdict(used))
        return
    luts = f"{used.lut_logic:,} logic, {used.lut_ram:,} RAM, {used.lut_shift:,} shift registers"
    rows = [
        ("LUT", f"{used.lut:,}", luts),
        ("FF", f"{used.ff:,}", ""),
        ("DSP", f"{used.dsp:,}", f"{used.dsp_array:,} in the array, {used.dsp_other:,} outside it"),
        ("BRAM36", f"{used.bram36:,g}", ""),
    ]
    print_table(("Resource", "Used", "Of which"), rows, numeric=("Used",))
    click.echo(f"From Yosys, `{SYNTHESIS}`. Vivado's counts will differ.")
