"""One core: the stages, their queues and buffers, and their memory ports."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from ..axi.arbiter import HEARD
from ..axi.reader import Reader
from ..axi.signatures import axi
from ..axi.watchdog import Watchdog
from ..axi.writer import Writer
from ..parts import register
from ..spec.bitfields import WORD_BITS, WORD_BYTES
from ..spec.encoding import TOKEN_BITS, encoding_of
from ..spec.geometry import PORT_STAGES, QUEUES, Geometry, Stage, log2
from ..spec.registers import Cause
from .compute import Compute
from .datapath import add_buffers
from .fetch import Fetch, job_bits
from .load import Load
from .queues import InstructionQueue
from .runs import FAULT
from .store import Store


def core_control(geometry: Geometry) -> wiring.Signature:
    """A core, as the control block sees it."""
    return wiring.Signature(
        {
            "job": Out(job_bits(geometry)),
            "timeout_cycles": Out(WORD_BITS),
            "silent": In(geometry.config.memory_ports),
            "halt": Out(1),
            "quiet": In(1),
            "closing": In(1),
            "done": In(1),
            "fault": In(FAULT),
            "fault_stage": In(range(len(Stage))),
            "fault_core": In(range(geometry.config.cores)),
            "mark": In(1),
            "retired": In(TOKEN_BITS).array(len(QUEUES)),
            "busy": In(len(Stage)),
            "stalled": In(len(Stage)),
        }
    )


def core_team(geometry: Geometry) -> wiring.Signature:
    """A core, as the others of its job see it."""
    cores = geometry.config.cores
    return wiring.Signature(
        {
            "follows": Out(1),
            "followers": In(range(cores)),
            "others_busy": Out(1),
            "peers": Out(TOKEN_BITS).array((cores - 1) * len(QUEUES)),
        }
    )


class Core(wiring.Component):
    """Coming out of reset, run the one job at ``job``, and then hold ``done`` or ``fault``.

    With ``halt``, no new burst starts. Once the ports are ``quiet`` too, a reset is safe.
    ``closing``: every instruction has retired, and at most the closing write is left. ``silent``
    has a bit for each port that has not answered for ``timeout_cycles``, which is also a fault.
    A port that it shares is not silent while ``heard`` by another core. It does not close while
    ``others_busy``.
    """

    def __init__(self, *, geometry: Geometry, index: int = 0) -> None:
        self._geometry, self._index = geometry, index
        super().__init__(
            {
                "control": In(core_control(geometry)),
                "team": In(core_team(geometry)),
                "ports": Out(axi(geometry)).array(len(geometry.core_ports[index])),
                "heard": In(HEARD),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry, control = self._geometry, self.control
        m.submodules.load = load = Load(geometry=geometry, queue=Stage.LOAD)
        m.submodules.weights = weights = Load(geometry=geometry, queue=Stage.WEIGHTS)
        m.submodules.compute = compute = Compute(geometry=geometry)
        m.submodules.store = store = Store(geometry=geometry)
        m.submodules.writer = writer = Writer(geometry=geometry)
        movers: dict[Stage, Any] = {Stage.LOAD: load, Stage.WEIGHTS: weights, Stage.STORE: store}
        m.submodules.fetch = fetch = Fetch(geometry=geometry, lookups=len(movers), core=self._index)
        add_buffers(m, geometry, load=load, weights=weights, compute=compute, store=store)
        for mover, lookup in zip(movers.values(), fetch.regions, strict=True):
            wiring.connect(m, mover.region, lookup)
        clients = {Stage.FETCH: fetch, Stage.LOAD: load, Stage.WEIGHTS: weights}
        silent = self._watch(m, self._add_ports(m, clients, writer))

        encoding = encoding_of(geometry.config)
        units = {**movers, Stage.COMPUTE: compute}
        for stage, unit in units.items():
            bits = encoding.compute if stage is Stage.COMPUTE else encoding.transfer
            queue = InstructionQueue(bits=bits, peers=geometry.config.cores - 1)
            m.submodules[f"{stage.name.lower()}_queue"] = queue
            wiring.connect(m, fetch.o[stage], queue.i)
            wiring.connect(m, queue.o, unit.i)
            m.d.comb += [
                Cat(queue.progress).eq(Cat(control.retired)),
                Cat(queue.peers).eq(Cat(self.team.peers)),
                queue.retire.eq(writer.retire if stage is Stage.STORE else unit.retire),
                control.retired[stage].eq(queue.retired),
                control.busy[stage].eq(queue.busy),
                control.stalled[stage].eq(queue.stalled),
            ]
        m.d.comb += [
            fetch.job.eq(control.job),
            fetch.follows.eq(self.team.follows),
            self.team.followers.eq(fetch.followers),
            control.mark.eq(writer.mark),
            control.busy[Stage.FETCH].eq(~fetch.done & ~fetch.stalled),
            control.stalled[Stage.FETCH].eq(fetch.stalled),
        ]

        def or_timeout(stage: Stage, cause: Value) -> Value:
            return Mux(silent[stage], Cause.TIMEOUT, cause)

        faults = [(Stage.FETCH, or_timeout(Stage.FETCH, fetch.fault.cause), fetch.fault.index)]
        for stage, unit in units.items():
            faults.append((stage, unit.range_fault.cause, unit.range_fault.index))
            if stage in movers:
                bus_fault = writer.fault if stage is Stage.STORE else unit.bus_fault
                faults.append((stage, or_timeout(stage, bus_fault), control.retired[stage]))
        for stage, cause, index in faults:
            with m.If(cause != Cause.NONE):
                m.d.sync += [
                    control.fault.cause.eq(cause),
                    control.fault.index.eq(index),
                    control.fault_stage.eq(stage),
                ]

        self._finish(m, fetch, store, writer)
        return m

    def _add_ports(
        self, m: Module, clients: dict[Stage, Any], writer: Writer
    ) -> dict[Stage, Value]:
        """Put each stage's master on its port, and give whether each waits for an answer.

        Channels that no stage uses stay at zero.
        """
        halves, waiting = [], {Stage.STORE: writer.waiting}
        for index, stages in enumerate(PORT_STAGES[len(self.ports)]):
            if Stage.STORE in stages:
                halves.append((writer, self.ports[index]))
            if readers := [stage for stage in stages if stage in clients]:
                reader = Reader(geometry=self._geometry, clients=len(readers))
                m.submodules[f"reader{index}"] = reader
                for stage, port, waits in zip(readers, reader.clients, reader.waiting, strict=True):
                    wiring.connect(m, clients[stage].memory, port)
                    waiting[stage] = waits
                halves.append((reader, self.ports[index]))
        for half, port in halves:
            m.d.comb += half.halt.eq(self.control.halt)
            for name, member in half.bus.signature.members.items():
                inner, outer = getattr(half.bus, name), getattr(port, name)
                m.d.comb += outer.eq(inner) if member.flow is Out else inner.eq(outer)
        m.d.comb += self.control.quiet.eq(Cat(half.quiet for half, _ in halves).all())
        return waiting

    def _watch(self, m: Module, waiting: dict[Stage, Value]) -> dict[Stage, Value]:
        """Whether each stage has waited for too long."""
        m.submodules.watchdog = watchdog = Watchdog(bits=len(waiting))
        silent = dict(zip(waiting, watchdog.silent, strict=True))
        ports = [[silent[stage] for stage in stages] for stages in PORT_STAGES[len(self.ports)]]
        first_port = self._geometry.core_ports[self._index].start
        heard = (self.heard.writes if x is Stage.STORE else self.heard.reads for x in waiting)
        m.d.comb += [
            watchdog.limit_cycles.eq(self.control.timeout_cycles),
            watchdog.waiting.eq(Cat(*waiting.values()) & ~Cat(heard)),
            self.control.silent[first_port:].eq(Cat(Cat(stages).any() for stages in ports)),
        ]
        return silent

    def _finish(self, m: Module, fetch: Fetch, store: Store, writer: Writer) -> None:
        """Once every instruction has retired, make the descriptor's closing write."""
        bus_bytes, head = self._geometry.bus_bytes, fetch.head
        drained = self.control.closing
        retired = Cat(fetch.dispatched) == Cat(self.control.retired)
        m.d.sync += drained.eq(fetch.done & retired & ~self.team.others_busy)
        lane = head.notify_address[log2(WORD_BYTES) : log2(bus_bytes)]
        strobe = Cat((lane == at).replicate(WORD_BYTES) for at in range(bus_bytes // WORD_BYTES))
        strobe = register(m, strobe, "notify_strobe")

        wiring.connect(m, store.o, writer.i)
        with m.FSM():
            with m.State("run"):
                with m.If(drained & head.notify[0]):
                    m.next = "notify"
                with m.Elif(drained):
                    m.next = "done"
            with m.State("notify"):  # The writer is empty, and so ready.
                beat = writer.i.payload
                m.d.comb += [
                    writer.i.valid.eq(1),
                    beat.data.eq(head.notify_value.replicate(bus_bytes // WORD_BYTES)),
                    beat.strobe.eq(strobe),
                    beat.address.eq(head.notify_address),
                    beat.end.eq(1),
                    beat.ending.eq(beat.ending.shape().const({"retire": 1})),
                ]
                m.next = "await"
            with m.State("await"):
                with m.If(writer.retire):
                    m.next = "done"
            with m.State("done"):
                m.d.comb += self.control.done.eq(1)
