"""What an agent and its clients say to each other. It is HTTP, with no pickle in it.

A reply is lines of JSON. A request that is refused gets a 4xx or 5xx, and one line with ``error``.
Any other gets 200 at once, and a line several times a second, so that each end notices if the
other is gone. The last line has ``error`` or ``result``, and a job's outputs follow it.

A job's inputs and outputs are bare bytes, one region after another: the program gives their sizes.

A job that is submitted shares the device with others; any other has it to itself. A client may open
a session, and leave that request's connection open. Until it closes, the agent can keep a submitted
job's outputs under the job's number, for later jobs to link to, until the client frees them.

A server takes a lease, and leaves that request's connection open. Until it closes, the server can
load programs into numbered slots, run them by their slot, and evict them. It can also have the
agent keep a file for its loads, until it drops that. The agent closes the connection if the lease
ends otherwise.
"""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Container, Mapping
from http.client import HTTPResponse
from typing import IO, Any, Literal

import numpy as np

from gemmate.devices.backend import Fault, Hang, Lost, Mismatch
from gemmate.graph.ports import Port
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.registers import Cause

DEFAULT_PORT = 8470
DEFAULT_LIMIT_BYTES = 256 << 20
TOKEN_VARIABLE = "GEMMATE_TOKEN"
SILENCE_SECONDS = 30
"""Each end gives up on the other after this long with no byte."""

DEVICE = "/v1/device"
BITSTREAM = "/v1/bitstream"
PROGRAM = "/v1/program"
RUN = "/v1/run"
CHECK = "/v1/check"
POWER = "/v1/power"
CONTEND = "/v1/contend"
SUBMIT = "/v1/submit"
FIND = "/v1/find"
SESSION = "/v1/session"
FREE = "/v1/free"
LEASE = "/v1/lease"
LOAD = "/v1/load"
EVICT = "/v1/evict"
KEEP = "/v1/keep"
DROP = "/v1/drop"

_TASK_BYTES = 512
"""About what a task takes in a file."""
_PROBES = 5
"""Unanswered, after which the other end of a lease is taken for dead."""
_Side = Literal["input", "output"]
_ERRORS: dict[str, type[GemmateError]] = {"hang": Hang, "lost": Lost, "mismatch": Mismatch}


def token_or_default(token: str | None) -> str | None:
    """The token, or else the environment's. No message ever quotes it."""
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE)
    if isinstance(token, str):
        token = token.strip()  # One that was read from a file ends in a line break.
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]{0,1000}", token)):
        raise GemmateError("a token is up to 1,000 printable ASCII characters, with no spaces")
    return token or None


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel's probes find a peer that has lost its power or its cable."""
    gap_seconds = max(SILENCE_SECONDS // (_PROBES + 1), 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, gap_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, gap_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def kept_bytes(program: Program) -> int:
    """What a file that is kept for a server counts against the agent's limit."""
    image = image_of(program)
    return len(image.constants) + _TASK_BYTES * len(image.tasks)


def ports_bytes(program: Program, side: _Side, linked: Container[str] = ()) -> int:
    return sum(size_bytes for _, size_bytes in _ports(program, side, linked))


def pack_arrays(
    program: Program, side: _Side, arrays: Mapping[str, Array], linked: Container[str] = ()
) -> bytes:
    return b"".join(arrays[port.name].tobytes() for port, _ in _ports(program, side, linked))


def read_arrays(
    program: Program, side: _Side, file: IO[bytes] | HTTPResponse, linked: Container[str] = ()
) -> dict[str, Array]:
    """Raises ``EOFError`` if the file ends first."""
    arrays = {}
    for port, size_bytes in _ports(program, side, linked):
        if len(data := file.read(size_bytes)) < size_bytes:
            raise EOFError
        arrays[port.name] = np.frombuffer(data, port.device_dtype).reshape(port.device_shape)
    return arrays


def error_to_json(error: GemmateError) -> dict[str, Any]:
    line: dict[str, Any] = {"error": str(error)}
    if isinstance(error, Fault):
        line["fault"] = [error.cause, error.stage, error.index, error.ports, error.core]
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            line["kind"] = name
    return line


def error_from_json(line: Mapping[str, Any]) -> GemmateError:
    """A failure of the hardware keeps its type, for those who try another plan after one."""
    if "fault" in line:
        cause, stage, index, ports, core = line["fault"]
        return Fault(Cause(cause), Stage(stage), index, list(map(str, ports)), int(core))
    return _ERRORS.get(line.get("kind", ""), GemmateError)(str(line["error"]))


def _ports(program: Program, side: _Side, linked: Container[str]) -> list[tuple[Port, int]]:
    regions = (region for region in image_of(program).regions if region.kind == side)
    return [(x.port, x.size_bytes) for x in regions if x.port and x.port.name not in linked]
