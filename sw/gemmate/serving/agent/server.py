"""The agent: a socket, threads for clients, loads and files, and the caller's for the device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from socketserver import BaseServer, ThreadingTCPServer
from typing import Any

from gemmate.devices.remote import wire
from gemmate.serving.access import listen, url_of

from .handler import MAX_REQUESTS, Handler
from .routes import BESIDE_JOBS
from .station import Station
from .turns import Turns

MAX_CONNECTIONS = 128
"""Each has a thread. One more is closed unanswered."""
_STOP_POLL_SECONDS = 0.05
_SWITCH_SECONDS = 0.0002


def share_interpreter() -> None:
    """Or each of the driver's polls would wait 5 ms for a thread that checks a program."""
    sys.setswitchinterval(_SWITCH_SECONDS)


class Agent(ThreadingTCPServer):
    """It listens from the start, so that a taken port is found before the FPGA is touched."""

    daemon_threads = True
    station: Station

    def __init__(self, host: str, port: int, token: str | None) -> None:
        self.token = wire.token_or_default(token)
        self.turns, self.beside = Turns(), dict[str, Turns]()
        for paths in BESIDE_JOBS:
            self.beside |= dict.fromkeys(paths, Turns())
        self._connections = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self.seats = threading.BoundedSemaphore(MAX_REQUESTS)
        BaseServer.__init__(self, (host, port), Handler)  # TCPServer's would make a socket.
        self.socket = listen(
            host, port, self.token, risk="program the FPGA", variable=wire.TOKEN_VARIABLE
        )
        self.server_address, self.url = self.socket.getsockname(), url_of(self.socket)

    def serve(self, station: Station, start: Callable[[], None]) -> None:
        """Until ``turns.stop()`` or a signal, either of which leaves the hardware idle.

        ``start`` opens the device on this thread: PYNQ needs the main one for that, and signals
        arrive there. It can take minutes, so clients are kept waiting meanwhile.
        """
        self.station = station
        threading.Thread(target=self.serve_forever, args=[_STOP_POLL_SECONDS], daemon=True).start()
        for turns in set(self.beside.values()):
            threading.Thread(target=turns.serve, daemon=True).start()
        try:
            start()
            self.turns.serve()
        finally:
            for turns in set(self.beside.values()):
                turns.stop()
            self.shutdown()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connections.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._connections.release()
