"""The AXI reader, shared by three clients."""

from collections import deque

import cocotb
from cocotbext.axi import AxiResp

from gemmate_hw.spec.memory import PORT_BURSTS
from tb.bench import Bench, with_and_without_stalls
from tb.handshakes import Watcher, fires
from tb.memory import PAGE_BYTES


def random_bursts(bench, count):
    """Bursts, of which some lie past the memory's end, and their beats."""
    dram, size, bursts, beats = bench.dram, bench.geometry.bus_bytes, [], []
    longest = bench.geometry.burst_beats
    for _ in range(count):
        address = bench.random.randrange(dram.start, dram.end + PAGE_BYTES // 2, size)
        last = bench.random.randrange(longest - address // size % longest)
        bursts.append({"address": address, "len": last})
        for beat in range(last + 1):
            data, response = 0, dram.error
            if address < dram.end:
                word = dram.span(address + beat * size, size).tobytes()
                data, response = int.from_bytes(word, "little"), AxiResp.OKAY
            beats.append((data, response, beat == last))
    return bursts, beats


def start(bench, count):
    """Each client asks for ``count`` bursts. Gives the port, and the beats still due to each."""
    bench.dram.map(4 * PAGE_BYTES, bench.rng)
    port, due = bench.memory_port(bench.pins.bus), []
    for index, client in enumerate(bench.pins.clients):
        bursts, beats = random_bursts(bench, count)
        tap = bench.scoreboard.expect(f"client {index}", beats)
        bench.source(client.bursts, bursts)
        bench.sink(client.beats, lambda beat, tap=tap: tap((beat.data, beat.response, beat.last)))
        due.append(beats)
    return port, due


@cocotb.test
@with_and_without_stalls
async def beats_reach_their_client(dut, stalls):
    async with Bench(dut, "reader", stalls=stalls) as bench:
        _, due = start(bench, 60)
        beats = sum(map(len, due))
        # With no stalls, a beat moves in every cycle.
        cycles = 30 * beats if stalls else beats + 20
        await bench.until(lambda: not any(due), "the last beat", cycles=cycles)
        await bench.until(bench.pins.quiet.raw, "`quiet`", cycles=5)


@cocotb.test
async def clients_take_turns(dut):
    """It also fills the port with bursts while no data come."""
    async with Bench(dut, "reader", stalls=False) as bench:
        port, due = start(bench, 20)
        clients, turns = bench.pins.clients, []
        for index, client in enumerate(clients):
            bursts = client.bursts
            bench.add(Watcher(bursts.valid, bursts.ready, [], lambda i=index: turns.append(i)))
        port.blocked.add("r")
        await bench.cycles(50)
        assert port.traffic.open["ar"] == PORT_BURSTS and not bench.pins.quiet.get()
        port.blocked.clear()
        await bench.until(lambda: not any(due), "the last beat", cycles=2000)
        assert turns == turns[: len(clients)] * 20


@cocotb.test
async def waiting(dut):
    """It blames the client of the oldest open burst, in each cycle that the slave lets pass."""
    async with Bench(dut, "reader") as bench:
        pins, bus, owners, blamed = bench.pins, bench.pins.bus, deque(), set()
        port, due = start(bench, 12)

        @bench.add
        def check():
            heard = bus.rvalid.raw() or fires(bus, "ar")
            assert pins.waiting.get() == (1 << owners[0] if owners and not heard else 0)
            blamed.add(pins.waiting.get())
            if fires(bus, "r") and bus.rlast.raw():
                owners.popleft()
            owners.extend(at for at, client in enumerate(pins.clients) if fires(client.bursts))

        port.blocked.add("ar")
        await bench.cycles(100)
        port.blocked.clear()
        await bench.until(lambda: not any(due), "the last beat", cycles=20_000)
        assert blamed == {0, *(1 << at for at in range(len(pins.clients)))}


@cocotb.test
@cocotb.parametrize(attempt=range(4))
async def halt(dut, attempt):
    """Open bursts drain though no client takes a beat, and no other starts."""
    async with Bench(dut, "reader") as bench:
        pins = bench.pins
        bench.dram.map(PAGE_BYTES, bench.rng)
        port = bench.memory_port(pins.bus)
        asked = port.traffic.bursts["ar"]
        for client in pins.clients:
            bench.source(client.bursts, random_bursts(bench, 20)[0])
        await bench.until(lambda: len(asked) > 2 * attempt, "a burst", cycles=2000)
        pins.halt.set(1)
        await bench.cycles(1)
        bursts = port.traffic.offered_bursts("ar")

        @bench.add
        def no_beats():
            assert not any(client.beats.valid.raw() for client in pins.clients)

        await bench.until(pins.quiet.raw, "`quiet`", cycles=5000)
        assert port.idle
        await bench.cycles(100)
        assert port.idle and len(asked) == bursts
