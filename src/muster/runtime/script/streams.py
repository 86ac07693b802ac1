"""A script's --output and --error files, written beside the run's own log."""

from __future__ import annotations

import contextlib
import getpass
import glob
import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping

_FIELD = re.compile(r"%([0-9]*)([%AabJjNnrstux])")
_NO_ARRAY_TASK = "4294967294"
_TAIL_BYTES = 16_384
_MAX_TAILS = 16


def filename(pattern: str, env: Mapping[str, str]) -> str:
    """Fill in one of sbatch's filename patterns."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job = env.get("SLURM_JOB_ID") or env.get("MUSTER_RUN", "")
    task = env.get("SLURM_ARRAY_TASK_ID", _NO_ARRAY_TASK)
    numbers = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": task,
        "b": task[-1:],
        "J": job,
        "j": job,
        "n": "0",
        "r": env.get("SLURM_RESTART_COUNT", "0"),
        "t": "0",
    }

    def fill(field: re.Match[str]) -> str:
        width, letter = field.groups()
        if letter in numbers:
            return numbers[letter].zfill(min(int(width or 0), 10))
        if letter == "N":
            return env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
        if letter == "u":
            return env.get("SLURM_JOB_USER") or getpass.getuser()
        return {"%": "%", "s": "batch", "x": env.get("SLURM_JOB_NAME", "")}[letter]

    return _FIELD.sub(fill, pattern)


def open_log(path: str, append: bool) -> int:
    if path.lower() == "none":
        path = os.devnull
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC), 0o666)


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def show_tails(patterns: Iterable[str], since: float) -> None:
    """Copy the end of a failed step's own files into the run's log, where the diagnosis looks."""
    paths = [
        path for pattern in patterns for path in sorted(glob.glob(_FIELD.sub("*", glob.escape(pattern))))
    ]
    # A minute's allowance for the file server's clock.
    recent = [path for path in paths if os.path.isfile(path) and os.path.getmtime(path) >= since - 60]
    for path in sorted(recent, key=os.path.getmtime)[-_MAX_TAILS:]:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            skipped = file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
            tail = file.read(_TAIL_BYTES)
            tail = tail.partition(b"\n")[2] if skipped else tail
            if tail and b"\0" not in tail:
                write_all(sys.stdout.fileno(), b"\nmuster: the end of %s:\n%s" % (os.fsencode(path), tail))
