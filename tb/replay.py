"""Running a bench under pytest, so that a failure leaves its waves and a way to replay it."""

from __future__ import annotations

import json
import shlex
import shutil
from pathlib import Path
from typing import Any

from gemmate_hw.spec.config import Config, config_to_dict
from gemmate_hw.spec.presets import preset_files

from . import ROOT
from .run import DEFAULT_SEED, pattern_of, run_bench

RESULTS = ROOT / "build" / "tb"
"""It has a folder for each run of a bench under pytest."""


def require_passes(bench: str, config: Config, folder: Path, *, pattern: str | None = None) -> None:
    """Fail unless every test passes, after running the first that failed again, with waves."""
    shutil.rmtree(folder, ignore_errors=True)
    outcome = run_bench(bench, config, folder, pattern=pattern)
    others = [verdict for verdict in outcome.verdicts if verdict.status != "passed"]
    lines = [f"{verdict.status} {verdict.name}: {verdict.reason}" for verdict in others]
    if failed := outcome.having("failed"):
        name = failed[0].name
        again = run_bench(
            bench, config, folder / "replay", pattern=pattern_of(bench, name), waves=True
        )
        if not again.having("failed"):
            lines.append("Alone it passes, so it depends on what the tests before left in RAM.")
        variables = {"CONFIG": _source_of(config, folder), "TEST": f"{bench}.{name}"}
        variables |= {"SEED": str(DEFAULT_SEED), "WAVES": "1"}
        command = " ".join(f"{key}={shlex.quote(value)}" for key, value in variables.items())
        lines += [f"Waves: {again.waves}", f"Replay: make sim {command}"]
    assert not others, "\n".join([*lines, f"Log: {outcome.log}"])


def _source_of(config: Config, folder: Path) -> str:
    """A preset's name, or else a new file in ``folder``, as seen from the Makefile."""
    for name in preset_files():
        if Config.load(name) == config:
            return name
    path = folder / "config.toml"
    path.write_text("\n".join(_toml(config_to_dict(config))) + "\n", encoding="utf-8")
    return str(path.relative_to(ROOT) if path.is_relative_to(ROOT) else path)


def _toml(values: dict[str, Any]) -> list[str]:
    return [
        f"{key} = " + (f"{{{', '.join(_toml(v))}}}" if isinstance(v, dict) else json.dumps(v))
        for key, v in values.items()
    ]
