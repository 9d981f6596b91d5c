"""``gemmate run --waves``, read back with wellen, which shares no code with Verilator's writer."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from pywellen import Waveform

from commands import failure, files
from configs import TINY
from gemmate import Assembler
from gemmate.api import recorder, waves
from gemmate.devices.golden import GoldenCore
from gemmate.tools.verilog import verilog_file
from gemmate_hw.spec.geometry import Buffer
from pictures import read_trace
from test_check import spoil
from test_cli import cli as cli

RUN = "run net.gmx --input x.npy"
TICKS = 10


def changes(path, pattern):
    """The (cycle, value) pairs of the first signal whose full name matches."""
    wave = Waveform(str(path))
    assert (str(wave.timescale), wave.file_format) == ("100ps", "FST")
    signal = next(var.signal for var in wave.all_vars() if re.fullmatch(pattern, var.full_name))
    return [(time / TICKS, value) for time, value in signal]


def rising_edges(path):
    return [cycle for cycle, value in changes(path, r"gemmate\.aclk") if value]


def retirements(path, queue):
    """The cycle at which each count of retired instructions first shows."""
    return {count: cycle for cycle, count in changes(path, rf".*\.core\.{queue}\w*\.retired")}


def test_a_layer_spans_the_cycles_that_the_report_gives_it(cli):
    report = json.loads(cli(f"{RUN} --waves w.fst --layer 1 --json").out)
    assert report["cycles"] == json.loads(cli(f"{RUN} --json").out)["cycles"]
    start, stop = np.cumsum([layer["cycles"] for layer in report["layers"][:2]]).tolist()
    assert report["waves"] == {"path": "w.fst", "from": start, "to": stop}
    assert rising_edges("w.fst") == list(range(start, stop + 1))
    # The layer before ends with a store as the file begins.
    assert start < sorted(retirements("w.fst", "store").values())[1] <= start + 4

    by_name = cli(f"{RUN} --waves named.fst --layer {report['layers'][1]['name']}").out
    assert f"Waves: cycles {start:,} to {stop:,} in named.fst" in by_name
    assert retirements("named.fst", "compute") == retirements("w.fst", "compute")


def test_a_trace_keeps_the_time_of_the_waves(cli):
    cli(f"{RUN} --waves w.fst --trace t.json --report r.html --check --memory zcu104")
    tracks = read_trace("t.json").tracks
    for queue in ("load", "weights", "compute", "store"):
        ends = [event["args"]["cycle"] + event["args"]["cycles"] for event in tracks[queue]]
        shown = retirements("w.fst", queue)
        assert ends == [shown[count] for count in range(1, max(shown) + 1)]


def test_a_range_is_a_part_of_the_whole_job(cli):
    cycles = json.loads(cli(f"{RUN} --waves all.fst --json").out)["cycles"]
    assert rising_edges("all.fst") == list(range(cycles + 1))
    cli(f"{RUN} --waves part.fst --cycles 1,000:1500")
    assert rising_edges("part.fst") == list(range(1000, 1501))
    whole, part = (changes(name, r"gemmate\.m_axi_1_araddr") for name in ("all.fst", "part.fst"))
    assert part[1:] == [change for change in whole if 1000 < change[0] <= 1500] != []
    cli(f"{RUN} --waves end.fst --cycles {cycles - 5}:")
    assert rising_edges("end.fst") == list(range(cycles - 5, cycles + 1))


def test_the_file_has_the_designs_names_and_no_others(cli):
    cli(f"{RUN} --waves w.fst --cycles :10")
    names = [var.full_name for var in Waveform("w.fst").all_vars()]
    assert {"gemmate.aclk", "gemmate.s_axi_control_awaddr"} <= set(names)
    assert any(".core.compute." in name for name in names)
    assert [name for name in names if re.search(r"\.(_\d+_|\$)", name)] == []
    rams = set(re.findall(r"reg \[\d+:0\] (\w+) *\[\d+:\d+\];", verilog_file(TINY).read_text()))
    words = [name.replace(".[", "[").rpartition(".")[2] for name in names]
    assert rams and [word for word in words if "[" in word and word.split("[")[0] in rams] == []


def test_the_cycles_that_a_check_suggests_hold_the_instruction(cli, monkeypatch):
    execute, loads = GoldenCore.execute, []

    def wrong_weights(core, task, job):
        execute(core, task, job)
        if getattr(task, "buffer", None) is Buffer.WEIGHT:
            loads.append(task)
            if task != loads[0]:
                spoil(core, task, job, 0x40)

    monkeypatch.setattr(GoldenCore, "execute", wrong_weights)
    message = cli(f"{RUN} --check", 1).err
    slot, span = re.search(r"(?s)\(weights#(\d+)\).*--cycles (\S+)", message).groups()
    Path("w.fst").write_text("precious")
    message = cli(f"{RUN} --check --waves w.fst --cycles {span} --trace t.json", 1).err
    assert "are in w.failed.fst" in message
    assert Path("w.fst").read_text() == "precious" and not Path("t.json").exists()
    assert {int(slot), int(slot) + 1} <= retirements("w.failed.fst", "weights").keys()
    cli(f"{RUN} --check --waves w.fst --layer 1", 1)
    edges = rising_edges("w.failed.fst")
    ends = np.cumsum([layer["cycles"] for layer in json.loads(cli(f"{RUN} --json").out)["layers"]])
    np.testing.assert_allclose([edges[0], edges[-1]], ends[:2], atol=32)


def test_an_interrupted_recording_leaves_the_old_file(cli, monkeypatch):
    record = recorder.record

    def interrupt(_done, _total):
        raise KeyboardInterrupt

    monkeypatch.setattr(recorder, "record", lambda *job: record(*job[:-1], interrupt))
    Path("w.fst").write_text("precious")
    before = set(Path().iterdir())
    cli(f"{RUN} --waves w.fst --cycles :10", 130)
    assert (Path("w.fst").read_text(), set(Path().iterdir())) == ("precious", before)


def test_a_full_disk_leaves_the_old_file(cli):
    cli(f"{RUN} --waves w.fst --cycles :10")
    before = files()
    message = failure(f"{RUN} --waves w.fst --cycles :500", file_bytes=4096)
    assert message.startswith("cannot write w.fst: ")
    assert files() == before


def test_waves_that_are_cut_short_are_told_from_whole_ones(cli):
    cli(f"{RUN} --waves w.fst --cycles :10")
    path = Path("w.fst")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[: len(whole) // 2], bytes(330) + whole[330:]):
        path.write_bytes(damaged)
        assert not recorder.is_whole(path)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--layer 0", 2, "--layer needs --waves"),
        ("--cycles 0:9", 2, "--cycles needs --waves"),
        ("--waves w.fst --layer 0 --cycles 0:9", 2, "not both"),
        ("--waves w.fst --device golden", 2, "--waves needs the RTL"),
        ("--check --device golden", 2, "--check needs the RTL"),
        ("--waves w.fst --cycles 9:9", 2, "9:9 is empty"),
        ("--waves w.fst --cycles 1-9", 2, "must be FROM:TO"),
        ("--waves w.fst --cycles 0:99999999", 1, "past the job's end, which is at cycle"),
        ("--waves w.fst --cycles 99999999:", 1, "past the job's end"),
        ("--waves w.fst --layer 5", 1, "numbers are 0 to 2"),
        ("--waves w.vcd", 1, "must end in .fst"),
        ("--waves absent/w.fst", 1, "there is no folder absent"),
    ],
)
def test_mistakes_are_refused_before_the_long_build(cli, monkeypatch, options, status, message):
    library = waves.harness_library
    monkeypatch.setattr(waves, "harness_library", lambda config: library(config))  # No `trace`.
    assert message in cli(f"{RUN} {options}", status).err
    assert not Path("w.fst").exists()


@pytest.mark.parametrize(
    ("layer", "message"),
    [("frist", "did you mean 'first'"), ("twin", "give a number: 1, 2"), ("1", "stores nothing")],
)
def test_a_layer_that_cannot_be_recorded(cli, layer, message):
    asm = Assembler(TINY)
    asm.input("a", 1, np.int8)
    for name in ("first", "twin", "twin"):
        with asm.layer(name):
            pass
    asm.build().save("own.gmx")
    np.save("a.npy", np.int8([1]))
    assert message in cli(f"run own.gmx --input a.npy --waves w.fst --layer {layer}", 1).err
