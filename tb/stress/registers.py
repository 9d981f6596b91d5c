"""The control port of the whole accelerator, under a master that stalls and drives rubbish."""

from __future__ import annotations

from itertools import product

import numpy as np

from gemmate_hw.axi.signatures import Response
from gemmate_hw.spec.bitfields import WORD_BITS, WORD_BYTES
from gemmate_hw.spec.registers import BANK_BYTES, CONTROL_ADDRESS_BITS, QOS_BITS, REGISTERS, Access

from .bench import Hardware
from .errand import errand_job
from .weather import Weather


def every_control_address(hardware: Hardware) -> None:
    """Only what the map allows is granted. What is refused, or has no strobe, changes nothing."""
    rng, job = np.random.default_rng(0), errand_job(hardware.config, 0)
    places = list(product(REGISTERS.values(), range(hardware.config.cores)))
    access = {bank * BANK_BYTES + r.offset: r.access for r, bank in places}
    with hardware.bench(Weather(1)) as bench:
        bench.run_exactly(job)
        readable = [(r.name, bank) for r, bank in places if r.access is not Access.WRITE]
        before = {place: bench.read(*place) for place in readable}
        for offset in range(0, 1 << CONTROL_ADDRESS_BITS, WORD_BYTES):
            kind, value = access.get(offset), int(rng.integers(1 << WORD_BITS))
            granted = bench.rig.access(offset)[0] is Response.OKAY
            assert granted == (kind in (Access.READ, Access.BOTH)), f"a read at {offset:#x}"
            strobes = 0xF if kind in (None, Access.READ) else int(rng.integers(1, 0xF))
            assert bench.rig.access(offset, value, strobes)[0] is Response.SLVERR
            assert bench.rig.access(offset, value, 0)[0] is Response.OKAY
        assert {place: bench.read(*place) for place in readable} == before
        for value in (int(rng.integers(1, 1 << QOS_BITS)), before["qos", 0]):
            assert bench.rig.access(REGISTERS["qos"].offset, value, 0xF)[0] is Response.OKAY
            assert bench.read("qos") == value
        bench.run_exactly(job)
