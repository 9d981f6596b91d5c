"""What a model will take on some hardware. Copies of a program cost the work of one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from gemmate.api.backends import check_hardware
from gemmate.compiler.cycles.bound import worst_case_cycles
from gemmate.compiler.cycles.model import predict
from gemmate.devices.memory.resident import resident_bytes
from gemmate.devices.residue import reads_back, stale_buffers, wiping
from gemmate.program.program import Program, image_of
from gemmate.serving.control.contract import Model, Profile, Timing
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Buffer

from .emulated import load_bytes_per_s
from .strand import Strand

MAX_REMEMBERED = 4096

_T = TypeVar("_T")


@dataclass(frozen=True)
class Prepared:
    profile: Profile
    programs: Mapping[int, Program]
    """The model's own copies, made to read nothing that another job has left on the chip."""


class _Study(NamedTuple):
    stale: set[Buffer]
    timing: Timing


class Profiler:
    """All its work is done on its ``strand``."""

    def __init__(self) -> None:
        self.strand = Strand()
        self._known: dict[Hashable, object] = {}
        self._prepared: WeakKeyDictionary[Model, dict[Config, Prepared | None]]
        self._prepared = WeakKeyDictionary()

    async def prepare(self, model: Model, config: Config) -> Prepared | None:
        """``None`` if the model is for other hardware."""
        prepared = self._prepared.setdefault(model, {})

        def work() -> None:
            if config not in prepared:  # Another worker may have asked meanwhile.
                prepared[config] = self._prepare(model, config)

        if config not in prepared:
            await self.strand.call(work)
        return prepared[config]

    def once(self, work: Callable[[Program, Config], _T], program: Program, config: Config) -> _T:
        """For work that no constant or name can change."""
        image = image_of(program)
        regions = tuple((region.kind, region.size_bytes) for region in image.regions)
        key = work, hashlib.sha256(image.code).digest(), image.turns, regions, config
        result = self._known.pop(key) if key in self._known else work(program, config)
        self._known[key] = result
        if len(self._known) > MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        return result  # type: ignore[return-value]

    def close(self) -> None:
        self.strand.stop()

    def _prepare(self, model: Model, config: Config) -> Prepared | None:
        try:
            for program in model.programs.values():
                check_hardware(program.config, config)
        except GemmateError:
            return None
        programs, runs = {}, {}
        for batch, program in model.programs.items():
            stale, runs[batch] = self.once(_study, program, config)
            programs[batch] = Program(wiping(image_of(program), stale))
        size_bytes = sum(map(resident_bytes, programs.values()))
        load_s = size_bytes / load_bytes_per_s(config)
        return Prepared(Profile(size_bytes=size_bytes, load_s=load_s, runs=runs), programs)


def _study(original: Program, config: Config) -> _Study:
    image, hz = image_of(original), config.clock_mhz * 1e6
    program = Program(wiping(image, stale := stale_buffers(image)))
    # A board loads it afresh for each run, and beside other traffic gets every second turn.
    afresh_s = resident_bytes(program) / load_bytes_per_s(config) if reads_back(image) else 0
    alone_s = predict(program, config).cycles / hz + afresh_s
    worst_s = worst_case_cycles(program, config) / hz + 2 * afresh_s
    return _Study(stale, Timing(alone_s=alone_s, worst_s=worst_s))
