"""Every proof, with its parameters and the sources that it covers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import Stage

from .fetch import fetch
from .instructions import instruction_queue
from .movers import load, store
from .reader import reader
from .runner import Method, Proof, Verdict, run
from .slave import slave
from .streams import queue, skid
from .watchdog import watchdog
from .writer import writer

TINY = Config.load("tiny")
ULTRA96 = Config.load("ultra96")
NARROW = replace(TINY, bus_bits=32, burst_beats=2, address_bits=40, reset_polarity="high")
PAGES = replace(TINY, bus_bits=512, burst_beats=256, address_bits=64, id_bits=6)
"""Its bursts are as long as AXI's 4 KiB page."""

_STREAMS = ("streams.py",)
_READER = ("axi/reader.py", "axi/signatures.py", *_STREAMS)
_WRITER = ("axi/writer.py", "axi/bursts.py", "axi/signatures.py")
_FETCH = ("core/fetch.py", "core/words.py", "core/descriptor.py")
_CUTTER = ("core/nest.py", "core/runs.py", "core/pieces.py")
_LOAD = ("core/load.py", "axi/bursts.py", *_CUTTER)
_STORE = ("core/store.py", *_CUTTER)
_INSTRUCTIONS = ("core/queues.py",)

_slow = partial(Proof, quick=False)

PROOFS = {
    "skid": Proof(partial(skid, bits=32), TINY, _STREAMS),
    "queue_lut": Proof(partial(queue, bits=32, depth=8, block_ram=False), TINY, _STREAMS),
    "queue_block": Proof(partial(queue, bits=2, depth=QUEUE_WORDS, block_ram=True), TINY, _STREAMS),
    "transfer_queue": Proof(partial(instruction_queue, kind="transfer"), TINY, _INSTRUCTIONS),
    "compute_queue": _slow(partial(instruction_queue, kind="compute"), ULTRA96, _INSTRUCTIONS),
    "peer_queue": _slow(partial(instruction_queue, kind="transfer", peers=2), TINY, _INSTRUCTIONS),
    "slave": Proof(partial(slave, banks=3), TINY, ("axi/slave.py",), Method.PDR),
    "watchdog": Proof(partial(watchdog, bits=4), TINY, ("axi/watchdog.py",)),
    "reader1": Proof(partial(reader, clients=1), PAGES, _READER),
    "reader2": Proof(partial(reader, clients=2), ULTRA96, _READER),
    "reader3": Proof(partial(reader, clients=3), TINY, _READER),
    "writer_narrow": Proof(writer, NARROW, _WRITER),
    "writer": _slow(writer, TINY, _WRITER),
    "fetch": _slow(fetch, TINY, _FETCH),
    "follower_fetch": _slow(partial(fetch, core=2), replace(TINY, cores=3), _FETCH),
    "load": _slow(partial(load, queue=Stage.LOAD), PAGES, _LOAD),
    "weights": _slow(partial(load, queue=Stage.WEIGHTS), ULTRA96, _LOAD),
    "store": _slow(store, TINY, _STORE),
}

SOURCES = {
    name: tuple(f"hw/gemmate_hw/{source}" for source in proof.sources)
    for name, proof in PROOFS.items()
}
"""The files that each proof covers, from the repository's root."""


def holds(name: str) -> bool:
    """Whether a proof goes through for the ``gemmate_hw`` that this process has imported.

    A change that only upsets a lemma gives ``False`` too, or a ``KeyError`` if it removes a signal
    that a lemma reads. :func:`tb.formal.runner.run` tells the former from a broken check.
    """
    with TemporaryDirectory() as folder:
        return run(PROOFS[name], Path(folder, name), search_seconds=0).verdict is Verdict.PROVED
