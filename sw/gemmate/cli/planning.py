"""Compiling a model, as ``compile`` and ``run`` both do."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gemmate.compiler.planners import DEFAULT_PLANNER, PLANNERS
from gemmate_hw.spec.config import Config

if TYPE_CHECKING:
    from gemmate.program.program import Program

_planner_option = click.option(
    "--planner",
    type=click.Choice(list(PLANNERS)),
    default=DEFAULT_PLANNER,
    show_default=True,
    help="Ours, or a baseline to compare it with.",
)
_tune_option = click.option(
    "--tune",
    is_flag=True,
    help="Time the best few plans of each layer in the RTL, and cache the fastest.",
)


def planning_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return _planner_option(_tune_option(command))


def compile_model(model: Path, config: Config, planner: str, tune: bool) -> Program:
    from gemmate.api import programs
    from gemmate.api.device import open_device

    from .display import BUILDING, progress_bar, spinner

    with spinner("Compiling"):
        program = programs.compile(model, config, planner=planner)
    if not tune:
        return program
    # Only now, so that a bad model is refused before a simulator is built.
    with (
        progress_bar("Timing a plan", before=BUILDING) as bar,
        open_device("verilator", config, progress=bar) as device,
    ):
        return programs.compile(model, config, planner=planner, tune=device)
