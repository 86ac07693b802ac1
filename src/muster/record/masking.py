"""Keeps secrets out of copies of a run's files, even when the job itself wrote one there.

A secret's value is not stored, so whoever copies later may not have it. For them the conductor notes where in
the output it found one.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from muster.record import copies, secrets, store
from muster.record.copies import Span
from muster.record.layout import RunFolder
from muster.record.plan import Plan
from muster.record.stamps import Stamp, stamp

CREDENTIALS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
CHUNK = 1 << 22

# A short value turns up in files by chance, and masking it would damage them. So it counts only as a word of
# its own in text, and one that would not be masked in a log does not count.
SHORTEST_WORD = 4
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
        sure = [*values.values(), *(value for value in credentials if len(value) >= SHORTEST_UNDECLARED)]
        forms = {form for value in sure for form in _forms(value) if len(form) >= SHORTEST_WORD}
        self._in_files = sorted(forms)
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
        masked = bytearray(data)
        for offset, length in self._find(data):
            masked[offset : offset + length] = b"*" * length
        return bytes(masked)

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
        overlap = max(map(len, self._in_files)) + 1
        start, window = 0, b""
        for chunk in copies.plain_chunks(path, CHUNK):
            start, window = start + len(window[:-overlap]), window[-overlap:] + chunk
            yield from ((start + offset, length) for offset, length in self._find(window))

    def _find(self, data: bytes) -> Iterator[Span]:
        for value in self._in_files:
            if len(value) >= SHORTEST_SECRET:
                at = -1
                while (at := data.find(value, at + 1)) >= 0:
                    yield at, len(value)
            elif b"\0" not in data:
                words = re.finditer(rb"(?<![\w.])%s(?!\w|\.\d)" % re.escape(value), data)
                yield from ((word.start(), len(value)) for word in words)


def _forms(value: str) -> set[bytes]:
    """As it is, and as programs write it into JSON, a URL or an Authorization header."""
    raw = os.fsencode(value)
    escaped = (json.dumps(value, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False))
    forms = {raw.strip(), *map(os.fsencode, escaped), urllib.parse.quote(raw, safe="").encode()}
    forms.update(line.strip() for line in raw.splitlines() if len(line.strip()) >= SHORTEST_UNDECLARED)
    # Base64 spells it in three ways, by what comes before it. These are the groups that it fills alone.
    encoded = (base64.b64encode(raw[skip : len(raw) - (len(raw) - skip) % 3]) for skip in range(3))
    return forms | {form for form in encoded if len(form) >= 2 * SHORTEST_SECRET}


def _stamp(path: Path, name: str) -> Stamp | None:
    found = stamp(path.parent, path.name)
    return found and Stamp(name, found.size, found.mtime)


def _newest(run: RunFolder) -> SecretPlaces | None:
    noted = (store.load(SecretPlaces, run.attempt(n).secret_places) for n in reversed(run.attempts()))
    return next(filter(None, noted), None)
