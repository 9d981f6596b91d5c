"""Each AXI rule can fire, alone, and stays quiet on a legal trace that differs in one value."""

import pytest
from amaranth import ClockDomain, Module
from amaranth.sim import Simulator

from configs import TINY
from gemmate_hw.axi.signatures import AXI_LITE, axi
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES, Geometry, log2
from gemmate_hw.spec.memory import PORT_BURSTS
from tb.axi_rules import DATA_DUE_CYCLES, RULES, AxiRules, describe
from tb.run import run_bench

GEOMETRY = Geometry(TINY)
BEAT_BYTES, LONGEST = GEOMETRY.bus_bytes, GEOMETRY.burst_beats
USUAL = {"size": log2(BEAT_BYTES), "burst": 1, "cache": 0b0011, "last": 1}


def offer(channel, ready=0, **fields):
    """A cycle's pins. Those that no trace names are low, or have their ``USUAL`` value."""
    return {channel + name: value for name, value in {"valid": 1, "ready": ready, **fields}.items()}


def move(channel, **fields):
    return offer(channel, ready=1, **fields)


IDLE, RESET = {}, {"reset": 1}
READ, WRITE = [IDLE, move("ar")], [IDLE, move("aw") | move("w")]
ASKED = {"r": READ, "b": WRITE}


def cases():
    """Each is (rule, name, trace of a value, a legal value, a faulty one), from power-up."""
    for channel in ("ar", "aw", "w", "r", "b"):
        side, first = RULES[f"{channel}_hold"].side, ASKED.get(channel, [IDLE])
        beside = offer("aw") if channel == "w" else {}
        field = {"w": "data", "r": "data", "b": "resp"}.get(channel, "prot")

        def in_reset(value, channel=channel):
            return [IDLE, RESET, RESET | offer(channel, valid=value)]

        def held(name, channel=channel, first=first, beside=beside):
            start = [*first, beside | offer(channel)]
            return lambda value: [*start, beside | offer(channel, **{name: value})]

        yield f"{side}_reset", channel, in_reset, 0, 1
        yield f"{channel}_hold", "valid", held("valid"), 1, 0
        yield f"{channel}_hold", "payload", held(field), 0, 2
    yield "master_reset", "after", lambda gap: [RESET, *[IDLE] * gap, offer("ar")], 1, 0

    for channel, data in (("ar", {}), ("aw", move("w"))):

        def burst(name, channel=channel, **fields):
            return lambda value: [IDLE, offer(channel, **fields, **{name: value})]

        def open_bursts(count, channel=channel, data=data):
            return [IDLE, *[move(channel) | data] * count]

        yield "page", channel, burst("len", addr=AXI_PAGE_BYTES - 2 * BEAT_BYTES), 1, 2
        for kind in (0, 2, 3):
            yield "kind", f"{channel}-{kind}", burst("burst"), 1, kind
        yield "kind", f"{channel}-lock", burst("lock"), 0, 1
        yield "size", f"{channel}-wide", burst("size"), USUAL["size"], USUAL["size"] + 1
        yield "size", f"{channel}-narrow", burst("size"), USUAL["size"], USUAL["size"] - 1
        yield "aligned", channel, burst("addr"), BEAT_BYTES, BEAT_BYTES // 2
        yield "length", channel, burst("len"), LONGEST - 1, LONGEST
        for allocate in (0b0100, 0b1000):
            yield "cache", f"{channel}-{allocate}", burst("cache"), allocate | 0b0010, allocate
        yield "one_id", channel, burst("id"), 0, 1
        yield "in_flight", channel, open_bursts, PORT_BURSTS, PORT_BURSTS + 1

    def late(cycles):
        return [IDLE, *[offer("aw")] * cycles, offer("aw") | offer("w")]

    yield "w_early", "first", lambda valid: [IDLE, offer("aw", valid=valid) | offer("w")], 1, 0
    yield "w_early", "extra", lambda valid: [*WRITE, offer("w", valid=valid)], 0, 1
    yield "w_late", "awready", late, DATA_DUE_CYCLES - 1, DATA_DUE_CYCLES

    for channel, error in (("w", {}), ("r", {"resp": 2})):

        def beats(*lasts, channel=channel, error=error):
            """Two bursts are open: of one beat, and of two."""
            start = [IDLE, move(f"a{channel}"), move(f"a{channel}", len=1)]
            return lambda last: [*start, *(move(channel, last=x, **error) for x in (*lasts, last))]

        yield f"{channel}last", "single", beats(), 1, 0
        yield f"{channel}last", "early", beats(1), 0, 1
        yield f"{channel}last", "missing", beats(1, 0), 1, 0

    def answered(channel, before, waiting):
        """The answer comes although the offer on ``waiting`` may not have been taken."""
        return lambda ready: [
            IDLE,
            before | offer(waiting, ready),
            offer(waiting, valid=1 - ready) | offer(channel),
        ]

    yield "r_early", "address", answered("r", {}, "ar"), 1, 0
    yield "b_early", "address", answered("b", move("w"), "aw"), 1, 0
    yield "b_early", "data", answered("b", move("aw"), "w"), 1, 0
    for channel, asked in ASKED.items():

        def answer(name, channel=channel, asked=asked):
            return lambda value: [*asked, offer(channel, **{name: value})]

        def again(valid, channel=channel, asked=asked):
            return [*asked, move(channel), offer(channel, valid=valid)]

        yield f"{channel}_early", "twice", again, 0, 1
        yield "answer", f"{channel}-exokay", answer("resp"), 3, 1
        yield "answer", f"{channel}-id", answer("id"), 0, 1


