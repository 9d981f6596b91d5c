"""What a run tells the simulator's process, and what comes back from it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from gemmate_hw.spec.config import Config, config_from_dict, config_to_dict

_CONFIG, _FIGURES = "GEMMATE_TB_CONFIG", "GEMMATE_TB_FIGURES"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What the hardware counted for a workload whose results were right."""

    work: str
    result: str
    stalls: bool
    macs: int
    cycles: int


def environment(config: Config, figures: Path) -> dict[str, str]:
    return {_CONFIG: json.dumps(config_to_dict(config)), _FIGURES: str(figures.absolute())}


def simulated_config() -> Config:
    return config_from_dict(json.loads(os.environ[_CONFIG]))


def workload_rng() -> np.random.Generator:
    """Data that follow the run's seed alone, and so are the same in each test."""
    return np.random.default_rng(int(os.environ["COCOTB_RANDOM_SEED"]))


def report(figures: Figures) -> None:
    with open(os.environ[_FIGURES], "a", encoding="utf-8") as file:
        print(json.dumps(asdict(figures)), file=file)


def reported(path: Path) -> list[Figures]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [Figures(**json.loads(line)) for line in lines]
