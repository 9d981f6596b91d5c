"""Getting a program: from a model, or from a file."""

from __future__ import annotations

import os

from gemmate.compiler.network import check_widths, compile_graph
from gemmate.program import gmx
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, check_path

from .arguments import PathLike, as_config


def compile(model_path: PathLike, config: Config | PathLike) -> Program:
    """Compile a quantised ONNX model into one job, for a config, a preset's name or a file."""
    from gemmate.frontends import onnx  # Running a .gmx must not need onnx.

    check_path("model_path", model_path)
    config = as_config(config)
    check_widths(config)
    graph = onnx.read(model_path)
    try:
        return compile_graph(graph, config)
    except GemmateError as error:
        raise GemmateError(f"model {os.fspath(model_path)}: {error}") from None


def load(path: PathLike) -> Program:
    """Read a ``.gmx`` file. One from a release with another encoding is compiled again."""
    check_path("path", path)
    return gmx.read(path, compile_graph)
