"""``gemmate run --trace`` and ``--report``, against the hardware's counters and known streams."""

import errno
import json
import math
import os
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import gemmate
from commands import files, start
from configs import TINY, WIDE
from gemmate.devices.activity import QueueActivity, Steps
from gemmate.flows.profile import trace
from gemmate.flows.profile.waits import awaited
from gemmate.program.program import image_of
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import Compute
from pictures import Page, read_trace
from test_cli import cli as cli

RUN = "run net.gmx --input x.npy"
QUEUES = "load", "weights", "compute", "store"
STATES = "busy", "inputs", "weights", "stores", "pipeline", "fetch"


def cycles_in(events):
    return sum(event["args"]["cycles"] for event in events)


def number(cell):
    return int(cell[0].replace(",", "")) if cell else 0


def state_cycles(page):
    return {state[0]: number(cycles) for state, cycles, *_ in page.tables["states"]}


def draw(cli, build, options=""):
    """The page and the tracks of a hand-written stream."""
    asm = gemmate.Assembler(TINY)
    build(asm, asm.input("a", 2048, np.int8), asm.output("b", 2048, np.int8))
    asm.build().save("own.gmx")
    np.save("a.npy", np.zeros(2048, np.int8))
    cli(f"run own.gmx --input a.npy --trace t.json --report r.html {options}")
    return Page("r.html"), read_trace("t.json").tracks


@pytest.mark.parametrize("config", [TINY, replace(WIDE, clock_mhz=125)], ids=["3 ports", "1 port"])
def test_a_trace_adds_up_to_the_counters_of_a_run_without_it(cli, config):
    gemmate.compile("net.onnx", config).save("net.gmx")
    plain = json.loads(cli(f"{RUN} --json").out)
    assert json.loads(cli(f"{RUN} --json --trace t.pftrace").out) == plain | {"trace": "t.pftrace"}
    (tracks, samples), counters = read_trace("t.pftrace"), plain["counters"]
    for stage in ("fetch", *QUEUES):
        assert cycles_in(tracks[stage]) == counters[f"{stage}_busy_cycles"]
        assert cycles_in(tracks[f"{stage} waits"]) == counters[f"{stage}_stall_cycles"]
    assert [
        (event["name"], event["args"]["cycles"], event["args"]["predicted_cycles"])
        for event in tracks["layers"]
    ] == [(layer["name"], layer["cycles"], layer["predicted_cycles"]) for layer in plain["layers"]]

    moved = {
        "{}_{}_bytes".format(*name.split()): config.clock_mhz
        * sum((end - begin) * rate for (begin, rate), (end, _) in pairwise(values))
        for name, values in samples.items()
        if name.startswith("port")
    }
    used = {name: count for name, count in counters.items() if name.endswith("_bytes") and count}
    assert moved == pytest.approx(used, rel=0.01)

    for events in tracks.values():
        edges = [round(1000 * at) for e in events for at in (e["ts"], e["ts"] + e["dur"])]
        assert edges == sorted(edges)
        for event in events:
            assert event["ts"] == pytest.approx(event["args"]["cycle"] / config.clock_mhz, abs=1e-3)


def test_a_trace_speaks_as_the_disassembly_does(cli):
    cli(f"{RUN} --trace t")
    tracks = read_trace("t").tracks
    lines = {" ".join(line.split()) for line in gemmate.load("net.gmx").disassemble().splitlines()}
    ends = {}
    for event in (event for queue in QUEUES for event in tracks[queue]):
        args = event["args"]
        place = re.sub("[()]", "", args["instruction"])
        assert f"{place} {event['name']} ; {args['fields']}" in lines
        ends[args["instruction"]] = args["cycle"] + args["cycles"]
    assert len(ends) == len(image_of(gemmate.load("net.gmx")).tasks)

    waits = [event for queue in QUEUES for event in tracks[f"{queue} waits"]]
    assert {event["name"] for event in waits} == {f"wait for {queue}" for queue in QUEUES}
    starts = {(event["tid"], event["args"]["cycle"]) for event in waits}
    for event in waits:  # Each lasts until just after the instruction that its token names.
        args = event["args"]
        instruction, queue = re.match(r"wait for (\d+ \((\w+)#\d+\))", args["token"]).groups()
        assert event["name"] == f"wait for {queue}"
        if args["cycles"] == 1 and (event["tid"], args["cycle"] + 1) in starts:
            continue  # The queue has read one more token, which is met later.
        assert args["cycle"] + args["cycles"] == max(ends[instruction], args["cycle"]) + 1


