"""Two exports, with different configs, prefixes and resets, in one Verilog design.

The left's writes to ``RIGHT_CONTROL`` reach the right's control port, so they can run as a chain.
"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from amaranth import Shape

from configs import TINY, WIDE
from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate_hw.spec.geometry import (
    AXI_PAGE_BYTES,
    CLOCK_PIN,
    CONTROL_PORT,
    Geometry,
    Stage,
    memory_port_name,
    port_of,
)
from gemmate_hw.verilog import convert

from .interconnect import Interconnect
from .watched import watched_sources

LEFT = replace(TINY, module_prefix="left", reset_polarity="low", address_bits=36)
RIGHT = replace(
    WIDE,
    module_prefix="right_npu",
    reset_polarity="high",
    address_bits=40,
    id_bits=4,
    burst_beats=4,
)
PAIR = {config.module_prefix: config for config in (LEFT, RIGHT)}
"""By the prefix of their modules, which also starts the names of their pins in the design."""
RIGHT_CONTROL = (1 << LEFT.address_bits) - AXI_PAGE_BYTES
"""No bench puts memory there by chance."""

_INNER = "inner_"
"""Starts the name of a wire between an export and the interconnect."""


def pair_sources() -> list[Path]:
    """The design's file, and then those of each export and its AXI rules."""
    halves = {prefix: watched_sources(config) for prefix, config in PAIR.items()}
    wires, interconnect, module = _interconnect()
    ports, instances = [f"input {CLOCK_PIN}"], [interconnect]
    for prefix, (wrapper, _) in halves.items():
        header = wrapper.read_text(encoding="utf-8").partition(");")[0]
        links = [f".{CLOCK_PIN}({CLOCK_PIN})"]
        for direction, bits, pin in re.findall(r"(\w+put) wire (\[\d+:0\] )?(\w+)", header):
            if pin != CLOCK_PIN:
                ports.append(f"{direction} {bits}{(name := f'{prefix}_{pin}')}")
                links.append(f".{pin}({_INNER + name if _INNER + name in wires else name})")
        instances.append(f"{wrapper.stem} {prefix} ({', '.join(links)});")
    body = [*(f"wire [{bits - 1}:0] {name};" for name, bits in wires.items()), *instances]
    text = "\n".join(["module pair (", ",\n".join(ports), ");", *body, "endmodule", module])

    def write(folder: Path) -> None:
        (folder / "pair.v").write_text(text, encoding="utf-8")

    design = ensure(cache_folder() / "verilog" / digest(text), write) / "pair.v"
    return [design, *(path for half in halves.values() for path in half)]


def _interconnect() -> tuple[dict[str, int], str, str]:
    """The width of each of its inner wires, its instance, and its module."""
    geometry, name = Geometry(LEFT), "Interconnect"  # No prefix has a capital.
    block = Interconnect(geometry=geometry, control_address=RIGHT_CONTROL)
    store = f"{LEFT.module_prefix}_{memory_port_name(port_of(Stage.STORE, LEFT.memory_ports))}"
    control = f"{RIGHT.module_prefix}_{CONTROL_PORT}"
    buses = {"store": _INNER + store, "memory": store, "host": control, "control": _INNER + control}
    links = {CLOCK_PIN: CLOCK_PIN, geometry.reset_pin: f"{LEFT.module_prefix}_{geometry.reset_pin}"}
    wires = {}
    for bus, outer in buses.items():
        for pin, member in block.signature.members[bus].signature.members.items():
            links[f"{bus}_{pin}"] = f"{outer}_{pin}"
            if outer.startswith(_INNER):
                wires[f"{outer}_{pin}"] = Shape.cast(member.shape).width
    instance = f"{name} between ({', '.join(f'.{pin}({wire})' for pin, wire in links.items())});"
    return wires, instance, convert(block, LEFT, name=name)
