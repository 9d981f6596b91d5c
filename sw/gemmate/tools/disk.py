"""Room for tools to work in, and telling when it has run out."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gemmate_hw.spec.errors import GemmateError

_FULL_BELOW_BYTES = 1 << 20


class DiskFull(GemmateError):
    """Its message names a folder on that disk."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, whose disk takes the blame for a failure if it is full."""
    with TemporaryDirectory(prefix="gemmate-", ignore_cleanup_errors=True) as name:
        with blaming_full_disk(Path(name).parent):
            yield Path(name)


@contextmanager
def blaming_full_disk(folder: Path) -> Iterator[None]:
    """Put a failure of the block down to the disk that holds ``folder``, if that is full.

    Some tools ignore a failed write, so what fails is whatever reads the file that they cut short.
    """
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        if folder.is_dir() and shutil.disk_usage(folder).free < _FULL_BELOW_BYTES:
            reason = error.strerror if isinstance(error, OSError) else error
            raise DiskFull(f"the disk that holds {folder.absolute()} is full: {reason}") from None
        raise
