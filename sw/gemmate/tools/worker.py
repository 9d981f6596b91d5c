"""Calling a function in a process of its own, for native code that may abort or will not stop."""

from __future__ import annotations

import os
import pickle
import re
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from gemmate_hw.spec.errors import GemmateError

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def call_apart(
    function: Callable[[], object], progress: Callable[[int, int], None] | None = None
) -> None:
    """``function`` must pickle. Its process is gone when this returns, however it does.

    With ``progress``, the function calls :func:`report`. Without, it may draw its own on stderr.
    """
    last_words = ""
    with subprocess.Popen(
        [sys.executable, "-c", _START, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if progress else None,
        start_new_session=True,  # Ctrl-C is for the caller.
    ) as process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                pickle.dump(function, process.stdin)
                process.stdin.flush()
            for line in process.stdout:
                if progress and (steps := re.fullmatch(rb"(\d+) (\d+)\n", line)):
                    progress(int(steps[1]), int(steps[2]))
                else:
                    last_words = line.decode(errors="replace").strip()
            process.wait()
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        raise GemmateError(last_words or f"its process ended with status {process.returncode}")


def report(done: int, total: int) -> None:
    """Pass progress from the function's process to the caller."""
    print(done, total, flush=True)


def serve() -> None:
    """The other process. It skips Python's shutdown, which native threads do not survive."""

    def end_with_the_caller() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        function = pickle.load(sys.stdin.buffer)
        threading.Thread(target=end_with_the_caller, daemon=True).start()
        function()
    except Exception as error:
        print(*str(error).split(), flush=True)
        os._exit(1)
    os._exit(0)
