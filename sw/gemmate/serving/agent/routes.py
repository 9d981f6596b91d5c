"""What each request means. A route reads the body, and gives the work that takes a turn."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Container, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from functools import partial
from http import HTTPStatus
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO, Any, NamedTuple, TypeAlias

from gemmate.api.backends import DEFAULT_BITSTREAM, PYNQ, check_hardware
from gemmate.devices.backend import Execution, Lost, Progress, qos_levels
from gemmate.devices.bitstream import MAX_BYTES
from gemmate.devices.engine import Link
from gemmate.devices.job_queue import Ticket
from gemmate.devices.remote import wire
from gemmate.program.program import Program, image_of
from gemmate.serving.access import Refusal, whole_number
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.traffic import Traffic

from .lease import ENDED, Lease
from .sessions import GONE
from .station import Station

_BLOCK_BYTES = 1 << 16
_SPOOL_BYTES = 1 << 20
"""A larger input waits for its turn on the disk."""


class Answer(NamedTuple):
    result: Any
    rest: bytes = b""
    stays_open: bool = False
    """Until the client closes the connection."""


Work: TypeAlias = Callable[[Progress], "Answer | Future[Answer]"]


@dataclass(frozen=True)
class Request:
    """``kept`` is closed once the work has ended, or will never start, and ``connected`` as the
    connection is.
    """

    query: Mapping[str, str]
    length_bytes: int
    read: Callable[[int], bytes]
    kept: ExitStack
    connected: ExitStack
    release: Callable[[], None]
    """Let the connection close, though its answer ``stays_open``."""

    def __getitem__(self, key: str) -> str:
        if key not in self.query:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"the query lacks {key}")
        return self.query[key]

    def number(self, key: str) -> int:
        return whole_number(self[key], key)

    def receive(self, file: IO[bytes], size_bytes: int) -> str:
        """Copy the next part of the body, and give its SHA-256."""
        digest, left = hashlib.sha256(), size_bytes
        while left:
            if not (block := self.read(min(left, _BLOCK_BYTES))):
                raise Refusal(
                    HTTPStatus.BAD_REQUEST,
                    f"the upload was cut short of its {self.length_bytes:,} bytes",
                )
            file.write(block)
            digest.update(block)
            left -= len(block)
        return digest.hexdigest()

    def folder(self, station: Station) -> Path:
        return Path(self.kept.enter_context(TemporaryDirectory(dir=station.folder)))


def _bitstream(station: Station, request: Request) -> Work:
    if station.kind != PYNQ:
        raise Refusal(HTTPStatus.CONFLICT, f"its {station.kind} device takes no bitstream")
    digest = request["digest"]
    sizes = {suffix: request.number(suffix[1:]) for suffix in MAX_BYTES}
    if sum(sizes.values()) != request.length_bytes:
        raise Refusal(HTTPStatus.BAD_REQUEST, "the files' sizes do not add up to the body's")
    path = request.folder(station) / "upload" / DEFAULT_BITSTREAM
    path.parent.mkdir()
    for suffix, size_bytes in sizes.items():
        with path.with_suffix(suffix).open("wb") as file:
            request.receive(file, size_bytes)
    return lambda _: Answer(station.load_bitstream(path, digest))


def _program(station: Station, request: Request) -> Work:
    digest, path = request["digest"], request.folder(station) / "program.gmx"
    with path.open("wb") as file:
        if request.receive(file, request.length_bytes) != digest:
            raise Refusal(
                HTTPStatus.BAD_REQUEST, "the program was damaged on its way: its checksum is wrong"
            )

    def work(_: Progress) -> Answer:
        station.add_program(digest, path)
        return Answer(None)

    return work


def _lease(station: Station, request: Request) -> Work:
    identity = request["device"]
    if (lease := station.claim(request["holder"], request.release)) is None:
        raise Refusal(HTTPStatus.CONFLICT, "it already works for a server")
    request.connected.callback(lease.end)

    def work(_: Progress) -> Answer:
        backend = station.backend_for(identity)
        backend.settle()
        lease.start(backend)
        capacity_bytes = backend.capacity_bytes(station.limit_bytes)
        return Answer({"lease": lease.name, "capacity_bytes": capacity_bytes}, stays_open=True)

    return work


def _load(station: Station, request: Request) -> Work:
    lease, slot = _lease_of(station, request), request.number("slot")
    program = _program_of(station, request)

    def work(_: Progress) -> Answer:
        lease.load(slot, program)
        return Answer(None)

    return work


def _evict(station: Station, request: Request) -> Work:
    lease, slot = _lease_of(station, request), request.number("slot")

    def work(_: Progress) -> Answer:
        lease.evict(slot)
        return Answer(None)

    return work


def _keep(station: Station, request: Request) -> Work:
    lease, program = _lease_of(station, request), _program_of(station, request)

    def work(_: Progress) -> Answer:
        if (size_bytes := lease.kept_bytes() + wire.kept_bytes(program)) > station.limit_bytes:
            raise GemmateError(
                f"the server's files would take {size_bytes:,} bytes; "
                f"the agent's limit is {station.limit_bytes:,}"
            )
        lease.files[request["program"]] = program
        return Answer(None)

    return work


def _drop(station: Station, request: Request) -> Work:
    _lease_of(station, request).files.pop(request["program"], None)
    return lambda _: Answer(None)


def _lease_of(station: Station, request: Request) -> Lease:
    name, lease = request["lease"], station.lease
    if lease is None or lease.has_ended or lease.name != name:
        raise Refusal(HTTPStatus.CONFLICT, ENDED)
    return lease


def _program_of(station: Station, request: Request) -> Program:
    if (program := station.program(request["program"])) is None:
        raise Refusal(HTTPStatus.GONE, "it does not hold that program")
    return program


def _contention(request: Request) -> tuple[Traffic, int]:
    try:
        [qos] = qos_levels(request.number("qos"), 1)
        return Traffic(**{key.name: request.number(key.name) for key in fields(Traffic)}), qos
    except GemmateError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None


def _receive_job(
    station: Station, request: Request, linked: Callable[[Program], Container[str]] = lambda _: ()
) -> tuple[Program, IO[bytes]]:
    """The program, and its inputs' bytes."""
    if "lease" not in request.query:
        program = _program_of(station, request)
    elif loaded := _lease_of(station, request).program(request.number("slot")):
        program = loaded
    else:
        raise Refusal(HTTPStatus.CONFLICT, "that slot is empty")
    if request.length_bytes != (size_bytes := wire.ports_bytes(program, "input", linked(program))):
        raise Refusal(
            HTTPStatus.BAD_REQUEST,
            f"the body has {request.length_bytes:,} bytes, and the inputs have {size_bytes:,}",
        )
    body = request.kept.enter_context(SpooledTemporaryFile(_SPOOL_BYTES))  # noqa: SIM115
    request.receive(body, size_bytes)
    body.seek(0)
    return program, body


