"""The running job's descriptor."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import copy_fields, delay_valid, layout_of, register, wire
from ..spec.bitfields import WORD_BITS, WORD_BYTES
from ..spec.encoding import OFFSET_BITS
from ..spec.geometry import Geometry, log2
from ..spec.isa import REGIONS
from ..spec.job import (
    DESCRIPTOR,
    DESCRIPTOR_VERSION,
    DESCRIPTOR_WORDS,
    JOB_ALIGN_BYTES,
    REGION,
    fingerprint,
)
from ..spec.registers import Cause
from .runs import region_lookup

HEAD = layout_of(DESCRIPTOR)


def misplaced(geometry: Geometry, address: Value, align_bytes: int, size_bytes: Any) -> Value:
    """Whether a span is misaligned, or reaches past the last address."""
    bits = geometry.config.address_bits
    past = address[:bits] + size_bytes > 1 << bits
    return address[: log2(align_bytes)].any() | address[bits:].any() | past


class Descriptor(wiring.Component):
    """Take one descriptor's words, one a cycle, check them, and keep the head and the regions.

    Three cycles after the last word, either ``loaded`` or ``fault`` holds for good. While the
    core ``follows``, the head's code is its own stream, and it has no closing write.
    """

    def __init__(self, *, geometry: Geometry, lookups: int, core: int) -> None:
        self._geometry, self._core = geometry, core
        super().__init__(
            {
                "i": In(stream.Signature(WORD_BITS, always_ready=True)),
                "follows": In(1),
                "head": Out(HEAD),
                "regions": In(region_lookup(geometry)).array(lookups),
                "loaded": Out(1),
                "fault": Out(range(len(Cause))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        head = self.head
        region = Signal(layout_of(REGION), reset_less=True)
        count = Signal(range(DESCRIPTOR_WORDS + 1))
        in_regions = count >= DESCRIPTOR.words
        table_word = (count - DESCRIPTOR.words).as_unsigned()
        field, number = table_word[: log2(REGION.words)], table_word[log2(REGION.words) :]

        geometry = self._geometry
        entry = data.StructLayout({"base": geometry.config.address_bits, "size_bytes": OFFSET_BITS})
        m.submodules.table = table = memory.Memory(shape=entry, depth=REGIONS, init=[])
        writer = table.write_port()
        m.d.comb += copy_fields(writer.data, region)
        m.d.sync += [
            writer.en.eq(self.i.valid & in_regions & field.all()),
            writer.addr.eq(number),
        ]
        for lookup in self.regions:
            reader = table.read_port(domain="comb")
            m.d.comb += [
                reader.addr.eq(lookup.index),
                Cat(lookup.base, lookup.size_bytes).eq(reader.data),
            ]

        with m.If(self.i.valid):
            m.d.sync += count.eq(count + 1)
            for index in range(DESCRIPTOR.words):
                with m.If(count == index):
                    m.d.sync += head.as_value().word_select(index, WORD_BITS).eq(self.i.payload)
            for index in range(REGION.words):
                with m.If(field == index):
                    m.d.sync += region.as_value().word_select(index, WORD_BITS).eq(self.i.payload)
            if self._core:
                with m.If(self.follows):
                    self._follow(m, count)

        # Only the first core can lead others.
        bad_team = head.followers >= geometry.config.cores
        if self._core:
            bad_team |= Mux(self.follows, head.followers < self._core, head.followers.any())
        bad_head = (
            misplaced(
                geometry,
                head.code_address,
                JOB_ALIGN_BYTES,
                head.code_words.shift_left(log2(WORD_BYTES)),
            )
            | bad_team
            | (head.notify > 1)
            | head.notify[0] & misplaced(geometry, head.notify_address, WORD_BYTES, 0)
        )
        # Each region's check includes the head's, which is whole by then.
        verdicts = {
            "bad_version": head.version != DESCRIPTOR_VERSION,
            "foreign": head.fingerprint != fingerprint(geometry.config),
            "bad_head": bad_head,
            "bad_region": misplaced(geometry, region.base, 1, region.size_bytes),
            "complete": count == DESCRIPTOR_WORDS,
        }
        bad_version, foreign, bad_head, bad_region, complete = (
            register(m, verdict, name, enable=writer.en) for name, verdict in verdicts.items()
        )
        with m.If(delay_valid(m, writer.en, 1, "checked") & (self.fault == Cause.NONE)):
            with m.If(bad_version):
                m.d.sync += self.fault.eq(Cause.DESCRIPTOR)
            with m.Elif(foreign):
                m.d.sync += self.fault.eq(Cause.FINGERPRINT)
            with m.Elif(bad_head | bad_region):
                m.d.sync += self.fault.eq(Cause.DESCRIPTOR)
            with m.Elif(complete):
                m.d.sync += self.loaded.eq(1)
        return m

    def _follow(self, m: Module, count: Signal) -> None:
        head, word = self.head, self.i.payload
        first = {field.name: offset // WORD_BITS for offset, field in DESCRIPTOR.offsets()}
        with m.If(count == first["follower_offsets"] + self._core - 1):
            address = wire(m, head.code_address + word, "own_code")
            m.d.sync += head.code_address.eq(address[:-1] | address[-1])  # A carry misaligns it.
        with m.If(count == first["follower_words"] + self._core - 1):
            m.d.sync += [head.code_words.eq(word), head.notify.eq(0)]