CASES = {f"{rule}-{name}": (rule, *rest) for rule, name, *rest in cases()}
LITE_CASES = [
    name
    for name, (rule, *_) in CASES.items()
    if rule.endswith(("_reset", "_hold", "r_early", "b_early")) or name.endswith("exokay")
]


@pytest.fixture(scope="module")
def verdicts():
    """Gives the values of one output in each cycle of a trace, on AXI4 or on AXI4-Lite."""
    simulators, job = {}, {}

    def build(signature):
        m = Module()
        m.domains.sync = domain = ClockDomain()
        m.submodules.rules = rules = AxiRules(signature, GEOMETRY)

        async def play(ctx):
            for pins in job["trace"]:
                ctx.set(domain.rst, pins.get("reset", 0))
                for name in signature.members:
                    usual = next((v for key, v in USUAL.items() if name.endswith(key)), 0)
                    ctx.set(getattr(rules.bus, name), pins.get(name, usual))
                job["seen"].append(ctx.get(getattr(rules, job["output"])))
                ctx.set(domain.clk, 1)
                ctx.set(domain.clk, 0)

        simulator = Simulator(m)
        simulator.add_testbench(play)
        return simulator

    def run(bus, trace, output="broken"):
        if bus in simulators:
            simulators[bus].reset()
        else:
            simulators[bus] = build(AXI_LITE if bus == "lite" else axi(GEOMETRY))
        job.update(trace=trace, output=output, seen=[])
        simulators[bus].run()
        return job["seen"]

    return run


def test_every_rule_has_a_case():
    assert {rule for rule, *_ in CASES.values()} == set(RULES)


@pytest.mark.parametrize(
    ("bus", "name"), [*(("full", n) for n in CASES), *(("lite", n) for n in LITE_CASES)]
)
def test_a_breach_sets_its_bit_alone(verdicts, bus, name):
    rule, trace, legal, faulty = CASES[name]
    assert not any(verdicts(bus, trace(legal)))
    *before, last = verdicts(bus, trace(faulty))
    assert not any(before) and describe(last) == f"{rule}: {RULES[rule].breach}"


@pytest.mark.parametrize("bus", ["full", "lite"])
@pytest.mark.parametrize("channel", ASKED)
def test_a_bus_is_busy_from_the_request_to_the_answer(verdicts, bus, channel):
    trace = [*ASKED[channel], IDLE, move(channel), IDLE]
    assert verdicts(bus, trace, "idle") == [1, 0, 0, 0, 1]


def test_a_breach_fails_a_cocotb_test(tmp_path):
    running, resetting = run_bench("breaches", TINY, tmp_path).having("failed")
    assert running.reason.startswith("m_axi_2 in cycle 201: r_early: read data is offered")
    assert resetting.reason.startswith("s_axi_control in cycle 0, during the reset: master_reset")


def test_a_run_can_stop_at_its_first_failure(tmp_path):
    outcome = run_bench("breaches", TINY, tmp_path, stop_at_failure=True)
    assert [verdict.name for verdict in outcome.verdicts] == ["data_that_nobody_asked_for"]
    assert "master_reset" not in outcome.log.read_text()