def _answer(program: Program, done: Execution, **figures: object) -> Answer:
    figures |= {key: value for key, value in vars(done).items() if key != "outputs"}
    return Answer(figures, wire.pack_arrays(program, "output", done.outputs))


def _job(route: str, station: Station, request: Request) -> Work:
    identity = request["device"]
    contention = _contention(request) if route == wire.CONTEND else None
    program, body = _receive_job(station, request)

    def work(progress: Progress) -> Answer:
        backend = station.backend_for(identity)
        check_hardware(program.config, backend.config)
        inputs = wire.read_arrays(program, "input", body)
        if route == wire.POWER:
            return Answer(asdict(backend.measure_power(program, inputs, progress)))
        figures: dict[str, Any] = {}
        if contention:
            contended = backend.contend(program, inputs, *contention)
            done, figures["block_cycles"] = contended.execution, contended.block_cycles
        else:
            execute = backend.check if route == wire.CHECK else backend.execute
            done = execute(program, inputs, progress)
        return _answer(program, done, **figures)

    return work


def _links(request: Request, program: Program) -> dict[str, tuple[int, int]]:
    """For some inputs, the client's number of a job, and the index of one of its outputs."""
    links = {}
    for index, name in enumerate(image_of(program).ports("input")):
        if (key := f"link{index}") in request.query:
            job, _, output = request[key].partition(".")
            links[name] = whole_number(job, key), whole_number(output, key)
    return links


def _submit(station: Station, request: Request) -> Work:
    identity, session = request["device"], request.query.get("session", "")
    job = request.number("job") if "job" in request.query else None
    program, body = _receive_job(station, request, partial(_links, request))
    wanted, image = _links(request, program), image_of(program)
    sizes = {x.port.name: x.size_bytes for x in image.regions if x.port and x.kind == "input"}

    def arrays(linked: Collection[str]) -> dict[str, Array]:
        if len(linked) < len(wanted):
            raise Lost(GONE)
        body.seek(0)
        return wire.read_arrays(program, "input", body, linked)

    def work(progress: Progress) -> Future[Answer]:
        queue, sessions = station.queue_for(identity, program), station.sessions
        after, links = {}, {}
        for name, (source, index) in wanted.items():
            kept = sessions.find(session, source)
            region = kept.outputs[index] if index < len(kept.outputs) else None
            if not region or not region.port or region.size_bytes != sizes[name]:
                raise GemmateError(f"input {name!r} is linked to no output of its size")
            after[name], links[name] = kept.future, Link(kept.number, region.port.name)
        keep = job is not None and sessions.has_room(session, program)
        progress(0, len(image.tasks))  # So the client can give up while the job waits.
        future: Future[Answer] = Future()
        ticket = Ticket(
            future=future,
            program=program,
            arrays=arrays,
            finish=partial(_answer, program, kept=keep),
            after=after,
            links=links,
            keep=keep,
            progress=progress,
        )
        number = queue.submit(ticket)
        if keep and job is not None:
            sessions.keep(session, job, program, future, number)
        return future

    return work


def _session(station: Station, request: Request) -> Work:
    station.sessions.open(name := request["session"], request.release)
    request.connected.callback(station.sessions.end, name)
    return lambda _: Answer(None, stays_open=True)


def _free(station: Station, request: Request) -> Work:
    station.sessions.free(request["session"], request.number("job"))
    return lambda _: Answer(None)


def _find(station: Station, request: Request) -> Work:
    _program_of(station, request)
    return lambda _: Answer(None)


ROUTES: dict[tuple[str, str], Callable[[Station, Request], Work]] = {
    ("PUT", wire.BITSTREAM): _bitstream,
    ("PUT", wire.PROGRAM): _program,
    ("POST", wire.LEASE): _lease,
    ("POST", wire.LOAD): _load,
    ("POST", wire.EVICT): _evict,
    ("POST", wire.KEEP): _keep,
    ("POST", wire.DROP): _drop,
    ("POST", wire.SUBMIT): _submit,
    ("POST", wire.SESSION): _session,
    ("POST", wire.FREE): _free,
    ("POST", wire.FIND): _find,
    **{("POST", x): partial(_job, x) for x in (wire.RUN, wire.CHECK, wire.POWER, wire.CONTEND)},
}
"""Those that take a turn, by method and path."""
BESIDE_JOBS = (
    (wire.LOAD, wire.EVICT),
    (wire.PROGRAM, wire.KEEP, wire.DROP),
    (wire.SESSION, wire.FREE, wire.FIND),
)
"""Those of a group take turns among themselves, while the device and the other groups go on."""
