"""The checker is sound: whatever it lets a stream do without its tokens, no timing can show it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gemmate.program.checker import check
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.isa import Instruction, Wait

from .bench import Hardware
from .jobs import Job, Stream, place, tasks_of
from .programs import stream_of
from .weather import Weather

_STEPS = 25
_WEATHERS = 3
_FARTHEST_MOVE = 6


@dataclass(frozen=True)
class Weakened:
    """``accepted`` has every edit that the checker let through, and ``refused`` one more.

    That deletes a token: in a job of several cores, one between two of them.
    """

    accepted: Job
    refused: Job
    verdicts: Counter[tuple[str, bool]]
    """How often each kind of edit was accepted, or not."""


def _edit(
    stream: list[Instruction], at: int, kind: str, rng: np.random.Generator
) -> list[Instruction]:
    rest, token = stream[:at] + stream[at + 1 :], stream[at]
    distance = int(rng.integers(1, _FARTHEST_MOVE + 1))
    if kind == "lower":
        rest.insert(at, replace(token, count=max(token.count - 1, 0)))
    elif kind != "delete":
        rest.insert(max(at + (distance if kind == "later" else -distance), 0), token)
    return rest


@cache
def weakened(config: Config, seed: int) -> Weakened:
    """Try each kind of edit on each token of a good stream.

    Some tokens are first raised to wait for all that they could, so that others become needless.
    """
    rng = np.random.default_rng(seed)
    good: Stream = stream_of(
        config, seed, rng.integers(1 << 16, size=_STEPS * min(config.cores, 2)).tolist()
    )
    stream, verdicts = list(good.instructions), Counter[tuple[str, bool]]()
    for at, token in enumerate(stream):
        if isinstance(token, Wait) and rng.random() < 0.3:
            core = Geometry(config).peer_core(token.core, token.peer)
            stream[at] = replace(token, count=tasks_of(token.other, stream[:at], core))
    tokens, racy = sum(isinstance(i, Wait) for i in stream), []
    for kind in ("earlier", "later", "delete", "lower"):
        for _ in range(tokens):
            at = rng.choice([at for at, i in enumerate(stream) if isinstance(i, Wait)])
            edited = _edit(stream, at, kind, rng)
            try:
                check(config, edited, good.regions)
                stream = edited
            except GemmateError:
                racy += [edited] * (kind == "delete" and bool(stream[at].peer) == (good.cores > 1))
            verdicts[kind, stream is edited] += 1
    accepted, refused = (
        place(replace(good, instructions=instructions), rng)
        for instructions in (stream, racy[rng.integers(len(racy))])
    )
    return Weakened(accepted, refused, verdicts)


def weathers_of(seed: int) -> list[Weather]:
    return [Weather(seed * _WEATHERS + step) for step in range(_WEATHERS)]


def weakened_streams_stay_exact(hardware: Hardware, seeds: range = range(4)) -> None:
    verdicts = Counter[tuple[str, bool]]()
    for seed in seeds:
        streams = weakened(hardware.config, seed)
        verdicts += streams.verdicts
        for weather in weathers_of(seed):
            with hardware.bench(weather) as bench:
                bench.run_exactly(streams.accepted)
    assert len(verdicts) == 8, f"each kind of edit must be both accepted and refused: {verdicts}"
