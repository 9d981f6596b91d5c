import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

import gemmate

ROOT = Path(__file__).parents[2]
PACKAGES = {"gemmate": "sw/gemmate", "gemmate_hw": "hw/gemmate_hw", "gemmate_boards": "boards"}

RUN_ON_GOLDEN = """
import sys
import numpy as np
before = set(sys.modules)

import gemmate
program = gemmate.load(sys.argv[1])
with gemmate.open_device("golden", program.config) as device:
    inputs = {name: np.zeros(port.shape, port.dtype) for name, port in program.inputs.items()}
    assert device.run(program, inputs).outputs.keys() == program.outputs.keys()
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def test_a_gmx_runs_on_golden_with_numpy_alone(tmp_path):
    gemmate.compile(ROOT / "examples/digits.onnx", "tiny").save(tmp_path / "small.gmx")
    command = [sys.executable, "-c", RUN_ON_GOLDEN, tmp_path / "small.gmx"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert imported - {np.__name__} == {"gemmate", "gemmate_hw"}


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("sw", "hw", "boards"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__py*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    expected = {
        str(package / path.relative_to(checkout / folder))
        for package, folder in PACKAGES.items()
        for path in (checkout / folder).rglob("*")
        if path.is_file()
    }
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout]
    subprocess.run(command, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {"gemmate/py.typed", "gemmate_boards/ultra96/presets/ultra96.toml"} < expected
