"""Job control through the registers: the same for a simulation and for a board."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, Protocol, TypeAlias

from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import QUEUES, Geometry, memory_port_name
from gemmate_hw.spec.isa import Instruction, Opcode, Transfer
from gemmate_hw.spec.job import fingerprint
from gemmate_hw.spec.registers import (
    BANK_BYTES,
    CAUSES,
    COUNTERS,
    DEFAULT_TIMEOUT_CYCLES,
    JOB_QUEUE_DEPTH,
    MAGIC,
    MARK_DEPTH,
    QOS,
    REGISTERS,
    Cause,
)

from .backend import Fault, Hang

_WRAP = 1 << WORD_BITS
_POLL_CYCLES = 8192
_EVENTS = ("done", "timeout")
_SLOWEST_CYCLES_PER_BYTE = 8


class ControlPort(Protocol):
    """The way to one accelerator's registers."""

    def read(self, offset: int) -> int: ...

    def write(self, offset: int, value: int) -> None: ...

    def pause(self, cycles: int) -> None:
        """Let this many cycles pass. It may return early once ``interrupt`` is high."""


@dataclass(frozen=True)
class JobReport:
    """What the hardware measured. No figure has wrapped, and counters sum over the job's cores."""

    cycles: int
    counters: dict[str, int]
    mark_cycles: tuple[int, ...]
    follower_marks: tuple[tuple[int, ...], ...] = ()


Steps: TypeAlias = Generator[int, None, JobReport]
"""A job under way. It yields the most cycles that may pass before its next step."""


@dataclass
class _Tally:
    """What has been read so far of one of a job's cores."""

    marks: int
    """How many it makes in all."""
    mark_cycles: list[int] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    retired: int = 0

    @property
    def sure_marks(self) -> tuple[int, ...]:
        """A board does not wait for its host. If marks were lost, only the first are sure."""
        whole = len(self.mark_cycles) >= self.marks
        return tuple(self.mark_cycles if whole else self.mark_cycles[:MARK_DEPTH])


class Stuck(GemmateError):
    """A job cannot be stopped. ``ports`` names those that wait for the memory, if any."""

    def __init__(self, ports: Sequence[str]) -> None:
        silent = " and ".join(ports) or "the hardware"
        super().__init__(f"an earlier job cannot stop: {silent} still does not answer")
        self.ports = tuple(ports)


def unseen_bytes(instructions: Iterable[Instruction]) -> int:
    """The most that one transfer moves without the bus."""
    return max(
        (
            math.prod(task.counts) * task.length
            for task in instructions
            if isinstance(task, Transfer) and task.opcode in (Opcode.FILL, Opcode.COPY)
        ),
        default=0,
    )


