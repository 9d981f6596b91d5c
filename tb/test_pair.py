"""Two exports, with different configs, prefixes and resets, side by side."""

import re

from configs import TINY
from gemmate.flows.export import export
from tb.pair_design import PAIR, pair_sources
from tb.replay import RESULTS, require_passes


def test_they_share_no_file_and_no_module(tmp_path):
    files = [path for config in PAIR.values() for path in export(config, tmp_path / "two exports")]
    assert len(set(files)) == len(files)
    texts = [path.read_text() for path in files if path.suffix == ".v"]
    # Verilator would only warn of a module that both define.
    modules = [name for text in texts for name in re.findall(r"^module (\w+)", text, re.M)]
    assert len(set(modules)) == len(modules)
    assert len(texts) == len(PAIR) and set(texts) < {path.read_text() for path in pair_sources()}


def test_both_run_a_matmul():
    require_passes("pair", TINY, RESULTS / "pair")
