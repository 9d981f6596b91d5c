"""A run as Chrome's trace events, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemmate.devices.activity import Steps
from gemmate.flows.measures import arrays_text
from gemmate.program.disassembler import Listing
from gemmate.program.files import replacing
from gemmate.program.program import image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError, printable
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage
from gemmate_hw.spec.isa import Wait

from .run import Run
from .waits import PEER, State, awaited

_HEADER = '{"displayTimeUnit":"ns","traceEvents":[\n'
_PROCESS = 1
_MOST_SAMPLES = 1 << 14
_LEAST_SAMPLE_CYCLES = 32
_MOST_CHARACTERS = 200
"""Of a text that each of a tensor's transfers would repeat."""


class _Slice(NamedTuple):
    name: str
    start: int
    stop: int
    facts: dict[str, Any]


def check_replaceable(path: Path) -> None:
    """A trace may have any name, so no suffix keeps it from replacing a config or a model."""
    if path.exists():
        with path.open("rb") as file:
            if not _HEADER.encode().startswith(file.read(len(_HEADER))):
                raise GemmateError(f"cannot write {path}: it exists, and is not a trace")


def write_trace(path: Path, run: Run) -> None:
    with replacing(path) as file:
        separator = _HEADER
        for event in _events(run):
            text = json.dumps({"pid": _PROCESS, **event}, separators=(",", ":"))
            file.write(f"{separator}{text}".encode())
            separator = ",\n"
        file.write(b"\n]}\n")


def _events(run: Run) -> Iterator[dict[str, Any]]:
    config = run.config

    def microseconds(cycle: int, since: int = 0) -> float:
        """Perfetto keeps whole nanoseconds. With both ends rounded, neighbours do not overlap."""
        start, stop = (round(at * 1000 / config.clock_mhz) for at in (since, cycle))
        return (stop - start) / 1000

    title = (
        f"{printable(run.name)}, simulated: {arrays_text(config)}, "
        f"{config.clock_mhz:g} MHz, {run.memory_name} memory"
    )
    if host_ops := run.result.host_ops:
        title += f"; without the host's {printable(', '.join(host_ops))[:_MOST_CHARACTERS]}"
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    for thread, (track, slices) in enumerate(_tracks(run), _PROCESS + 1):
        yield {"ph": "M", "tid": thread, "name": "thread_name", "args": {"name": track}}
        yield {
            "ph": "M",
            "tid": thread,
            "name": "thread_sort_index",
            "args": {"sort_index": thread},
        }
        for name, start, stop, facts in slices:
            yield {
                "ph": "X",
                "tid": thread,
                "name": name,
                "ts": microseconds(start),
                "dur": microseconds(stop, start),
                "args": {"cycle": start, "cycles": stop - start, **facts},
            }
    for name, unit, signal, scale in _counters(run):
        for cycle, mean in _samples(signal, run.activity.cycles):
            args = {unit: round(mean * scale, 3)}
            yield {"ph": "C", "name": name, "ts": microseconds(cycle), "args": args}


def _tracks(run: Run) -> Iterator[tuple[str, Iterable[_Slice]]]:
    activity, listing = run.activity, Listing(image_of(run.program))

    def while_high(signal: Steps, name: str) -> Iterator[_Slice]:
        return (_Slice(name, start, stop, {}) for start, stop, _ in signal.spans(activity.cycles))

    yield "layers", _layers(run)
    for core, own in enumerate(activity.cores):
        of = _prefix(run, core)
        yield f"{of}array waits", _array_waits(run, core)
        yield f"{of}fetch", while_high(own.fetch_busy, "fetch")
        yield f"{of}fetch waits", while_high(own.fetch_stalled, "wait for room in a queue")
        for stage in QUEUES:
            yield f"{of}{stage.name.lower()}", _instructions(run, listing, core, stage)
            yield f"{of}{stage.name.lower()} waits", _stalls(run, listing, core, stage)


def _prefix(run: Run, core: int) -> str:
    return f"core{core} " if run.config.cores > 1 else ""


def _layers(run: Run) -> Iterator[_Slice]:
    for number, layer in enumerate(image_of(run.program).layers):
        facts = {
            "number": number,
            "kind": printable(layer.kind),
            "macs": layer.macs,
            "predicted_cycles": run.prediction.layers[number].cycles,
            "plan": printable(layer.plan),
        }
        start, stop = run.layer_edges[number : number + 2]
        yield _Slice(printable(layer.name), start, stop, facts)


