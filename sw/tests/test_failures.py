"""A full disk, Ctrl-C and a shared cache, met by real processes. Waves are in ``test_waves``."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import gemmate
from commands import failure, files, start
from configs import TINY
from gemmate.flows import export
from gemmate.tools.cache import CACHE_VARIABLE, ensure
from gemmate.tools.programs import Installation
from gemmate_hw.spec.errors import GemmateError
from test_tools import script

DIGITS = Path(__file__).parents[2] / "examples" / "digits.onnx"
RUN = "run digits.gmx --input x.npy"
QUICK_VERILOG = """
import sys, types
sys.modules["gemmate_hw.verilog"] = verilog = types.ModuleType("verilog")
verilog.generate = lambda config: "// Verilog\\n" * 100
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, which holds a program, its input, and the temporary folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    shutil.copy(DIGITS, tmp_path)
    gemmate.compile(DIGITS, TINY).save("digits.gmx")
    np.save("x.npy", np.zeros((1, 1, 8, 8), np.float32))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, with no Verilator on PATH."""
    root = tmp_path_factory.mktemp("user")
    monkeypatch.setenv(CACHE_VARIABLE, str(root / "cache"))
    monkeypatch.setenv("PATH", str(root / "bin"))
    return root / "cache"


def put_verilator(cache, body):
    version = 'if [ "$1" = --version ]; then echo Verilator 5.052; exit; fi'
    script(cache.with_name("bin") / "verilator", f"{version}\nPATH={os.defpath}\n{body}")


def entries(folder):
    """What a part of the cache holds, but for its empty lock files."""
    return [path for path in folder.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(
    "line", ["compile digits.onnx --config tiny -o old.gmx", f"{RUN} --device golden -o old.npz"]
)
def test_a_full_disk_keeps_the_old_output(line):
    output = line.split()[-1]
    Path(output).write_text("precious")
    before = files()
    assert failure(line, file_bytes=100) == f"cannot write {output}: File too large"
    assert files() == before


@pytest.mark.parametrize("folder_name", ["old", "new/rtl"])
@pytest.mark.parametrize("whole_files", [0, 5])
def test_an_export_replaces_all_its_files_or_none(monkeypatch, folder_name, whole_files):
    def sync(_descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(export, "verilog_file", lambda _: script(Path("gemmate.v"), ""))
    for path in export.export(TINY, Path("old")):
        path.write_text("precious")
    before, room = files(), iter(range(whole_files))
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(GemmateError, match=f"cannot write {folder_name}/.*: No space left"):
        export.export(TINY, Path(folder_name))
    assert files() == before


@pytest.mark.parametrize("line", ["", "inspect digits.gmx", "inspect digits.gmx --json"])
def test_a_full_stdout(line):
    with open("/dev/full", "w") as full:
        assert failure(line, stdout=full) == "stdout: No space left on device"


def test_a_full_cache(cache):
    before = files()
    message = failure("export --config tiny -o rtl", QUICK_VERILOG, file_bytes=100)
    assert str(cache) in message and message.endswith("File too large")
    assert (entries(cache / "verilog"), files()) == ([], before)


def test_a_full_disk_during_a_build(cache, tmp_path):
    put_verilator(
        cache,
        "touch half.o $TMPDIR/half.s; echo 'error: 1'; echo 'as: No space left on device'; exit 2",
    )
    before, message = files(), failure(RUN, QUICK_VERILOG)
    assert message.startswith(f"verilator ran out of room while it worked in {tmp_path}")
    assert message.endswith("as: No space left on device")
    assert (entries(cache / "harness"), files()) == ([], before)


def test_a_file_that_a_tool_cut_short_is_put_down_to_the_disk(tmp_path, monkeypatch):
    tool = Installation(script(tmp_path / "tool", "echo 'syntax error'; exit 1"), "1.0")
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for fill in (lambda folder: tool.run([], folder=folder), lambda _: int("cut short")):
        with pytest.raises(GemmateError, match=f"^the disk that holds {tmp_path}[^:]* is full"):
            ensure(tmp_path / "entry", fill)


def test_a_cache_that_cannot_be_made_is_a_gemmate_error():
    with pytest.raises(GemmateError, match=r"the cache: x\.npy/kind: Not a directory"):
        ensure(Path("x.npy/kind/entry"), print)


ON_IMPORT = """
import sys
class Finder:
    def find_spec(name, *_):
        if name == "{}":
            try:
                interrupt()
            except BaseException:
                raise {}
