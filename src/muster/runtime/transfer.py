"""Folders as tar streams: code on its way to the hosts, and output on its way back."""

from __future__ import annotations

import os
import shutil
import sys
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO

from muster.record import files
from muster.record.layout import Root
from muster.record.plan import Plan


def without_checkpoints(plan: Plan) -> list[str]:
    """Patterns for `pack`. Checkpoints stay where they were written."""
    if not plan.checkpoints:
        return []
    folder = os.path.normpath(plan.checkpoints.dir)
    return [plan.checkpoints.pattern if folder == "." else folder]


def walk(folder: str, leave_out: Iterable[str] = ()) -> Iterator[str]:
    """The relative paths of the files below it. Links to folders are not followed."""
    import fnmatch

    patterns = [*leave_out, ".muster-*"]
    for parent, folders, names in os.walk(folder):
        relative = {name: os.path.relpath(f"{parent}/{name}", folder) for name in [*folders, *names]}
        kept = {
            name for name, path in relative.items() if not any(fnmatch.fnmatchcase(path, p) for p in patterns)
        }
        folders[:] = sorted(kept.intersection(folders))
        yield from (
            relative[name] for name in sorted(names) if name in kept and os.path.isfile(f"{parent}/{name}")
        )


def pack(folder: str, stream: IO[bytes], leave_out: Iterable[str] = ()) -> None:
    with tarfile.open(fileobj=stream, mode="w|", dereference=True) as archive:
        for name in walk(folder, leave_out):
            archive.add(f"{folder}/{name}", name)


def merge(stream: IO[bytes], folder: str, origin: str) -> None:
    """Add a host's files to a folder. One that another host wrote differently is kept beside it."""
    import filecmp

    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            content = archive.extractfile(member) if member.isfile() and is_inside(member.name) else None
            if not content:
                continue
            path, aside = f"{folder}/{member.name}", f"{folder}/{member.name}.{origin}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(aside, "wb") as file:
                shutil.copyfileobj(content, file)
            os.utime(aside, (member.mtime, member.mtime))
            if not os.path.exists(path) or filecmp.cmp(aside, path, shallow=False):
                os.replace(aside, path)


def is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def install_code(root: Root, digest: str, archive: bytes) -> None:
    """The archive is kept too, for hosts that share no file system with this one."""
    import io

    target = root.code(digest)
    draft = f"{target}.{os.urandom(4).hex()}"
    files.make_folder(draft)
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            # The user's own snapshot, whose links may lead anywhere.
            members.extraction_filter = lambda member, _: member
            for folder in {os.path.dirname(name) for name in members.getnames()}:
                files.make_folder(f"{draft}/{folder}")
            members.extractall(draft)
        files.write_bytes(f"{target}.tar.gz", archive)
        os.rename(draft, target)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(target):
            raise


def main(args: list[str]) -> int:
    sys.stdout.buffer.write(b"\nmuster-tar\n")  # a login script may have printed before this
    pack(args[0], sys.stdout.buffer, args[1:])
    return 0
