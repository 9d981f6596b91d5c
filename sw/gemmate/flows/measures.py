"""Figures derived from what a run counted. Each is ``None`` if the device counted nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry


def utilization(macs: int, cycles: int | None, config: Config) -> float | None:
    """Nominal MACs over those that all the cores could do. Skipped padding can lift it past 1."""
    return macs / (cycles * Geometry(config).peak_macs) if cycles else None


def arrays_text(config: Config) -> str:
    """What does those MACs."""
    size = f"{config.block_in}x{config.block_out}"
    return f"{config.cores} cores of {size}" if config.cores > 1 else f"a {size} array"


def milliseconds(cycles: int | None, config: Config) -> float | None:
    return None if cycles is None else cycles / (config.clock_mhz * 1000)


def traffic_bytes(counters: Mapping[str, int], direction: Literal["read", "write"]) -> int | None:
    """Bytes in the beats of all ports."""
    ports = [count for name, count in counters.items() if name.endswith(f"_{direction}_bytes")]
    return sum(ports) if ports else None
