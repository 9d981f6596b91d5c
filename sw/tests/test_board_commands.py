"""`run`, `selftest` and `agent` with a board: here, and in a board's own Python."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import gemmate
from board_rigs import DIGITS, IMAGES, assert_exact, bitstream, golden, resnet8, serving
from board_rigs import board as board
from configs import RTL_CONFIGS, TINY
from gemmate.api.backends import open_backend
from gemmate.cli.failures import BOARD_PACKAGES
from gemmate.devices.remote.wire import TOKEN_VARIABLE
from gemmate.flows.selftest import self_test
from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.install import install
from gemmate.tools.programs import Tool
from test_cli import cli as cli

ROOT = Path(__file__).parents[2]
PYTHON = Tool("python", "3.10", "3.10.13", "make test")
NUMPY = "1.21.5"
RUN = "run net.gmx --input x.npy"


def test_run_on_a_board(cli, board):
    simulated = json.loads(cli(f"{RUN} --json -o simulated.npz").out)
    report = json.loads(cli(f"{RUN} --device pynq --json -o board.npz").out)
    differences = {key: report[key] for key in report if report[key] != simulated[key]}
    assert differences == {"device": "pynq", "simulated": False, "board": "ultra96"}
    np.testing.assert_equal(dict(np.load("board.npz")), dict(np.load("simulated.npz")))
    text = cli(f"{RUN} --device pynq --check").out
    assert "Measured on the ultra96 board" in text
    assert "all of DRAM equals the golden device's" in text
    assert not board.allocations


def test_a_model_is_compiled_for_the_agents_hardware(cli, board):
    with serving(None) as agent:
        line = f"run net.onnx --input x.npy --device {agent.url}"
        report = json.loads(cli(f"{line} --bitstream gemmate.bit --check --json").out)
        assert (report["config"]["block_in"], report["check"]["golden"]) == (4, True)
        assert "block_in = 16 (the device has 4)" in cli(f"{line} --config ultra96", 1).err
    with serving(open_backend("golden", TINY)) as agent:
        report = json.loads(cli(f"{RUN} --device {agent.url} --check --json").out)
        assert (report["simulated"], report["check"]["golden"]) == (True, False)


def test_power_stands_beside_the_published_figures(cli, board):
    power = json.loads(cli(f"{RUN} --device pynq --power --json").out)["power"]
    assert list(power["rails"]) == ["INT", "AUX", "PSDDR"]
    assert list(power["published"]["gops_per_watt"].values()) == [36.15, 51.21]
    text = cli(f"{RUN} --device pynq --power").out
    for part in ("J an inference", "INT + AUX + PSDDR", "GOPS/W", "VTA", "36.15", "V100", "51.21"):
        assert part in text


@pytest.mark.parametrize("device", ["verilator", "golden", "pynq"])
def test_no_watts_without_rails(cli, board, device):
    bitstream("gemmate.bit", TINY, power_rails=())
    assert json.loads(cli(f"{RUN} --device {device} --power --json").out)["power"] is None
    outcome = cli(f"{RUN} --device {device} --power")
    assert "no watts" in outcome.err
    assert " W" not in outcome.out


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"{RUN} --bitstream gemmate.bit", 2, "--bitstream needs a board"),
        (f"{RUN} --device pynq --memory ideal", 2, "pynq has its own"),
        (f"{RUN} --device pynq --trace t.json", 2, "--trace needs the RTL"),
        (f"{RUN} --device board:8470", 1, "or an agent's URL, as http://HOST:PORT"),
        ("selftest --device golden --config tiny", 1, "needs another device"),
        ("selftest --config ultra96", 1, "block_in = 16 (the device has 4)"),
        ("selftest --bit gemmate.bit", 2, "unrecognized arguments: --bit"),
        ("agent --port 65536", 2, "must be from 0 to 65535"),
        ("agent --port 0 --limit-mib 0", 2, "must be from 1 to 4096"),
        ("agent --port 0 --device fpga", 2, "invalid choice"),
        ("agent --port 0 --host 0.0.0.0", 1, "needs a token"),
        ("agent --port 0 --bitstream none.bit", 1, "bitstream none.bit: no such file"),
    ],
)
def test_refusals(cli, board, line, status, message):
    assert message in cli(line, status).err
    assert not board.counts


def test_a_port_that_is_taken(cli, board):
    with serving(None) as agent:
        assert "cannot listen on" in cli(f"agent --port {agent.server_address[1]}", 1).err
    assert not board.counts


def test_selftest(cli, board):
    assert cli("selftest").out.count("exact") == 9
    report = json.loads(cli("selftest --json").out)
    assert (report["passed"], report["simulated"]) == (True, False)

    def flip_a_bit():
        board.allocations[-1].dram[::2] ^= 0x40

    board.after_job = flip_a_bit
    outcome = cli("selftest", 1)
    assert (outcome.out.count("FAILED"), "Passed" in outcome.out) == (9, False)
    assert "the self-test failed: acc buffer" in outcome.err


def test_selftest_finds_a_cache_that_is_not_flushed(cli, board):
    board.skipped = 4  # The input of a second run.
    assert "the self-test failed: acc buffer\n" in cli("selftest", 1).err


@pytest.mark.parametrize("name", RTL_CONFIGS)
def test_selftest_suits_every_config(name):
    with gemmate.open_device("verilator", RTL_CONFIGS[name]) as device:
        assert {step.failure for step in self_test(device)} == {None}


@pytest.fixture
def on_board(tmp_path, monkeypatch):
    """Starts Python 3.10 with numpy 1.21, Gemmate, the stand-in as `pynq`, and nothing else."""
    install(PYTHON)
    python = PYTHON.prefix / "bin/python"

    def installed(*wanted):
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *wanted]
        return ensure(
            cache_folder() / "tools" / f"board-{digest(wanted)}",
            lambda folder: subprocess.run([*pip, "--target", folder], check=True),
        )

    numpy = installed(f"numpy=={NUMPY}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(TOKEN_VARIABLE, "a-token-for-these-tests")
    Path("pynq.py").write_text(
        "import pynq_stand_in\nglobals().update(pynq_stand_in.Board().api())"
    )
    Path("gemmate_boards").symlink_to(ROOT / "boards")
    folders = [tmp_path, numpy, ROOT / "sw", ROOT / "hw", ROOT / "sw/tests"]

    @contextmanager
    def start(*arguments, packages=()):
        more = [installed(*packages, "-c", ROOT / "constraints.txt")] if packages else []
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders + more))}
        command = [python, "-S", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def ended(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return out + err


BOARD_SCRIPT = """
import sys
import numpy as np
import gemmate

