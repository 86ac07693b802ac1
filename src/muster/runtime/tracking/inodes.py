"""Tells a file that was replaced from one that was added to, when both start with the same bytes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re

Identity = tuple[int, int, bytes]

_GET_GENERATION = 0x80087601  # FS_IOC_GETVERSION: ext4 and XFS give a new file the number of a deleted one
# FUSE, SMB and overlays may give one file another number at any time.
_STEADY = "ext[234]|xfs|btrfs|zfs|tmpfs|nfs4?|lustre|gpfs|beegfs|ceph"


def identities(folder: str, names: list[str]) -> dict[str, Identity]:
    """Of those files whose file system can be trusted for it. They hold on this host alone."""
    found, steady = {}, _steady_devices() if names else set()
    for name in names:
        with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb") as file:
            status, generation = os.fstat(file.fileno()), b""
            if status.st_dev in steady:
                with contextlib.suppress(OSError):
                    generation = fcntl.ioctl(file, _GET_GENERATION, bytes(8))
                found[name] = (status.st_dev, status.st_ino, generation)
    return found


def _steady_devices() -> set[int]:
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            mounts = re.findall(rf"(?m)^\d+ \d+ (\d+):(\d+) .* - (?:{_STEADY}) ", os.fsdecode(file.read()))
    except OSError:
        return set()
    return {os.makedev(int(major), int(minor)) for major, minor in mounts}
