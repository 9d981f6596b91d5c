"""Rewrites the tables in the docs from ``spec/``: ``python -m gemmate.flows.docs PAGE...``."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from gemmate.program.files import write_atomically
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import WAIT, encoding_of
from gemmate_hw.spec.job import DESCRIPTOR, REGION
from gemmate_hw.spec.presets import DEFAULT_PRESET

from . import tables

_BLOCK = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end generated -->)", re.DOTALL)


def refresh(page: str) -> str:
    """The page, with the table that each pair of markers names between them."""
    config = Config.load(DEFAULT_PRESET)
    encoding = encoding_of(config)
    generated = {
        "opcodes": tables.opcodes(),
        "buffers": tables.buffers(config),
        "wait": tables.format_fields(WAIT),
        "transfer": tables.format_fields(encoding.transfer),
        "compute": tables.format_fields(encoding.compute),
        "alu operations": tables.alu_operations(),
        "registers": tables.registers(),
        "register fields": tables.register_fields(),
        "causes": tables.causes(),
        "descriptor": tables.format_fields(DESCRIPTOR),
        "region": tables.format_fields(REGION),
        "config keys": tables.config_keys(),
        "presets": tables.presets(),
        "ports": tables.ports(),
        "memories": tables.memories(),
    }
    return _BLOCK.sub(lambda block: f"{block[1]}\n{generated[block[2]]}\n\n{block[3]}", page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        text = path.read_text(encoding="utf-8")
        if (fresh := refresh(text)) != text:
            write_atomically(path, fresh.encode())