def _array_waits(run: Run, core: int) -> Iterator[_Slice]:
    """Only those between instructions: inside one, there may be a wait for each result."""
    between = Steps.of(
        lambda has_step, state: np.where(has_step, State.BUSY, state),
        run.activity.cores[core].has_step,
        run.states[core],
    )
    for start, stop, state in between.spans(run.activity.cycles):
        yield _Slice(f"wait for {State(state).label}", start, stop, {})


def _instructions(run: Run, listing: Listing, core: int, stage: Stage) -> Iterator[_Slice]:
    """A stage takes an instruction before the last has retired, but a track cannot show both."""
    image, queue = image_of(run.program), run.activity.cores[core].queues[stage]
    layers = {
        task: number
        for number, layer in enumerate(image.layers)
        for task in range(layer.start, layer.stop)
    }
    positions = (at for at, found in enumerate(image.instructions) if not isinstance(found, Wait))
    own = [
        (task, at)
        for task, at in enumerate(positions)
        if (image.tasks[task].core, image.tasks[task].queue) == (core, stage)
    ]
    times = zip(
        queue.issued.starts[1:].tolist(), pairwise(queue.retired.starts.tolist()), strict=True
    )
    for (task, position), (issued, (free, retired)) in zip(own, times, strict=True):
        facts = {
            "issued": issued,
            "instruction": f"{position} ({listing.slot(position)})",
            "fields": listing.fields(position),
        }
        if task in layers:
            facts["layer"] = layers[task]
        name = f"{image.tasks[task].opcode.name.lower()} {_short(listing.meaning(position))}"
        yield _Slice(name, max(issued, free), retired, facts)


def _stalls(run: Run, listing: Listing, core: int, stage: Stage) -> Iterator[_Slice]:
    """While the stage is idle and a token holds its next instruction."""
    tokens, slot = {}, 0
    for position, instruction in enumerate(image_of(run.program).instructions):
        if (instruction.core, instruction.queue) != (core, stage):
            continue
        if isinstance(instruction, Wait):
            tokens[slot, instruction.peer, instruction.other] = position
        else:
            slot += 1

    def holder(busy: Array, other: Array, peer: Array) -> Array:
        return np.where(busy | (other == Stage.FETCH), 0, np.where(other == PEER, peer, other) + 1)

    queue = run.activity.cores[core].queues[stage]
    held_by = Steps.of(holder, queue.busy, awaited(queue), queue.peer)
    for start, stop, value in held_by.spans(run.activity.cycles):
        peer, other = divmod(value - 1, len(QUEUES))
        token = _short(listing.meaning(tokens[int(queue.issued.at(start)), peer, QUEUES[other]]))
        of = _prefix(run, Geometry(run.config).peer_core(core, peer)) if peer else ""
        name = f"wait for {of}{QUEUES[other].name.lower()}"
        yield _Slice(name, start, stop, {"token": f"wait {token}"})


def _counters(run: Run) -> Iterator[tuple[str, str, Steps, int]]:
    """The name and unit of each, its signal, and what a signal of 1 stands for."""
    activity, geometry = run.activity, Geometry(run.config)
    for core, states in enumerate(run.states):
        busy = Steps.of(lambda state: state == State.BUSY, states)
        yield f"{_prefix(run, core)}array busy", "%", busy, 100
    for port, stages in enumerate(geometry.port_stages):
        users = "".join(_prefix(run, core) for core in geometry.port_cores[port])
        if readers := [stage.name.lower() for stage in stages if stage is not Stage.STORE]:
            name = f"port{port} read ({users}{', '.join(readers)})"
            yield name, "bytes/cycle", activity.read_beats[port], geometry.bus_bytes
        if Stage.STORE in stages:
            name = f"port{port} write" + (users and f" ({users}store)")
            yield name, "bytes/cycle", activity.write_beats[port], geometry.bus_bytes


def _samples(signal: Steps, cycles: int) -> Iterator[tuple[int, float]]:
    """The mean over each window in which it differs from the one before, and a closing zero."""
    edges = [*range(0, cycles, max(-(-cycles // _MOST_SAMPLES), _LEAST_SAMPLE_CYCLES)), cycles]
    shown = None
    for (start, stop), total in zip(pairwise(edges), signal.sums(edges), strict=True):
        if (mean := total / (stop - start)) != shown:
            yield start, mean
        shown = mean
    yield cycles, 0


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 1]}…"
