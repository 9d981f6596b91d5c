"""Which of an instruction's fields have any effect."""

from __future__ import annotations

from gemmate.program.hazards import Task
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES, Stage
from gemmate_hw.spec.isa import Opcode, Pattern, Source, Target, Transfer

from .jobs import uses_dram

_ADDING = ("a_factor", "b_factor", "add_offset", "add_shift", "add_low", "add_high")


def patterns_of(task: Task) -> list[str]:
    return [name for name, value in vars(task).items() if isinstance(value, Pattern)]


def in_use(task: Task) -> set[str]:
    if isinstance(task, Transfer):
        stores = task.queue is Stage.STORE
        uses = {
            ("remote",): task.opcode is not Opcode.FILL,
            ("region",): uses_dram(task),
            ("mark",): stores,
            ("pattern",): not stores,
        }
    else:
        finished = task.target is Target.EPILOGUE
        uses = {
            ("input", "zero_point"): task.valid > 0,
            ("weight",): task.opcode is not Opcode.ALU,
            ("acc",): task.source is Source.ACC,
            ("immediate",): task.source is Source.IMMEDIATE,
            ("operand_zero_point",): task.source is Source.RESIDUAL,
            ("residual",): task.source is Source.RESIDUAL or (finished and task.add),
            ("scaled", "output_zero_point", "low", "high", "add", "lookup"): finished,
            ("scale", "rounding"): finished and task.scaled,
            _ADDING: finished and task.add,
            ("table",): finished and task.lookup,
        }
    return set(vars(task)) - {name for names, used in uses.items() if not used for name in names}


def far_direction(config: Config, task: Task, name: str, loop: int) -> int:
    """1 or -1 if a loop really strides over half of what the pattern's field spans; otherwise 0.

    In DRAM, a page is far enough.
    """
    stride = getattr(task, name).strides[loop] * (task.counts[loop] > 1 and name in in_use(task))
    half = 1 << encoding_of(config).formats[type(task)][f"{name}_base"].bits - 1
    far = AXI_PAGE_BYTES if name == "remote" else half
    return (stride >= far) - (stride <= -far)
