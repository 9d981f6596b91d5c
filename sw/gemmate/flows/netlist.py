"""A flat netlist from Yosys, and the block of the design that each of its cells belongs to."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TAG_REGISTERS = ("proc", "setattr -set register 1 t:$dff %co:+[Q] w:* %i")
"""Yosys commands to run before flattening. A net has many names; this marks its register's."""

_OPENED = ("core", "compute", "writeback")
"""Instances whose own instances count as blocks."""
_TOP_BLOCK = "top"
_CLOCK_PINS = re.compile(r"C|W?CLK.*")
_MEMORY_CELLS = re.compile(r"U?RAM|DP16KD|TRELLIS_DPR")
_MEMORY_PART = re.compile(r"(\.\d+)+(\..*)?$")

Cell = dict[str, Any]


class Netlist:
    """The module ``top`` of what ``write_json`` wrote, after :data:`TAG_REGISTERS`.

    Paths start ``inside`` that instance of it, if one is named.
    """

    def __init__(self, path: Path, top: str, *, inside: str = "") -> None:
        module = json.loads(path.read_bytes())["modules"][top]
        self.cells: dict[str, Cell] = module["cells"]
        self._root = f"{inside}."
        self._registers: dict[int, str] = {}
        self._signals: dict[int, str] = {}
        for name, net in sorted(module["netnames"].items(), reverse=True):
            bits = {bit: f"{name}[{index}]" for index, bit in enumerate(net["bits"])}
            if "register" in net["attributes"]:
                self._registers |= bits
            if "hdlname" in net["attributes"]:
                self._signals |= bits

    def name_of(self, name: str) -> str:
        """The design's name for a memory, or for what a cell drives; empty if that has none."""
        signals = (self._signals.get(bit) for bit in _bits(self.cells[name], "output"))
        path = self._storage(name) or next(filter(None, signals), "")
        return path.removeprefix(self._root)

    def _storage(self, name: str) -> str | None:
        """The path of the memory or the register bit that a cell holds, if any."""
        cell = self.cells[name]
        if _MEMORY_CELLS.match(cell["type"]):
            return _MEMORY_PART.sub("", name)
        return self._registers.get(cell["connections"].get("Q", [None])[0])

    def blocks(self) -> dict[str, str]:
        """Each cell's block.

        Synthesis keeps the names of registers and memories, but works across the edges of blocks.
        So any other cell goes with the nearest register or memory that it feeds.
        """
        paths = {name: path for name in self.cells if (path := self._storage(name))}
        blocks = {name: _block_of(path.removeprefix(self._root)) for name, path in paths.items()}
        drivers = {bit: name for name, cell in self.cells.items() for bit in _bits(cell, "output")}
        waiting = deque(blocks)
        while waiting:
            sink = waiting.popleft()
            for bit in _bits(self.cells[sink], "input"):
                if bit in drivers and drivers[bit] not in blocks:
                    blocks[drivers[bit]] = blocks[sink]
                    waiting.append(drivers[bit])
        return dict.fromkeys(self.cells, _TOP_BLOCK) | blocks


def _bits(cell: Cell, direction: str) -> Iterator[int]:
    for pin, bits in cell["connections"].items():
        if cell["port_directions"][pin] == direction and not _CLOCK_PINS.fullmatch(pin):
            yield from bits


def _block_of(path: str) -> str:
    """Numbered instances, such as the cores or the lanes' ALUs, make one block."""
    instances = [name.rstrip("0123456789") for name in path.split(".")[:-1]]
    block = next((name for name in instances if name not in _OPENED), None)
    return block or [_TOP_BLOCK, *instances][-1]