def test_a_longer_job_has_no_more_samples(cli, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_SAMPLES", 10)
    cli(f"{RUN} --trace t.json")
    assert 5 < max(map(len, read_trace("t.json").counters.values())) <= 10 + 1


def test_the_page_has_the_figures_of_the_json_and_needs_no_other_file(cli):
    report = json.loads(cli(f"{RUN} --json --report r.html --memory pynq-z2").out)
    page, layers = Page("r.html"), report["layers"]
    assert report["report"] == "r.html"
    assert "pynq-z2" in page.texts and any("are simulated" in text for text in page.texts)
    _, *rows, total = page.tables["layers"]
    for row, figures in zip([*rows, total], [*layers, report], strict=True):
        expected = [figures[key] for key in ("macs", "cycles", "predicted_cycles")]
        assert [number(cell) for cell in row[2:5]] == expected
        assert row[5] == ([f"{figures['utilization']:.1%}"] if figures["macs"] else [])
    for column, key in ((6, "read_bytes"), (7, "write_bytes")):
        assert sum(number(row[column]) for row in rows) == number(total[column]) == report[key]

    waits = [sum(map(number, row[2:])) for row in page.tables["waits"][1:]]
    assert waits == [layer["cycles"] for layer in layers]
    tasks, states = image_of(gemmate.load("net.gmx")).tasks, state_cycles(page)
    assert states["busy"] == sum(math.prod(t.counts) for t in tasks if isinstance(t, Compute))
    assert sum(states.values()) == report["cycles"]

    links = [value for _, found in page.elements for key, value in found.items() if key == "href"]
    assert sorted(links) == [f"#layer{at}" for at, layer in enumerate(layers) if layer["macs"]]
    assert not re.search(r"<script|src=|url\(|@import|https?:", Path("r.html").read_text())


def test_a_layer_that_the_memory_holds_back_lies_just_under_the_roof(cli):
    def build(asm, source, result):
        with asm.layer("loads", macs=5000):
            for _ in range(20):
                slow_inputs(asm, source, result)

    Path("slow.toml").write_text(
        'base = "tiny"\nmemory = {bytes_per_cycle = 2, credit_bytes = 64, '
        "read_latency_cycles = 1, write_latency_cycles = 1}"
    )
    elements = draw(cli, build, "--config slow.toml")[0].elements
    roof = next(found["d"] for _, found in elements if found.get("class") == "roof")
    [dot] = (found for tag, found in elements if tag == "circle")
    x0, y0, x1, y1, _ = map(float, re.findall(r"[\d.]+", roof))
    assert 0 < float(dot["cy"]) - np.interp(float(dot["cx"]), [x0, x1], [y0, y1]) < 5
    assert x0 < float(dot["cx"]) < x1 and dot["class"] == "inputs"


def through(asm, result, x):
    y = asm.alloc("output", 4)
    asm.alu(y, x[:4])
    asm.store(result[:4], y)
    asm.free(x)
    asm.free(y)


def slow_inputs(asm, source, result):
    x = asm.alloc("input", 2048)
    asm.load(x, source)
    through(asm, result, x)


def slow_weights(asm, source, result):
    x, w, y = asm.alloc("input", (1, 4)), asm.alloc("weight", (4, 512)), asm.alloc("output", (1, 4))
    asm.load(x, source[:4].reshape((1, 4)))
    asm.load(w, source.reshape((4, 512)))
    asm.gemm(y, x, w[:, :4])
    asm.store(result[:4], y[0])


def slow_stores(asm, _source, result):
    """Compute waits for a short load, which itself waits for a long store."""
    y, scratch = asm.alloc("output", 4), asm.scratch((1024, 2, 4), np.int8)
    asm.alu(y, None)
    asm.store(scratch[:, 0], y.broadcast_to((1024, 4)))
    x = asm.alloc("input", 4)
    asm.load(x, scratch[0, 0])
    through(asm, result, x)


def slow_pipeline(asm, _source, _result):
    """Each step gives four sums, and the epilogue takes two a cycle."""
    asm.alu(asm.alloc("output", (512, 4)), None)


def slow_fetch(asm, _source, _result):
    for _ in range(8):
        asm.alu(asm.alloc("output", 2), None)


@pytest.mark.parametrize(
    "build", [slow_inputs, slow_weights, slow_stores, slow_pipeline, slow_fetch]
)
def test_the_wait_goes_to_what_was_made_slow(cli, build):
    def in_a_layer(asm, source, result):
        with asm.layer("slow"):
            build(asm, source, result)

    page, tracks = draw(cli, in_a_layer, "--memory ideal")
    states, slow = state_cycles(page), build.__name__.removeprefix("slow_")
    assert page.tables["layers"][-1][-1][0].split()[0] == slow
    assert states[slow] > sum(states[other] for other in STATES[1:] if other != slow)
    for state in set(STATES[1:]) - {"pipeline"}:
        waits = [event for event in tracks["array waits"] if event["name"] == f"wait for {state}"]
        assert cycles_in(waits) == states[state]


def test_of_several_open_tokens_the_last_to_be_met_counts():
    load, weights, store = (1 << stage for stage in (Stage.LOAD, Stage.WEIGHTS, Stage.STORE))
    masks = np.array([0, load, load | weights, weights, 0, load | store, load, 0])
    waiting = Steps(np.arange(len(masks)), masks)
    stages = awaited(QueueActivity(issued=None, retired=None, waiting=waiting, peer=None)).values
    names = "FETCH LOAD WEIGHTS WEIGHTS FETCH LOAD LOAD FETCH"
    assert " ".join(Stage(stage).name for stage in stages) == names


@pytest.mark.parametrize("layers", [0, 2])
def test_a_program_that_does_nothing_has_its_pictures(cli, layers):
    def build(asm, _source, _result):
        for _ in range(layers):
            with asm.layer("empty", macs=1):
                pass

    page, tracks = draw(cli, build)
    assert len(page.tables["layers"]) - 2 == len(tracks["layers"]) == layers
    assert "svg" not in dict(page.elements) and state_cycles(page)["busy"] == 0


def test_a_trace_replaces_no_config(cli):
    Path("own.toml").write_text(text := 'base = "tiny"\n')
    assert "is not a trace" in cli(f"{RUN} --config own.toml --trace own.toml", 1).err
    assert Path("own.toml").read_text() == text


def test_a_pipe_is_refused_before_the_run(cli):
    os.mkfifo("pipe")
    assert "not a regular file" in cli("run absent.gmx --input x.npy --trace pipe", 1).err


@pytest.mark.parametrize("option", ["--trace t.json", "--report r.html"])
def test_a_full_disk_leaves_the_old_picture(cli, monkeypatch, option):
    def full(_file):
        raise OSError(errno.ENOSPC, "full")

    cli(f"{RUN} {option} --memory ideal")
    before = files()
    monkeypatch.setattr(os, "fsync", full)
    assert f"cannot write {option.split()[1]}: full" in cli(f"{RUN} {option}", 1).err
    assert files() == before


def test_a_run_without_pictures_imports_none_of_their_code(cli):
    prelude = "import sys; sys.modules['jinja2'] = sys.modules['gemmate.flows.profile'] = None"
    process = start(RUN, prelude)
    assert (process.communicate(timeout=300)[1], process.returncode) == ("", 0)
