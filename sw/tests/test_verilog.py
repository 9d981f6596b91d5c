"""The Verilog writer: the circuit that it writes, and how that reads."""

import re
from dataclasses import replace
from random import Random

import pytest
from amaranth import ClockDomain, Instance, Module, Signal, signed
from amaranth.back import rtlil
from amaranth.lib import memory, wiring
from amaranth.lib.wiring import In, Out

from configs import TINY
from gemmate import Config, GemmateError
from gemmate.tools.programs import YOSYS, require
from gemmate.tools.verilog import verilog_file
from gemmate_hw.verilog import convert
from random_circuits import Circuit

HIGH = replace(TINY, reset_polarity="high")
PROOF = """
read_rtlil gold.il; read_verilog -nomem2reg gate.v; proc
cd gold; rename clk aclk; rename rst areset; cd
setattr -mod -unset top; flatten; memory_collect; setundef -zero -params; memory_map
miter -equiv -make_assert gold gate miter; flatten miter; hierarchy -top miter; opt_merge
sat -verify -prove-asserts -seq 3 -set-init-zero
"""


def modules_of(verilog):
    return dict(re.findall(r"^module (\S+) \(\n(.*?)^endmodule", verilog, re.M | re.S))


@pytest.fixture(scope="module")
def verilog():
    return verilog_file(TINY).read_text()


@pytest.mark.parametrize("seed", range(12))
def test_a_random_circuit_is_proved_equal_to_amaranths_own_output(seed, tmp_path):
    (tmp_path / "gold.il").write_text(rtlil.convert(Circuit(Random(seed)), name="gold"))
    (tmp_path / "gate.v").write_text(convert(Circuit(Random(seed)), HIGH, name="gate"))
    require(YOSYS).run(["-q", "-p", PROOF.strip().replace("\n", "; ")], folder=tmp_path)


def test_names_are_plain_and_follow_the_hierarchy(verilog):
    modules = modules_of(verilog)
    assert next(iter(modules)) == "gemmate"
    for name, body in modules.items():
        for kind, instance in re.findall(r"^  (\w+) (\w+) \($", body, re.M):
            assert kind == f"{name}_{instance}"
    assert "gemmate_core_compute_array" in modules
    code = re.sub(r"//.*|\$(un)?signed", "", verilog)
    assert re.findall(r"\S*(?:[\\$]|\b_|\w__)\S*", code) == []


def test_signals_fields_and_states_keep_their_names(verilog):
    modules = modules_of(verilog)
    assert re.search(r"reg \[31:0\] load_busy_cycles\b", modules["gemmate_control"])
    assert re.search(r"\bcore_fault_cause\b", modules["gemmate_control"])
    assert re.search(r"// 0 idle, .*\n  reg \S+ fsm_state", modules["gemmate_control"])
    assert re.search(r"\.bus_awvalid\(s_axi_control_awvalid\)", modules["gemmate"])


def test_amaranth_found_a_name_for_every_signal(verilog):
    """It loses or swaps the names in ``a, b = Signal(), Signal()``: assign each by itself."""
    nameless = re.compile(r"^  .*\b(wire|reg) .*\bsignal(_\d+)?\b", re.M)
    assert [name for name, body in modules_of(verilog).items() if nameless.search(body)] == []


def test_no_module_is_empty_and_no_memory_word_has_a_line(verilog):
    synthesised = re.sub(r"`ifndef SYNTHESIS.*?`endif\n`endif", "", verilog, flags=re.S)
    assert "initial" not in synthesised
    for name, body in modules_of(synthesised).items():
        assert re.search(r"^  (assign|always|gemmate_)", body, re.M), name


def test_a_16x16_takes_under_a_mebibyte():
    assert verilog_file(Config.load("ultra96")).stat().st_size < 1 << 20


class Part(wiring.Component):
    i: In(4)
    o: Out(4)

    def __init__(self, build):
        super().__init__()
        self.build = build

    def elaborate(self, platform):
        m = Module()
        self.build(m, self)
        return m


def ram(m, **options):
    m.submodules.ram = memory.Memory(shape=4, depth=4, **{"init": [], **options})
    return m.submodules.ram


def transparent(m, _):
    made = ram(m)
    made.read_port(transparent_for=[made.write_port()])


def dual_port(m, _):
    made = ram(m)
    made.write_port(), made.write_port()


def divider(m, part):
    m.d.comb += part.o.eq(part.i // 3)


def vendor_cell(m, part):
    m.submodules.cell = Instance("BUFG", i_I=part.i, o_O=part.o)


def asynchronous(m, part):
    m.domains.other = other = ClockDomain(async_reset=True)
    m.d.comb += other.rst.eq(part.i[0])
    m.d.other += part.o.eq(part.i)


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (transparent, "a transparent read port"),
        (dual_port, "a second write port"),
        (lambda m, _: ram(m, init=[1]), "a memory with initial contents"),
        (divider, "a division"),
        (vendor_cell, "Instance cells"),
        (asynchronous, "an asynchronous reset"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_line(build, what):
    """So no export has any of these, not even in a queue from Amaranth's library."""
    with pytest.raises(GemmateError, match=rf"\.py:\d+: Gemmate does not export {what}"):
        convert(Part(build), TINY, name="part")


def test_a_second_clock_is_refused():
    def build(m, part):
        m.d.fast += part.o.eq(part.i)

    with pytest.raises(GemmateError, match="does not export the domain 'fast'"):
        convert(Part(build), TINY, name="part")


def test_a_signed_signal_addresses_a_ram_by_its_bits():
    def build(m, part):
        level = Signal(signed(2))
        m.d.sync += level.eq(part.i)
        made = ram(m)
        writer, reader = made.write_port(), made.read_port()
        m.d.comb += [writer.addr.eq(level), writer.en.eq(1), writer.data.eq(part.i)]
        m.d.comb += [reader.addr.eq(level), part.o.eq(reader.data)]

    assert convert(Part(build), TINY, name="part").count("ram[$unsigned(level)]") == 2


def test_a_part_that_only_connects_gets_no_module():
    def connect(m, part):
        m.d.comb += part.o.eq(part.i)

    def build(m, part):
        m.submodules.link = link = Part(connect)
        m.d.comb += link.i.eq(part.i)
        m.d.sync += part.o.eq(link.o)

    assert list(modules_of(convert(Part(build), TINY, name="part"))) == ["part"]


def test_attributes_stay_on_their_signals_and_rams():
    def build(m, part):
        ram(m, attrs={"ram_style": "ultra"})
        held = Signal(4, attrs={"max_fanout": 8})
        m.d.sync += held.eq(part.i)
        m.d.comb += part.o.eq(~held)

    text = convert(Part(build), TINY, name="part")
    assert '(* ram_style = "ultra" *)\n  reg [3:0] ram [0:3];' in text
    assert "(* max_fanout = 8 *)\n  reg [3:0] held" in text
