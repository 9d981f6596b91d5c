"""``gemmate synth`` with the real tools, on designs small enough to count by hand."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from configs import TINY
from gemmate import Config, GemmateError
from gemmate.cli.synth import command
from gemmate.flows import boards
from gemmate.flows.fit import least_bram36, least_urams
from gemmate.flows.pnr import place_and_route
from gemmate.flows.synth import Area, Resources, area_of
from gemmate_hw.core.array import MacArray
from gemmate_hw.core.buffers import InputBuffer
from gemmate_hw.spec.geometry import Buffer, Geometry
from gemmate_hw.verilog import convert

# `array` has two multipliers, one of them a level down, and the longest path.
DESIGN = """
module product(input aclk, input [15:0] a, b, output reg [31:0] p);
  always @(posedge aclk) p <= a * b;
endmodule
module macs(input aclk, input [15:0] a, b, c, output [31:0] p, output reg [31:0] total);
  reg [15:0] factor;
  product inner(aclk, a, b, p);
  always @(posedge aclk) begin factor <= ~c; total <= total + factor * a; end
endmodule
module parity(input aclk, input [3:0] a, output reg odd);
  always @(posedge aclk) odd <= ^a;
endmodule
module rams(input aclk, d, input [15:0] a, b, c, output reg [15:0] word, output spread, delayed);
  reg [15:0] deep [0:1023];
  reg shallow [0:63];
  reg [15:0] line;
  always @(posedge aclk) begin
    if (d) deep[a[9:0]] <= c;
    if (b[15]) word <= deep[b[9:0]];
    shallow[a[5:0]] <= d;
    line <= {line, d};
  end
  assign spread = shallow[b[5:0]], delayed = line[15];
endmodule
module core(input aclk, d, input [15:0] a, b, c, output [31:0] p, q, output [19:0] r);
  macs array(aclk, a, b, c, p, q);
  parity alu0(aclk, a[3:0], r[0]), alu1(aclk, b[3:0], r[1]);
  rams buffer(aclk, d, a, b, c, r[17:2], r[18], r[19]);
endmodule
module gemmate(input aclk, d, input [15:0] a, b, c, output [31:0] p, q, output [19:0] r);
  core core1(aclk, d, a, b, c, p, q, r);
endmodule
"""


@pytest.fixture
def synth(tmp_path, monkeypatch):
    """Runs the command with ``DESIGN`` as every config's Verilog."""
    verilog = tmp_path / "a design.v"
    verilog.write_text(DESIGN)
    for flow in ("synth", "pnr"):
        monkeypatch.setattr(f"gemmate.flows.{flow}.verilog_file", lambda _: verilog)

    def run(*arguments, status=0):
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def test_each_block_has_its_own_cells_and_they_add_up(synth):
    report = synth("--json")
    blocks = report["blocks"]
    assert set(blocks) == {"array", "alu", "buffer"}
    assert (blocks["alu"]["lut"], blocks["alu"]["ff"]) == (2, 2)
    assert (blocks["array"]["dsp"], blocks["array"]["ff"]) == (2, 32 + 16 + 32)
    # Yosys makes `shallow` a RAM64M8, which is eight LUTs.
    assert [blocks["buffer"][key] for key in ("lut_ram", "lut_shift", "bram36")] == [8, 1, 0.5]
    for key in blocks["alu"]:
        assert report[key] == sum(block[key] for block in blocks.values())
    assert report["lut"] == report["lut_logic"] + 8 + 1


def test_the_part_follows_the_preset_unless_a_board_is_named(synth, tmp_path):
    (tmp_path / "mine.toml").write_text('base = "pynq-z2"')
    report = synth("--config", str(tmp_path / "mine.toml"), "--json")
    assert (report["family"], report["board"]["name"]) == ("xc7", "pynq-z2")
    assert " ".join(report["board"]) == "name part family lut ff dsp bram36 uram"
    assert (report["dsp"], report["bram36"]) == (2, 0.5)
    assert synth("--config", "tiny", "--json")["board"] is None
    assert "xczu3eg" in synth() and "xczu7ev" in synth("--board", "zcu104")


