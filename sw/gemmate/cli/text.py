"""Plain output: text that is safe on a terminal, and JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import click


def printable(text: str) -> str:
    """``text`` on one line, with terminal escapes and other control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_json(report: Mapping[str, Any]) -> None:
    click.echo(json.dumps(report, indent=2))
