"""Compiling a config's Verilog and the harness into a shared library, once."""

from __future__ import annotations

import os
import platform
import shutil
from pathlib import Path

from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.disk import scratch_folder
from gemmate.tools.programs import VERILATOR, Installation, require
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.memory import LINE_BYTES, PORT_BURSTS
from gemmate_hw.spec.registers import MAX_QOS

from .probes import public_signals
from .tracing import trace_flags
from .training import record_profile

HARNESS = Path(__file__).with_name("harness.cpp")
MEMORY_HEADER = Path(__file__).with_name("reference_memory.h")
SIGN_HEADER = Path(__file__).with_name("sign_extension.h")
MEMORY_DEFINES = (
    f"-DLINE_BYTES={LINE_BYTES}",
    f"-DPORT_BURSTS={PORT_BURSTS}",
    f"-DQOS_LEVELS={MAX_QOS + 1}",
)

_LIBRARY_NAME = "harness.so"
_PROBES_NAME = "probes.vlt"
_MAX_JOBS = 8  # Each compiler can take a few hundred MiB.

# The model is straight-line code, too long for the processor's instruction cache. With a profile,
# the compiler moves the idle parts out of the way. Without one, -O2 is hardly worth its time.
_PLAIN = "-O1"
_RECORDING = "-O2 -fprofile-arcs -DRECORD_PROFILE"
_GUIDED = "-O2 -fbranch-probabilities"
_GUIDED_MULTIPLIERS = range(128, 513)
"""Of all the cores, since each is compiled anew. Fewer are for tests; more are slow to build."""


def harness_library(config: Config, *, trace: bool = False) -> Path:
    """The library for a config. It is rebuilt when anything that shapes it has changed.

    One that can ``trace`` is slower, so it is kept apart.
    """
    verilator = require(VERILATOR)
    sources = [verilog_file(config), HARNESS, MEMORY_HEADER, SIGN_HEADER]
    guided = not trace and (
        Geometry(config).peak_macs in _GUIDED_MULTIPLIERS
        and config.input_bits == config.weight_bits == 8
    )
    levels = [_RECORDING, _GUIDED] if guided else [_PLAIN]
    tracing = trace_flags(verilator) if trace else []
    probes = public_signals(config)
    passes = {level: _flags(config, verilator, level) + tracing for level in levels}

    def build(folder: Path) -> None:
        jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS)
        with scratch_folder() as scratch:
            for source in sources:
                shutil.copy(source, scratch)
            (scratch / _PROBES_NAME).write_text(probes, encoding="utf-8")
            names = [_PROBES_NAME, *(source.name for source in sources if source.suffix != ".h")]
            for level, flags in passes.items():
                verilator.run([*flags, "--build-jobs", str(jobs), *names], folder=scratch)
                if level == _RECORDING:
                    record_profile(config, scratch / _LIBRARY_NAME)
            shutil.copy(scratch / _LIBRARY_NAME, folder)

    texts = [source.read_bytes() for source in sources]
    key = digest(texts, probes, passes, verilator.version, _cpu())
    return ensure(cache_folder() / "harness" / key, build) / _LIBRARY_NAME


def _flags(config: Config, verilator: Installation, level: str) -> list[str]:
    geometry = Geometry(config)
    compiler = [
        *("-fPIC", "-fvisibility=hidden", "-march=native", "-std=c++17"),
        *MEMORY_DEFINES,
        f"-DMEMORY_PORTS={config.memory_ports}",
        f"-DBUS_BYTES={geometry.bus_bytes}",
        f"-DRESET_PIN={geometry.reset_pin}",
        f"-DRESET_LEVEL={geometry.reset_level}",
    ]
    # The compiler may be newer than the C++ runtime that Python has loaded, so bring a private one.
    linker = ["-shared", "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL"]
    return [
        *("--cc", "--exe", "--build", "--top-module", config.module_prefix, "--prefix", "Vtop"),
        *("--Mdir", ".", "-o", _LIBRARY_NAME, "-Wno-fatal", "-Wno-lint"),
        *("-O3", "--x-assign", "fast", "--x-initial", "0"),
        # Little logic hangs on the inputs, so running it costs less than watching them for changes.
        *(["-fno-ico-change-detect"] if verilator.is_at_least("5.052") else []),
        *("-MAKEFLAGS", f"--always-make OPT_FAST='{level}' OPT_GLOBAL=-O1"),
        *("--compiler-include", SIGN_HEADER.name),
        *("-CFLAGS", " ".join(compiler), "-LDFLAGS", " ".join([*linker, level])),
    ]


def _cpu() -> tuple[str, list[str]]:
    """What ``-march=native`` depends on. Unlike machines may share a home folder."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    features = {line for line in lines if line.startswith(("flags", "Features", "isa"))}
    return platform.machine(), sorted(features)
