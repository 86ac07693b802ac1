"""Atomic JSON files. Run folders live on NFS and Lustre, so there are no locks: only rename and link."""

from __future__ import annotations

import json
import os

from muster.record.errors import MusterError
from muster.record.version import FORMAT

TYPE_CHECKING = False  # keepers import this module, and `typing` would slow every one of them
if TYPE_CHECKING:
    from typing import Any

    StrPath = str | os.PathLike[str]


# Whatever the umask, only the owner may write Muster's files: one can stop a run, and another is its code.
FILE_MODE, FOLDER_MODE = 0o644, 0o755
_USUAL_SIZE = 1 << 14


def make_folder(path: str) -> None:
    """Unlike `os.makedirs`, it gives the mode to the missing parents too."""
    parent = os.path.dirname(path)
    if parent and not os.path.lexists(parent):
        make_folder(parent)
    os.makedirs(path, FOLDER_MODE, exist_ok=True)


def opener(path: StrPath, flags: int) -> int:
    return os.open(path, flags, FILE_MODE)


def write_bytes(path: StrPath, data: bytes, *, exclusive: bool = False) -> bool:
    """Put `data` at `path` whole or not at all. With `exclusive`, say whether this call created it."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "wb", opener=opener) as file:
            file.write(data)
        (os.link if exclusive else os.replace)(draft, path)
    except FileExistsError:
        return False
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)
    return True


def write_json(path: StrPath, record: dict[str, Any], *, exclusive: bool = False) -> bool:
    return write_bytes(path, json.dumps({"format": FORMAT, **record}).encode() + b"\n", exclusive=exclusive)


def read_json(path: StrPath) -> dict[str, Any] | None:
    """The record at `path`, or None when it is absent or damaged."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # `open` would double the system calls of a `status`
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data = os.read(descriptor, _USUAL_SIZE)
        if len(data) >= _USUAL_SIZE or not data.endswith(b"}\n"):
            data += b"".join(iter(lambda: os.read(descriptor, 1 << 20), b""))
    finally:
        os.close(descriptor)
    return parse_record(data, path)


def parse_record(data: bytes, path: StrPath) -> dict[str, Any] | None:
    try:
        record = json.loads(data.decode())
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    if not isinstance(written_as := record.pop("format", FORMAT), int):
        return None
    if written_as > FORMAT:
        raise MusterError(f"{os.fspath(path)} was written by a newer Muster; upgrade to read it")
    return record
