"""One host's copy of a run's output or working copy, and the program that serves it to the conductor.

The host records which files it has exchanged with the conductor, and how they then stood on both sides. So it
can tell what has changed since without comparing clocks or reading the files.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from muster.record import files
from muster.record.layout import Root, RunFolder
from muster.record.plan import Checkpoints
from muster.runtime import transfer, working_copy
from muster.runtime.transfer import SET_ASIDE

if TYPE_CHECKING:
    from muster.runtime.wire import Message

OUTPUT, CODE = "output", "code"
_CHUNK = 4 << 20

Stamp = list[int]  # a file's size, and the times of its content and of its inode
Piece = tuple["Message", bytes]


def stamp(info: os.stat_result) -> Stamp:
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]


class Folder:
    """What both sides do with their own files."""

    def __init__(self, kind: str, path: str, checkpoints: Checkpoints | None = None) -> None:
        self.kind, self.path = kind, path
        self._checkpoints = checkpoints if kind == OUTPUT else None

    def stamps(self) -> dict[str, Stamp]:
        found = working_copy.contents(self.path) if self.kind == CODE else dict(transfer.entries(self.path))
        return {name: stamp(info) for name, info in found.items()}

    def stamp(self, name: str) -> Stamp | None:
        try:
            return stamp(os.lstat(f"{self.path}/{name}"))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def checkpoints(self, names: Iterable[str]) -> list[str]:
        """Those of the files that belong to the job's `checkpoints`."""
        return self._within(self._checkpoints, names) if self._checkpoints else []

    def saves(self, names: Iterable[str]) -> list[str]:
        """The same, or where the job has not said, those that look like checkpoints."""
        return self._within(self._checkpoints or Checkpoints("."), names)

    def _within(self, checkpoints: Checkpoints, names: Iterable[str]) -> list[str]:
        from muster.record.checkpoints import paths

        places = tuple(f"{place}/" for place in paths(checkpoints, self.path))
        return [name for name in names if f"{name}/".startswith(places)]

    def digest(self, name: str) -> str:
        digest = hashlib.sha256()
        for head, data in self.pieces(name):
            digest.update(os.fsencode(head.get("link", "")) + data)
        return digest.hexdigest()

    def pieces(self, name: str) -> Iterator[Piece]:
        """A file as messages for `assemble`; none if it is gone."""
        path = f"{self.path}/{name}"
        if os.path.islink(path) and not self._leads_to_a_file_outside(path):
            yield {"is": "file", "name": name, "link": os.readlink(path)}, b""
            return
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            info, mode = os.fstat(file.fileno()), transfer.permissions(self.path, name)
            head = {"is": "file", "name": name, "mode": mode, "mtime": info.st_mtime_ns}
            while len(data := file.read(_CHUNK)) == _CHUNK:
                yield {**head, "more": True}, data
            yield head, data

    def assemble(self, first: Piece, following: Callable[[], Piece], name: str) -> None:
        """Write the file that begins with this piece, whole or not at all."""
        head, data = first
        if not transfer.is_inside(name):
            raise ValueError(f"{name!r} is outside {self.path}")
        with transfer.replacing(f"{self.path}/{name}") as draft:
            if "link" in head:
                os.symlink(head["link"], draft)
                return
            with transfer.create(draft, head["mode"]) as file:
                file.write(data)
                while head.get("more"):
                    head, data = following()
                    file.write(data)
            os.utime(draft, ns=(time.time_ns(), head["mtime"]))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            transfer.remove(self.path, name)

    def set_aside(self, names: Iterable[str], attempt: int) -> None:
        """Take files out of the job's sight without losing them."""
        for name in filter(self.stamp, names):
            place = f"{self.path}/{SET_ASIDE}/attempt-{attempt}/{name}"
            os.makedirs(f"{self.path}/{SET_ASIDE}", 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.replace(f"{self.path}/{name}", place)
            transfer.remove(self.path, name)

    def _leads_to_a_file_outside(self, link: str) -> bool:
        """Such a link in the output stands for its content, which no other host has."""
        is_inside = os.path.realpath(link).startswith(f"{os.path.realpath(self.path)}/")
        return self.kind == OUTPUT and os.path.isfile(link) and not is_inside


class Replica(Folder):
    """The host's side. `run` is the host's own folder for the run."""

    def __init__(
        self, kind: str, path: str, run: str, host: str, checkpoints: dict[str, Any] | None = None
    ) -> None:
        super().__init__(kind, path, Checkpoints(**checkpoints) if checkpoints else None)
        self.run = RunFolder(run)
        self._record = self.run.exchanged(host, kind)
        if not os.path.isdir(path):  # a restart may have wiped the disk, which is no change by the run
            self._forget()
        record = files.read_json(self._record)
        self._is_new = not record
        # By name, the stamp here and the conductor's. The latter is None where its file is another.
        self.exchanged: dict[str, list[Stamp | None]] | None = record["files"] if record else None

    def mark(self, name: str) -> None:
        self._make()
        files.write_bytes(f"{self.path}/{name}", b"")

    def unmark(self, name: str) -> None:
        os.unlink(f"{self.path}/{name}")

    def sees(self, mark: str) -> bool:
        return files.exists(f"{self.path}/{mark}")

    def flush(self) -> None:
        """Its answer says that the files sent before it are written."""

    def begin(self, archive: str | None) -> None:
        """Make it ready for tasks. What is here before the run is not the run's, checkpoints excepted."""
        copy = working_copy.WorkingCopy(self.run)
        was_there = bool(copy.state)  # as where a host that shares this disk had the run before
        if archive:
            transfer.protect_code(Root(os.path.dirname(os.path.dirname(archive))))
            copy.fill(archive)
        self._make()
        if self.exchanged is None:
            stamps = {} if self.path == self.run.output else self.stamps()
            for name in copy.written() if archive and was_there else self.checkpoints(list(stamps)):
                stamps.pop(name, None)
            self.agree({name: [own, None] for name, own in stamps.items()})

    def changes(self) -> Message:
        """What differs from the last exchange, with None for a file that is gone."""
        now, exchanged = self.stamps(), self.exchanged or {}
        changed: dict[str, Stamp | None] = {name: None for name in exchanged if name not in now}
        changed.update({name: own for name, own in now.items() if own != exchanged.get(name, [None])[0]})
        theirs = {name: stamps[1] for name, stamps in exchanged.items() if stamps[1]}
        return {
            "changed": changed,
            "checkpoints": self.checkpoints(changed),
            "theirs": theirs,
            "new": self._is_new,
        }

    def unsent_saves(self) -> list[str]:
        written = [name for name, now in self.changes()["changed"].items() if now]
        return self.saves(written) if written else []

    def agree(self, pairs: Mapping[str, list[Stamp | None]]) -> None:
        exchanged = {**(self.exchanged or {}), **pairs}
        self.exchanged = {name: stamps for name, stamps in exchanged.items() if stamps[0]}
        files.make_folder(os.path.dirname(self._record))
        files.write_json(self._record, {"files": self.exchanged}, mode=files.PRIVATE_MODE)

    def adopt(self, theirs: Mapping[str, Stamp | None]) -> None:
        """These files now stand as the conductor's do."""
        self.agree({name: [self.stamp(name), other] for name, other in theirs.items()})

    def remove_copies(self) -> None:
        """Remove the files that the conductor has too."""
        exchanged = self.exchanged or {}
        self.remove([name for name, own in self.stamps().items() if own == exchanged.get(name, [None])[0]])
        self._forget()

    def remove_working_copy(self) -> None:
        import shutil

        if not os.path.exists(self.run.state):  # which only the conductor's own folder has
            shutil.rmtree(self.run.work, ignore_errors=True)
            self._forget()

    def _make(self) -> None:
        files.make_folder(self.run.path)
        if self.kind == CODE:
            working_copy.WorkingCopy(self.run).make_folder()
        os.makedirs(self.path, exist_ok=True)

    def _forget(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._record)


def _read() -> Piece:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message = json.loads(line)
    if len(data := sys.stdin.buffer.read(message["payload"])) < message["payload"]:
        raise EOFError
    return message, data


def _write(message: Message, data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps({**message, "payload": len(data)}).encode() + b"\n" + data)
    sys.stdout.buffer.flush()


def _send(replica: Replica, wanted: Mapping[str, str | None]) -> None:
    """Each file, unless it has the digest that is given for it."""
    for name, digest in wanted.items():
        if digest and digest == replica.digest(name):
            _write({"is": "same", "name": name})
            continue
        for head, data in replica.pieces(name):
            _write(head, data)


def _watch(replicas: Iterable[Replica]) -> None:
    """Name the saves that only this host has, whenever they change, until the input ends."""
    import select

    told, pause = None, 0.0
    while not select.select([sys.stdin], [], [], pause)[0]:
        began = time.monotonic()
        held = {replica.kind: replica.unsent_saves() for replica in replicas}
        if held != told:
            _write({"is": "holds", "names": (told := held)})
        pause = max(0.2, 50 * (time.monotonic() - began))


def main(args: list[Message]) -> int:
    """Any error ends the program, and its last line tells the conductor why."""
    replicas = {settings["kind"]: Replica(**settings) for settings in args}
    calls: dict[str, Callable[..., object]] = {"send": _send, "watch": lambda _: _watch(replicas.values())}
    with contextlib.suppress(EOFError):
        while True:
            message, data = _read()
            replica = replicas[message["kind"]]
            if message.get("is") == "file":
                replica.assemble((message, data), _read, message["name"])
            else:
                call = calls.get(message["call"]) or getattr(Replica, message["call"])
                _write({"is": "result", "result": call(replica, *message["args"])})
    return 0
