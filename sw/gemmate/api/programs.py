"""Getting a program: from a model, or from a file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gemmate.compiler.network import check_widths, compile_graph
from gemmate.compiler.planners import DEFAULT_PLANNER, check_planner
from gemmate.compiler.team import check_mode
from gemmate.program import gmx
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, brief, check_path

from .arguments import PathLike, as_config
from .device import Device

if TYPE_CHECKING:
    from gemmate.frontends.builder import Model
    from gemmate.graph.model import Graph


def compile(
    model_path: PathLike,
    config: Config | PathLike,
    *,
    planner: str = DEFAULT_PLANNER,
    tune: Device | None = None,
    robust: bool = False,
    mode: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    calibration: Iterable[Mapping[str, Any]] | None = None,
) -> Program:
    """Compile an ONNX or TFLite model into one job, for a config, a preset's name or a file.

    ``shapes`` gives inputs' sizes, and ``constants`` fixes inputs such as weights. A float ONNX
    model needs ``calibration``: samples of its inputs, each as ``Device.run`` takes them.

    ``planner`` may name a baseline. With an open device as ``tune``, the best few plans of each
    layer are timed on it, and the fastest is cached. A ``robust`` program is planned for a memory
    that the host contends for, so that its time varies less. Several cores work in the ``mode``
    ``"together"`` or ``"apart"``, by default in the one with fewer predicted cycles.
    """
    # Running a .gmx must need nothing but numpy.
    from gemmate.frontends import formats

    check_planner(planner)
    check_mode(mode)
    if tune is not None and not isinstance(tune, Device):
        raise GemmateError(f"tune = {brief(tune)}: must be a device from `open_device`")
    check_robust(robust, tunes=tune is not None)
    check_path("model_path", model_path)
    config = as_config(config)
    check_widths(config)
    model = formats.read(model_path, shapes=shapes, constants=constants, calibration=calibration)
    try:
        return compile_model(model, config, planner=planner, tune=tune, robust=robust, mode=mode)
    except GemmateError as error:
        raise GemmateError(f"model {os.fspath(model_path)}: {error}") from None


def check_robust(robust: object, *, tunes: bool) -> None:
    if not isinstance(robust, bool):
        raise GemmateError(f"robust = {brief(robust)}: must be True or False")
    if robust and tunes:
        raise GemmateError("a robust program cannot be tuned: tuning times plans on a quiet memory")


def compile_model(
    model: Model,
    config: Config,
    *,
    planner: str = DEFAULT_PLANNER,
    tune: Device | None = None,
    robust: bool = False,
    mode: str | None = None,
) -> Program:
    """The second half of :func:`compile`, for a model that has been read."""
    from .tuning import compile_tuned

    if tune is None:
        return compile_graph(model.graph, config, planner, robust=robust, mode=mode)
    return compile_tuned(model.graph, config, planner, tune, mode)


def load(path: PathLike) -> Program:
    """Read a ``.gmx`` file. One from a release with another encoding is compiled again."""
    check_path("path", path)
    return gmx.read(path, _recompile)


def _recompile(graph: Graph, config: Config, robust: bool, mode: str | None) -> Program:
    return compile_graph(graph, config, robust=robust, mode=mode)
