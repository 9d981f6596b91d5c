"""Writing files so that none is ever seen half written."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gemmate_hw.spec.errors import GemmateError, check_path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of ``path`` if the block ends well.

    Another writer may fill it, by its ``name``.
    """
    check_path("path", path)
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise GemmateError(f"cannot write {os.fspath(path)}: it is not a regular file")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                _sync(file)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GemmateError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace none of the files until all are on the disk."""
    with ExitStack() as drafts:
        for path, data in files.items():
            file = drafts.enter_context(replacing(path))
            file.write(data)
            _sync(file)


@contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents. If the block fails, remove those that are new and empty."""
    new = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GemmateError(f"cannot write {folder}: {error.strerror}") from None
        yield
    except BaseException:
        for path in new:
            with suppress(OSError):
                path.rmdir()
        raise


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
