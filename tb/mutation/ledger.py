"""The verdicts so far, from which a run resumes."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from configs import TINY
from gemmate.tools.cache import digest
from gemmate.tools.verilog import verilog_file

from .. import ROOT


class Ledger:
    """Each hardware has its own. A survivor is tried again once a test has changed."""

    def __init__(self, folder: Path, *, rig_only: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{digest(verilog_file(TINY).read_bytes())}.jsonl"
        files = [p for p in sorted(ROOT.glob("tb/**/*.*")) if p.suffix in (".py", ".h", ".cpp")]
        tests = [path for path in files if path.parent.name not in ("mutation", "coverage")]
        self._tests = digest(rig_only, [path.read_bytes() for path in tests])
        self._path.touch()
        self.verdicts: dict[str, str | None] = {}
        """The first test to fail on each mutant, if any."""
        for line in self._path.read_text(encoding="utf-8").splitlines():
            with suppress(json.JSONDecodeError):  # A killed run may have cut it short.
                name, catcher, tried = json.loads(line)
                if catcher or tried == self._tests:
                    self.verdicts[name] = catcher

    def add(self, name: str, catcher: str | None) -> None:
        self.verdicts[name] = catcher
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([name, catcher, self._tests]))
