"""Cuts transfers into bursts and lines, as the hardware's cutter does."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.geometry import Buffer, Geometry
from gemmate_hw.spec.isa import Opcode, Pattern, Transfer
from gemmate_hw.spec.memory import LINE_BYTES, PORT_BURSTS
from gemmate_hw.spec.timing import CUTTER_RUNS

_BATCH_BEATS = 1 << 18
"""About the most that is cut at once, which bounds the memory that a transfer takes."""

Line: TypeAlias = tuple[int, int, int, int]
"""A burst's share of a DRAM line: its beats, its pieces, and the pieces of its last two beats and
of its last one."""
Burst: TypeAlias = tuple[int, int, Sequence[Line]]
"""Its beats, its pieces and its lines. One that stays on chip has no lines."""


class Part(NamedTuple):
    """Successive bursts of one transfer: all of them, unless it is huge."""

    bursts: Sequence[Burst]
    run_ends: Sequence[tuple[int, int]]
    """For each of its last runs: the bursts up to its end, and the pieces of those that follow."""
    bus_bytes: int
    last: bool


class Cutter:
    """Cuts the transfers of one job. Those that differ only by whole bursts are cut once."""

    def __init__(self, geometry: Geometry, region_addresses: Sequence[int]) -> None:
        self._regions = region_addresses
        self._bus_bytes, self._burst_bytes = geometry.bus_bytes, geometry.burst_bytes
        self._word_bytes = {
            buffer: min(size, geometry.bus_bytes) for buffer, size in geometry.word_bytes.items()
        }
        self._known: dict[object, list[Part]] = {}

    def parts(self, task: Transfer) -> Iterable[Part]:
        remote = task.local if task.opcode is Opcode.FILL else task.remote
        base = self._regions[task.region] if task.opcode in (Opcode.LOAD, Opcode.STORE) else 0
        remote = Pattern((base + remote.base) % max(self._burst_bytes, LINE_BYTES), remote.strides)
        local = None
        if task.buffer is not Buffer.INPUT:  # Which takes a piece across two words.
            local = Pattern(task.local.base % self._bus_bytes, task.local.strides)
        batch_runs = max(_BATCH_BEATS // (task.length // self._bus_bytes + 1), 1)
        parts = self._cut(task, remote, local, batch_runs)
        if math.prod(task.counts) > batch_runs:
            return parts
        key = (task.opcode, task.buffer, task.length, task.counts, remote, local)
        if (known := self._known.get(key)) is None:
            known = self._known[key] = list(parts)
        return known

    def _cut(
        self, task: Transfer, remote: Pattern, local: Pattern | None, batch_runs: int
    ) -> Iterator[Part]:
        runs = math.prod(task.counts)
        open_burst = np.zeros((4, 0), np.int64)
        for first in range(0, runs, batch_runs):
            batch = range(first, min(first + batch_runs, runs))
            spans, run_ends = self._spans(task, remote, local, batch)
            run_ends += open_burst.shape[1]
            spans = np.concatenate([open_burst, spans], axis=1)
            closed = np.flatnonzero(spans[-1])[-1] + 1
            spans, open_burst = spans[:, :closed], spans[:, closed:]

            pieces, lines, bursts = _totals(spans)
            bus_bytes = 0
            if task.opcode in (Opcode.LOAD, Opcode.STORE):
                cut, bus_bytes = _bursts(pieces, lines, bursts), int(bursts[-1]) * self._bus_bytes
            else:
                # A copy's first bursts can queue behind a store's. The rest count as one.
                apart = 2 * PORT_BURSTS if task.opcode is Opcode.COPY else 0
                bursts = np.append(bursts[:-1][: apart + 1], bursts[-1])
                sizes = zip(np.diff(bursts).tolist(), np.diff(pieces[bursts]).tolist(), strict=True)
                cut = [(*size, ()) for size in sizes]
            ends = np.cumsum(spans[0])[np.minimum(run_ends[-CUTTER_RUNS - 1 :], closed) - 1]
            within = np.searchsorted(pieces[bursts], ends)
            tail = zip(within.tolist(), (pieces[bursts[within]] - ends).tolist(), strict=True)
            yield Part(cut, list(tail), bus_bytes, batch.stop == runs)

    def _spans(
        self, task: Transfer, remote: Pattern, local: Pattern | None, batch: range
    ) -> tuple[Array, Array]:
        """A column for each run's share of a beat, and the column at which each run stops.

        The rows are its pieces, and whether a beat, a line and a burst end with it.
        """
        bus, length, runs = self._bus_bytes, task.length, math.prod(task.counts)
        points = np.unravel_index(np.arange(batch.start, min(batch.stop + 1, runs)), task.counts)
        starts = _addresses(remote, points)
        breaks = np.append(np.diff(starts) != length, True)[: len(batch)]
        starts = starts[: len(batch)]

        beats = (starts % bus + length - 1) // bus + 1
        run_ends = np.cumsum(beats)
        run = np.repeat(np.arange(len(batch)), beats)
        run_start = starts[run]
        beat = (run_start // bus + np.arange(len(run)) - (run_ends - beats)[run]) * bus
        stop = np.minimum(beat + bus, run_start + length)

        spans = np.ones((4, len(run)), np.int64)
        if local is not None:
            word, shift = self._word_bytes[task.buffer], _addresses(local, points)[run] - run_start
            spans[0] += (stop - 1 + shift) // word - (np.maximum(beat, run_start) + shift) // word
        for row, size in enumerate((bus, min(LINE_BYTES, self._burst_bytes), self._burst_bytes), 1):
            spans[row] = stop & size - 1 == 0
        spans[1:, run_ends[breaks] - 1] = 1
        return spans, run_ends


def _addresses(pattern: Pattern, points: Sequence[Array]) -> Array:
    outer, middle, inner = (i * stride for i, stride in zip(points, pattern.strides, strict=True))
    return pattern.base + outer + middle + inner


def _totals(spans: Array) -> tuple[Array, Array, Array]:
    """The pieces before each beat and after the last, and the beats before each line and burst."""
    pieces, beat_end, line_end, burst_end = spans
    beats = np.flatnonzero(beat_end)
    return (
        np.append(0, np.cumsum(pieces)[beats]),
        np.append(0, np.flatnonzero(line_end[beats]) + 1),
        np.append(0, np.flatnonzero(burst_end[beats]) + 1),
    )


def _bursts(pieces: Array, lines: Array, bursts: Array) -> list[Burst]:
    """From :func:`_totals`. Bursts that are alike are built once."""
    first, stop = lines[:-1], lines[1:]
    since = (first, np.maximum(stop - 2, first), stop - 1)
    shares = np.stack([stop - first, *(pieces[stop] - pieces[beat] for beat in since)], axis=1)
    first_lines = np.searchsorted(lines, bursts)
    counts = np.diff(first_lines)
    burst = np.repeat(np.arange(len(counts)), counts)
    table = np.zeros((len(counts), counts.max(), shares.shape[1]), np.uint8)
    table[burst, np.arange(len(burst)) - first_lines[burst]] = shares
    rows = table.reshape(len(counts), -1).view(f"V{table[0].size}").ravel()
    _, examples, kind = np.unique(rows, return_index=True, return_inverse=True)
    kinds = np.empty(len(examples), object)
    for index, example in enumerate(table[examples].tolist()):
        own = tuple(tuple(line) for line in example if line[0])
        kinds[index] = sum(line[0] for line in own), sum(line[1] for line in own), own
    return list(kinds[kind])