program = gemmate.load("resnet8.gmx")
with gemmate.open_device("pynq", program.config) as device:
    for number in range(3):
        inputs = dict(np.load(f"x{number}.npz"))
        if number:
            result = device.run(program, inputs, check=number == 2)
        else:
            result = device.submit(program, inputs).result()
        np.savez(f"y{number}.npz", **result.outputs)
    print(sys.version_info[:2], np.__version__, device.matmul([[1, 2]], [[3], [-4]]))
"""


def test_resnet8_in_a_boards_python(on_board):
    program, images = resnet8()
    program.save("resnet8.gmx")
    bitstream("gemmate.bit", program.config)
    for number, inputs in enumerate(images):
        np.savez(f"x{number}.npz", **inputs)
    with on_board("-c", BOARD_SCRIPT) as process:
        assert ended(process) == f"(3, 10) {NUMPY} [[-5]]\n"
    for number, inputs in enumerate(images):
        np.testing.assert_equal(dict(np.load(f"y{number}.npz")), golden(program, inputs))


def test_selftest_in_a_boards_python(on_board):
    bitstream("gemmate.bit", TINY)
    with on_board("-m", "gemmate.cli", "selftest") as process:
        assert ended(process).count("exact") == 9


def test_run_in_a_boards_python_with_the_packages_that_the_guide_names(on_board):
    bitstream("gemmate.bit", TINY)
    DIGITS.save("digits.gmx")
    np.savez("x.npz", **IMAGES[0])
    line = ["-m", "gemmate.cli", "run", "digits.gmx", "--input=x.npz", "--device=pynq", "-oy.npz"]
    remedy = f"`pip install {shlex.join(BOARD_PACKAGES)}`"
    assert remedy in (ROOT / "docs/boards.md").read_text()
    with on_board(*line) as process:
        assert remedy in ended(process, 1)
    with on_board(*line, "--check", packages=BOARD_PACKAGES) as process:
        assert "Measured on the ultra96 board" in ended(process)
    np.testing.assert_equal(dict(np.load("y.npz")), golden(DIGITS, IMAGES[0]))


def test_the_agent_in_a_boards_python(on_board):
    program, images = resnet8()
    with on_board("-m", "gemmate.cli", "agent", "--port", "0") as process:
        first_line = process.stdout.readline()
        assert first_line.startswith("Serving pynq at http://127.0.0.1:"), process.stderr.read()
        url = first_line.split()[3].rstrip(",")
        device = gemmate.open_device(url, bitstream=bitstream("big.bit", program.config))
        for inputs in images:
            assert_exact(device, program, inputs)
        with on_board("-m", "gemmate.cli", "selftest", "--bitstream", "big.bit") as other:
            assert "the FPGA is in use by an agent" in ended(other, 1)
        process.send_signal(signal.SIGTERM)
        assert ended(process, 143).endswith("gemmate: interrupted\n")
