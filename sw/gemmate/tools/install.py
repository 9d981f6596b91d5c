"""Installing a tool from conda-forge into the cache, with no conda and no root."""

from __future__ import annotations

import asyncio
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import rattler

from gemmate_hw.spec.errors import GemmateError

from .cache import CACHE_VARIABLE, ensure
from .disk import blaming_full_disk
from .programs import Installation, Tool, require
from .worker import call_apart

# A second Python would shadow ours on PATH. Graphviz, with all of GTK, only draws schematics.
_LEFT_OUT = {"python", "graphviz"}


def install(tool: Tool) -> Installation:
    """Put a tool in the cache, unless it is there already."""
    if any(character.isspace() for character in str(tool.prefix)):
        raise GemmateError(
            f"cannot install {tool.name} in {tool.prefix}: its makefiles fail on a path with a "
            f"space; set {CACHE_VARIABLE} to another folder"
        )

    def fill(folder: Path) -> None:
        with (
            TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as downloads,
            blaming_full_disk(folder.parent),
        ):
            try:
                # Rattler's threads go on writing after it has failed or been cancelled.
                call_apart(partial(_download, tool, folder, Path(downloads)))
            except GemmateError as error:
                raise GemmateError(
                    f"could not install {tool.name} from conda-forge: {error}"
                ) from None

    ensure(tool.prefix, fill)
    return require(tool)


def _download(tool: Tool, folder: Path, downloads: Path) -> None:
    async def steps() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [f"{tool.name}={tool.pinned_version}"],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            _needed(tool.name, records),
            target_prefix=folder,
            alternative_target_prefix=tool.prefix,
            cache_dir=downloads / "packages",
        )

    asyncio.run(steps())


def _needed(name: str, records: list[rattler.RepoDataRecord]) -> list[rattler.RepoDataRecord]:
    """A package and what it depends on, short of those that are left out."""
    unused = {record.name.normalized: record for record in records}
    needed = [unused.pop(name)]
    for record in needed:
        for dependency in (spec.split()[0] for spec in record.depends):
            if dependency in unused and dependency not in _LEFT_OUT:
                needed.append(unused.pop(dependency))
    return needed
