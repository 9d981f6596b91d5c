"""The control slave: each request gives one access, and then one response with its own data."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from amaranth import Cat, Mux, Value

from gemmate_hw.axi.signatures import Response
from gemmate_hw.axi.slave import LiteSlave
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.geometry import log2
from gemmate_hw.spec.registers import BANK_BYTES

from .contracts import axi_rules
from .harness import Harness, Inside, implies
from .order import Follower

_LANE_BITS = log2(WORD_BYTES)


def slave(h: Harness, *, banks: int) -> None:
    h.add_free(block := LiteSlave(banks=banks))
    rules = axi_rules(h, block.bus, side="slave")
    _reads(h, block, rules)
    _writes(h, block, rules)


def _access(h: Harness, block: LiteSlave, way: str) -> Any:
    """The banks as one. ``word`` is the address, in words, of the one that is strobed."""
    accesses = [getattr(bank, way) for bank in block.banks]
    strobes = Cat(access.strobe for access in accesses)
    h.check(f"{way}s_one_bank", strobes & strobes - 1 == 0)
    joint = dict.fromkeys(("word", "data", "ok"), 0)
    for number, access in enumerate(accesses):
        word = number * BANK_BYTES // WORD_BYTES + access.index
        for name, value in {"word": word, "data": access.data, "ok": access.ok}.items():
            joint[name] = Mux(access.strobe, value, joint[name])
    return SimpleNamespace(strobe=strobes.any(), **joint)


def _reaches(h: Harness, block: LiteSlave, way: str, addresses: Follower, access: Any) -> Value:
    """An access is to its request's address. Gives whether that lies in a bank."""
    accessed, word = (h.past(f"{way}_{x}", getattr(access, x)) for x in ("strobe", "word"))
    h.check(f"{way}_address", implies(accessed & addresses.due, word == addresses.item))
    return addresses.item < len(block.banks) * BANK_BYTES // WORD_BYTES


def _requests(h: Harness, bus: Any, channel: str, item: Value, responds: Value) -> Follower:
    """A channel's requests, each of which leaves as its response is first offered."""
    valid, ready = getattr(bus, f"{channel}valid"), getattr(bus, f"{channel}ready")
    requests = Follower(h, channel, enters=valid & ready, item=item, leaves=responds, capacity=1)
    h.check(f"{channel}_is_taken", implies(requests.count == 0, ready))
    return requests


def _reads(h: Harness, block: LiteSlave, rules: Inside) -> None:
    bus, access = block.bus, _access(h, block, "read")
    responds = bus.rvalid & ~rules["r_stalled"]
    addresses = _requests(h, bus, "ar", bus.araddr[_LANE_BITS:], responds)
    mapped, its_turn = _reaches(h, block, "read", addresses, access), responds & addresses.due
    accessed = h.past("was_read", access.strobe)
    response = Mux(h.past("read_ok", access.ok), Response.OKAY, Response.SLVERR)
    h.check("no_read_without_response", implies(accessed, responds))
    h.check("one_read_access", implies(its_turn, accessed == mapped))
    h.check("read_answer", implies(responds, bus.rresp == response))
    data = Mux(accessed, h.past("read_data", access.data), 0)
    h.check("read_data", implies(responds, bus.rdata == data))
    h.check("reads_in_time", responds == h.past("read_due", (addresses.count != 0) & ~bus.rvalid))
    h.cover("read_refused", its_turn, mapped, bus.rresp == Response.SLVERR)
    h.cover("read_past_the_banks", its_turn, ~mapped)
    h.cover("read_behind_a_stalled_one", rules["r_stalled"], addresses.count)


def _writes(h: Harness, block: LiteSlave, rules: Inside) -> None:
    bus, access = block.bus, _access(h, block, "write")
    responds = bus.bvalid & ~rules["b_stalled"]
    addresses = _requests(h, bus, "aw", bus.awaddr[_LANE_BITS:], responds)
    mapped = _reaches(h, block, "write", addresses, access)
    words = _requests(h, bus, "w", Cat(bus.wstrb, bus.wdata), responds)
    strobes, data = words.item[:WORD_BYTES], words.item[WORD_BYTES:]

    accessed = h.past("was_written", access.strobe)
    its_turn = responds & words.due & addresses.due
    accepted = strobes.all() & h.past("write_ok", access.ok) | (strobes == 0)
    due = h.past("write_due", (addresses.count != 0) & (words.count != 0) & ~bus.bvalid)
    h.check("no_access_without_response", implies(accessed, responds))
    h.check("write_data", implies(accessed & words.due, h.past("write_data", access.data) == data))
    h.check("only_whole_words_are_written", implies(its_turn, accessed == strobes.all() & mapped))
    response = Mux(accepted, Response.OKAY, Response.SLVERR)
    h.check("write_answer", implies(its_turn, bus.bresp == response))
    h.check("writes_in_time", responds == due)
    h.cover("address_first", addresses.count > words.count)
    h.cover("data_first", addresses.count < words.count)
    h.cover("written", its_turn, accessed, bus.bresp == Response.OKAY)
    h.cover("part_of_a_word", its_turn, ~accessed, bus.bresp == Response.SLVERR)
