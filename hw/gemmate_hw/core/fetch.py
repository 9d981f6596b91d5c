"""The fetch stage: a job's descriptor, then its instructions."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from ..axi.signatures import read_client
from ..parts import pass_through
from ..spec.bitfields import WORD_BITS
from ..spec.encoding import TOKEN_BITS
from ..spec.geometry import QUEUES, Geometry
from ..spec.job import DESCRIPTOR_BYTES, DESCRIPTOR_WORDS, JOB_ALIGN_BYTES
from ..spec.registers import Cause
from .descriptor import HEAD, Descriptor, misplaced
from .dispatch import Dispatcher
from .runs import FAULT, region_lookup
from .words import WordReader


def job_bits(geometry: Geometry) -> int:
    """A descriptor's address has one more bit, which says that it is too high."""
    return geometry.config.address_bits + 1


class Fetch(wiring.Component):
    """Coming out of reset, fetch the job whose descriptor is at ``job``. One word a cycle.

    It ends with ``done``, when ``dispatched`` counts all of each queue's instructions, or with
    ``fault``. ``stalled``: a queue is full. A ``core`` that ``follows`` takes its own stream of
    the first core's job. ``followers`` is the job's, once its descriptor has passed.
    """

    def __init__(self, *, geometry: Geometry, lookups: int, core: int = 0) -> None:
        self._geometry, self._core = geometry, core
        super().__init__(
            {
                "job": In(job_bits(geometry)),
                "follows": In(1),
                "followers": Out(range(geometry.config.cores)),
                "memory": Out(read_client(geometry)),
                "o": Out(stream.Signature(WORD_BITS)).array(len(QUEUES)),
                "dispatched": Out(TOKEN_BITS).array(len(QUEUES)),
                "head": Out(HEAD),
                "regions": In(region_lookup(geometry)).array(lookups),
                "done": Out(1),
                "stalled": Out(1),
                "fault": Out(FAULT),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry = self._geometry
        m.submodules.reader = reader = WordReader(geometry=geometry)
        m.submodules.descriptor = descriptor = Descriptor(
            geometry=geometry, lookups=len(self.regions), core=self._core
        )
        m.submodules.dispatcher = dispatcher = Dispatcher(geometry=geometry)
        wiring.connect(m, reader.memory, wiring.flipped(self.memory))
        pass_through(m, descriptor.regions, self.regions)
        pass_through(m, dispatcher.o, self.o)
        head, span = descriptor.head, reader.i.payload
        bad_job = Signal()
        peers = [geometry.peer_core(self._core, n) for n in range(1, geometry.config.cores)]
        m.d.comb += [
            descriptor.follows.eq(self.follows),
            self.followers.eq(Mux(descriptor.loaded, head.followers, 0)),
            dispatcher.peers.eq(Cat(self.followers >= max(peer, 1) for peer in peers)),
            self.head.eq(head),
            Cat(self.dispatched).eq(Cat(dispatcher.dispatched)),
            descriptor.i.payload.eq(reader.o.payload.data),
            dispatcher.i.payload.eq(reader.o.payload),
            self.stalled.eq(Cat(out.valid & ~out.ready for out in self.o).any()),
            span.address.eq(Mux(descriptor.loaded, head.code_address, self.job)),
            span.words.eq(Mux(descriptor.loaded, head.code_words, DESCRIPTOR_WORDS)),
        ]

        # The reader is idle, and so ready, whenever it is given a span.
        with m.FSM():
            with m.State("check"):
                m.d.sync += bad_job.eq(
                    misplaced(geometry, self.job, JOB_ALIGN_BYTES, DESCRIPTOR_BYTES)
                )
                m.next = "start"
            with m.State("start"):
                with m.If(~bad_job):
                    m.d.comb += reader.i.valid.eq(1)
                    m.next = "descriptor"
            with m.State("descriptor"):
                m.d.comb += [descriptor.i.valid.eq(reader.o.valid), reader.o.ready.eq(1)]
                with m.If(descriptor.loaded & (head.code_words == 0)):
                    m.next = "done"
                with m.Elif(descriptor.loaded):
                    m.d.comb += reader.i.valid.eq(1)
                    m.next = "code"
            with m.State("code"):
                m.d.comb += [
                    dispatcher.i.valid.eq(reader.o.valid),
                    reader.o.ready.eq(dispatcher.i.ready),
                ]
                with m.If(dispatcher.done):
                    m.next = "done"
            with m.State("done"):
                m.d.comb += self.done.eq(1)

        m.d.comb += self.fault.index.eq(dispatcher.fault.index)
        start_fault = Mux(bad_job, Cause.DESCRIPTOR, Cause.NONE)
        bus_fault = Mux(dispatcher.empty, reader.fault, Cause.NONE)  # After the words before it.
        for cause in (bus_fault, dispatcher.fault.cause, descriptor.fault, start_fault):
            with m.If(cause != Cause.NONE):
                m.d.comb += self.fault.cause.eq(cause)
        return m
