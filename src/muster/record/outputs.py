"""The files of a run's output that can be copied, and the reason for each that cannot."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from muster.record.checkpoints import paths as checkpoint_paths
from muster.record.plan import Checkpoints

CHECKPOINTS = "checkpoints"
ABSENT = "the output folder is not there"
_MUSTERS_OWN = ".muster-"


@dataclass
class File:
    name: str
    size: int
    mtime: float
    mode: int  # without what the folders above it deny


@dataclass
class Listing:
    files: list[File] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # name -> why


def listing(
    folder: str, checkpoints: Checkpoints | None = None, skip: Mapping[str, str] | None = None
) -> Listing:
    """`skip` has more paths to leave out, with the reasons."""
    if not os.path.isdir(folder):
        return Listing(left_out={".": ABSENT})
    found = Listing()
    saved = checkpoint_paths(checkpoints, folder) if checkpoints else []
    reasons = {**{os.path.join(folder, name): CHECKPOINTS for name in saved}, **(skip or {})}
    reasons = {os.path.realpath(path): why for path, why in reasons.items()}
    pending = [(os.path.realpath(folder), "", 0o777)]
    while pending:
        parent, prefix, allowed = pending.pop()
        allowed &= _reach(parent)
        for entry in os.scandir(parent):
            name = prefix + entry.name
            if entry.name.startswith(_MUSTERS_OWN):
                continue
            if why := reasons.get(entry.path):
                found.left_out[name] = why
            elif entry.is_dir(follow_symlinks=False):
                pending.append((entry.path, f"{name}/", allowed))
            else:
                _add(found, name, entry.path, allowed, reasons)
    found.files.sort(key=lambda file: file.name)
    return found


def listing_of(folder: str, names: Iterable[str]) -> Listing:
    """Only these files of the folder."""
    found = Listing()
    for name in names:
        _add(found, name, os.path.join(folder, name), reach(folder, name), {})
    return found


def reach(folder: str, name: str) -> int:
    """The permission bits of those who can get from the folder to that file."""
    allowed = _reach(folder)
    for step in name.split("/")[:-1]:
        allowed &= _reach(folder := os.path.join(folder, step))
    return allowed


def run_reach(run: str) -> int:
    """The same for the files of a run, whose submission may be private."""
    return _reach(os.path.dirname(run)) & _reach(run) if os.path.isdir(run) else 0o777


def _reach(folder: str) -> int:
    mode = os.stat(folder).st_mode
    return 0o700 | (0o070 if mode & stat.S_IXGRP else 0) | (0o007 if mode & stat.S_IXOTH else 0)


def _add(found: Listing, name: str, path: str, allowed: int, reasons: dict[str, str]) -> None:
    is_link = os.path.islink(path)
    try:
        status = os.stat(path)
    except OSError:
        if is_link:  # else it has just been removed
            found.left_out[name] = "a broken link"
        return
    if is_link:
        path = os.path.realpath(path)
        allowed &= reach("/", path[1:])
        if why := next((why for place, why in reasons.items() if f"{path}/".startswith(f"{place}/")), None):
            found.left_out[name] = why
            return
    if stat.S_ISREG(status.st_mode):
        found.files.append(File(name, status.st_size, status.st_mtime, status.st_mode & allowed))
    else:  # a link to a folder usually leads to a data set, a checkpoint or a loop
        found.left_out[name] = "a link to a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"


def describe(left_out: Mapping[str, str], most: int = 5) -> str:
    """`ckpt, latest (checkpoints); data (a link to a folder)`."""
    groups: dict[str, list[str]] = {}
    for name, why in sorted(left_out.items()):
        groups.setdefault(why, []).append(name)
    return "; ".join(
        ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "") + f" ({why})"
        for why, names in groups.items()
    )
