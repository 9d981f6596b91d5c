"""Compiling the watched Verilog and the rig into a shared library, once."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from gemmate.devices.verilator.tracing import trace_flags
from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.programs import VERILATOR, require
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry

from ..watched import watched_sources

_RIG = [Path(__file__).with_name(name) for name in ("rig.cpp", "hostile_memory.h")]
_LIBRARY = "rig.so"


def rig_library(
    config: Config,
    *,
    sources: Sequence[Path] = (),
    options: Sequence[str] = (),
    waves: bool = False,
) -> Path:
    """``sources`` take the place of ``watched_sources``, and ``options`` are Verilator's."""
    verilator, geometry = require(VERILATOR), Geometry(config)
    sources = sources or watched_sources(config)
    ports = " ".join(f"X({port})" for port in range(config.memory_ports))
    defines = (
        f"#define BUS_BYTES {geometry.bus_bytes}\n#define EACH_PORT(X) {ports}\n"
        f"#define RESET_PIN {geometry.reset_pin}\n#define RESET_LEVEL {geometry.reset_level}\n"
    )
    flags = [
        *("--cc", "--exe", "--build", "--top-module", sources[0].stem, "--prefix", "Vtop"),
        *("--Mdir", ".", "-o", _LIBRARY, "-Wno-fatal", "-Wno-lint", "--output-split", "0"),
        *("-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O0"),
        *("-CFLAGS", "-fPIC -fvisibility=hidden -std=c++17 -include defines.h"),
        # The compiler may be newer than the C++ runtime that Python has loaded.
        *("-LDFLAGS", "-shared -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"),
        *(trace_flags(verilator) if waves else []),
        *options,
    ]
    files = [*sources, *_RIG]

    def build(folder: Path) -> None:
        # Verilator's makefiles take no path with a space, so they see only local names.
        with TemporaryDirectory(prefix="gemmate-", ignore_cleanup_errors=True) as scratch:
            for file in files:
                shutil.copy(file, scratch)
            Path(scratch, "defines.h").write_text(defines, encoding="utf-8")
            names = [file.name for file in files if file.suffix != ".h"]
            verilator.run([*flags, "--build-jobs", "2", *names], folder=Path(scratch))
            shutil.copy(Path(scratch, _LIBRARY), folder)

    key = digest([file.read_bytes() for file in files], defines, flags, verilator.version)
    return ensure(cache_folder() / "stress" / key, build) / _LIBRARY
