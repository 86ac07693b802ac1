"""How the hosts of one check talk: a signed line of JSON each way, and gatherings on the first host."""

from __future__ import annotations

import contextlib
import hmac
import json
import socket
import threading
import time
from collections import defaultdict
from typing import Any

CONNECT_SECONDS = 5.0
_LONGEST_MESSAGE = 1 << 20


class Mesh:
    def __init__(self, rank: int, size: int, master: tuple[str, int], secret: str) -> None:
        self.rank, self.size, self.master = rank, size, master
        self._key = secret.encode()
        self._arrivals: dict[str, dict[str, Any]] = defaultdict(dict)
        self._closed: set[str] = set()
        self._changed = threading.Condition()
        self._answering = 0

    def listen(self) -> int:
        """Start answering, on the first host at the job's own rendezvous port. Returns the port."""
        address = ("", self.master[1] if self.rank == 0 else 0)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server(address, family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)
        threading.Thread(target=self._accept, args=[server], daemon=True).start()
        return int(server.getsockname()[1])

    def clock(self, address: tuple[str, int]) -> float:
        """How far this host's clock is ahead of that one's. Raises OSError when it does not answer."""
        samples = []
        for _ in range(3):
            sent = time.time()
            theirs = self._call(address, {}, CONNECT_SECONDS)["time"]
            took = time.time() - sent
            samples.append((took, sent + took / 2 - theirs))
        return float(min(samples)[1])

    def gather(self, topic: str, value: Any, expected: int, patience: float) -> dict[int, tuple[str, Any]]:
        """Each rank's address and value, once `expected` have come or one of them has lost patience."""
        request = {
            "topic": topic,
            "rank": self.rank,
            "value": value,
            "expected": expected,
            "patience": patience,
        }
        if self.rank == 0:
            arrivals = self._arrive(request, "")
        else:
            arrivals = self._call(self.master, request, patience + CONNECT_SECONDS)["arrivals"]
        return {int(rank): (address or self.master[0], value) for rank, (address, value) in arrivals.items()}

    def drain(self) -> None:
        """Let the replies that are under way get out before the process ends."""
        with self._changed:
            self._changed.wait_for(lambda: not self._answering, CONNECT_SECONDS)

    def _arrive(self, request: dict[str, Any], address: str) -> dict[str, Any]:
        topic = request["topic"]
        with self._changed:
            arrivals = self._arrivals[topic]
            if topic not in self._closed:  # all must get the same answer, so a latecomer is not added
                arrivals[str(request["rank"])] = (address, request["value"])
            self._changed.wait_for(
                lambda: topic in self._closed or len(arrivals) >= request["expected"], request["patience"]
            )
            self._closed.add(topic)
            self._changed.notify_all()
            return arrivals

    def _accept(self, server: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._answer, args=server.accept(), daemon=True).start()

    def _answer(self, connection: socket.socket, peer: tuple[str, int]) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(CONNECT_SECONDS)
            request = self._receive(connection)
            with self._changed:
                self._answering += 1
            try:
                arrivals = self._arrive(request, peer[0].removeprefix("::ffff:")) if request else None
                self._send(connection, {"time": time.time(), "arrivals": arrivals})
            finally:
                with self._changed:
                    self._answering -= 1
                    self._changed.notify_all()

    def _call(self, address: tuple[str, int], request: dict[str, Any], timeout: float) -> Any:
        with socket.create_connection(address, CONNECT_SECONDS) as connection:
            connection.settimeout(timeout)
            self._send(connection, request)
            return self._receive(connection)

    def _send(self, connection: socket.socket, message: dict[str, Any]) -> None:
        body = json.dumps(message).encode() + b"\n"
        connection.sendall(self._sign(body) + b" " + body)

    def _receive(self, connection: socket.socket) -> Any:
        with connection.makefile("rb") as stream:
            signature, _, body = stream.readline(_LONGEST_MESSAGE).partition(b" ")
        if not hmac.compare_digest(signature, self._sign(body)):
            raise OSError("something else answered")
        return json.loads(body)

    def _sign(self, body: bytes) -> bytes:
        return hmac.new(self._key, body, "sha256").hexdigest().encode()
