"""Keeps secrets out of what leaves the machine, even when the job itself wrote one into a file."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

CREDENTIALS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
CHUNK = 1 << 22

# Shorter values turn up in files by chance, and masking them would damage those files.
SHORTEST_SECRET = 6
SHORTEST_UNDECLARED = 16


class Mask:
    def __init__(self, declared: Iterable[str], environ: Mapping[str, str]) -> None:
        names = {name.removesuffix("?") for name in declared}
        secrets = {environ.get(name, "") for name in names}
        credentials = {environ.get(name, "") for name in CREDENTIALS}
        self._in_text = sorted((secrets | credentials) - {""}, key=len, reverse=True)
        self._in_files = [
            os.fsencode(value)
            for value in self._in_text
            if len(value) >= (SHORTEST_SECRET if value in secrets else SHORTEST_UNDECLARED)
        ]

    def text(self, text: str) -> str:
        for value in self._in_text:
            # An error about a bad header quotes it with repr().
            text = text.replace(value, "***").replace(repr(value)[1:-1], "***")
        return text

    def file(self, path: Path, scratch: str) -> Path:
        """The file itself, or a copy in `scratch` with as many asterisks as each secret had bytes."""
        spans = list(self._spans(path))
        if not spans:
            return path
        with open(path, "rb") as original, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
            shutil.copyfileobj(original, copy)
            for offset, length in spans:
                copy.seek(offset)
                copy.write(b"*" * length)
        shutil.copymode(path, copy.name)
        return Path(copy.name)

    def _spans(self, path: Path) -> Iterator[tuple[int, int]]:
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
