"""Names stay text in all that carries them. ``test_cli`` covers a model's tables and JSON."""

import json
from pathlib import Path

import numpy as np
import pytest

from configs import TINY
from gemmate import Assembler, GemmateError
from gemmate.program.disassembler import Listing
from gemmate.program.program import image_of
from pictures import Page, read_trace
from test_cli import cli as cli

ODD = '../[/red]\x1b[2J\x9b\u202e\r\n  */"$x`|{0}%s é'
SHOWN = r'../[/red]\x1b[2J\x9b\u202e\r\n  */"$x`|{0}%s é'


def copier(name):
    """A program in which all that can be named is."""
    asm = Assembler(TINY)
    source, result = asm.input(name, 8, np.int8), asm.output(name, 8, np.int8)
    x, y = (asm.alloc(buffer, 8, name=name) for buffer in ("input", "output"))
    with asm.layer(name, macs=8):
        asm.load(x, source)
        asm.alu(y, x)
        asm.store(result, y)
    return asm.build()


def test_a_programs_names_stay_text(cli):
    copier(ODD).save("odd.gmx")
    np.savez("in.npz", **{ODD: np.arange(8, dtype=np.int8)})
    for line in ("inspect odd.gmx", "run odd.gmx --input in.npz --device golden -o out.npz"):
        text = cli(line).out
        assert SHOWN in text and text.replace("\n", "").isprintable()
        assert not [row for row in text.splitlines() if row.startswith("  */")]
        assert list(json.loads(cli(f"{line} --json").out)["outputs"]) == [ODD]
    assert np.load("out.npz")[ODD].tolist() == list(range(8))
    [message] = cli("run odd.gmx --input x.npy", 1).err.splitlines()
    assert SHOWN in message


def test_names_stay_text_in_the_pictures(cli):
    markup = "</title></svg></td><script>alert(1)</script>\"'><img src=x>&amp;{{1+1}}<!--"
    pages = []
    for name, shown, file in (("a", "a", "a"), (ODD + markup, SHOWN + markup, "<b>&lt;")):
        copier(name).save(f"{file}.gmx")
        np.savez("in.npz", **{name: np.arange(8, dtype=np.int8)})
        cli(f"run {file}.gmx --input in.npz --trace t.json --report r.html")
        page, tracks = Page("r.html"), read_trace("t.json").tracks
        assert [event["name"] for event in tracks["layers"]] == [shown]
        assert tracks["load"][0]["name"].startswith(f"load {shown}.2 <- ")
        assert page.tables["layers"][1][1] == page.tables["waits"][1][1] == [shown, "stream"]
        assert f"{file}.gmx" in page.texts
        assert [text for text in page.texts if text.startswith(f"0: {shown}\n")], "its dot"
        pages.append([(tag, list(attributes)) for tag, attributes in page.elements])
    assert pages[0] == pages[1]


def test_the_lines_of_a_checks_report_stay_whole():
    assert Listing(image_of(copier(ODD))).meaning(0) == f"{SHOWN}.2 <- {SHOWN}.0"


@pytest.mark.parametrize("name", ["a\0b", "a\ud800"], ids=["NUL", "surrogate"])
def test_a_name_that_a_npz_cannot_hold_is_refused(name):
    with pytest.raises(GemmateError, match="holds a NUL, or is not Unicode"):
        copier(name)


def test_a_files_name_stays_text_and_out_of_an_export(cli):
    name = "odd\x1b[2J$x"
    Path(f"{name}.toml").write_text(f'base = "tiny"  # {name[:3]}')
    printed = cli(f"export --config {name}.toml -o {name}").out
    assert printed.startswith(r"odd\x1b[2J$x/gemmate.v")
    cli("export --config tiny -o plain")
    odd, plain = ({p.name: p.read_bytes() for p in Path(f).iterdir()} for f in (name, "plain"))
    assert odd == plain
    assert cli(f"inspect {name}.gmx", 1).err.startswith(r"gemmate: odd\x1b[2J$x.gmx: ")
