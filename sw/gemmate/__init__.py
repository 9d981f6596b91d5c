"""Compile neural networks to the Gemmate accelerator, and run them.

Each name is imported on first use, so that running a ``.gmx`` needs nothing but numpy.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemmate_hw.spec.config import Config
    from gemmate_hw.spec.errors import GemmateError

    from . import torch as torch
    from .api.device import Device, open_device
    from .api.prediction import predict, worst_case_cycles
    from .api.programs import compile, load
    from .api.result import Result
    from .program.assembler import Assembler
    from .program.program import Program

__all__ = [
    "Assembler",
    "Config",
    "Device",
    "GemmateError",
    "Program",
    "Result",
    "compile",
    "load",
    "open_device",
    "predict",
    "worst_case_cycles",
]

_HOMES = {
    "Assembler": "gemmate.program.assembler",
    "Config": "gemmate_hw.spec.config",
    "Device": "gemmate.api.device",
    "GemmateError": "gemmate_hw.spec.errors",
    "Program": "gemmate.program.program",
    "Result": "gemmate.api.result",
    "compile": "gemmate.api.programs",
    "load": "gemmate.api.programs",
    "open_device": "gemmate.api.device",
    "predict": "gemmate.api.prediction",
    "worst_case_cycles": "gemmate.api.prediction",
}


def __getattr__(name: str) -> Any:
    if name == "torch":
        return import_module(f"{__name__}.torch")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
