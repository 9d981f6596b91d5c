"""Writes an FST file from a process of its own.

When a write fails, Verilator's writer either aborts its process or goes on as if it had not.
"""

from __future__ import annotations

import struct
from functools import partial
from pathlib import Path

from gemmate.devices.backend import Progress
from gemmate.devices.verilator.replay import Replay
from gemmate.program.files import replacing
from gemmate.tools.disk import blaming_full_disk
from gemmate.tools.worker import call_apart, report
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError

_BLOCK_HEADER = struct.Struct(">BQ")
"""An FST block starts with its kind, and the length of all that follows the kind."""


def record(
    config: Config, library: Path, dram: Array, path: Path, cycles: range, progress: Progress
) -> None:
    """Replace ``path`` with some cycles of the job at the start of ``dram``."""
    with replacing(path) as file, blaming_full_disk(path.parent):
        draft = Path(file.name)
        try:
            call_apart(partial(_write, config, library, dram, draft, cycles), progress)
        except GemmateError as error:
            raise GemmateError(f"cannot write {path}: the simulator failed: {error}") from None
        if not is_whole(draft):
            raise GemmateError(f"cannot write {path}: it was cut short")


def is_whole(path: Path) -> bool:
    """Whether an FST's blocks end where the file does."""
    size_bytes, end = path.stat().st_size, 0
    with path.open("rb") as file:
        while end + _BLOCK_HEADER.size <= size_bytes:
            file.seek(end)
            _kind, length = _BLOCK_HEADER.unpack(file.read(_BLOCK_HEADER.size))
            if not length:
                return False
            end += 1 + length
    return 0 < end == size_bytes


def _write(config: Config, library: Path, dram: Array, path: Path, cycles: range) -> None:
    Replay(config, library, dram).record(path, cycles, report)
