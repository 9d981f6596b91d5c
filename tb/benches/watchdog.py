"""The watchdog, which times the waits of all the stages with one timer."""

import cocotb

from tb.bench import Bench


@cocotb.test
@cocotb.parametrize(limit=[0, 1, 2, 7])
async def waits_of_every_length(dut, limit):
    """A wait of the limit is allowed, one of twice that is not, and a limit of 0 allows any."""
    async with Bench(dut, "watchdog") as bench:
        pins, bits = bench.pins, range(bench.pins.waiting.bits)
        pins.limit_cycles.set(limit)
        await bench.cycles(5)
        runs, reported = [[0] * len(bits)] * 2, 0  # How long each bit has waited, by cycle.
        for _ in range(600):
            waiting = [bench.random.random() < 0.9 for _ in bits]
            pins.waiting.set(sum(waits << bit for bit, waits in enumerate(waiting)))
            runs.append([(run + 1) * waits for run, waits in zip(runs[-1], waiting, strict=True)])
            await bench.cycles(1)
            reported |= (silent := pins.silent.get())
            for bit, run in enumerate(runs[-3]):  # The verdict takes two cycles.
                if not limit or run <= limit:
                    assert not silent >> bit & 1, f"bit {bit} is silent after only {run} cycles"
                elif run >= 2 * limit:
                    assert silent >> bit & 1, f"bit {bit} is not silent after {run} cycles"
        assert reported.bit_count() == (len(bits) if limit else 0)
