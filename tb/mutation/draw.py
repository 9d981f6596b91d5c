"""Drawing mutants by seed, and writing the Verilog that holds them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from amaranth.hdl import Fragment

from configs import THREE_CORES, TINY
from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.verilog import verilog_file

from .. import ROOT
from .inject import Injector, with_selector
from .mutants import Mutant

BLOCKS_FILE, TOP_FILE = "Blocks.v", f"{TINY.module_prefix}.v"


@dataclass(frozen=True)
class Draw:
    """``+mutant=N`` turns on ``mutants[N - 1]`` in the Verilog files of ``folder``."""

    mutants: list[Mutant]
    population: list[str]
    folder: Path

    @property
    def three_cores(self) -> Path:
        """The export of ``THREE_CORES``, with the same mutants."""

        def write(folder: Path) -> None:
            in_fresh_process(_write_three_cores, folder, self.mutants)

        return ensure(self.folder.with_name(digest(self.folder.name, "cores")), write) / TOP_FILE


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def draw(seed: int, count: int, pattern: str = "") -> Draw:
    """Each mutant's chance depends on its name alone, so an edit keeps most of a draw.

    They are those that shape ``THREE_CORES``, and whose names match ``pattern``.
    """
    own = [Path(__file__).with_name(f"{name}.py") for name in ("draw", "inject", "mutants")]
    own += [ROOT / "tb" / f"{name}.py" for name in ("rigs", "watched", "axi_rules")]
    key = digest(
        verilog_file(TINY).parent.name, seed, count, pattern, [p.read_bytes() for p in own]
    )
    folder = ensure(
        cache_folder() / "verilog" / key,
        lambda to: in_fresh_process(_write, to, seed, count, pattern),
    )
    drawn = json.loads((folder / "draw.json").read_text(encoding="utf-8"))
    return Draw([Mutant(**fields) for fields in drawn["mutants"]], drawn["population"], folder)


def _write_three_cores(folder: Path, mutants: list[Mutant]) -> None:
    Injector().numbers = {mutant: number for number, mutant in enumerate(mutants, 1)}
    from gemmate_hw.verilog import generate

    (folder / TOP_FILE).write_text(with_selector(generate(THREE_CORES)), encoding="utf-8")


def _write(folder: Path, seed: int, count: int, pattern: str) -> None:
    injector = Injector()
    from gemmate_hw import Accelerator
    from gemmate_hw.spec.geometry import Geometry
    from gemmate_hw.verilog import convert, generate

    from ..rigs import Blocks

    Fragment.get(Accelerator(THREE_CORES), platform=None)
    population = sorted(injector.live, key=lambda mutant: digest(seed, mutant.name))
    mutants = [mutant for mutant in population if re.search(pattern, mutant.name)][:count]
    injector.numbers = {mutant: number for number, mutant in enumerate(mutants, 1)}
    blocks = convert(Blocks(Geometry(TINY)), TINY, name=Path(BLOCKS_FILE).stem)
    for name, text in {TOP_FILE: generate(TINY), BLOCKS_FILE: blocks}.items():
        (folder / name).write_text(with_selector(text), encoding="utf-8")
    drawn = {"mutants": [*map(asdict, mutants)], "population": [m.name for m in population]}
    (folder / "draw.json").write_text(json.dumps(drawn), encoding="utf-8")
