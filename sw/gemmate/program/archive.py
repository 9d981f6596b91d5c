"""The container of a ``.gmx`` file: a zip of stored members, with a version and checksums."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

from gemmate_hw.spec.errors import GemmateError

from .arguments import integer
from .files import replacing

FORMAT = 1
HEADER = "gmx.json"
MAX_FILE_BYTES = 1 << 32
_UNIX = 3
_PLAIN_FILE = (stat.S_IFREG | 0o644) << 16


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def write_members(path: str | os.PathLike[str], members: Mapping[str, bytes]) -> None:
    """Equal members give equal files, whenever and wherever they are written."""
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    header = to_json({"format": FORMAT, "sha256": digests})
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {HEADER: header, **members}.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = _UNIX, _PLAIN_FILE
            archive.writestr(entry, data)
        archive.close()
        _check_size(file.tell())


def read_members(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """Every member, checked. Together they are never larger than the file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise GemmateError("not a regular file")
    _check_size(status.st_size)
    try:
        with zipfile.ZipFile(path) as archive:
            return _checked_members(archive, status.st_size)
    except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
        raise GemmateError(f"not a .gmx file, or cut short or corrupt ({error})") from None


def _check_size(file_bytes: int) -> None:
    if file_bytes > MAX_FILE_BYTES:
        raise GemmateError(f"a .gmx of {file_bytes} bytes; the limit is {MAX_FILE_BYTES}")


def _checked_members(archive: zipfile.ZipFile, file_bytes: int) -> dict[str, bytes]:
    entries = {entry.filename: entry for entry in archive.infolist()}
    if HEADER not in entries:
        raise GemmateError(f"not a .gmx file: it has no {HEADER}")
    left_bytes = file_bytes

    def read(name: str) -> bytes:
        nonlocal left_bytes
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise GemmateError(f"its member {name!r:.80} is compressed, which a .gmx never is")
        left_bytes -= max(entry.file_size, entry.compress_size)
        if left_bytes < 0 or not 0 <= entry.header_offset < file_bytes:
            raise GemmateError(f"corrupt: its members do not fit its {file_bytes} bytes")
        return archive.read(entry)

    header = json.loads(read(HEADER))
    if (version := integer("format", header["format"], (1, sys.maxsize))) > FORMAT:
        raise GemmateError(
            f"it has format {version}, and this release reads up to format {FORMAT}; "
            "upgrade Gemmate"
        )
    members = {}
    for name, digest in header["sha256"].items():
        members[name] = read(name)
        if hashlib.sha256(members[name]).hexdigest() != digest:
            raise GemmateError(f"corrupt: the checksum of {name!r:.80} is wrong")
    return members
