"""The rules of AXI4 and AXI4-Lite, as a circuit that watches one bus.

Being a circuit, the one checker serves cocotb, Icarus, the stress rig and the formal proofs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from amaranth import Array, Cat, Module, Mux, ResetSignal, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from gemmate_hw.spec.geometry import AXI_PAGE_BYTES, Geometry, log2
from gemmate_hw.spec.memory import PORT_BURSTS

DATA_DUE_CYCLES = 8
_INCR, _EXOKAY = 0b01, 0b01
_TRACKED = 2 * PORT_BURSTS


@dataclass(frozen=True)
class Rule:
    """``side`` is who breaks it: the ``"master"`` or the ``"slave"``."""

    side: str
    breach: str


RULES = {
    "master_reset": Rule("master", "a VALID is high in a reset, or at the first edge after it"),
    "ar_hold": Rule("master", "ARVALID or its payload changed before the handshake"),
    "aw_hold": Rule("master", "AWVALID or its payload changed before the handshake"),
    "w_hold": Rule("master", "WVALID or its payload changed before the handshake"),
    "page": Rule("master", "a burst crosses a 4 KiB edge"),
    "kind": Rule("master", "a burst is not INCR, or is locked"),
    "size": Rule("master", "a burst's beats are not as wide as the bus"),
    "aligned": Rule("master", "a burst starts inside a beat, so a strobe could lie below it"),
    "length": Rule("master", "a burst is longer than `burst_beats`"),
    "cache": Rule("master", "AxCACHE allocates but is not modifiable"),
    "one_id": Rule("master", "a burst has an ID other than 0, so answers may overtake"),
    "in_flight": Rule("master", f"more than {PORT_BURSTS} bursts are open in one direction"),
    "w_early": Rule("master", "write data is offered before its address"),
    "w_late": Rule(
        "master", f"write data is owed for {DATA_DUE_CYCLES} cycles: it waits for READY"
    ),
    "wlast": Rule("master", "WLAST is not on beat AWLEN + 1 alone"),
    "slave_reset": Rule("slave", "a VALID is high in a reset, or at the first edge after it"),
    "r_hold": Rule("slave", "RVALID or its payload changed before the handshake"),
    "b_hold": Rule("slave", "BVALID or its payload changed before the handshake"),
    "r_early": Rule("slave", "read data is offered with no read open"),
    "b_early": Rule("slave", "a write is answered before both its address and its last beat"),
    "rlast": Rule("slave", "RLAST is not on beat ARLEN + 1 alone, be there an error or not"),
    "answer": Rule("slave", "an answer has an ID that was not asked, or is EXOKAY"),
}
"""In the order of the bits of ``broken``."""


def mask_of(side: str) -> int:
    """The bits of ``broken`` that blame one side."""
    return sum(1 << bit for bit, rule in enumerate(RULES.values()) if rule.side == side)


def describe(broken: int) -> str:
    """The rules that some bits of ``broken`` stand for."""
    named = (f"{name}: {rule.breach}" for name, rule in RULES.items())
    return "; ".join(text for bit, text in enumerate(named) if broken >> bit & 1)


class AxiRules(wiring.Component):
    """Watch the channels that ``signature`` has. Every member of ``bus`` is an input.

    ``broken`` has a bit for each of ``RULES``, high in the cycle of the breach. ``idle``: nothing
    is offered, and all that was asked has been answered. A bus with no ``*len`` is AXI4-Lite.
    """

    def __init__(self, signature: wiring.Signature, geometry: Geometry) -> None:
        self._geometry = geometry
        pins = {name: Out(member.shape) for name, member in signature.members.items()}
        self._names = list(pins)
        super().__init__(
            {"bus": In(wiring.Signature(pins)), "broken": Out(len(RULES)), "idle": Out(1)}
        )

    def watch(self, bus: Any) -> list[Any]:
        """Assignments that show it ``bus``."""
        return [getattr(self.bus, name).eq(getattr(bus, name)) for name in self._names]

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self._breaches: dict[str, list[Value]] = {name: [] for name in RULES}
        fresh = Signal(init=1)
        m.d.sync += fresh.eq(0)
        busy, firsts = [], {}
        for channel in ("ar", "aw", "w", "r", "b"):
            if (valid := self._pin(channel, "valid")) is not None:
                side = RULES[f"{channel}_hold"].side
                self._breaches[f"{side}_reset"].append(fresh & valid)
                firsts[channel] = self._hold(m, channel)
                busy.append(valid)
        if "ar" in firsts:
            busy.append(self._reads(m))
        if "aw" in firsts:
            busy.append(self._writes(m, firsts["aw"]))
        for bit, (name, breaches) in enumerate(self._breaches.items()):
            applies = name.endswith("_reset") or ~ResetSignal()
            m.d.comb += self.broken[bit].eq(Cat(0, *breaches).any() & applies)
        m.d.comb += self.idle.eq(~Cat(busy).any())
        return m

    def _pin(self, channel: str, name: str) -> Any:
        return getattr(self.bus, channel + name, None)

    def _fires(self, channel: str) -> Value:
        return self._pin(channel, "valid") & self._pin(channel, "ready")

    def _hold(self, m: Module, channel: str) -> Value:
        """An offer stays put. Gives whether this is its first cycle."""
        valid, ready = self._pin(channel, "valid"), self._pin(channel, "ready")
        names = [name for name in self._names if name.startswith(channel)]
        payload = Cat(getattr(self.bus, name) for name in names if name != f"{channel}ready")
        stalled = Signal(name=f"{channel}_stalled")
        offer = Signal(len(payload), name=f"{channel}_offer")
        m.d.sync += stalled.eq(valid & ~ready)
        with m.If(valid & ~ready):
            m.d.sync += offer.eq(payload)
        self._breaches[f"{channel}_hold"].append(stalled & (offer != payload))
        return valid & ~stalled

    def _count(self, m: Module, name: str, up: Value, down: Value) -> Signal:
        count = Signal(range(_TRACKED), name=name)
        m.d.sync += count.eq(count + up - down)
        return count

    def _reads(self, m: Module) -> Value:
        """Gives whether a read is open."""
        bus, full = self.bus, self._pin("ar", "len") is not None
        ends = self._fires("r") & (bus.rlast if full else 1)
        count = self._count(m, "open_reads", self._fires("ar"), ends)
        self._breaches["r_early"].append(bus.rvalid & (count == 0))
        self._answer("r")
        if full:
            self._address("ar", count)
            last = self._last_beat(m, "r", self._fires("ar"))
            self._breaches["rlast"].append(bus.rvalid & (count != 0) & (bus.rlast != last))
        return count != 0

    def _writes(self, m: Module, offers: Value) -> Value:
        """Gives whether a write is open. ``offers``: an address is offered for the first time."""
        bus, full = self.bus, self._pin("aw", "len") is not None
        written = self._fires("w") & (bus.wlast if full else 1)
        addresses = self._count(m, "open_writes", self._fires("aw"), self._fires("b"))
        whole = self._count(m, "whole_writes", written, self._fires("b"))
        self._breaches["b_early"].append(bus.bvalid & ((addresses == 0) | (whole == 0)))
        self._answer("b")
        if not full:
            return (addresses != 0) | (whole != 0)
        self._address("aw", addresses)
        owed = self._count(m, "owed_writes", offers, written)
        due = offers | (owed != 0)
        late = Signal(range(DATA_DUE_CYCLES + 1))
        m.d.sync += late.eq(Mux(due & ~bus.wvalid, late + 1, 0))
        last = self._last_beat(m, "w", offers)
        self._breaches["w_early"].append(bus.wvalid & ~due)
        self._breaches["w_late"].append(late >= DATA_DUE_CYCLES)
        self._breaches["wlast"].append(bus.wvalid & due & (bus.wlast != last))
        return (addresses != 0) | due

    def _address(self, channel: str, open_bursts: Value) -> None:
        def pin(name: str) -> Any:
            return self._pin(channel, name)

        lane_bits = log2(self._geometry.bus_bytes)
        first_beat = pin("addr")[lane_bits : log2(AXI_PAGE_BYTES)]
        breaches = {
            "page": first_beat + pin("len") >= AXI_PAGE_BYTES >> lane_bits,
            "kind": (pin("burst") != _INCR) | pin("lock"),
            "size": pin("size") != lane_bits,
            "aligned": pin("addr")[:lane_bits].any(),
            "length": pin("len") >= self._geometry.burst_beats,
            "cache": ~pin("cache")[1] & pin("cache")[2:].any(),
            "one_id": pin("id").any(),
            "in_flight": open_bursts >= PORT_BURSTS,
        }
        for name, breach in breaches.items():
            self._breaches[name].append(pin("valid") & breach)

    def _answer(self, channel: str) -> None:
        odd = self._pin(channel, "resp") == _EXOKAY
        if (tag := self._pin(channel, "id")) is not None:
            odd |= tag.any()
        self._breaches["answer"].append(self._pin(channel, "valid") & odd)

    def _last_beat(self, m: Module, channel: str, asks: Value) -> Value:
        """Whether the next beat is due to end its burst. Bursts keep their addresses' order."""
        length = self._pin(f"a{channel}", "len")
        lengths = Array(Signal(8, name=f"{channel}_length{slot}") for slot in range(_TRACKED))
        newest = Signal(range(_TRACKED), name=f"{channel}_newest")
        oldest = Signal(range(_TRACKED), name=f"{channel}_oldest")
        beats = Signal(8, name=f"{channel}_beats")
        last = beats == Mux(oldest == newest, length, lengths[oldest])
        with m.If(asks):
            m.d.sync += [lengths[newest].eq(length), newest.eq(newest + 1)]
        with m.If(self._fires(channel)):
            m.d.sync += [beats.eq(Mux(last, 0, beats + 1)), oldest.eq(oldest + last)]
        return last
