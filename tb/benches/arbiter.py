"""Three readers and three writers on one port."""

import cocotb

from gemmate_hw.spec.memory import PORT_BURSTS
from tb.bench import Bench, with_and_without_stalls
from tb.benches.reader import random_bursts
from tb.handshakes import fires
from tb.memory import PAGE_BYTES


def start_reads(bench, count):
    """Gives the beats still due to each master. Some have errors."""
    due = []
    for index, client in enumerate(bench.pins.reads):
        bursts, beats = random_bursts(bench, count)
        tap = bench.scoreboard.expect(f"master {index}", beats)
        bench.source(client.bursts, bursts)
        bench.sink(client.beats, lambda beat, tap=tap: tap((beat.data, beat.response, beat.last)))
        due.append(beats)
    return due


def start_writes(bench, count):
    """Each master writes ``count`` bursts to a page of its own.

    Gives the DRAM that is due, and the responses that each master has had so far.
    """
    size, longest = bench.geometry.bus_bytes, bench.geometry.burst_beats
    expected, answered = bench.dram.bytes.copy(), [0] * len(bench.pins.writes)
    for page, link in enumerate(bench.pins.writes):
        beats = []
        for _ in range(count):
            first = page * PAGE_BYTES + bench.random.randrange(0, PAGE_BYTES, size)
            length = bench.random.randint(1, longest - first // size % longest)
            for offset in range(first, first + length * size, size):
                word, strobe = bench.rng.bytes(size), bench.random.getrandbits(size)
                for lane in (lane for lane in range(size) if strobe >> lane & 1):
                    expected[offset + lane] = word[lane]
                beat = {"data": int.from_bytes(word, "little"), "strobe": strobe}
                beats.append(beat | {"address": bench.dram.start + offset})
            beats[-1] |= {"end": 1, "ending": {"retire": 1}}
        bench.source(link, beats)

    @bench.add
    def count_answers():
        for master in range(len(answered)):
            answered[master] += bench.pins.retire.raw() >> master & 1

    return expected.tobytes(), answered


def open_port(bench):
    bench.dram.map(len(bench.pins.reads) * PAGE_BYTES, bench.rng)
    return bench.memory_port(bench.pins.bus)


def record_turns(bench, channel):
    turns, bus = [], bench.pins.bus
    qos = getattr(bus, f"{channel}qos")
    bench.add(lambda: turns.append(qos.get()) if fires(bus, channel) else None)
    return turns


@cocotb.test
@with_and_without_stalls
async def beats_reach_their_master(dut, stalls):
    async with Bench(dut, "arbiter", stalls=stalls) as bench:
        open_port(bench)
        due, bus = start_reads(bench, 15), bench.pins.bus

        @bench.add
        def check_heard():
            assert bench.pins.heard.raw() == (bus.rvalid.raw() or fires(bus, "ar"))

        beats = sum(map(len, due))
        cycles = 30 * beats if stalls else beats + 20  # With no stalls, a beat moves each cycle.
        await bench.until(lambda: not any(due), "the last beat", cycles=cycles)


@cocotb.test
@cocotb.parametrize(wary=[False, True])
async def writes_keep_their_data(dut, wary):
    """A master whose burst fails hears of it, and no other does."""
    async with Bench(dut, "arbiter") as bench:
        pins, bus = bench.pins, bench.pins.bus
        open_port(bench).wary = wary
        expected, answered = start_writes(bench, 12)

        @bench.add
        def check_heard():
            heard = bus.bvalid.raw() or fires(bus, "aw") or fires(bus, "w")
            assert pins.heard.get().writes == heard and not pins.heard.get().reads

        await bench.until(lambda: set(answered) == {12}, "the last response", cycles=20_000)
        bench.scoreboard.check("DRAM", bench.dram.bytes.tobytes(), expected)
        bench.source(pins.writes[1], [{"address": bench.dram.end, "strobe": 1, "end": 1}])
        await bench.until(pins.failed.raw, "the error", cycles=2000)
        assert pins.failed.get() == 1 << 1


@cocotb.test
async def masters_take_turns(dut):
    """Between them they fill the port with bursts, each with its own master's QoS."""
    async with Bench(dut, "arbiter", stalls=False) as bench:
        port, masters = open_port(bench), len(bench.pins.reads)
        for client in bench.pins.reads:
            bench.source(client.bursts, [{"address": bench.dram.start}] * 10)
            bench.sink(client.beats, lambda _: None)
        for link in bench.pins.writes:
            bench.source(link, [{"address": bench.dram.start, "end": 1}] * 10)
        turns = [record_turns(bench, channel) for channel in ("ar", "aw")]
        port.blocked |= {"r", "b"}
        await bench.cycles(50)
        assert port.traffic.open == {"ar": PORT_BURSTS, "aw": PORT_BURSTS}
        port.blocked.clear()
        await bench.until(bench.pins.bus.idle.raw, "the last burst", cycles=500)
        assert turns == [[*range(1, masters), 0] * 10] * 2
