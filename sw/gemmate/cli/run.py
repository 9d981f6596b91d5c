"""``gemmate run``."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gemmate_hw.spec.config import Config

from .options import (
    FILE,
    check_outputs,
    config_option,
    config_was_given,
    json_option,
    memory_option,
    was_given,
)
from .planning import compile_model, planning_options, tune_model
from .text import print_json, print_line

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
@click.option(
    "--check",
    is_flag=True,
    help="Compare the RTL with the golden device, and name the first instruction that differs.",
)
@click.option("--waves", metavar="FILE.fst", type=FILE, help="Record the RTL's signals.")
@click.option("--layer", metavar="NAME|NUMBER", help="With --waves: only this layer.")
@click.option(
    "--cycles",
    metavar="FROM:TO",
    callback=lambda _context, _option, text: None if text is None else _cycle_range(text),
    help="With --waves: only these cycles of the job. Either end may be left out.",
)
@click.option("--trace", metavar="FILE", type=FILE, help="Write a Perfetto trace of the RTL.")
@click.option(
    "--report",
    "page",
    metavar="FILE.html",
    type=FILE,
    help="Write a page of each layer's cycles, traffic and waits in the RTL.",
)
@planning_options
@memory_option
@config_option
@json_option
def command(
    model: Path,
    input_path: Path,
    output: Path | None,
    device_name: str,
    check: bool,
    waves: Path | None,
    layer: str | None,
    cycles: tuple[int, int | None] | None,
    trace: Path | None,
    page: Path | None,
    planner: str,
    tune: bool,
    memory: str | None,
    config: Config,
    as_json: bool,
) -> None:
    """Run a quantised ONNX model or a .gmx program.

    Without --config, a .gmx runs on the accelerator that it was compiled for.
    """
    from gemmate.api import programs
    from gemmate.api.arguments import with_memory
    from gemmate.api.device import check_hardware, open_device
    from gemmate.compiler.cycles.model import predict

    from .display import BUILDING, progress_bar, spinner
    from .inputs import read_inputs, write_outputs
    from .reports import print_run_report, run_report

    if not waves and (layer is not None or cycles):
        raise click.UsageError(f"{'--cycles' if cycles else '--layer'} needs --waves FILE.fst")
    if layer is not None and cycles:
        raise click.UsageError("give --layer or --cycles, not both")
    needing_rtl = {
        "--waves": waves,
        "--check": check,
        "--trace": trace,
        "--report": page,
        "--tune": tune,
    }
    for flag, given in needing_rtl.items():
        if given and device_name != "verilator":
            raise click.UsageError(f"{flag} needs the RTL: leave out --device {device_name}")
    check_outputs({".npz": output, ".fst": waves, ".html": page, "": trace}, [model, input_path])
    if trace:
        from gemmate.flows.profile.trace import check_replaceable

        check_replaceable(trace)
    if model.suffix.lower() == ".gmx":
        if tune or was_given("planner"):
            flag = "--tune" if tune else "--planner"
            raise click.UsageError(f"{flag} needs a model: a .gmx is planned already")
        with spinner("Reading the program"):
            program = programs.load(model)
        config = with_memory(config if config_was_given() else program.config, memory)
        check_hardware(program.config, config, str(model))  # Before a simulator is built in vain.
    else:
        config = with_memory(config, memory)
        program = compile_model(model, config, planner)
    inputs = read_inputs(input_path, program.inputs)
    if tune:
        program = tune_model(model, config, planner)
    activity, recorded = None, None
    if waves or trace or page:
        from gemmate.api.observed import run_observed
        from gemmate.api.waves import Waves, Window

        recorder = Waves(program, config, waves, Window(program, layer, cycles)) if waves else None
        watch = bool(trace or page)
        result, activity, recorded = run_observed(
            program, inputs, config, progress_bar, check=check, watch=watch, waves=recorder
        )
    else:
        with (
            progress_bar("Running", before=BUILDING if device_name == "verilator" else "") as bar,
            open_device(device_name, config, progress=bar) as device,
        ):
            result = device.run(program, inputs, check=check)
    if output:
        write_outputs(output, result.outputs)
    with spinner("Predicting the cycles"):
        prediction = predict(program, config)
    if activity:
        from gemmate.flows.profile.page import write_page
        from gemmate.flows.profile.run import Run
        from gemmate.flows.profile.trace import write_trace

        run = Run(model.name, program, config, result, prediction, activity)
        for path, write in ((trace, write_trace), (page, write_page)):
            if path:
                with spinner("Drawing the run"):
                    write(path, run)

    report = run_report(device_name, config, program, result, prediction)
    report["checked"] = check
    report["waves"] = recorded and {"path": str(waves), "from": recorded.start, "to": recorded.stop}
    report["trace"], report["report"] = trace and str(trace), page and str(page)
    if as_json:
        print_json(report)
        return
    print_run_report(report)
    for name, values in result.outputs.items():
        print_line(f"{name}: {values.dtype} {list(values.shape)}, {_summary(values)}")
    if check:
        click.echo("Checked: all of DRAM equals the golden device's")
    if recorded:
        print_line(f"Waves: cycles {recorded.start:,} to {recorded.stop:,} in {waves}")
    if trace:
        print_line(f"Trace: {trace}, for https://ui.perfetto.dev")
    if page:
        print_line(f"Report: {page}")


def _cycle_range(text: str) -> tuple[int, int | None]:
    """Numbers may hold commas, as the tables print them."""
    found = re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", text.replace(",", "").replace("_", ""))
    if not found:
        raise click.BadParameter(f"{text!r} must be FROM:TO, as in 1000:2000")
    start, stop = int(found[1] or 0), int(found[2]) if found[2] else None
    if stop is not None and stop <= start:
        raise click.BadParameter(f"{text} is empty: TO must be greater than FROM")
    return start, stop


def _summary(values: Array) -> str:
    """The largest values of a vector, which are a classifier's answers, or else the range."""
    if values.squeeze().ndim != 1:
        return f"from {values.min():g} to {values.max():g}"
    flat = values.ravel()
    top = (-flat.astype(float)).argsort(kind="stable")[:_TOP_VALUES]
    return "largest: " + ", ".join(f"[{index}] {flat[index]:g}" for index in top)
