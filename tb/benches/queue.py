"""An instruction queue and its tokens."""

import cocotb

from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.encoding import HEADER, MAX_INSTRUCTIONS, QUEUE_WORDS, TOKEN_BITS, encoding_of
from gemmate_hw.spec.geometry import QUEUES, Stage
from gemmate_hw.spec.isa import Opcode, Wait
from tb import stimuli
from tb.bench import Bench, with_and_without_stalls
from tb.pins import get_each, set_each


def token(bench, other, count):
    return stimuli.payloads(bench, [Wait(queue=Stage.LOAD, other=other, count=count)])[0]


def instruction(bench):
    """Random words, some of which look like tokens, and the payload that they make."""
    random, header = bench.random, HEADER.pack({"opcode": Opcode.LOAD, "queue": Stage.LOAD})
    words = [random.getrandbits(WORD_BITS - 8) << 8 | header]
    while len(words) < encoding_of(bench.config).transfer.words:
        lookalike = token(bench, random.choice(QUEUES), MAX_INSTRUCTIONS)
        words.append(random.choice([random.getrandbits(WORD_BITS), lookalike]))
    whole = sum(word << index * WORD_BITS for index, word in enumerate(words))
    return words, whole % (1 << bench.pins.o.payload.bits)


def expect(bench, payloads):
    tap = bench.scoreboard.expect("instructions", payloads)
    return bench.sink(bench.pins.o, lambda payload: tap(payload.as_bits()))


@cocotb.test
@with_and_without_stalls
async def tokens_hold_instructions(dut, stalls):
    """No instruction leaves before every earlier token is met, and each leaves once they are."""
    async with Bench(dut, "queue", stalls=stalls) as bench:
        pins, random = bench.pins, bench.random
        # The counts pass powers of two, where a comparison of too few bits goes wrong.
        progress = [(1 << bits) - 20 for bits in (5, 8, 16, TOKEN_BITS - 1)]
        set_each(pins.progress, progress)
        needed, words, payloads, needs = list(progress), [], [], []
        for _ in range(120):
            for other in random.choices(QUEUES, k=random.choice([0, 1, 1, 2, 5])):
                count = max(needed[other] + random.randint(-3, 4), 0)
                needed[other] = max(needed[other], count)
                words.append(token(bench, other, count))
            body, payload = instruction(bench)
            words += body
            payloads.append(payload)
            needs.append(list(needed))
        bench.source(pins.i, words)
        issued = retired = 0

        @bench.add
        def stage():
            nonlocal issued, retired
            assert (pins.retired.get(), pins.busy.get()) == (retired, issued != retired)
            assert not (pins.stalled.get() and issued != retired)
            if pins.o.valid.raw():
                met = [a >= b for a, b in zip(get_each(pins.progress), needs[issued], strict=True)]
                assert all(met), f"instruction {issued} passed a token"
                issued += pins.o.ready.raw()
            retired += pins.retire.raw()
            pins.retire.set(retired < issued and random.random() < 0.1)
            # Progress stops at what the next instruction needs, so that must be enough.
            other = random.choice(QUEUES)
            if payloads and progress[other] < needs[-len(payloads)][other] and bench.cycle % 4 == 0:
                progress[other] += 1
                pins.progress[other].set(progress[other])

        expect(bench, payloads)
        await bench.until(lambda: retired == len(needs), "the last instruction", cycles=50_000)


@cocotb.test
async def fills_behind_a_token(dut):
    """It takes its full depth while a token holds it, says so, and loses nothing."""
    async with Bench(dut, "queue", stalls=False) as bench:
        pins = bench.pins
        words, payloads = [token(bench, Stage.STORE, MAX_INSTRUCTIONS)], []
        while len(words) < QUEUE_WORDS + 100:
            body, payload = instruction(bench)
            words += body
            payloads.append(payload)
        await bench.cycles(5)
        assert not pins.stalled.get()
        set_each(pins.progress, [MAX_INSTRUCTIONS - (queue is Stage.STORE) for queue in QUEUES])
        source, count = bench.source(pins.i, words), len(payloads)
        expect(bench, payloads)
        await bench.cycles(len(words) + 50)
        assert QUEUE_WORDS <= len(words) - len(source.items) < len(words)
        assert len(payloads) == count and pins.stalled.get() and not pins.busy.get()
        pins.progress[Stage.STORE].set(MAX_INSTRUCTIONS)
        await bench.until(lambda: not payloads, "the last instruction", cycles=2 * len(words))
        assert not pins.stalled.get()
