"""The one class that owns the clock, the reset, the randomness and the bus models."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import repeat
from random import Random
from typing import Any, TypeVar

import cocotb
import numpy as np
from amaranth.hdl import UnusedElaboratable
from cocotb.clock import Clock
from cocotb.triggers import Event, RisingEdge

from gemmate_hw.spec.arithmetic import signed_range
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import CLOCK_PIN, Geometry

from .axi_rules import describe
from .handshakes import Sink, Source, random_stalls
from .memory import Dram, MemoryPort
from .pins import Pin, pins_of
from .registers import CYCLE_NS, RegisterPort
from .rigs import Blocks
from .scoreboard import Scoreboard
from .settings import simulated_config
from .watched import top_signature, with_verdicts

_RESET_CYCLES = 2
_CLOSING_CYCLES = 40
_BROKEN = "_broken"

Model = TypeVar("Model", bound=Callable[[], None])

with_and_without_stalls = cocotb.parametrize(stalls=[False, True])


def each(name: str, cases: Any) -> Any:
    """Run a test once for each of some strings, which name the runs."""
    return cocotb.parametrize((name, [cocotb.Param(case, case) for case in cases]))


def start_clock(dut: Any) -> None:
    Clock(dut[CLOCK_PIN], CYCLE_NS, "ns", impl="gpi").start(start_high=False)


class Bench:
    """One test of a block, or with ``block=None`` of the top. Use it in ``async with``.

    The body starts as the reset ends, with every input at zero. At its end, the bench runs on a
    little to catch stray output, and the scoreboard must have seen all that it expected. The
    first breach of an AXI rule on any bus fails the test. ``cycle`` is 0 at the reset's last edge.
    """

    def __init__(self, dut: Any, block: str | None, *, stalls: bool = True) -> None:
        self.config, self._prefix = self.instance()
        self.geometry = Geometry(self.config)
        pins, self.all_pins = _pins(dut, self.config, self._prefix, top=block is None)
        self._verdicts = [pin for pin in self.all_pins if pin.name.endswith(_BROKEN)]
        self.pins = getattr(pins, block) if block else pins
        # cocotb derives this seed from the run's and the test's name.
        self.random, self.rng = (
            Random(cocotb.RANDOM_SEED),
            np.random.default_rng(cocotb.RANDOM_SEED),
        )
        self.scoreboard, self.dram = Scoreboard(dut), Dram(self.geometry)
        self.stalling = stalls
        self.cycle = -_RESET_CYCLES
        self._dut, self._clock = dut, dut[CLOCK_PIN]
        self._models: list[Callable[[], None]] = []
        self._waits: list[tuple[Callable[[], Any], Event]] = []

    def instance(self) -> tuple[Config, str]:
        """The config under test, and the start of its pins' names. All share the clock."""
        return simulated_config(), ""

    async def __aenter__(self) -> Any:
        for pin in self.all_pins:
            if pin.is_input:
                pin.set(0)
        reset = self._dut[self._prefix + self.geometry.reset_pin]
        reset.value = self.geometry.reset_level
        if not self._prefix:
            start_clock(self._dut)
        while self.cycle < 0:
            await self._edge()
        reset.value = 1 - self.geometry.reset_level
        cocotb.start_soon(self._run())
        return self

    async def __aexit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            await self.cycles(_CLOSING_CYCLES)
            self.scoreboard.check_nothing_due()

    def add(self, model: Model) -> Model:
        """Call ``model`` after each clock edge, in the order of adding."""
        self._models.append(model)
        return model

    def stalls(self) -> Iterator[bool]:
        """Back-pressure for one channel, with randomness of its own."""
        random = Random(self.random.getrandbits(64))
        return random_stalls(random) if self.stalling else repeat(False)

    def source(self, stream: Any, items: Any) -> Source:
        return self.add(Source(stream, items, self.stalls()))

    def sink(self, stream: Any, on_item: Callable[[Any], None], *, stalls: bool = True) -> Sink:
        stream.ready.set(not stalls)
        return self.add(Sink(stream, on_item, self.stalls() if stalls else repeat(False)))

    def memory_port(self, bus: Any) -> MemoryPort:
        return self.add(MemoryPort(self._dut, bus, self.dram, self.stalls))

    def register_port(self, bus: Any) -> RegisterPort:
        return self.add(RegisterPort(self._dut, bus, self.stalls))

    async def cycles(self, count: int, *, unless: Callable[[], Any] = lambda: False) -> None:
        """Let ``count`` cycles pass, or fewer once ``unless`` holds."""
        end, woken = self.cycle + count, Event()
        self._waits.append((lambda: self.cycle >= end or unless(), woken))
        await woken.wait()

    async def until(self, condition: Callable[[], Any], what: str, *, cycles: int) -> None:
        """Wait for ``condition``, and fail if it takes longer than ``cycles``."""
        await self.cycles(cycles, unless=condition)
        assert condition(), f"waited {cycles:,} cycles for {what}"

    async def pipeline(
        self,
        cases: Sequence[tuple[Any, Any]],
        *,
        drive: Callable[[Any], None],
        sample: Callable[[], Any],
        latency: int,
    ) -> None:
        """Drive one (stimulus, result) a cycle, and sample each result ``latency`` cycles later."""
        for step in range(len(cases) + latency):
            if step < len(cases):
                drive(cases[step][0])
            await self.cycles(1)
            if step >= latency:
                stimulus, expected = cases[step - latency]
                if (got := sample()) != expected:
                    self.scoreboard.check(f"the result for {stimulus}", got, expected)

    def number(self, bits: int, *, signed: bool = True) -> int:
        """A value of any order of size. Extremes and their neighbours are common."""
        low, high = signed_range(bits) if signed else (0, (1 << bits) - 1)
        value = self.random.randint(low, high)
        edge = self.random.choice([low, low, low + 1, max(low, -1), 0, 1, high - 1, high, high])
        return self.random.choice([edge, value, value >> self.random.randrange(bits)])

    async def _edge(self) -> None:
        await RisingEdge(self._clock)
        self.cycle += 1
        for pin in self._verdicts:
            if broken := pin.ones():
                when = f"in cycle {self.cycle}" + ", during the reset" * (self.cycle <= 0)
                raise AssertionError(f"{pin.name.removesuffix(_BROKEN)} {when}: {describe(broken)}")

    async def _run(self) -> None:
        while True:
            await self._edge()
            for model in self._models:
                model()
            for wait in [wait for wait in self._waits if wait[0]()]:
                self._waits.remove(wait)
                wait[1].set()


@cache
def _pins(dut: Any, config: Config, prefix: str, *, top: bool) -> tuple[Any, list[Pin]]:
    warnings.simplefilter("ignore", UnusedElaboratable)  # Only their signatures are wanted.
    signature = with_verdicts(top_signature(config)) if top else Blocks(Geometry(config)).signature
    return pins_of(dut, signature, prefix)
