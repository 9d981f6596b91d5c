"""Every value, legal or not, of each field of a task that has illegal ones.

The limits are stated here afresh, as the hardware takes its own from ``spec.encoding``.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gemmate_hw.spec.arithmetic import AluOp, Reduce, Rounding
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.encoding import HEADER, encoding_of
from gemmate_hw.spec.geometry import BUFFER_QUEUE, QUEUES, Geometry, Stage
from gemmate_hw.spec.isa import OPCODES, Opcode, Source, Target

from .bench import Bench
from .stimuli import random_tasks


@dataclass(frozen=True)
class FieldCase:
    """A task for ``queue``, in which the field ``name`` holds ``value``."""

    opcode: Opcode
    queue: Stage
    name: str
    value: int
    legal: bool

    def instruction(self, bench: Bench) -> Any:
        """A random task of this kind. It has the value if that is legal."""
        [task], _ = random_tasks(
            bench, 1, lambda task: (task.opcode, task.queue) == (self.opcode, self.queue)
        )
        return replace(task, **{self.name: self.value}) if self.legal else task

    def code(self, bench: Bench) -> bytes:
        """The words of such a task, with the value in any case."""
        encoding = encoding_of(bench.config)
        layout, packed = encoding.format_of(self.opcode), encoding.encode([self.instruction(bench)])
        values = layout.unpack(int.from_bytes(packed, "little")) | {self.name: self.value}
        if self.name == "queue":  # Or a transfer's buffer would be wrong too.
            values["buffer"] = next((b for b, q in BUFFER_QUEUE.items() if q == self.value), 0)
        return layout.pack(values).to_bytes(layout.words * WORD_BYTES, "little")


def field_cases(geometry: Geometry) -> dict[str, FieldCase]:
    """By a name such as ``compute_gemm_valid_0``."""
    return {
        f"{case.queue.name}_{case.opcode.name}_{case.name}_{case.value}".lower(): case
        for case in _cases(geometry)
    }


def _cases(geometry: Geometry) -> Iterator[FieldCase]:
    for value in set(range(1 << HEADER["opcode"].bits)) - set(Opcode):
        yield FieldCase(Opcode.GEMM, Stage.COMPUTE, "opcode", value, legal=False)
    for opcode in sorted(set(Opcode) - {Opcode.WAIT}):
        queues, layout = OPCODES[opcode][0], encoding_of(geometry.config).format_of(opcode)
        for other in sorted(set(QUEUES) - set(queues)):
            yield FieldCase(opcode, queues[0], "queue", int(other), legal=False)
        for queue in queues:
            for name, legal in _legal_values(geometry, opcode, queue).items():
                low, high = layout[name].limits
                for value in range(low, high + 1):
                    yield FieldCase(opcode, queue, name, value, legal=value in list(legal))


def _legal_values(geometry: Geometry, opcode: Opcode, queue: Stage) -> dict[str, Any]:
    if queue is not Stage.COMPUTE:
        return {"buffer": [buffer for buffer, owner in BUFFER_QUEUE.items() if owner is queue]}
    config = geometry.config
    lanes = config.block_out if opcode is Opcode.GEMM else geometry.lanewise_lanes
    inputs = config.block_in if opcode is Opcode.GEMM else geometry.depthwise_taps
    return {
        "lanes": range(1, lanes + 1),
        "valid": (0, 1) if opcode is Opcode.ALU else range(1, inputs + 1),
        "reduce": Reduce if opcode is Opcode.ALU else [Reduce.SUM],
        "op": AluOp,
        "source": Source,
        "target": Target,
        "rounding": Rounding,
    }
