"""Copies of a run's files: whole or absent, masked, and no more readable than their sources."""

from __future__ import annotations

import gzip
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

Span = tuple[int, int]  # an offset and a length
_CHUNK = 1 << 20


def without_group(mode: int) -> int:
    """For a copy in another group, whose members may do only what everyone may."""
    return mode & (0o707 | (mode & 0o007) << 3)


@contextmanager
def replacing(target: Path, mode: int, group: int | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `target` once it is written. `mode` is meant for `group`."""
    draft = target.with_name(f".muster-copy-{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            status = os.fstat(file.fileno())
            if status.st_gid != group and without_group(status.st_mode & 0o777) != status.st_mode & 0o777:
                os.fchmod(file.fileno(), without_group(status.st_mode & 0o777))
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def copy(source: Path, target: Path, mode: int, spans: Sequence[Span] = ()) -> None:
    """With the source's time, and with asterisks in `spans`, which count in `plain_chunks`."""
    with open(source, "rb") as original:
        status = os.fstat(original.fileno())
        with replacing(target, mode, status.st_gid) as file:
            if not spans:
                shutil.copyfileobj(original, file, _CHUNK)
            elif _is_gzip(source):
                with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as zipped:
                    zipped.writelines(_starred(source, spans))
            else:
                file.writelines(_starred(source, spans))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def plain_chunks(path: Path, size: int) -> Iterator[bytes]:
    """A file's bytes; of a gzip file, as much as can be unpacked."""
    damage = suppress(EOFError, gzip.BadGzipFile, zlib.error)
    with damage, gzip.open(path) if _is_gzip(path) else open(path, "rb") as file:
        yield from iter(lambda: file.read1(size), b"")


def _is_gzip(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


def _starred(path: Path, spans: Sequence[Span]) -> Iterator[bytes]:
    waiting, start = sorted(set(spans), reverse=True), 0
    for chunk in map(bytearray, plain_chunks(path, _CHUNK)):
        end, unfinished = start + len(chunk), []
        while waiting and waiting[-1][0] < end:
            offset, length = waiting.pop()
            here = min(length, end - offset)
            chunk[offset - start : offset - start + here] = b"*" * here
            unfinished += [(end, length - here)] if here < length else []
        waiting += unfinished
        start = end
        yield bytes(chunk)


def make_folders(root: Path, modes: Mapping[str, int]) -> None:
    """Make the folders for files with these names and modes, each open only to those who may read in it."""
    folders: dict[Path, int] = {}
    for name, mode in modes.items():
        for folder in list(Path(name).parents)[:-1]:
            folders[folder] = folders.get(folder, 0o700) | (mode & 0o044) | (mode & 0o044) >> 2

    def make(folder: Path) -> None:
        try:
            (root / folder).mkdir(folders.get(folder, 0o777), parents=folder not in folders, exist_ok=True)
        except FileNotFoundError:
            make(folder.parent)
            (root / folder).mkdir(folders[folder], exist_ok=True)

    for folder in [*sorted(folders, reverse=True), Path()]:
        make(folder)
