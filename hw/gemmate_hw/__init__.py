"""Gemmate's hardware generator. ``Accelerator`` is public; every submodule is private."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .accelerator import Accelerator

__all__ = ["Accelerator"]


def __getattr__(name: str) -> Any:
    # Lazy, so that a board can import `spec` without Amaranth.
    if name == "Accelerator":
        from .accelerator import Accelerator

        return Accelerator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
