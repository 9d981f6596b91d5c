"""The one exception that users catch, and the check that every call with a path shares."""

import os

LIST_BREAK = "\n  "
"""Starts each item of a message that lists several causes. Any other is one line."""


class GemmateError(Exception):
    """Something that the user can put right. The message names the cause."""


def check_path(what: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise GemmateError(f"{what} is a {type(path).__name__}; it must be a path")
