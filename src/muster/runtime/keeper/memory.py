"""How many processes the kernel has killed for lack of memory, in a cgroup that holds only this run."""

from __future__ import annotations

import os
import re

_CGROUPS = "/sys/fs/cgroup"


class OomCounter:
    """Counts from its creation. It stays at 0 in a cgroup that other work shares, such as a login's."""

    def __init__(self) -> None:
        self._path = None
        if "SLURM_JOB_ID" in os.environ:  # Muster's own: it drops that of a job that it was started from
            self._path = counter_path(_read("/proc/self/cgroup"), os.environ.get("SLURM_STEP_ID", "batch"))
        self._before = self._total()

    def kills(self) -> int:
        return max(self._total() - self._before, 0)

    def _total(self) -> int:
        found = re.search(r"(?m)^oom_kill (\d+)", _read(self._path)) if self._path else None
        return int(found[1]) if found else 0


def counter_path(membership: str, step: str, root: str = _CGROUPS) -> str | None:
    """The file with the count, if the text of /proc/self/cgroup puts this process in that Slurm step."""
    for hierarchy, name, prefix in (("memory", "memory.oom_control", "/memory"), ("", "memory.events", "")):
        found = re.search(rf"(?m)^\d+:(?:[\w,]*,)?{hierarchy}(?:,[\w,]*)?:(.*)", membership)
        folder = found[1] if found else ""
        # With cgroup v2, a task's folder has the file only if Slurm gave it the controller.
        while f"/step_{step}/" in f"{folder}/":
            if os.path.exists(path := f"{root}{prefix}{folder}/{name}"):
                return path
            folder = os.path.dirname(folder)
    return None


def _read(path: str) -> str:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
