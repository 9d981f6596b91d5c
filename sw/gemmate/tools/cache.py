"""The user's cache: folders that are made once, whole, and shared between processes."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from gemmate_hw.spec.errors import GemmateError

from .disk import blaming_full_disk

CACHE_VARIABLE = "GEMMATE_CACHE"
_KEY_DIGITS = 20


def cache_folder() -> Path:
    """Where the cache is. It need not exist, and it is safe to delete."""
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(os.path.expanduser(chosen)).absolute() if chosen else user_cache_path("gemmate")


def digest(*facts: object) -> str:
    """A name that changes with the ``repr`` of any of the facts."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_KEY_DIGITS]


def ensure(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Return ``folder``, first having ``fill`` write its contents if it does not exist.

    ``fill`` works in another folder, which is renamed when it returns. So a folder that exists is
    complete, however an earlier attempt ended. A second process waits for the first.
    """
    try:
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.is_dir():
                    _make(folder, fill)
    except OSError as error:
        path = error.filename2 or error.filename or folder
        raise GemmateError(f"cannot fill the cache: {path}: {error.strerror or error}") from None
    return folder


def _make(folder: Path, fill: Callable[[Path], None]) -> None:
    partial = Path(f"{folder}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # A killed process leaves one behind.
    try:
        partial.mkdir()
        with blaming_full_disk(folder.parent):
            fill(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
