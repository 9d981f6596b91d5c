"""Tasks as JSON, which outlives any one encoding."""

from __future__ import annotations

from dataclasses import fields
from enum import Enum
from functools import cache
from typing import Any, get_type_hints

from gemmate_hw.spec.encoding import instruction_class
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.isa import Opcode, Pattern, Wait

from .arguments import choice, integer, integers
from .hazards import Task


def given_fields(task: Task) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = vars(task)
    return {key.name: values[key.name] for key in fields(task) if values[key.name] != key.default}


def task_to_dict(task: Task) -> dict[str, Any]:
    """Codes go by name, and a pattern is its base followed by its strides."""
    values = given_fields(task)
    for name, value in values.items():
        if isinstance(value, Enum):
            values[name] = value.name
        elif isinstance(value, Pattern):
            values[name] = [value.base, *value.strides]
    return values


def task_from_dict(values: dict[str, Any]) -> Task:
    """The inverse of :func:`task_to_dict`."""
    kind = instruction_class(choice("opcode", values["opcode"], Opcode.__members__))
    if kind is Wait:
        raise GemmateError("a token is not a task")
    hints = _hints(kind)
    task: Task = kind(**{name: _parse(name, value, hints[name]) for name, value in values.items()})
    return task


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def _parse(name: str, value: Any, kind: Any) -> Any:
    if kind is int:
        return integer(name, value)
    if kind is bool:
        return value is True
    if kind is Pattern:
        base, *strides = integers(name, value)
        return Pattern(base, tuple(strides))
    if kind == tuple[int, ...]:
        return integers(name, value)
    return choice(name, value, kind.__members__)
