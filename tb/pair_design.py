"""Two exports, with different configs, prefixes and resets, in one Verilog design."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from configs import TINY, WIDE
from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate_hw.spec.geometry import CLOCK_PIN

from .watched import watched_sources

PAIR = {
    config.module_prefix: config
    for config in (
        replace(TINY, module_prefix="left", reset_polarity="low"),
        replace(
            WIDE,
            module_prefix="right_npu",
            reset_polarity="high",
            address_bits=40,
            id_bits=4,
            burst_beats=4,
        ),
    )
}
"""By the prefix of their modules, which also starts the names of their pins in the design."""


def pair_sources() -> list[Path]:
    """The design's file, and then those of each export and its AXI rules."""
    halves = {prefix: watched_sources(config) for prefix, config in PAIR.items()}
    ports, instances = [f"input {CLOCK_PIN}"], []
    for prefix, (wrapper, _) in halves.items():
        header = wrapper.read_text(encoding="utf-8").partition(");")[0]
        links = [f".{CLOCK_PIN}({CLOCK_PIN})"]
        for direction, bits, pin in re.findall(r"(\w+put) wire (\[\d+:0\] )?(\w+)", header):
            if pin != CLOCK_PIN:
                ports.append(f"{direction} {bits}{prefix}_{pin}")
                links.append(f".{pin}({prefix}_{pin})")
        instances.append(f"{wrapper.stem} {prefix} ({', '.join(links)});")
    text = "\n".join(["module pair (", ",\n".join(ports), ");", *instances, "endmodule\n"])

    def write(folder: Path) -> None:
        (folder / "pair.v").write_text(text, encoding="utf-8")

    design = ensure(cache_folder() / "verilog" / digest(text), write) / "pair.v"
    return [design, *(path for half in halves.values() for path in half)]
