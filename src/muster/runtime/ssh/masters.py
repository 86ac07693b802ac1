"""A dispatcher's connection to each host. Its conductors share them, and they end with it."""

from __future__ import annotations

import ast
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from muster.record.errors import MusterError, Unreachable
from muster.record.hostlist import compress
from muster.record.progress import Launch
from muster.record.store import Store
from muster.runtime import bundle
from muster.runtime.control import HostsUnreachable
from muster.runtime.ssh import survey
from muster.runtime.ssh.session import Session

if TYPE_CHECKING:
    from muster.runtime.wire import Message

_AT_ONCE = 64
_TURNED_AWAY = ("kex_exchange_identification", "Connection closed", "Connection reset")  # as by MaxStartups


class Masters:
    def __init__(self, store: Store, launch: Launch) -> None:
        self.store, self.hosts = store, launch.hosts
        self.sessions: list[Session] = []
        self.sockets = tempfile.mkdtemp(prefix="muster-", dir="/tmp")  # short, as a socket's path must be

    def __enter__(self) -> Masters:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self.sessions:
            session.hang_up()
        deadline = time.monotonic() + 2
        for session in self.sessions:
            session.close(max(deadline - time.monotonic(), 0))
        shutil.rmtree(self.sockets, ignore_errors=True)

    def facts(self) -> dict[str, Any]:
        runtime = f"{self.store.submission.cluster.root}/runtime/{bundle.digest()}"
        return {"sockets": self.sockets, "runtime": runtime}

    def survey(self, question: Message) -> dict[str, Message]:
        bundle.digest()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            replies = dict(zip(self.hosts, pool.map(lambda host: self._ask(host, question), self.hosts)))
        failures = {host: reply for host, reply in replies.items() if isinstance(reply, MusterError)}
        if unreachable := [host for host, error in failures.items() if isinstance(error, Unreachable)]:
            others = f" (nor {compress(unreachable[1:])})" if unreachable[1:] else ""
            raise HostsUnreachable(f"{failures[unreachable[0]]}{others}", unreachable)
        for error in failures.values():
            raise error
        return {host: reply for host, reply in replies.items() if isinstance(reply, dict)}

    def _ask(self, host: str, question: Message) -> Message | MusterError:
        if host == self.store.submission.head:
            return survey.answer(question)
        try:
            session = self._connect(host, question)
            self.sessions.append(session)
            reply = session.receive()
            if reply["is"] == "no code":
                with open(
                    self.store.folder.root.code(os.path.basename(question["code"])) + ".tar.gz", "rb"
                ) as file:
                    session.send({}, file.read())
                reply = session.receive()
        except MusterError as error:
            return error
        return dict(ast.literal_eval(reply["payload"].decode()))

    def _connect(self, host: str, question: Message, tries: int = 3) -> Session:
        cluster = self.store.submission.cluster
        assert cluster.root
        options = [
            "BatchMode=yes",
            "ControlMaster=yes",
            "ControlPersist=no",
            f"ControlPath={self.sockets}/%C",
        ]
        try:
            return Session(host, cluster.python, cluster.root, "survey", options, [question])
        except Unreachable as error:
            if tries == 1 or not any(sign in str(error) for sign in _TURNED_AWAY):
                raise
        time.sleep(0.2 + os.urandom(1)[0] / 256)
        return self._connect(host, question, tries - 1)
