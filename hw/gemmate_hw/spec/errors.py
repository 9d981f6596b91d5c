"""The one exception that users catch, and what its messages share."""

import os
import reprlib
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

LIST_BREAK = "\n  "
"""Starts each item of a message that lists several causes. Any other is one line."""

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 80, 80


class GemmateError(Exception):
    """Something that the user can put right. The message names the cause."""


def check_path(what: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise GemmateError(f"{what} is a {type(path).__name__}; it must be a path")
    if "\0" in str(path):
        raise GemmateError(f"{what} = {brief(str(path))}: a path cannot hold a NUL")


def check_keys(given: Iterable[object], known: Sequence[str], prefix: str = "") -> None:
    """Refuse the first key that is not known, and suggest one that is."""
    for name in given:
        if name not in known:
            close = get_close_matches(str(name).lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise GemmateError(f"unknown key {brief(f'{prefix}{name}')}; {hint}")


def brief(value: object) -> str:
    """A short ``repr``, however long or deep the value is."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python does not print an integer of thousands of digits.
        return "a huge number"


def printable(text: str) -> str:
    """``text`` on one line, with terminal escapes and other control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
