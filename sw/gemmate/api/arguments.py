"""The arguments that several public calls share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from gemmate.program.program import Program
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

PathLike: TypeAlias = "str | os.PathLike[str]"


def as_config(config: Config | PathLike) -> Config:
    """A config, from itself, a preset's name or a file."""
    if isinstance(config, Config):
        return config
    if not isinstance(config, str | os.PathLike):
        raise GemmateError(f"config = {config!r:.80}: must be a Config, a preset's name or a path")
    return Config.load(config)


def check_program(program: object) -> None:
    if not isinstance(program, Program):
        raise GemmateError(
            f"program is a {type(program).__name__}; "
            "it must come from `compile`, `load` or `Assembler.build`"
        )


def with_memory(config: Config, memory: str | Mapping[str, float] | None) -> Config:
    """A config on another simulated DRAM, if one is given."""
    overrides: dict[str, Any] = {} if memory is None else {"memory": memory}
    return replace(config, **overrides)
