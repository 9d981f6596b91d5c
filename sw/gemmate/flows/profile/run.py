"""What the pictures are drawn from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gemmate.api.result import Result
from gemmate.compiler.cycles.model import Prediction
from gemmate.devices.activity import Activity, Steps
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config

from .waits import State, array_states


@dataclass(frozen=True)
class Run:
    """A job of the model called ``name``, which ended well."""

    name: str
    program: Program
    config: Config
    result: Result
    prediction: Prediction
    activity: Activity

    @cached_property
    def layer_edges(self) -> list[int]:
        """Cycle 0, and the cycle at which each layer ends."""
        return [0, *accumulate(layer.cycles or 0 for layer in self.result.layers)]

    @cached_property
    def states(self) -> list[Steps]:
        """Of each core's array, in the job or not."""
        unused = [Steps.constant(State.UNUSED)] * (self.config.cores - self.program.cores)
        return array_states(self.activity) + unused

    @property
    def memory_name(self) -> str:
        return self.config.memory if isinstance(self.config.memory, str) else "config's own"
