"""The cocotb testbench. ``docs/testing.md`` describes it."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The benches share the streams of the software's tests, and the examples' digits.
sys.path += [str(ROOT / "sw" / "tests"), str(ROOT / "examples")]
