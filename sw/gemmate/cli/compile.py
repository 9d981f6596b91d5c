"""``gemmate compile``."""

from __future__ import annotations

from pathlib import Path

import click

from gemmate_hw.spec.config import Config

from .options import FILE, check_output, config_option, json_option, memory_option
from .planning import compile_model, planning_options, tune_model
from .text import print_json


@click.command("compile")
@click.argument("model", type=FILE)
@click.option(
    "-o", "--output", metavar="FILE.gmx", type=FILE, required=True, help="The program to write."
)
@planning_options
@memory_option
@config_option
@json_option
def command(
    model: Path,
    output: Path,
    planner: str,
    tune: bool,
    memory: str | None,
    config: Config,
    as_json: bool,
) -> None:
    """Compile a quantised ONNX model, and print each layer's plan."""
    from gemmate.api.arguments import with_memory

    from .reports import print_program_report, program_report

    check_output(output, ".gmx", sources=[model])
    config = with_memory(config, memory)
    program = compile_model(model, config, planner)
    if tune:
        program = tune_model(model, config, planner)
    program.save(output)
    (print_json if as_json else print_program_report)(program_report(program))