sys.meta_path.insert(0, Finder)
"""
COMPILE = "compile digits.onnx --config tiny -o digits.gmx"
INTERRUPTIONS = {
    "import": (COMPILE, ON_IMPORT.format("click", "")),
    "a library's start": (COMPILE, ON_IMPORT.format("numpy", "ImportError('no C API') from None")),
    "compile": (COMPILE, "from gemmate.compiler import network; network.emit_layers = interrupt"),
    "write": (f"{RUN} --device golden -o y.npz", "os.fsync = interrupt"),
    "simulation": (
        f"{RUN} -o y.npz",
        "from gemmate.devices.verilator.simulator import Simulator; Simulator.pause = interrupt",
    ),
}


@pytest.mark.parametrize("during", INTERRUPTIONS)
def test_ctrl_c(during):
    if during == "simulation":
        gemmate.open_device("verilator", TINY).close()  # Builds it.
    before = files()
    assert failure(*INTERRUPTIONS[during], status=130) == "interrupted"
    assert files() == before


@pytest.mark.parametrize(("name", "status"), [("INT", 130), ("TERM", 143)])
def test_a_signal_during_a_build(cache, name, status):
    # It gets past more output than a pipe holds only once the command has started to listen.
    work = "touch half.o $TMPDIR/half.s; head -c 1000000 /dev/zero"
    put_verilator(cache, f"{work}; kill -{name} $PPID; sleep 1000")
    before = files()
    assert failure(RUN, QUICK_VERILOG, status=status) == "interrupted"
    assert (entries(cache / "harness"), files()) == ([], before)


RATTLER = """
import os, signal
Gateway = lambda cache_dir: cache_dir
class VirtualPackage:
    detect = list
async def solve(*_, gateway, **__):
    gateway.mkdir()
    {}
    while True:  # As its threads do, until their process ends.
        gateway.mkdir(parents=True, exist_ok=True)
"""


@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        ("os.kill(os.getppid(), signal.SIGINT)", 130, "interrupted"),
        ("raise Exception('No space\\n left')", 1, "verilator from conda-forge: No space left"),
    ],
    ids=["Ctrl-C", "full disk"],
)
def test_an_install_that_stops_leaves_nothing(cache, event, status, message):
    Path("rattler.py").write_text(RATTLER.format(event))
    prelude = "import sys; sys.path.insert(0, os.getcwd())"
    assert failure("setup", prelude, status=status).endswith(message)
    assert entries(cache / "tools") == []


def test_two_processes_share_the_cache(cache):
    """The one that gets the lock generates nothing until the other has found no entry too."""
    prelude = f"""{QUICK_VERILOG}
import glob, time
from gemmate.tools import cache
def lock(path, real=cache.FileLock):
    open(f"{{os.getpid()}}.came", "x").close()
    return real(path)
def generate(config):
    while len(glob.glob("*.came")) < 2:
        time.sleep(0.01)
    open(f"{{os.getpid()}}.generated", "x").close()
    return f"// From {{os.getpid()}}"
cache.FileLock, verilog.generate = lock, generate
signal.alarm(120)
"""
    both = [start(f"export --config tiny -o {name}", prelude) for name in "ab"]
    assert [(process.communicate()[1], process.returncode) for process in both] == [("", 0)] * 2
    [maker] = Path().glob("*.generated")
    assert {Path(name, "gemmate.v").read_text() for name in "ab"} == {f"// From {maker.stem}"}
    assert len(entries(cache / "verilog")) == 1
