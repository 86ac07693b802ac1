"""Keeps secrets out of copies of a run's files, even when the job itself wrote one there.

A secret's value is not stored, so whoever copies later may not have it. For them the conductor notes where in
the output it found one.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from muster.record import secrets, store
from muster.record.copies import Span
from muster.record.layout import RunFolder
from muster.record.plan import Plan
from muster.record.stamps import Stamp, stamp

CREDENTIALS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
CHUNK = 1 << 22

# Shorter values turn up in files by chance, and masking them would damage those files.
SHORTEST_SECRET = 6
SHORTEST_UNDECLARED = 16
_MOST_SEARCHED = 512 << 20  # bytes, while the run still holds its GPUs
_MOST_FILES = 10_000


@dataclass
class Searched:
    stamp: Stamp
    spans: list[list[int]]


@dataclass
class SecretPlaces:
    names: list[str]  # the variables that the tasks had
    files: list[Searched] = field(default_factory=list)


class Mask:
    def __init__(self, plan: Plan, environ: Mapping[str, str], run: Path | None = None) -> None:
        """With `run`, it also uses what that run's conductor noted."""
        values = secrets.masked(plan, environ)
        credentials = {environ.get(name, "") for name in CREDENTIALS}
        self._in_text = sorted({*values.values(), *credentials} - {""}, key=len, reverse=True)
        self._in_files = [
            os.fsencode(value)
            for value in self._in_text
            if len(value) >= (SHORTEST_SECRET if value in values.values() else SHORTEST_UNDECLARED)
        ]
        own = [*plan.secrets, *(name for service in plan.services for name in service.secrets or ())]
        given = {*secrets.names(own), *secrets.passed(plan, environ)}
        self.names = sorted(given.intersection(values))
        noted = _newest(RunFolder(str(run))) if run else None
        needed = noted.names if noted else [name for name in own if not name.endswith("?")]
        self.unset = sorted({name for name in needed if name not in values})
        self._noted = {each.stamp.name: each for each in noted.files} if noted else {}

    @property
    def is_empty(self) -> bool:
        return not self._in_files

    def text(self, text: str) -> str:
        for value in self._in_text:
            # An error about a bad header quotes it with repr().
            text = text.replace(value, "***").replace(repr(value)[1:-1], "***")
        return text

    def data(self, data: bytes) -> bytes:
        for value in self._in_files:
            data = data.replace(value, b"*" * len(value))
        return data

    def covers(self, path: Path, name: str) -> bool:
        """Whether `spans` would find every secret in this file. `name` is the one that it was noted under."""
        return not self.unset or self._recall(path, name) is not None

    def spans(self, path: Path, name: str = "") -> list[Span]:
        return [*(self._recall(path, name) or ()), *self._search(path)]

    def places(self, files: Iterable[tuple[str, Path]]) -> SecretPlaces:
        """Search as many of these files as a few seconds allow, the smallest first."""
        stamped = [(found, path) for name, path in files if (found := _stamp(path, name))]
        stamped.sort(key=lambda pair: pair[0].size)
        places, budget = SecretPlaces(self.names), _MOST_SEARCHED
        for found, path in stamped[:_MOST_FILES]:
            if (budget := budget - found.size) >= 0:
                with contextlib.suppress(OSError):
                    places.files.append(Searched(found, [*map(list, self._search(path))]))
        return places

    def _recall(self, path: Path, name: str) -> list[Span] | None:
        noted = self._noted.get(name)
        if noted and noted.stamp.matches(_stamp(path, name)):
            return [(offset, length) for offset, length in noted.spans]
        return None

    def _search(self, path: Path) -> Iterator[Span]:
        if not self._in_files:
            return
        overlap = max(map(len, self._in_files)) - 1
        with open(path, "rb") as file:
            for start in range(0, os.fstat(file.fileno()).st_size, CHUNK):
                file.seek(start)
                window = file.read(CHUNK + overlap)
                for value in self._in_files:
                    at = -1
                    while (at := window.find(value, at + 1)) >= 0:
                        yield start + at, len(value)


def _stamp(path: Path, name: str) -> Stamp | None:
    found = stamp(path.parent, path.name)
    return found and Stamp(name, found.size, found.mtime)


def _newest(run: RunFolder) -> SecretPlaces | None:
    noted = (store.load(SecretPlaces, run.attempt(n).secret_places) for n in reversed(run.attempts()))
    return next(filter(None, noted), None)
