"""A core's control block: registers, the job queue, counters and the interrupt."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from .axi.slave import BANK
from .core.core import core_control
from .core.fetch import job_bits
from .parts import fires, layout_of, register
from .spec import registers
from .spec.bitfields import WORD_BITS, WORD_BYTES, Format
from .spec.geometry import QUEUES, Geometry, Stage, log2
from .spec.job import fingerprint
from .spec.registers import REGISTERS, Access, Cause
from .streams import Queue


def _qos(geometry: Geometry) -> data.ArrayLayout:
    return data.ArrayLayout(registers.QOS_BITS, geometry.config.memory_ports)


def _loan(geometry: Geometry) -> wiring.Signature:
    """The first core's job and its settings, for a core that it takes too."""
    return wiring.Signature(
        {
            "wanted": Out(1),
            "lent": In(1),
            "job": Out(job_bits(geometry)),
            "halt": Out(1),
            "timeout_cycles": Out(WORD_BITS),
            "qos": Out(_qos(geometry)),
            "cycles": Out(WORD_BITS),
        }
    )


class Control(wiring.Component):
    """Run queued jobs on the core one after another, and serve the registers of ``spec.registers``.

    The core is in reset between jobs. A job starts two cycles after its register write. After a
    fault, a timeout or an abort, it ends only when the ports have nothing open. ``read_beats`` and
    ``write_beats`` have a bit for each port, high as a beat moves. ``qos`` has each port's AxQOS,
    which changes only between jobs, and so never under an address that is on offer.

    While the core is ``wanted``, none of its own jobs starts. Once idle it is ``lent``, unless the
    job that wants it has halted. Only its counters and marks then tell of that job.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        ports = geometry.config.memory_ports
        super().__init__(
            {
                "bank": In(BANK),
                "loan": In(_loan(geometry)),
                "cycles": Out(WORD_BITS),
                "interrupt": Out(1),
                "core": Out(core_control(geometry)),
                "core_reset": Out(1, init=1),
                "read_beats": In(ports),
                "write_beats": In(ports),
                "qos": Out(_qos(geometry)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bank, loan = self.bank, self.loan

        def strobe(access: Any, name: str) -> Value:
            return access.strobe & (access.index == REGISTERS[name].offset // WORD_BYTES)

        def written(name: str, fields: Format) -> Any:
            """The register's fields in the cycle of a write, and zero otherwise."""
            layout = layout_of(fields)
            return layout(Mux(strobe(bank.write, name), bank.write.data[: layout.size], 0))

        m.submodules.jobs = jobs = Queue(len(self.core.job), depth=registers.JOB_QUEUE_DEPTH)
        address_bits = self._geometry.config.address_bits
        settings = {
            name: Signal(bits, name=name, init=init)
            for name, bits, init in (
                ("job_high", WORD_BITS, 0),
                ("timeout_cycles", WORD_BITS, registers.DEFAULT_TIMEOUT_CYCLES),
                ("qos", layout_of(registers.QOS).size, 0),
                ("irq_enable", layout_of(registers.IRQ).size, 0),
            )
        }
        for name, setting in settings.items():
            with m.If(strobe(bank.write, name)):
                m.d.sync += setting.eq(bank.write.data)
        with m.If(self.core_reset):
            m.d.sync += self.qos.eq(Mux(loan.wanted, loan.qos, settings["qos"]))
        address = Cat(bank.write.data, settings["job_high"])
        m.d.comb += [
            self.core.timeout_cycles.eq(
                Mux(loan.lent, loan.timeout_cycles, settings["timeout_cycles"])
            ),
            jobs.i.valid.eq(strobe(bank.write, "job")),
            jobs.i.payload.eq(Cat(address[:address_bits], address[address_bits:].any())),
        ]
        starts = fires(jobs.o) | self._lend(m)
        ends = Signal()
        values: dict[str, Any] = {
            "magic": registers.MAGIC,
            **settings,
            "fingerprint": fingerprint(self._geometry.config),
            **{f"{q.name.lower()}_retired": self.core.retired[q] for q in QUEUES},
            **self._run(m, jobs, written("command", registers.COMMAND), ends),
            **self._count(m, starts, strobe(bank.read, "mark")),
        }

        events = Signal(layout_of(registers.IRQ))
        raised = values["irq_status"] = Signal.like(settings["irq_enable"], name="irq_status")
        was_silent = Signal.like(self.core.silent)
        m.d.comb += [
            events.done.eq(ends),
            events.timeout.eq((self.core.silent & ~was_silent).any()),
        ]
        m.d.sync += [
            was_silent.eq(self.core.silent),
            raised.eq(
                events.as_value() | raised & ~written("irq_status", registers.IRQ).as_value()
            ),
            self.interrupt.eq((settings["irq_enable"] & raised).any()),
        ]

        with m.Switch(bank.read.index):
            for name, entry in REGISTERS.items():
                if entry.access is not Access.WRITE:
                    with m.Case(entry.offset // WORD_BYTES):
                        m.d.comb += [bank.read.data.eq(values[name]), bank.read.ok.eq(1)]
        writable = [
            r.offset // WORD_BYTES for r in REGISTERS.values() if r.access is not Access.READ
        ]
        refused = jobs.i.valid & ~jobs.i.ready
        m.d.comb += bank.write.ok.eq(bank.write.index.matches(*writable) & ~refused)
        return m

    def _lend(self, m: Module) -> Value:
        """Gives whether a loan starts."""
        loan, joins = self.loan, Signal()
        m.d.comb += joins.eq(loan.wanted & ~loan.halt & self.core_reset)
        with m.If(joins):
            m.d.sync += [loan.lent.eq(1), self.core.job.eq(loan.job), self.core_reset.eq(0)]
        with m.Elif(loan.lent & ~loan.wanted):
            m.d.sync += [loan.lent.eq(0), self.core_reset.eq(1)]
        with m.If(loan.lent & loan.halt):
            m.d.sync += self.core.halt.eq(1)
        return joins

    def _run(self, m: Module, jobs: Queue, command: Any, ends: Signal) -> dict[str, Any]:
        """Start and end the jobs. Gives the registers that tell of them."""
        core = self.core
        status = Signal(layout_of(registers.STATUS))
        fault = Signal(layout_of(registers.FAULT))
        fault_index = Signal(WORD_BITS)
        queued = Signal(WORD_BITS)
        ended = Signal(WORD_BITS)
        # An abort waits for a job that has work left, so none is lost between two jobs.
        aborting = Signal()
        refused = Signal()
        running = ~self.core_reset & ~self.loan.lent
        working = running & ~core.closing & ~core.halt
        m.d.sync += [
            aborting.eq((aborting | command.abort) & (working | jobs.o.valid)),
            refused.eq(jobs.i.valid & ~jobs.i.ready | refused & ~command.clear_refused),
        ]
        with m.FSM():
            with m.State("idle"):
                m.d.comb += jobs.o.ready.eq(~status.fault & ~self.loan.wanted & ~self.loan.lent)
                with m.If(command.clear):
                    m.d.sync += [fault.eq(0), fault_index.eq(0)]
                with m.If(fires(jobs.o)):
                    m.d.sync += [core.job.eq(jobs.o.payload), self.core_reset.eq(0)]
                    m.next = "run"
            with m.State("run"):
                faulted = core.fault.cause != Cause.NONE
                with m.If(faulted | aborting & ~core.closing):
                    m.d.sync += [
                        fault.cause.eq(Mux(faulted, core.fault.cause, Cause.ABORT)),
                        fault.stage.eq(Mux(faulted, core.fault_stage, Stage.COMPUTE)),
                        fault.core.eq(Mux(faulted, core.fault_core, 0)),
                        fault_index.eq(Mux(faulted, core.fault.index, core.retired[Stage.COMPUTE])),
                        core.halt.eq(1),
                    ]
                    with m.If(~core.closing):
                        m.d.sync += aborting.eq(command.abort)
                    m.next = "drain"
                with m.Elif(core.done):
                    m.d.comb += ends.eq(1)
                    m.next = "idle"
            with m.State("drain"):
                with m.If(core.quiet):
                    m.d.comb += ends.eq(1)
                    m.next = "idle"
        # `halt` outlasts the job by a cycle, until the core's reset has taken hold.
        with m.If(self.core_reset):
            m.d.sync += core.halt.eq(0)
        with m.If(ends):
            m.d.sync += [self.core_reset.eq(1), ended.eq(ended + 1)]
        with m.If(fires(jobs.i)):
            m.d.sync += queued.eq(queued + 1)
        m.d.comb += [
            status.busy.eq(jobs.o.valid | running),
            status.full.eq(~jobs.i.ready),
            status.fault.eq(~running & (fault.cause != Cause.NONE)),
            status.refused.eq(refused),
            status.silent.eq(core.silent),
            status.lent.eq(self.loan.lent),
        ]
        full = fault.shape().const({"cause": Cause.FULL, "stage": Stage.FETCH})
        return {
            "status": status,
            "fault": Mux(refused & (fault.cause == Cause.NONE), full, fault),
            "fault_index": fault_index,
            "jobs_queued": queued,
            "jobs_ended": ended,
        }

    def _count(self, m: Module, starts: Value, takes_mark: Value) -> dict[str, Any]:
        """Count the running job's events. Gives the counters' registers."""
        running = ~self.core_reset

        def counter(name: str, event: Value, bits: int = WORD_BITS) -> Signal:
            count, happened = Signal(bits, name=name), register(m, event & running, f"{name}_event")
            with m.If(starts):
                m.d.sync += count.eq(0)
            with m.Elif(happened):
                m.d.sync += count.eq(count + 1)
            return count

        values: dict[str, Any] = dict.fromkeys(registers.COUNTERS, 0)
        for stage in Stage:
            for kind, events in {"busy": self.core.busy, "stall": self.core.stalled}.items():
                name = f"{stage.name.lower()}_{kind}_cycles"
                values[name] = counter(name, events[stage])
        lane_bits = log2(self._geometry.bus_bytes)
        for kind, events in {"read": self.read_beats, "write": self.write_beats}.items():
            for port, event in enumerate(events):
                beats = counter(f"port{port}_{kind}_beats", event, WORD_BITS - lane_bits)
                values[f"port{port}_{kind}_bytes"] = beats.shift_left(lane_bits)

        cycles = counter("cycles", running, 2 * WORD_BITS)
        marks = Queue(WORD_BITS, depth=registers.MARK_DEPTH)
        m.submodules.marks = ResetInserter(starts)(marks)
        m.d.comb += [
            marks.i.valid.eq(self.core.mark),
            self.cycles.eq(cycles),
            marks.i.payload.eq(Mux(self.loan.lent, self.loan.cycles, cycles)),
            marks.o.ready.eq(takes_mark),
        ]
        return values | {
            "cycles_low": cycles[:WORD_BITS],
            "cycles_high": cycles[WORD_BITS:],
            "marks": marks.level,
            "mark": Mux(marks.o.valid, marks.o.payload, 0),
        }
