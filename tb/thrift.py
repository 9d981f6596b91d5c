"""A pytest plugin that spares a long run its repeated work. The Makefile loads it."""

import os

from gemmate.tools.cache import cache_folder
from gemmate.tools.install import install
from gemmate.tools.programs import Tool

CCACHE = Tool("ccache", "4.0", "4.14", "make test")


def pytest_configure() -> None:
    """The workers, and all that they start, inherit this environment."""
    # Verilator's runtime takes about as long to compile as a small model does.
    os.environ["OBJCACHE"] = str(install(CCACHE).executable)
    os.environ["CCACHE_DIR"] = str(cache_folder() / "ccache")
    # Without bytecode, every process compiles numpy, onnx, Amaranth and cocotb again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Each core has a worker already, and BLAS's threads spin while they wait.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
