"""How long ``gemmate export`` takes, and how much Verilog it writes."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

from gemmate.devices.backend import Progress
from gemmate.tools.cache import CACHE_VARIABLE
from gemmate.tools.disk import scratch_folder
from gemmate_hw.spec.config import Config, config_to_dict, verilog_keys
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.presets import DEFAULT_PRESET

RUNS = {16: 3, 64: 1}
"""For each side of the array, how often it is exported."""


def measure(config: Config, progress: Progress) -> dict[str, Any]:
    """Time the whole command, from an empty cache, on ``config`` with each size of array."""
    configs = {side: _with_array(config, side) for side in RUNS}
    exports, done = [], 0
    for side, runs in RUNS.items():
        measured = []
        for _ in range(runs):
            progress(done, sum(RUNS.values()))
            measured.append(_export(configs[side]))
            done += 1
        seconds, cpu_seconds, sizes = zip(*measured, strict=True)
        exports.append(
            {
                "array": f"{side}x{side}",
                "runs": runs,
                "seconds": round(statistics.median(seconds), 2),
                "cpu_seconds": round(statistics.median(cpu_seconds), 2),
                "verilog_bytes": sizes[0],
            }
        )
    return {"config": config_to_dict(config), "exports": exports}


def _with_array(config: Config, side: int) -> Config:
    try:
        return replace(config, block_in=side, block_out=side)
    except GemmateError as error:
        raise GemmateError(f"this config cannot have a {side}x{side} array: {error}") from None


def _export(config: Config) -> tuple[float, float, int]:
    """Seconds by the clock and of CPU time, and the bytes of Verilog."""
    with scratch_folder() as folder:
        keys = {"base": DEFAULT_PRESET, **verilog_keys(config)}
        source = folder / "config.toml"
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        source.write_text("".join(lines), encoding="utf-8")
        start, cpu_start = time.perf_counter(), _children_cpu_seconds()
        ended = subprocess.run(
            [sys.executable, "-m", "gemmate.cli", "export", "--config", source, "-o", folder],
            env=os.environ | {CACHE_VARIABLE: str(folder / "cache")},
            capture_output=True,
            text=True,
            check=False,
        )
        seconds, cpu_seconds = time.perf_counter() - start, _children_cpu_seconds() - cpu_start
        if ended.returncode:
            reason = ended.stderr.strip().rpartition("\n")[2]
            raise GemmateError(f"the export failed with status {ended.returncode}: {reason}")
        return seconds, cpu_seconds, sum(path.stat().st_size for path in folder.glob("*.v"))


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
