"""Reads a file as what it holds, and writes it again in the same format with that content altered.

A plain or gzip file is one part. A zip file, as `torch.save` and `numpy.savez` write, has a part for each
member's name and one for its data.
"""

from __future__ import annotations

import functools
import gzip
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

Part = Iterable[bytes]
CHUNK = 1 << 22
_ALIGNMENT = 64  # PyTorch maps tensors straight from the file
_DAMAGE = (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error)


def parts(path: Path) -> Iterator[Part]:
    """Of a damaged file, as much as can be unpacked. Read each part before asking for the next."""
    if archive := _open_zip(path):
        with archive:
            for member in archive.infolist():
                yield [member.filename.encode()]
                del member.CRC  # else a wrong one hides the member's last bytes
                yield _chunks(functools.partial(archive.open, member))
    else:
        yield _chunks(lambda: gzip.open(path) if _is_gzip(path) else open(path, "rb"))  # noqa: SIM115


def rewrite(path: Path, altered: Iterator[Part], file: IO[bytes]) -> None:
    """`altered` takes the place of the file's `parts`, and each is as long as it was."""
    if archive := _open_zip(path):
        with archive, zipfile.ZipFile(file, "w") as target:
            for member in archive.infolist():
                name = b"".join(next(altered)).decode(errors="replace")
                _add(target, _like(member, name), next(altered), file.tell())
    elif _is_gzip(path):
        with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as zipped:
            zipped.writelines(next(altered))
    else:
        file.writelines(next(altered))


def _chunks(opened: Callable[[], Any]) -> Iterator[bytes]:
    with suppress(*_DAMAGE), opened() as file:
        yield from iter(lambda: file.read1(CHUNK), b"")


def _starts_with(path: Path, magic: bytes) -> bool:
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic


def _is_gzip(path: Path) -> bool:
    return _starts_with(path, b"\x1f\x8b\x08")


def _open_zip(path: Path) -> zipfile.ZipFile | None:
    """None also for one that not every Python can unpack: it is cut short, encrypted, or not deflated."""
    if not _starts_with(path, b"PK\x03\x04"):
        return None
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if all(member.compress_type in methods and not member.flag_bits & 0x61 for member in archive.infolist()):
        return archive
    archive.close()
    return None


def _like(member: zipfile.ZipInfo, name: str) -> zipfile.ZipInfo:
    new = zipfile.ZipInfo(name, member.date_time)
    new.compress_type, new.file_size = member.compress_type, member.file_size
    new.create_system, new.external_attr = member.create_system, member.external_attr
    return new


def _add(archive: zipfile.ZipFile, member: zipfile.ZipInfo, data: Part, offset: int) -> None:
    is_large = member.file_size >= 1 << 30
    if member.compress_type == zipfile.ZIP_STORED:
        header = 30 + len(member.filename.encode()) + 4 + 20 * is_large  # with the padding's and Zip64's
        padding = -(offset + header) % _ALIGNMENT
        member.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
    with archive.open(member, "w", force_zip64=is_large) as file:
        file.writelines(data)