class Driver:
    """Runs one job at a time on a ``core`` of hardware that it has checked against ``config``.

    The hardware reports a memory port that is silent for ``timeout_cycles``. Should nothing move
    for another reason, the driver gives up too, but only after longer than that timeout and the
    job's longest fill or copy, which no counter shows, going byte by byte.
    """

    def __init__(
        self,
        port: ControlPort,
        config: Config,
        *,
        core: int = 0,
        timeout_cycles: int = DEFAULT_TIMEOUT_CYCLES,
    ) -> None:
        self._port, self._geometry, self._core = port, Geometry(config), core
        self._patience_cycles = 3 * max(timeout_cycles or DEFAULT_TIMEOUT_CYCLES, _POLL_CYCLES)
        if (magic := self._read("magic")) != MAGIC:
            raise GemmateError(
                f"no Gemmate accelerator here: `magic` reads {magic:#010x}, not {MAGIC:#010x}"
            )
        if (found := self._read("fingerprint")) != fingerprint(config):
            raise GemmateError(
                f"the hardware was generated from another config or release: its fingerprint is "
                f"{found:#010x}, and this config's is {fingerprint(config):#010x}"
            )
        self._write("timeout_cycles", timeout_cycles)
        self._set("irq_enable", *_EVENTS)

    def settle(self) -> None:
        """Leave the hardware idle and clear of faults. Call it before laying out a job's memory."""
        if not self._stop():
            raise Stuck(self._silent_ports())

    def set_qos(self, levels: Sequence[int]) -> None:
        """Each memory port's AxQOS, from the next job on."""
        names = (field.name for field in QOS.fields)
        self._write("qos", QOS.pack(dict(zip(names, chain(levels, repeat(0)), strict=False))))

    def start(self, descriptor_address: int) -> None:
        """Queue a job, and do not wait for it."""
        if self._fields("status")["full"]:  # The write would get SLVERR, which a CPU takes badly.
            raise GemmateError(f"{CAUSES[Cause.FULL]}: {JOB_QUEUE_DEPTH} are waiting")
        self._write("job_high", descriptor_address // _WRAP)
        self._write("job", descriptor_address % _WRAP)

    def run(
        self, descriptor_address: int, *, marks: int, on_poll: Callable[[int], None], **options: Any
    ) -> JobReport:
        """Run a job to its end. The arguments are those of :meth:`steps`."""
        return self.complete(
            self.steps(descriptor_address, marks=marks, on_poll=on_poll, **options)
        )

    def complete(self, steps: Steps) -> JobReport:
        with closing(steps):
            try:
                while True:
                    self._port.pause(next(steps))
            except StopIteration as end:
                report: JobReport = end.value
                return report

    def steps(
        self,
        descriptor_address: int,
        *,
        marks: int,
        on_poll: Callable[[int], None],
        follower_marks: Sequence[int] = (),
        unseen_bytes: int = 0,
        limit_cycles: int | None = None,
    ) -> Steps:
        """On settled cores, start a job that records ``marks`` marks, and follow it to its end.

        ``follower_marks`` says the same of each further core that it takes, and ``unseen_bytes``
        is :func:`unseen_bytes` of its instructions. A job that is still busy after
        ``limit_cycles`` is stopped. ``on_poll`` hears how many instructions have retired.
        However this ends, Ctrl-C included, the cores are left idle if the memory lets them be.
        """
        try:
            self.start(descriptor_address)
            tallies = [_Tally(count) for count in (marks, *follower_marks)]
            report = yield from self._watch(tallies, on_poll, unseen_bytes, limit_cycles)
            if self._fields("status")["fault"]:
                raise self.fault()
        except BaseException:
            self._stop()
            raise
        return report

    def fault(self) -> Fault:
        """The fault that has not been cleared."""
        fault, ports = self._fields("fault"), set(self._silent_ports())
        if fault["cause"] is Cause.TIMEOUT:  # Its port may have answered since.
            port = self._geometry.port_of(fault["stage"], self._core + fault["core"])
            ports.add(memory_port_name(port))
        return Fault(**fault, index=self._read("fault_index"), ports=sorted(ports))

    def _stop(self) -> bool:
        """Abort every job and clear every fault. False if the memory leaves a burst open."""
        for _ in range(JOB_QUEUE_DEPTH + 3):  # The waiting jobs, the running one, a fault, nothing.
            if not any(value for name, value in self._fields("status").items() if name != "lent"):
                self._set("irq_status", *_EVENTS)
                return True
            self._set("command", "abort", "clear", "clear_refused")
            if not self._await_stop():
                break
        return False

    def _await_stop(self) -> bool:
        for polls in range(1 + self._patience_cycles // _POLL_CYCLES):
            self._set("irq_status", *_EVENTS)
            status = self._fields("status")
            if status["fault"] or not status["busy"]:
                return True
            if polls and status["silent"]:
                break
            self._port.pause(_POLL_CYCLES)
        return False

    def _silent_ports(self) -> list[str]:
        silent = self._fields("status")["silent"]
        ports = range(self._geometry.config.memory_ports)
        return [memory_port_name(at) for at in ports if silent >> at & 1]

    def _watch(
        self,
        tallies: Sequence[_Tally],
        on_poll: Callable[[int], None],
        unseen_bytes: int,
        limit_cycles: int | None,
    ) -> Steps:
        patience_cycles = self._patience_cycles + _SLOWEST_CYCLES_PER_BYTE * unseen_bytes
        job = self._read("jobs_queued")
        quiet_cycles = seen_cycles = 0
        while True:
            # At most one mark is made a cycle, so a short pause cannot lose one.
            crowded = any(x.marks - len(x.mark_cycles) > MARK_DEPTH for x in tallies)
            pause_cycles = MARK_DEPTH // 2 if crowded else _POLL_CYCLES
            yield pause_cycles
            ended = self._read("jobs_ended") == job
            moved = [
                self._update(member, tally)
                for member, tally in enumerate(tallies)
                # Until a follower has joined, its registers tell of another job.
                if ended or not member or self._fields("status", member)["lent"]
            ]
            if ended:
                counters = {name: sum(x.counters[name] for x in tallies) for name in COUNTERS}
                marks, *followers = (tally.sure_marks for tally in tallies)
                return JobReport(self._cycles(), counters, marks, tuple(followers))
            if self._fields("irq_status")["timeout"]:  # No job ends while a burst is open.
                raise self.fault()
            before, seen_cycles = seen_cycles, self._cycles()
            if 0 < seen_cycles - before < pause_cycles:  # Another core's job cut the pause short.
                pause_cycles = seen_cycles - before
            quiet_cycles = 0 if any(moved) else quiet_cycles + pause_cycles
            if quiet_cycles >= patience_cycles:
                raise Hang(f"nothing has moved for {quiet_cycles:,} cycles")
            if limit_cycles is not None and seen_cycles > limit_cycles:
                raise Hang(f"the job timed out: it was still busy after {limit_cycles:,} cycles")
            on_poll(sum(tally.retired for tally in tallies))

    def _update(self, member: int, tally: _Tally) -> bool:
        """Read a core's marks and counters, and say whether it has moved."""
        tally.mark_cycles += self._drain_marks(member)
        gains = {x: (self._read(x, member) - total) % _WRAP for x, total in tally.counters.items()}
        tally.counters = {name: total + gains[name] for name, total in tally.counters.items()}
        before = tally.retired
        now = sum(self._read(f"{queue.name.lower()}_retired", member) for queue in QUEUES)
        tally.retired = max(before, now)
        return (
            now > before
            or gains["compute_busy_cycles"] > 0  # One instruction can compute for very long.
            or any(gain for name, gain in gains.items() if name.endswith("_bytes"))
        )

    def _drain_marks(self, member: int) -> list[int]:
        lows = []
        while waiting := self._read("marks", member):
            lows += [self._read("mark", member) for _ in range(waiting)]
        now = self._cycles() if lows else 0
        return [now - (now - low) % _WRAP for low in lows]

    def _cycles(self) -> int:
        while True:
            high, low = self._read("cycles_high"), self._read("cycles_low")
            if self._read("cycles_high") == high:
                return high * _WRAP + low

    def _read(self, name: str, member: int = 0) -> int:
        """A register of one of the job's cores."""
        return self._port.read((self._core + member) * BANK_BYTES + REGISTERS[name].offset)

    def _write(self, name: str, value: int) -> None:
        self._port.write(self._core * BANK_BYTES + REGISTERS[name].offset, value)

    def _fields(self, name: str, member: int = 0) -> dict[str, Any]:
        return REGISTERS[name].layout.unpack(self._read(name, member))

    def _set(self, name: str, *flags: str) -> None:
        layout = REGISTERS[name].layout
        self._write(name, layout.pack({field.name: field.name in flags for field in layout.fields}))