def test_it_says_when_a_design_does_not_fit(synth, monkeypatch):
    assert "does not fit" not in synth()
    small = replace(boards.board_of("ultra96"), dsp=1)
    monkeypatch.setattr("gemmate.cli.synth.board_of", lambda _: small)
    assert "does not fit the ultra96: too many DSPs." in synth()


def test_ultraram_shows_and_is_asked_for_only_where_a_part_has_some(synth, monkeypatch, tmp_path):
    def synthesize(config, family):
        return Area(Resources.of({"URAM288": config.uram_blocks}), {})

    monkeypatch.setattr("gemmate.flows.synth.synthesize", synthesize)
    (tmp_path / "mine.toml").write_text("uram_blocks = 65")
    mine = "--config", str(tmp_path / "mine.toml")
    assert "URAM" in synth("--board", "kv260") and "URAM" not in synth()
    assert "too many URAMs" in synth(*mine, "--board", "kv260")
    with pytest.warns(RuntimeWarning, match="has no UltraRAM"):
        assert synth(*mine, "--json")["uram"] == 0


def test_ultraram_is_an_attribute_alone_and_yosys_takes_what_was_counted(tmp_path):
    def text(config):
        return convert(InputBuffer(geometry=Geometry(config)), config, name="buffer")

    config = replace(TINY, input_kib=128, uram_blocks=2)  # Two banks, each two blocks deep.
    verilog = tmp_path / "buffer.v"
    verilog.write_text(text(config))
    plain = text(replace(config, uram_blocks=0))
    assert plain == verilog.read_text().replace('  (* ram_style = "ultra" *)\n', "")
    used, geometry = area_of(verilog, "buffer", "xcup").total, Geometry(config)
    counted = least_urams(geometry), least_bram36(geometry)[Buffer.INPUT]
    assert (used.uram, used.bram36) == counted == (2, 16)


def test_routing_gives_fmax_and_the_critical_path(synth):
    report = synth("--pnr", "--json")
    path = report["critical_path"]
    assert [step["kind"] for step in path[:2]] == ["flip-flop", "multiplier"]
    assert path[-1]["signal"].startswith("core1.array.total[") and path[-1]["block"] == "array"
    period_ns = 1000 / report["fmax_mhz"]
    assert path[-1]["ns"] == pytest.approx(period_ns, abs=0.02)
    assert report["logic_ns"] + report["routing_ns"] == pytest.approx(period_ns, abs=0.02)
    assert report["ecp5"]["multiplier"] == [2, 156]
    text = synth("--pnr")
    assert f"Fmax {report['fmax_mhz']:.1f} MHz" in text and path[-1]["signal"] in text
    assert "--seed needs --pnr" in synth("--seed", "2", status=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "at least 256 multipliers"), ({"block_in": 8, "block_out": 8}, "smaller buffers")],
)
def test_what_cannot_fit_an_ecp5_is_refused_before_synthesis(keys, message):
    with pytest.raises(GemmateError, match=message):
        place_and_route(replace(Config.load("ultra96"), **keys), seed=1)


@pytest.mark.parametrize(
    ("keys", "dsps"),
    [
        ({"macs_per_dsp": 1}, 16),
        ({}, 4 * 2 + 2 * 2),  # The two depthwise taps have an input for each lane.
        ({"block_out": 8}, 16),
        ({"block_out": 8, "weight_bits": 16}, 32),
    ],
)
def test_two_macs_share_a_dsp(keys, dsps, tmp_path):
    config = replace(TINY, **keys)
    verilog = tmp_path / "array.v"
    verilog.write_text(convert(MacArray(geometry=Geometry(config)), config, name="array"))
    assert area_of(verilog, "array", "xcup").total.dsp == dsps
