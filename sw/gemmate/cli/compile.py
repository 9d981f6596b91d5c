"""``gemmate compile``."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gemmate_hw.spec.config import Config

from .options import (
    FILE,
    check_output,
    config_option,
    config_was_given,
    json_option,
    memory_option,
    was_given,
)
from .planning import compile_model, planning_options, tune_model
from .preparation import Preparation, preparation_options
from .sources import Source, source_options
from .text import print_json, print_line

if TYPE_CHECKING:
    from gemmate.flows.bundle.files import Bundle
    from gemmate.graph.host import Step
    from gemmate.program.program import Program


@click.command("compile")
@click.option("-o", "--output", metavar="FILE.gmx", type=FILE, help="The program to write.")
@click.option(
    "--bundle",
    "folder",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="Write a memory image, a test and a C driver, for a target with no Python. "
    "MODEL may then be a .gmx.",
)
@source_options
@preparation_options
@planning_options
@click.option(
    "--robust",
    is_flag=True,
    help="Plan for a memory that the host contends for, so that the time varies less.",
)
@memory_option
@config_option
@json_option
def command(
    source: Source,
    output: Path | None,
    folder: Path | None,
    preparation: Preparation,
    planner: str,
    tune: bool,
    mode: str | None,
    robust: bool,
    memory: str | None,
    config: Config,
    as_json: bool,
) -> None:
    """Compile an ONNX or TFLite model, and print each layer's plan."""
    from gemmate.api.arguments import with_memory
    from gemmate.flows.bundle.files import bundle, claiming

    from .display import spinner
    from .reports import print_program_report, program_report

    if not output and not folder:
        raise click.UsageError("give -o FILE.gmx, --bundle DIR, or both")
    with claiming(folder) if folder else nullcontext():
        if output:
            check_output(output, ".gmx", sources=source.files)
        if source.is_program:
            program, config = _load(source.path, preparation, config)
            config = with_memory(config, memory)
        else:
            config = with_memory(config, memory)
            program = _compile(source, preparation, config, planner, mode, tune=tune, robust=robust)
        report = program_report(program, config)
        if folder:
            with spinner("Bundling"):
                bundled = bundle(program, config, source.path.stem)
                bundled.write(folder)
            report["bundle"] = _bundle_report(bundled, folder)
        if output:
            program.save(output)
    if as_json:
        print_json(report)
        return
    print_program_report(report)
    if folder:
        _print_bundle_report(report["bundle"])


def _compile(
    source: Source,
    preparation: Preparation,
    config: Config,
    planner: str,
    mode: str | None,
    *,
    tune: bool,
    robust: bool,
) -> Program:
    from gemmate.api.programs import check_robust
    from gemmate.compiler.network import check_widths

    check_robust(robust, tunes=tune)
    check_widths(config)
    calibration = source.calibration(preparation)
    preparation.check_used(calibration)
    model = source.read(calibration)
    program = compile_model(source.path, model, config, planner, mode, robust=robust)
    return tune_model(source.path, model, config, planner, mode) if tune else program


def _load(path: Path, preparation: Preparation, config: Config) -> tuple[Program, Config]:
    """A stored program, and the hardware that it is to run on."""
    from gemmate.api.backends import check_hardware
    from gemmate.api.programs import load

    from .display import spinner

    for option in ("output", "planner", "tune", "mode", "robust"):
        if was_given(option):
            raise click.UsageError(
                f"{path} is compiled already; --{option} needs an ONNX or TFLite model"
            )
    preparation.check_used()
    with spinner("Reading the program"):
        program = load(path)
    if not config_was_given():
        return program, program.config
    check_hardware(program.config, config, str(path))
    return program, config


def _bundle_report(bundled: Bundle, folder: Path) -> dict[str, Any]:
    return {
        "model": bundled.symbol,
        "memory_bytes": bundled.memory_bytes,
        "files": [str(folder / name) for name in bundled.files],
        "host_before": _names(bundled.ends.before),
        "host_after": _names(bundled.ends.after),
    }


def _names(steps: list[Step]) -> list[str]:
    """Those of the steps' nodes; or if they only convert, of their operations."""
    names = [step.node for step in steps if step.node] or [type(x.op).__name__ for x in steps]
    return list(dict.fromkeys(names))


def _print_bundle_report(report: dict[str, Any]) -> None:
    click.echo()
    for path in report["files"]:
        print_line(path)
    click.echo(f"{report['model']} needs {report['memory_bytes']:,} bytes of contiguous memory")
    for when in ("before", "after"):
        if names := report[f"host_{when}"]:
            print_line(
                f"Left to your code {when} the job, as {report['model']}.h lists: "
                + ", ".join(names)
            )
