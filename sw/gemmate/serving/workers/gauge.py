"""What an agent adds to a profile: its round trips, its reading of a file, a simulator's pace."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gemmate.api.backends import SIMULATIONS
from gemmate.compiler.cycles.model import predict
from gemmate.devices.remote import wire
from gemmate.devices.remote.lease import LeasedBackend
from gemmate.program.assembler import Assembler
from gemmate.program.program import Program, image_of
from gemmate.serving.control.contract import Profile
from gemmate_hw.spec.config import Config

from .profiles import Prepared

MARGIN = 2
"""A sample is timed once, and no model is just like it."""
_ROUNDS, _ROWS, _DEPTH = 64, 4, 128
_CONSTANT_BYTES = 1 << 19


@dataclass(frozen=True, kw_only=True)
class Gauge:
    """Times of a job that does next to nothing, and of a ``sample`` of some 30,000 cycles."""

    load_s: float
    run_s: float
    sample: Program
    sample_alone_s: float
    """As predicted."""
    sample_send_s: float
    sample_run_s: float
    """0 on a board, which keeps to the prediction."""

    @staticmethod
    def measure(backend: LeasedBackend) -> Gauge:
        config = backend.config
        least = _sample(config, 1, 1, 0)
        sample = _sample(config, _ROUNDS, _DEPTH, min(_CONSTANT_BYTES, backend.limit_bytes // 2))
        backend.send(least)
        load_s = _timed(lambda: backend.load(least))
        run_s = _timed(lambda: backend.execute(least, {}))
        backend.evict(least)
        send_s = _timed(lambda: backend.send(sample))
        is_simulated = backend.kind in SIMULATIONS
        return Gauge(
            load_s=load_s,
            run_s=run_s,
            sample=sample,
            sample_alone_s=predict(sample, config).cycles / (config.clock_mhz * 1e6),
            sample_send_s=send_s,
            sample_run_s=_timed(lambda: backend.execute(sample, {})) if is_simulated else 0,
        )

    @property
    def slowness(self) -> float:
        """A simulation's time over the hardware's."""
        return max((self.sample_run_s - self.run_s) / self.sample_alone_s, 1)

    def profile(self, prepared: Prepared, is_kept: Callable[[Program], bool]) -> Profile:
        """The sample's times are scaled by the measure in which a program most exceeds it."""
        profile, first_runs_s, send_s = prepared.profile, {}, 0.0
        for batch, program in prepared.programs.items():
            timing = profile.runs[batch]
            tasks = len(image_of(program).tasks) / len(image_of(self.sample).tasks)
            simulated_s = self.sample_run_s * max(tasks, timing.alone_s / self.sample_alone_s)
            first_runs_s[batch] = timing.worst_s + MARGIN * (self.run_s + simulated_s)
            if not is_kept(program):
                size = wire.kept_bytes(program) / wire.kept_bytes(self.sample)
                send_s += MARGIN * (2 * self.load_s + self.sample_send_s * max(tasks, size))
        first_load_s = profile.load_s + MARGIN * self.load_s * len(first_runs_s)
        return replace(profile, first_runs_s=first_runs_s, first_load_s=first_load_s, send_s=send_s)


def _timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def _sample(config: Config, rounds: int, depth: int, spare_bytes: int) -> Program:
    """Its constants are new each time, so that no agent has read it before."""
    asm, lanes, columns = Assembler(config), config.block_in, config.block_out
    items = lanes * min(config.weight_bits, 8) // 8  # Narrower weights share a byte.
    x, w = asm.alloc("input", (_ROWS, 1, lanes)), asm.alloc("weight", (columns, 1, items))
    out = asm.alloc("output", (_ROWS, columns))
    weights, result = (
        asm.constant(np.zeros(w.shape, w.dtype)),
        asm.output("y", out.shape, out.dtype),
    )
    if spare_bytes:
        asm.constant(np.frombuffer(os.urandom(spare_bytes), np.int8))
    asm.fill(x, 0)
    for _ in range(rounds):
        asm.load(w, weights)
        asm.gemm(out, x.broadcast_to(_ROWS, depth, lanes), w.broadcast_to(columns, depth, items))
        asm.store(result, out)
    return asm.build()
