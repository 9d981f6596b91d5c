import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from gemmate.tools.programs import VERILATOR, require

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compile_cxx():
    """Runs Verilator's C++ compiler, the only one that a user is sure to have."""
    verilator = require(VERILATOR)
    root = verilator.run(["--getenv", "VERILATOR_ROOT"], folder=Path.cwd()).strip()
    compiler = re.search(r"^CXX = (.+)$", Path(root, "include/verilated.mk").read_text(), re.M)[1]

    def run(*arguments):
        command = [*compiler.split(), "-Wall", "-Wextra", "-Werror", *arguments]
        subprocess.run(command, env=verilator.environment(), check=True)

    return run
