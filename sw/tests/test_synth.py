from gemmate.flows.synth import Resources, resources_of

# Two multipliers in the array, one of them two levels down, and one in a neighbour.
DESIGN = """
module inner(input signed [15:0] a, b, output signed [31:0] p); assign p = a * b; endmodule
module middle(input [15:0] a, b, output [31:0] p); inner inner(a, b, p); endmodule
module macs(input [15:0] a, b, c, output [31:0] p, q);
  middle middle(a, b, p);
  assign q = a * c;
endmodule
module other(input [15:0] a, b, output [31:0] p); assign p = a * b; endmodule
module core(input [15:0] a, b, c, output [31:0] p, q, r);
  macs array(a, b, c, p, q);
  other array_neighbour(b, c, r);
endmodule
module gemmate(input clk, d, input [15:0] a, b, c, output [31:0] p, q, r, output reg [15:0] block,
               output spread, delayed, output reg parity);
  core core(a, b, c, p, q, r);
  reg [15:0] deep [0:1023];
  reg shallow [0:63];
  reg [15:0] line;
  always @(posedge clk) begin
    if (d) deep[a[9:0]] <= c; else block <= deep[a[9:0]];
    shallow[a[5:0]] <= d;
    line <= {line, d};
    parity <= ^a[3:0];
  end
  assign spread = shallow[b[5:0]], delayed = line[15];
endmodule
"""


def test_each_kind_of_resource_is_counted(tmp_path):
    verilog = tmp_path / "a design.v"
    verilog.write_text(DESIGN)
    # Yosys makes `shallow` a RAM64M8, which is eight LUTs.
    assert resources_of(verilog) == Resources(
        lut=10,
        lut_logic=1,
        lut_ram=8,
        lut_shift=1,
        ff=1,
        dsp=3,
        dsp_array=2,
        dsp_other=1,
        bram36=0.5,
    )
