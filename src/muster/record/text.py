"""Opens users' files however they were saved: gzipped, with a byte-order mark, or in UTF-16."""

from __future__ import annotations

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from muster.record.errors import MusterError


def _windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("muster.cp1252", _windows_text)


@contextmanager
def open_bytes(path: Path, offset: int = 0) -> Iterator[IO[bytes]]:
    with open(path, "rb") as file:
        if offset:  # a pipe cannot seek
            file.seek(offset)
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            yield cast("IO[bytes]", gzip.GzipFile(fileobj=file))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise MusterError(f"{path}: damaged gzip data: {error}") from None


@contextmanager
def open_text(path: Path, offset: int = 0) -> Iterator[IO[str]]:
    """Every kind of line ending, a progress bar's included, reads as a newline."""
    with open_bytes(path, offset) as file:
        start = cast(io.BufferedReader, file).peek(4)[:4]
        if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            encoding, errors = "utf-16", "replace"
        elif start[1::2] == b"\0\0" and all(start[::2]):
            encoding, errors = "utf-16-le", "replace"
        else:
            encoding, errors = "utf-8-sig", "muster.cp1252"
        with io.TextIOWrapper(file, encoding, errors) as text:
            yield text
