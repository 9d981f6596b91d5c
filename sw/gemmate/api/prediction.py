"""A program's time, without running it."""

from __future__ import annotations

from collections.abc import Mapping

from gemmate.compiler.cycles import bound, model
from gemmate.program.program import Program

from .arguments import check_program, with_memory


def predict(
    program: Program, *, memory: str | Mapping[str, float] | None = None
) -> model.Prediction:
    """The cycles and traffic of one run, overall and by layer, on a simulated memory.

    That is the memory of the program's config, unless ``memory`` gives another.
    """
    check_program(program)
    return model.predict(program, with_memory(program.config, memory))


def worst_case_cycles(program: Program, *, memory: str | Mapping[str, float] | None = None) -> int:
    """The most cycles that one run can take on that memory, whatever the host writes to it.

    It also allows for other jobs on the cores that the program leaves free.
    """
    check_program(program)
    return bound.worst_case_cycles(program, with_memory(program.config, memory))
