"""``gemmate run``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from gemmate_hw.spec.config import Config

from .options import FILE, check_output, config_option, config_was_given, json_option, memory_option
from .text import print_json, printable

if TYPE_CHECKING:
    from gemmate_hw.spec.arithmetic import Array

_TOP_VALUES = 5


@click.command("run")
@click.argument("model", type=FILE)
@click.option(
    "--input",
    "input_path",
    metavar="FILE",
    type=FILE,
    required=True,
    help="A .npy, a .npz with an array for each input's name, or an image.",
)
@click.option("-o", "--output", metavar="FILE.npz", type=FILE, help="Save the outputs, by name.")
@click.option(
    "--device",
    "device_name",
    metavar="NAME",
    default="verilator",
    show_default=True,
    help="verilator (the RTL) or golden (numpy).",
)
@memory_option
@config_option
@json_option
def command(
    model: Path,
    input_path: Path,
    output: Path | None,
    device_name: str,
    memory: str | None,
    config: Config,
    as_json: bool,
) -> None:
    """Run a quantised ONNX model or a .gmx program.

    Without --config, a .gmx runs on the accelerator that it was compiled for.
    """
    from gemmate.api import programs
    from gemmate.api.device import check_hardware, open_device

    from .display import BUILDING, progress_bar, spinner
    from .inputs import read_inputs, write_outputs
    from .reports import print_run_report, run_report

    if output:
        check_output(output, ".npz", sources=[model, input_path])
    if model.suffix.lower() == ".gmx":
        with spinner("Reading the program"):
            program = programs.load(model)
        config = config if config_was_given() else program.config
        check_hardware(program.config, config)  # Before a simulator is built for nothing.
    else:
        with spinner("Compiling"):
            program = programs.compile(model, config)
    inputs = read_inputs(input_path, program.inputs)
    with (
        progress_bar("Running", before=BUILDING if device_name == "verilator" else "") as progress,
        open_device(device_name, config, memory=memory, progress=progress) as device,
    ):
        result = device.run(program, inputs)
    if output:
        write_outputs(output, result.outputs)

    report = run_report(device_name, device.config, program, result)
    if as_json:
        print_json(report)
        return
    print_run_report(report)
    for name, values in result.outputs.items():
        click.echo(printable(f"{name}: {values.dtype} {list(values.shape)}, {_summary(values)}"))


def _summary(values: Array) -> str:
    """The largest values of a vector, which are a classifier's answers, or else the range."""
    if values.squeeze().ndim != 1:
        return f"from {values.min():g} to {values.max():g}"
    flat = values.ravel()
    top = (-flat.astype(float)).argsort(kind="stable")[:_TOP_VALUES]
    return "largest: " + ", ".join(f"[{index}] {flat[index]:g}" for index in top)
