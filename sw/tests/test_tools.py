import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import gemmate_hw
from gemmate.tools.cache import CACHE_VARIABLE, cache_folder, ensure
from gemmate.tools.install import install
from gemmate.tools.programs import VERILATOR, YOSYS, Installation, locate, require
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_failed_fill_leaves_nothing(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure(tmp_path / "entry", fail)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_what_a_killed_process_left_is_not_used(tmp_path):
    code = (
        "import os, pathlib, sys; from gemmate.tools.cache import ensure;"
        "ensure(pathlib.Path(sys.argv[1]), lambda f: ((f / 'half').touch(), os._exit(9)))"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "entry"]).returncode == 9
    entry = ensure(tmp_path / "entry", lambda folder: (folder / "whole").touch())
    assert [path.name for path in entry.iterdir()] == ["whole"]


@pytest.mark.parametrize(("version", "on_path"), [("5.006", False), ("5.036", True), ("6.0", True)])
def test_path_wins_only_if_new_enough(empty_cache, tmp_path, monkeypatch, version, on_path):
    theirs = script(tmp_path / "bin/verilator", f"echo Verilator {version} 2025-01-01")
    ours = script(VERILATOR.prefix / "bin/verilator", "")
    monkeypatch.setenv("PATH", str(theirs.parent))
    assert locate(VERILATOR).executable == (theirs if on_path else ours)


@pytest.mark.parametrize(("tool", "command"), [(VERILATOR, "setup`"), (YOSYS, "setup --synth`")])
def test_a_missing_tool_says_what_to_run(empty_cache, tmp_path, monkeypatch, tool, command):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GemmateError, match=f"{tool.name} .* run `gemmate {command}"):
        require(tool)


def test_a_tool_that_cannot_start_is_named(empty_cache, tmp_path, monkeypatch):
    script(tmp_path / "bin/verilator", "").write_bytes(b"\0")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert locate(VERILATOR) is None
    VERILATOR.prefix.mkdir(parents=True)
    with pytest.raises(GemmateError, match=r"cannot run verilator: .*bin/verilator: No such file"):
        require(VERILATOR).run([], folder=tmp_path)


def test_a_tools_missing_helper_is_named(tmp_path):
    tool = script(tmp_path / "tool", "absent-make; echo '%Error: exited with 127'; exit 2")
    with pytest.raises(GemmateError, match=r"absent-make: (command )?not found"):
        Installation(tool, "1.0").run([], folder=tmp_path)


def test_a_cache_with_a_space_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "my cache"))
    with pytest.raises(GemmateError, match=CACHE_VARIABLE):
        install(VERILATOR)
    assert not cache_folder().exists()


def test_verilator_brings_no_python_of_its_own():
    path = require(VERILATOR).environment()["PATH"]
    assert not Path(shutil.which("python3", path=path)).is_relative_to(cache_folder())


def test_a_failing_tool_is_quoted(tmp_path):
    tool = script(tmp_path / "tool", "echo busy; echo 'ERROR: no space'; echo bye; exit 3")
    with pytest.raises(GemmateError, match=r"^tool failed with status 3: ERROR: no space$"):
        Installation(tool, "1.0").run([], folder=tmp_path)


def test_ctrl_c_stops_a_tool_and_its_children(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    # It gets past more output than a pipe holds only once `run` has started to listen.
    tool = script(tmp_path / "tool", "head -c 1000000 /dev/zero; sleep 100 > pipe & wait")

    def interrupt_and_await_the_child():
        with open(tmp_path / "pipe") as pipe:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            pipe.read()  # Ends when the child is gone.

    watcher = threading.Thread(target=interrupt_and_await_the_child, daemon=True)
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        watcher.start()
        with pytest.raises(KeyboardInterrupt):
            Installation(tool, "1.0").run([], folder=tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    watcher.join(60)
    assert not watcher.is_alive()


def test_verilog_is_regenerated_only_when_it_could_differ(empty_cache, tmp_path, monkeypatch):
    sources = tmp_path / "gemmate_hw"
    source = script(sources / "core/array.py", "one")
    monkeypatch.setattr(gemmate_hw, "__file__", str(sources / "__init__.py"))
    generated = []
    monkeypatch.setattr("gemmate_hw.verilog.generate", lambda c: generated.append(c) or "")

    tiny = Config.load("tiny")
    first = verilog_file(tiny)
    assert verilog_file(replace(tiny, memory="ideal", clock_mhz=50)) == first
    assert len(generated) == 1
    assert verilog_file(replace(tiny, memory_ports=1)) != first
    source.write_text("two")
    assert verilog_file(tiny) != first
