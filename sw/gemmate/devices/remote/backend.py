"""Runs programs on an agent's device. Each is sent once, and again only if the agent drops it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Mapping
from dataclasses import asdict
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from gemmate.devices.backend import Backend, Contended, Execution, Lost, Progress, qos_levels
from gemmate.devices.bitstream import Bitstream, read_files
from gemmate.devices.engine import Engine
from gemmate.devices.power import Power
from gemmate.program.program import Image, Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config, config_from_dict
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.job import fingerprint
from gemmate_hw.spec.traffic import Traffic

from . import wire
from .client import Client, Query, Refused, Reply
from .engine import RemoteEngine

_T = TypeVar("_T")
_UPLOADS = 8
"""Another client's program may push this one out before it has run."""


class _Served(NamedTuple):
    """What an agent says of its device. Without a bitstream, there is no config."""

    kind: str
    limit_bytes: int
    identity: str = ""
    config: Config | None = None
    board: str | None = None
    power_rails: tuple[str, ...] = ()


class RemoteBackend(Backend):
    """It holds no connection between jobs."""

    _digests: ClassVar[WeakKeyDictionary[Image, str]] = WeakKeyDictionary()

    def __init__(self, url: str, token: str | None, bitstream: Bitstream | None) -> None:
        self._client = Client(url, token)
        served = self._client.ask("GET", wire.DEVICE, self._served)
        self.kind, self.limit_bytes = served.kind, served.limit_bytes
        if bitstream and bitstream.digest != served.identity:
            served = self._send_bitstream(bitstream)
        if served.config is None:
            raise Lost(f"{url} has no bitstream yet; give one with --bitstream FILE.bit")
        self.config, self.identity = served.config, served.identity
        self.board, self.power_rails = served.board, served.power_rails

    def execute(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        return self._job(wire.RUN, program, inputs, _execution, progress)

    def check(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        return self._job(wire.CHECK, program, inputs, _execution, progress)

    def engine(self) -> Engine:
        return RemoteEngine(self, self._client)

    def share(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        progress: Progress | None,
        linked: Container[str] = (),
        **options: object,
    ) -> tuple[Execution, bool]:
        """Run a job beside others. It also says whether the agent has kept the outputs."""

        def read(program: Program, reply: Reply) -> tuple[Execution, bool]:
            return _execution(program, reply), bool(reply.result["kept"])

        return self._job(wire.SUBMIT, program, inputs, read, progress, linked, **options)

    def introduce(self, program: Program) -> None:
        """Send a program, unless the agent has it."""
        self._naming(
            program, lambda x: self._client.ask("POST", wire.FIND, lambda _: None, query=x)
        )

    def measure_power(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Power:
        return self._job(
            wire.POWER, program, inputs, lambda _, reply: Power(**reply.result), progress
        )

    def contend(
        self, program: Program, inputs: Mapping[str, Array], traffic: Traffic, qos: int = 0
    ) -> Contended:
        def read(program: Program, reply: Reply) -> Contended:
            blocks = tuple(map(int, reply.result["block_cycles"]))
            return Contended(_execution(program, reply), blocks)

        qos_levels(qos, self.config.memory_ports)
        return self._job(wire.CONTEND, program, inputs, read, None, (), **asdict(traffic), qos=qos)

    def close(self) -> None:
        """The agent keeps the programs, for the next client."""

    def _served(self, reply: Reply) -> _Served:
        said = reply.result
        served = _Served(str(said["kind"]), int(said["limit_bytes"]))
        if said["config"] is None:
            return served
        try:
            config = config_from_dict(said["config"])
        except GemmateError:
            config = None
        if config is None or fingerprint(config) != said["fingerprint"]:
            raise GemmateError(
                f"{self._client.url} runs a release of Gemmate with other configs or another "
                "instruction encoding; install the same release at both ends"
            )
        return served._replace(
            identity=str(said["identity"]),
            config=config,
            board=said["board"] and str(said["board"]),
            power_rails=tuple(map(str, said["power_rails"])),
        )

    def _send_bitstream(self, bitstream: Bitstream) -> _Served:
        files = read_files(bitstream.path)
        sizes = {suffix.lstrip("."): len(data) for suffix, data in files.items()}
        body = self._within_limit("the bitstream", b"".join(files.values()))
        query = {"digest": bitstream.digest, **sizes}
        return self._client.ask("PUT", wire.BITSTREAM, self._served, query=query, body=body)

    def _job(
        self,
        route: str,
        program: Program,
        inputs: Mapping[str, Array],
        read: Callable[[Program, Reply], _T],
        progress: Progress | None,
        linked: Container[str] = (),
        **options: object,
    ) -> _T:
        body = self._within_limit("the input", wire.pack_arrays(program, "input", inputs, linked))

        def ask(naming: Query) -> _T:
            return self._client.ask(
                "POST",
                route,
                lambda reply: read(program, reply),
                query={**naming, "device": self.identity, **options},
                body=body,
                progress=progress,
            )

        return self._naming(program, ask)

    def _naming(self, program: Program, ask: Callable[[Query], _T]) -> _T:
        """Make a request that names a program, and send that if the agent lacks it."""
        known = self._digests.get(image_of(program))
        digest, packed = (known, b"") if known else self._pack(program)
        for _ in range(_UPLOADS):
            try:
                return ask({"program": digest})
            except Refused as refusal:
                if refusal.status != HTTPStatus.GONE:
                    raise
            self._put(digest, packed := packed or self._packed(program))
        return ask({"program": digest})

    def _put(self, digest: str, packed: bytes) -> None:
        self._client.ask("PUT", wire.PROGRAM, lambda _: None, query={"digest": digest}, body=packed)

    def _pack(self, program: Program) -> tuple[str, bytes]:
        packed = self._packed(program)
        self._digests[image_of(program)] = digest = hashlib.sha256(packed).hexdigest()
        return digest, packed

    def _packed(self, program: Program) -> bytes:
        with TemporaryDirectory(prefix="gemmate-") as folder:
            program.save(path := Path(folder, "program.gmx"))
            return self._within_limit("the program", path.read_bytes())

    def _within_limit(self, what: str, body: bytes) -> bytes:
        if len(body) > self.limit_bytes:
            raise GemmateError(
                f"{what} has {len(body):,} bytes, and {self._client.url} takes at most "
                f"{self.limit_bytes:,}; start it with a higher --limit-mib"
            )
        return body


def _execution(program: Program, reply: Reply) -> Execution:
    said = reply.result
    return Execution(
        wire.read_arrays(program, "output", reply.rest),
        None if said["cycles"] is None else int(said["cycles"]),
        {str(name): int(count) for name, count in said["counters"].items()},
        tuple(map(int, said["mark_cycles"])),
        int(said["core"]),
        None if said["start_cycle"] is None else int(said["start_cycle"]),
    )
