"""Reshaping Yosys's Verilog for the tools that read it. The circuit stays the same."""

from __future__ import annotations

import re
from collections import Counter
from itertools import count

_WAIVERS = {
    "WIDTHEXPAND": "operands are extended by Verilog's own rules",
    "WIDTHTRUNC": "`!x` stands for `x == 0`, and results are cut by assignment",
    "CASEINCOMPLETE": "a default assignment comes before each `case`",
    "SYMRSVDWORD": "`interrupt` is the name that Vivado recognises",
}

_MODULE = re.compile(r"^module .*?^endmodule\n", re.MULTILINE | re.DOTALL)
_NAME = r"(?:\w+|\\\S+ )"
_FLIP_FLOP = re.compile(rf"  always @\(posedge ({_NAME})\)\n    ({_NAME}) <= (_\d+_);\n")
_NEXT_VALUE = re.compile(r"  always @\* begin\n    if \(\S+ \) begin end\n((?:    .*\n)+)  end\n")
_TEMPORARY = re.compile(r"\b_\d+_\b")

_EMPTY_WIRE = re.compile(r"  wire (?:signed )?\[-1:0\] .*;\n")
_RAM = re.compile(rf"^  reg (?:\[\d+:0\] )?({_NAME}) \[(\d+):0\];$", re.MULTILINE)
_TRIGGER = re.compile(r"^  reg (\\\$auto\S+ ) = 0;$", re.MULTILINE)

_FOUR_STATE_START = """\
`ifndef SYNTHESIS
`ifndef VERILATOR
  integer start_word;
  initial begin
{statements}  end
`endif
`endif
endmodule
"""

_BYTE_WRITE = r"    if \((.+)\)\n      (.+)\[(\d+):(\d+)\] <= (.+);\n"
_WRITE_PORT = re.compile(rf"  always @\(posedge (\S+ ?)\) begin\n((?:{_BYTE_WRITE}){{2,}})  end\n")

_WRITE_LOOP = """\
  wire [{last_byte}:0] {name}_enables = {{{enables}}};
  wire [{last_bit}:0] {name}_data = {{{data}}};
  integer {name}_byte;
  always @(posedge {clock})
    if (|{name}_enables) begin
      /* verilator unroll_disable */
      for ({name}_byte = 0; {name}_byte <= {last_byte}; {name}_byte = {name}_byte + 1)
        if ({name}_enables[{name}_byte])
          {word}[8 * {name}_byte +: 8] <= {name}_data[8 * {name}_byte +: 8];
    end
"""


def tidy(verilog: str) -> str:
    """Reshape each module, and waive the lint rules that Yosys's style breaks."""
    waivers = "".join(
        f"/* verilator lint_off {rule} */ // {why}\n" for rule, why in _WAIVERS.items()
    )
    body = _MODULE.sub(
        lambda module: _start_known(_roll_writes(_join_registers(module[0]))),
        _EMPTY_WIRE.sub("", verilog),
    )
    return f"/* verilator lint_save */\n{waivers}{body}/* verilator lint_restore */\n"


def _start_known(module: str) -> str:
    """Keep X out of a four-state simulation.

    The circuit multiplies unwritten RAM by zero, which there gives X, so RAMs start as zeros. And
    in SystemVerilog, an initial value does not wake the ``always @*`` blocks, so a change must.
    """
    statements = [
        f"    for (start_word = 0; start_word <= {last}; start_word = start_word + 1)\n"
        f"      {name}[start_word] = 0;\n"
        for name, last in _RAM.findall(module)
    ]
    statements += [f"    {name} <= 1;\n" for name in _TRIGGER.findall(module)]
    if not statements:
        return module
    start = _FOUR_STATE_START.format(statements="".join(statements))
    return module.removesuffix("endmodule\n") + start


def _join_registers(module: str) -> str:
    """One clocked block for each register, in place of a flip-flop and a block for its next value.

    A simulator then neither computes nor copies the value of a register that is not enabled.
    """
    flip_flops = {found[3]: found for found in _FLIP_FLOP.finditer(module)}
    uses = Counter(_TEMPORARY.findall(module))
    joined = set()

    def join(block: re.Match[str]) -> str:
        body = block[1]
        name = re.split(r"\W", body.lstrip(), maxsplit=1)[0]
        assignment = re.compile(rf"^( +){name}(\[[\d:]+\])? = ", re.MULTILINE)
        # Its declaration and its flip-flop must be all that see the next value.
        if name not in flip_flops or uses[name] != len(assignment.findall(body)) + 2:
            return block[0]
        joined.add(name)
        _, clock, target, _ = flip_flops[name].group(0, 1, 2, 3)
        body = body.removeprefix(f"    {name} = {target};\n")
        body = assignment.sub(lambda found: f"{found[1]}{target}{found[2] or ''} <= ", body)
        return f"  always @(posedge {clock}) begin\n{body}  end\n"

    module = _NEXT_VALUE.sub(join, module)
    module = _FLIP_FLOP.sub(lambda found: "" if found[3] in joined else found[0], module)
    return re.sub(
        r"  reg .*?(_\d+_);\n", lambda found: "" if found[1] in joined else found[0], module
    )


def _roll_writes(verilog: str) -> str:
    """One loop for each RAM with byte enables, in place of a statement for each byte.

    Verilator then skips an idle RAM with one test, which makes it a quarter faster.
    """
    numbers = count()

    def roll(port: re.Match[str]) -> str:
        enables, words, highs, lows, data = zip(*re.findall(_BYTE_WRITE, port[2]), strict=True)
        spans = [(int(high), int(low)) for high, low in zip(highs, lows, strict=True)]
        if len(set(words)) > 1 or spans != [(8 * at + 7, 8 * at) for at in range(len(spans))]:
            return port[0]
        return _WRITE_LOOP.format(
            name=f"ram_write{next(numbers)}",
            clock=port[1],
            word=words[0],
            last_byte=len(spans) - 1,
            last_bit=8 * len(spans) - 1,
            enables=", ".join(reversed(enables)),
            data=", ".join(reversed(data)),
        )

    return _WRITE_PORT.sub(roll, verilog)
