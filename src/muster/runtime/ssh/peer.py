"""The conductor's line to the replicas on one host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from muster.record.errors import MusterError
from muster.runtime.ssh.replica import Folder, Piece
from muster.runtime.ssh.session import Session

if TYPE_CHECKING:
    from collections.abc import Callable

    from muster.runtime.wire import Message


class Peer:
    """It connects when first called. After a failure, every call fails in the same way."""

    def __init__(self, host: str, connect: Callable[[str], Session]) -> None:
        self.host, self._connect = host, connect
        self.error: MusterError | OSError | None = None
        self._session: Session | None = None

    def call(self, kind: str, name: str, *args: object) -> Any:
        with self._line() as session:
            session.send({"kind": kind, "call": name, "args": args})
            return session.receive()["result"]

    def stream(self, kind: str, name: str, *args: object) -> Iterator[Message]:
        """What the host says before the call's result."""
        with self._line() as session:
            session.send({"kind": kind, "call": name, "args": args})
            while (message := session.receive())["is"] != "result":
                yield message

    def fetch(self, kind: str, wanted: Mapping[str, str | None]) -> Iterator[Piece]:
        return ((message, message["payload"]) for message in self.stream(kind, "send", wanted))

    def put(self, folder: Folder, name: str, before_each_piece: Callable[[], None]) -> None:
        """The next call says whether it arrived."""
        with self._line() as session:
            for head, data in folder.pieces(name):
                before_each_piece()
                session.send({**head, "kind": folder.kind}, data)

    def hang_up(self) -> None:
        if self._session:
            with contextlib.suppress(ValueError):
                self._session.hang_up()

    def close(self) -> None:
        if session := self._session:
            self._session = None
            session.close()

    @contextlib.contextmanager
    def _line(self) -> Iterator[Session]:
        if self.error:
            raise self.error
        try:
            self._session = self._session or self._connect(self.host)
            yield self._session
        except (MusterError, OSError) as error:
            self.error = error
            raise
