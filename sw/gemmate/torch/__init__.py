"""Runs a ``torch.nn.Module`` on the accelerator. PyTorch is imported when one is compiled."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gemmate.frontends.torch import require_torch

if TYPE_CHECKING:
    from torch import nn

    from gemmate.api.arguments import PathLike
    from gemmate.api.device import Device
    from gemmate_hw.spec.config import Config

    from .module import CompiledModule

__all__ = ["compile"]


def compile(
    module: nn.Module,
    example_inputs: Any,
    config: Config | PathLike,
    *,
    calibration: Iterable[Any] | None = None,
    device: str | Device = "verilator",
    **options: Any,
) -> CompiledModule:
    """Quantise a float module in eval mode, and return a module that runs it as one job.

    ``example_inputs`` fixes the shapes: a tensor, a tuple of arguments, or a dict of keyword
    arguments. ``calibration`` gives real inputs in the same form. ``device`` is a name for
    ``open_device``, or an open device, which stays the caller's to close. ``options`` are those
    of ``gemmate.compile``.
    """
    require_torch()
    from .compiling import compile_module

    return compile_module(module, example_inputs, config, calibration, device, options)
