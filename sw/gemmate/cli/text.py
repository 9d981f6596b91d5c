"""Plain output: text that is safe on a terminal, and JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import click

from gemmate_hw.spec.errors import printable


def print_line(text: str) -> None:
    click.echo(printable(text))


def print_json(report: Mapping[str, Any]) -> None:
    click.echo(json.dumps(report, indent=2))
