"""Copies of a run's files: whole or absent, masked, and no more readable than their sources."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

Span = tuple[int, int]  # an offset and a length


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


def copy(source: Path, target: Path, mode: int, spans: Iterable[Span] = ()) -> None:
    """With asterisks in `spans`, and with the source's time."""
    with open(source, "rb") as original:
        status = os.fstat(original.fileno())
        with replacing(target, mode, status.st_gid) as file:
            shutil.copyfileobj(original, file, 1 << 20)
            for offset, length in spans:
                file.seek(offset)
                file.write(b"*" * length)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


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
