"""How the hosts of one check talk: a signed line of JSON each way. The first host holds what they share."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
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
        self._notes: dict[str, str] = {}
        self._left: socket.socket | None = None
        self._changed = threading.Condition()
        self._answering = 0

    @classmethod
    def of_this_task(cls) -> Mesh:
        env = os.environ
        master = (env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        return cls(int(env["NODE_RANK"]), int(env["NNODES"]), master, env["MUSTER_CHECK_SECRET"])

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

    def note(self, key: str, patience: float = 0, **change: str | int) -> str | None:
        """The text under `key`, once there is one. `put=TEXT` or `add=NUMBER` changes it first."""
        request = {"key": key, "patience": patience, **change}
        text: str | None = self._call(self.master, request, patience + CONNECT_SECONDS)["note"]
        return text

    def join_ring(self, address: tuple[str, int], patience: float) -> tuple[socket.socket, socket.socket]:
        """Plain connections from the host before this one, and to the next, which is at `address`."""
        right = socket.create_connection(address, CONNECT_SECONDS)
        self._send(right, {"ring": True})
        self._receive(right)
        # Nobody may send data before all have read their reply, or it would be read along with that.
        if len(self.gather("ring", None, self.size, patience)) < self.size or not self._left:
            raise OSError("a host did not join")
        for side in (self._left, right):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._left, right

    def key_for(self, purpose: str) -> str:
        """64 bits in hexadecimal that are the same on every host, and do not give the secret away."""
        return self._sign(purpose.encode())[:16].decode()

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

    def _look_up(self, request: dict[str, Any]) -> str | None:
        key = request["key"]
        with self._changed:
            if "add" in request:
                self._notes[key] = str(int(self._notes.get(key, 0)) + request["add"])
            elif "put" in request:
                self._notes[key] = request["put"]
            if request.keys() & {"add", "put"}:
                self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._notes, request["patience"])
            return self._notes.get(key)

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
                reply: dict[str, Any] = {"time": time.time()}
                if "topic" in request:
                    reply["arrivals"] = self._arrive(request, peer[0].removeprefix("::ffff:"))
                elif "key" in request:
                    reply["note"] = self._look_up(request)
                elif "ring" in request:
                    self._left = connection.dup()
                self._send(connection, reply)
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
