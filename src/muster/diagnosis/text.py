"""A log as people really have it, turned into chunks of plain lines."""

from __future__ import annotations

import codecs
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from muster.record.errors import MusterError

CHUNK_BYTES = 256 * 1024  # small enough to stay in the processor's cache
CONTINUED = b"\r"  # starts a piece that belongs to the line before it
_OVERLAP = 512  # of a line that is cut in two, so that no message is lost in the cut
_GZIP = b"\x1f\x8b\x08"
_OTHER_ARCHIVES = (b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"BZh91AY&SY", b"PK\x03\x04")


def read_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """A file that someone hands us, as UTF-8: it may be gzipped, or have been through Windows."""
    try:
        yield from _as_utf8(_unzipped(iter(lambda: stream.read(CHUNK_BYTES), b"")))
    except zlib.error as error:
        raise MusterError(f"its gzip data is damaged ({error})") from None


def tail(path: str, size: int) -> bytes:
    """The end of a file, which need not exist."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size)
    except OSError:
        return b""


def split_blocks(data: bytes) -> Iterator[bytes]:
    return (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))


def chunks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Text cut at line ends. What a progress bar overwrote is on lines of its own."""
    for chunk in _whole_lines(_with_line_feeds(iter(blocks))):
        if b"\xc2" in chunk:  # a log that was copied from a web page has no-break spaces
            chunk = chunk.replace(b"\xc2\xa0", b" ")
        if b"\r" in chunk:
            chunk = chunk[:1] + chunk[1:].replace(b"\r\n", b"\n").replace(b"\r", b"\n" + CONTINUED)
        yield chunk


def uncoloured(text: bytes) -> bytes:
    return re.sub(rb"\x1b\[[0-9;?]*[A-Za-z]", b"", text) if b"\x1b" in text else text


def _unzipped(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    if first.startswith(_OTHER_ARCHIVES):
        raise MusterError("it is compressed, but not with gzip; unpack it, or pipe it to `muster diagnose -`")
    if not first.startswith(_GZIP):
        yield from chain([first], blocks)
        return
    # Unlike the gzip module, this needs no seeking and gives all that there is of a truncated file.
    member = zlib.decompressobj(wbits=31)
    for block in chain([first], blocks):
        while block := block.lstrip(b"\0") if member.eof else block:
            if member.eof:
                member = zlib.decompressobj(wbits=31)
            if plain := member.decompress(block, CHUNK_BYTES):
                yield plain
            block = member.unused_data if member.eof else member.unconsumed_tail
    yield member.flush()


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    if encoding := _wide_encoding(first[:256]):
        for text in codecs.iterdecode(chain([first], blocks), encoding, "replace"):
            yield text.encode()
    else:
        yield from chain([first.removeprefix(codecs.BOM_UTF8)], blocks)


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Where carriage returns alone end the lines. A progress bar would start with one."""
    first = next(blocks, b"")
    returns_only = b"\n" not in first and first.find(b"\r") > 0
    for block in chain([first], blocks):
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if returns_only else block


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Each chunk lacks its final newline, and starts with CONTINUED only if it does continue a line."""
    rest, continued = b"", False
    for block in blocks:
        lines, newline, rest = (rest + block).rpartition(b"\n")
        if newline:
            yield _begin(lines, continued)
            continued = False
        elif len(rest) >= CHUNK_BYTES:
            yield _begin(rest, continued)
            rest, continued = rest[-_OVERLAP:], True
    if rest:
        yield _begin(rest, continued)


def _begin(lines: bytes, continued: bool) -> bytes:
    return CONTINUED + lines if continued else lines.lstrip(CONTINUED)


def line_of(evidence: str, path: str) -> int | None:
    """The number of the first line of a log that holds `evidence`."""
    wanted, lines_before = evidence.encode(errors="replace"), 0
    with open(path, "rb") as file:
        for chunk in map(uncoloured, chunks(iter(lambda: file.read(CHUNK_BYTES), b""))):
            at = chunk.find(wanted)
            before = chunk[: at + 1] if at >= 0 else chunk
            lines_before += before.count(b"\n") + 1 - before.count(CONTINUED)
            if at >= 0:
                return lines_before
    return None
