"""That no path from an input to an output is combinational, shown on the netlist."""

from __future__ import annotations

from pathlib import Path

from .runner import yosys

# Yosys keeps a RAM's read register apart from its read port here, so a port passes its address on.
_SCRIPT = """\
read_verilog "{source}"
hierarchy -check -top {top}
proc
flatten
opt_clean
select -assert-min 1 i:*
select -assert-min 1 o:*
select -write outputs.txt i:* %co*:-$dff o:* %i
"""


def combinational_outputs(source: Path, top: str, folder: Path) -> list[str]:
    """The outputs that an input reaches without passing a flip-flop. The reset is an input too.

    A cell counts as joining all of its bits, so this may find too much, but not too little.
    """
    folder.mkdir(parents=True, exist_ok=True)
    script = _SCRIPT.format(source=source.absolute(), top=top)
    (folder / "paths.ys").write_text(script, encoding="utf-8")
    yosys().run(["-q", "paths.ys"], folder=folder)
    found = (folder / "outputs.txt").read_text(encoding="utf-8").split()
    return sorted(name.removeprefix(f"{top}/") for name in found)
