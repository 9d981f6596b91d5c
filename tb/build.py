"""Building the simulators that the benches run in. Each is cached under a hash of its sources."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import cocotb_tools.config

from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.programs import VERILATOR, require
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.verilog import convert

from . import axi_rules, rigs, watched

_BLOCKS_MODULE = "Blocks"  # No prefix has a capital.
_MAX_JOBS = 4  # Each compiler can take a few hundred MiB.


def simulator(sources: Sequence[Path], *, waves: bool) -> Path:
    """The folder of the program that simulates ``sources``. The first names it, and the top."""
    verilator, module = require(VERILATOR), sources[0].stem
    main = cocotb_tools.config.share_dir / "lib" / "verilator" / "verilator.cpp"
    libraries = cocotb_tools.config.libs_dir
    # Signals below the top stay private, so that Verilator may optimise them.
    control = f'`verilator_config\npublic_flat_rw -module "{module}" -var "*"\n'
    flags = [
        *("--cc", "--exe", "--build", "--vpi", "--top-module", module, "--prefix", "Vtop"),
        *("--Mdir", ".", "-o", module, "--timescale", "1ns/1ns", "-Wno-fatal", "-Wno-lint"),
        # Python takes most of a bench's time, so a quick build beats a quick model.
        *("-MAKEFLAGS", "OPT_FAST=-Og OPT_GLOBAL=-O0", "--output-split", "0"),
        *("-LDFLAGS", "-Wl,-rpath,'$$ORIGIN/libs' -Llibs -Wl,-rpath-link,libs"),
        *("-LDFLAGS", "-lcocotbvpi_verilator"),
        *(["--trace"] if waves else []),
    ]

    def build(folder: Path) -> None:
        jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS)
        # Verilator's makefiles take no path with a space, so they see only local names.
        with TemporaryDirectory(prefix="gemmate-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            for source in (*sources, main):
                shutil.copy(source, scratch)
            (scratch / "pins.vlt").write_text(control, encoding="utf-8")
            for place in (scratch, folder):
                (place / "libs").symlink_to(libraries)
            names = ["pins.vlt", *(source.name for source in sources), main.name]
            verilator.run([*flags, "--build-jobs", str(jobs), *names], folder=scratch)
            shutil.copy(scratch / module, folder)

    tools = verilator.version, version("cocotb"), str(libraries)
    key = digest([source.read_bytes() for source in sources], control, flags, tools)
    return ensure(cache_folder() / "cocotb" / key, build)


def blocks_verilog(config: Config) -> Path:
    """Every block side by side."""
    name = f"{_BLOCKS_MODULE}.v"

    def write(folder: Path) -> None:
        text = convert(rigs.Blocks(Geometry(config)), config, name=_BLOCKS_MODULE)
        (folder / name).write_text(text, encoding="utf-8")

    # The top's folder is named after all that shapes the hardware.
    own = (Path(module.__file__).read_bytes() for module in (rigs, watched, axi_rules))
    key = digest(verilog_file(config).parent.name, *own)
    return ensure(cache_folder() / "verilog" / key, write) / name
