"""The burst reader and its arbiter."""

from __future__ import annotations

from typing import Any

from amaranth import Array, Cat, Mux, Signal, Value

from gemmate_hw.axi.reader import Reader
from gemmate_hw.axi.signatures import Response
from gemmate_hw.parts import fires
from gemmate_hw.spec.memory import PORT_BURSTS

from .contracts import axi_rules, holds, legal_burst
from .harness import Harness, Inside, all_of, implies
from .order import Follower, in_queue, in_register, in_skid


def reader(h: Harness, *, clients: int) -> None:
    inside = h.add_free(block := Reader(geometry=h.geometry, clients=clients))
    bus, rules = block.bus, axi_rules(h, block.bus, side="master")
    for index, client in enumerate(block.clients):
        legal = legal_burst(h.geometry, client.bursts.payload)
        h.assume(f"client{index}_legal", implies(client.bursts.valid, legal))
    was_halted = h.past("was_halted", block.halt)
    h.assume("halt_holds", implies(was_halted, block.halt))

    grants = h.wire("grants", Cat(fires(client.bursts) for client in block.clients))
    _addresses(h, block, grants)
    open_bursts, oldest = _askers(h, inside, grants)
    _beats(h, inside, oldest, was_halted)
    _fairness(h, inside, grants)
    h.lemma("open_bursts", rules["open_reads"] + bus.arvalid == open_bursts)

    asked = Cat(client.bursts.valid for client in block.clients).any()
    room = (~bus.arvalid | bus.arready) & (open_bursts < PORT_BURSTS)
    h.check("grants_when_it_can", implies(asked & room & ~block.halt, grants))
    h.check("halt_starts_nothing", implies(block.halt, grants == 0))
    h.check("halt_drains", implies(was_halted, bus.rready))
    h.check("quiet", block.quiet == rules.block.idle)
    unheard = ~rules.block.idle & ~bus.rvalid & ~(bus.arvalid & bus.arready)
    h.check("waiting", block.waiting == Mux(unheard, oldest, 0))

    h.cover("all_bursts_open", rules["open_reads"] == PORT_BURSTS)
    h.cover("held_back", bus.rvalid, ~bus.rready)
    h.cover("drained", block.quiet, h.past("dropped", block.halt & bus.rvalid & bus.rready))
    h.cover("last_client_waits", block.waiting[-1])


def _picked(flags: Value, items: list[Any]) -> Value:
    """The item whose flag is set."""
    picked = Value.cast(items[0])
    for flag, item in zip(flags[1:], items[1:], strict=True):
        picked = Mux(flag, item, picked)
    return picked


def _addresses(h: Harness, block: Reader, grants: Value) -> None:
    """Each granted burst is the next on the bus."""
    bus = block.bus
    burst = _picked(grants, [client.bursts.payload for client in block.clients])
    taken = bus.arvalid & bus.arready
    bursts = Follower(h, "bursts", enters=grants.any(), item=burst, leaves=taken, capacity=1)
    bursts.leaves_as(Cat(bus.araddr, bus.arlen))
    bursts.is_in(in_register(bus.arvalid, Cat(bus.araddr, bus.arlen)))
    h.check("one_grant", grants & (grants - 1) == 0)
    h.check("address_is_offered", bus.arvalid == (bursts.count != 0))


def _askers(h: Harness, inside: Inside, grants: Value) -> tuple[Value, Value]:
    """How many bursts are open, and the bit of the client that asked for the oldest."""
    bus = inside.block.bus
    ends = bus.rvalid & bus.rready & bus.rlast
    count = h.count("open_bursts", PORT_BURSTS.bit_length(), grants.any(), down=ends)
    line = [Signal.like(grants, name=f"asker{place}") for place in range(PORT_BURSTS)]
    owners = in_queue(h, "owners", inside.part("owners"))
    h.lemma("owners_count", owners.count == count)
    for place, (asker, behind) in enumerate(zip(line, [*line[1:], 0], strict=True)):
        with h.m.If(count - ends == place):
            h.m.d.sync += asker.eq(grants)
        with h.m.Elif(ends):
            h.m.d.sync += asker.eq(behind)
        owner = owners.at(Value.cast(place))
        h.lemma(f"owner{place}", implies(place < count, asker == 1 << owner))
    return count, line[0]


def _beats(h: Harness, inside: Inside, oldest: Value, was_halted: Value) -> None:
    """Until a halt, each beat goes to the client that asked for it, and to no other."""
    block, bus = inside.block, inside.block.bus
    links = [client.beats for client in block.clients]
    offers = h.wire("offers", Cat(link.valid for link in links))
    beats = Follower(
        h,
        "beats",
        enters=bus.rvalid & bus.rready & ~block.halt,
        item=Cat(bus.rdata, bus.rresp, bus.rlast, oldest),
        leaves=Cat(fires(link) for link in links).any(),
        capacity=2,
    )
    beats.leaves_as(Cat(_picked(offers, [link.payload for link in links]), offers))
    held = in_skid(h, "skid", inside.part("beats"))
    beats.is_in(held, unless=was_halted)
    for place in range(2):
        owner = held.at(Value.cast(place))[-len(links) :]
        one = all_of(owner, owner & (owner - 1) == 0)
        h.lemma(f"beat{place}_has_an_owner", implies(place < held.count, one))
    h.check("beat_is_offered", offers.any() == ((beats.count != 0) & ~block.halt))
    h.check("takes_beats", implies((beats.count < 2) & ~block.halt, bus.rready))
    for index, link in enumerate(links):
        h.check(f"client{index}_beat_holds", block.halt | holds(h, f"client{index}_beats", link))
        error = link.payload.response == Response.DECERR
        h.cover(f"client{index}_gets_an_error", beats.due, fires(link), error, ~link.payload.last)


def _fairness(h: Harness, inside: Inside, grants: Value) -> None:
    """While a client asks, no other is served twice."""
    count, previous = len(grants), inside["previous"]
    h.lemma("previous_is_a_client", previous < count)
    for index, client in enumerate(inside.block.clients if count > 1 else ()):
        waits = client.bursts.valid & ~client.bursts.ready
        served = Signal(count, name=f"served_before{index}")
        h.m.d.sync += served.eq(Mux(waits, served | grants, 0))
        h.check(f"client{index}_has_its_turn", implies(waits, served & grants == 0))
        # Those that were served lie after this client, and no later than the last one served.
        passed = Array(
            sum(1 << (index + step + 1) % count for step in range((last - index) % count))
            for last in range(count)
        )
        h.lemma(f"client{index}_is_next", served & ~Value.cast(passed[previous])[:count] == 0)
        h.cover(f"client{index}_goes_last", grants[index], (served | grants).all())
