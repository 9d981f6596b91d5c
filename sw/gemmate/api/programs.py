"""Getting a program: from a model, or from a file."""

from __future__ import annotations

import os

from gemmate.compiler.network import check_widths, compile_graph
from gemmate.compiler.planners import DEFAULT_PLANNER, check_planner
from gemmate.program import gmx
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, brief, check_path

from .arguments import PathLike, as_config
from .device import Device


def compile(
    model_path: PathLike,
    config: Config | PathLike,
    *,
    planner: str = DEFAULT_PLANNER,
    tune: Device | None = None,
) -> Program:
    """Compile a quantised ONNX model into one job, for a config, a preset's name or a file.

    ``planner`` may name a baseline. With an open device as ``tune``, the best few plans of each
    layer are timed on it, and the fastest is cached.
    """
    # Running a .gmx must need nothing but numpy.
    from gemmate.frontends import onnx

    from .tuning import compile_tuned

    check_planner(planner)
    if tune is not None and not isinstance(tune, Device):
        raise GemmateError(f"tune = {brief(tune)}: must be a device from `open_device`")
    check_path("model_path", model_path)
    config = as_config(config)
    check_widths(config)
    graph = onnx.read(model_path)
    try:
        if tune is None:
            return compile_graph(graph, config, planner)
        return compile_tuned(graph, config, planner, tune)
    except GemmateError as error:
        raise GemmateError(f"model {os.fspath(model_path)}: {error}") from None


def load(path: PathLike) -> Program:
    """Read a ``.gmx`` file. One from a release with another encoding is compiled again."""
    check_path("path", path)
    return gmx.read(path, compile_graph)
