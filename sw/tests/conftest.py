import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from gemmate.tools.programs import VERILATOR, require

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def verilator_include():
    root = require(VERILATOR).run(["--getenv", "VERILATOR_ROOT"], folder=Path.cwd())
    return Path(root.strip(), "include")


@pytest.fixture(scope="session")
def compile_cxx(verilator_include):
    """Runs Verilator's C++ compiler, the only one that a user is sure to have."""
    verilator = require(VERILATOR)
    compiler = re.search(r"^CXX = (.+)$", (verilator_include / "verilated.mk").read_text(), re.M)[1]

    def run(*arguments):
        command = [*compiler.split(), "-Wall", "-Wextra", "-Werror", *arguments]
        subprocess.run(command, env=verilator.environment(), check=True)

    return run
