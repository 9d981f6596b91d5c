"""The boards that Gemmate knows: a folder each, with a ``board.toml``."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmate_hw.spec.errors import GemmateError, brief, check_keys
from gemmate_hw.spec.presets import boards_folder, preset_files, read_toml

from .vivado.processors import PROCESSORS, Processor

RESOURCES = {"lut": "LUT", "ff": "FF", "dsp": "DSP", "bram36": "BRAM36", "uram": "URAM"}
"""What a part holds: each key, and its name in a report."""

_FILE = "board.toml"
_Rule = tuple[str, Callable[[Any], bool]]


@dataclass(frozen=True, kw_only=True)
class Board:
    """What a ``board.toml`` says."""

    name: str
    part: str
    lut: int
    ff: int
    dsp: int
    bram36: int
    uram: int
    board_part: str
    """Vivado's name for its board files, with no version."""
    processor: str
    dram_mib: int
    power_rails: tuple[str, ...] = ()
    """PYNQ's names for those whose sum is reported."""

    @property
    def folder(self) -> Path:
        return boards_folder() / self.name

    @property
    def family(self) -> str:
        return self.system.family

    @property
    def system(self) -> Processor:
        return PROCESSORS[self.processor]


def _text(pattern: str, text: str) -> _Rule:
    return text, lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _are_rails(value: Any) -> bool:
    named = isinstance(value, list) and all(isinstance(rail, str) and rail for rail in value)
    return named and len(set(value)) == len(value)


_COUNT: _Rule = "a positive integer", lambda value: type(value) is int and value > 0
_RULES = {
    "part": _text(r"[\w-]+", 'a part as Vivado names it, such as "xc7z020clg400-1"'),
    **dict.fromkeys(RESOURCES, _COUNT),
    "uram": ("0 or a positive integer", lambda value: type(value) is int and value >= 0),
    "board_part": _text(r"[\w.-]+(:[\w.-]+){2}", '"vendor:board:part0", with no version'),
    "processor": _text("|".join(PROCESSORS), " or ".join(f'"{name}"' for name in PROCESSORS)),
    "dram_mib": _COUNT,
    "power_rails": ("a list of different names", _are_rails),
}


def board_names() -> list[str]:
    """This reads no file, so a bad one stops only the commands that name its board."""
    return sorted(path.parent.name for path in boards_folder().glob(f"*/{_FILE}"))


def load_board(name: str) -> Board:
    if name not in board_names():
        raise GemmateError(f"board {brief(name)}: must be one of {', '.join(board_names())}")
    path = boards_folder() / name / _FILE
    try:
        values: dict[str, Any] = {"uram": 0, "power_rails": []} | read_toml(path)
        check_keys(values, list(_RULES))
        if missing := [key for key in _RULES if key not in values]:
            raise GemmateError(f"no value for {', '.join(missing)}")
        for key, (text, accepts) in _RULES.items():
            if not accepts(values[key]):
                raise GemmateError(f"{key} = {brief(values[key])}: must be {text}")
        board = Board(name=name, power_rails=tuple(values.pop("power_rails")), **values)
        most_mib = sum(window.size_bytes for window in board.system.windows) >> 20
        if board.dram_mib > most_mib:
            raise GemmateError(
                f"dram_mib = {board.dram_mib}: a {board.processor} addresses at most {most_mib}"
            )
    except GemmateError as error:
        raise GemmateError(f"{path}: {error}") from None
    return board


def board_of(preset: str) -> Board | None:
    """The board that a preset is for, if any."""
    name = preset_files()[preset].parents[1].name
    return load_board(name) if name in board_names() else None
