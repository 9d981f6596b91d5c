"""The ``gemmate`` command in a process of its own, for failures that only a real one meets."""

import os
import subprocess
import sys
from pathlib import Path

_SCRIPT = """
import os, resource, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
def interrupt(*_, **__):
    os.kill(os.getpid(), signal.SIGINT)
{prelude}
from gemmate.cli.main import main
main()
"""


def start(line, prelude="", *, file_bytes=None, stdout=subprocess.DEVNULL):
    """``prelude`` runs first. A write past ``file_bytes`` fails, as it would on a full disk."""
    if file_bytes is not None:
        prelude += f"\nresource.setrlimit(resource.RLIMIT_FSIZE, ({file_bytes}, {file_bytes}))"
    return subprocess.Popen(
        [sys.executable, "-c", _SCRIPT.format(prelude=prelude), *line.split()],
        # Buffered, as for users; and with no bytecode files, which the limit would cut short.
        env=os.environ | {"PYTHONUNBUFFERED": "", "PYTHONDONTWRITEBYTECODE": "1"},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def failure(line, prelude="", *, status=1, **options):
    """The one line that a command fails with."""
    process = start(line, prelude, **options)
    printed = process.communicate(timeout=300)[1]
    lines = [line for line in printed.splitlines() if not line.startswith("Installing ")]
    assert (process.returncode, len(lines)) == (status, 1), printed
    assert lines[0].startswith("gemmate: ")
    return lines[0].removeprefix("gemmate: ")


def files(folder="."):
    """All that a folder holds, with the contents of each file."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
