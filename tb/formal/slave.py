"""The control slave: each request gives one access, and then one response with its own data."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Mux, Value

from gemmate_hw.axi.signatures import Response
from gemmate_hw.axi.slave import LiteSlave
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.geometry import log2

from .contracts import axi_rules
from .harness import Harness, Inside, implies
from .order import Follower

_LANE_BITS = log2(WORD_BYTES)


def slave(h: Harness) -> None:
    h.add_free(block := LiteSlave())
    rules = axi_rules(h, block.bus, side="slave")
    _reads(h, block, rules)
    _writes(h, block, rules)


def _requests(h: Harness, bus: Any, channel: str, item: Value, responds: Value) -> Follower:
    """A channel's requests, each of which leaves as its response is first offered."""
    valid, ready = getattr(bus, f"{channel}valid"), getattr(bus, f"{channel}ready")
    requests = Follower(h, channel, enters=valid & ready, item=item, leaves=responds, capacity=1)
    h.check(f"{channel}_is_taken", implies(requests.count == 0, ready))
    return requests


def _reads(h: Harness, block: LiteSlave, rules: Inside) -> None:
    bus, access = block.bus, block.read
    responds = bus.rvalid & ~rules["r_stalled"]
    addresses = _requests(h, bus, "ar", bus.araddr[_LANE_BITS:], responds)
    addresses.leaves_as(h.past("read_index", access.index))
    answer = h.past("read_answer", Cat(access.data, Mux(access.ok, Response.OKAY, Response.SLVERR)))
    h.check("one_read_access", responds == h.past("read_strobe", access.strobe))
    h.check("read_answer", implies(responds, Cat(bus.rdata, bus.rresp) == answer))
    h.check("reads_in_time", responds == h.past("read_due", (addresses.count != 0) & ~bus.rvalid))
    h.cover("read_refused", addresses.due, responds, bus.rresp == Response.SLVERR)
    h.cover("read_behind_a_stalled_one", rules["r_stalled"], addresses.count)


def _writes(h: Harness, block: LiteSlave, rules: Inside) -> None:
    bus, access = block.bus, block.write
    responds = bus.bvalid & ~rules["b_stalled"]
    addresses = _requests(h, bus, "aw", bus.awaddr[_LANE_BITS:], responds)
    addresses.leaves_as(h.past("write_index", access.index))
    words = _requests(h, bus, "w", Cat(bus.wstrb, bus.wdata), responds)
    strobes = words.item[:WORD_BYTES]
    words.leaves_as(Cat(strobes, h.past("write_data", access.data)))

    accessed, its_turn = h.past("write_strobe", access.strobe), responds & words.due
    accepted = strobes.all() & h.past("write_ok", access.ok) | (strobes == 0)
    due = h.past("write_due", (addresses.count != 0) & (words.count != 0) & ~bus.bvalid)
    h.check("no_access_without_response", implies(accessed, responds))
    h.check("only_whole_words_are_written", implies(its_turn, accessed == strobes.all()))
    response = Mux(accepted, Response.OKAY, Response.SLVERR)
    h.check("write_answer", implies(its_turn, bus.bresp == response))
    h.check("writes_in_time", responds == due)
    h.cover("address_first", addresses.count > words.count)
    h.cover("data_first", addresses.count < words.count)
    h.cover("written", its_turn, accessed, bus.bresp == Response.OKAY)
    h.cover("part_of_a_word", its_turn, ~accessed, bus.bresp == Response.SLVERR)
