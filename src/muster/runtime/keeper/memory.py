"""How many processes the kernel has killed for lack of memory, in a cgroup that holds only this run."""

from __future__ import annotations

import os
import re

# For cgroup v1, then v2: the process's cgroup, a mount's root and mount point, and the counter's file.
_VERSIONS = (
    (
        r"(?m)^\d+:\S*\bmemory\b[^:]*:(.*)",
        r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - cgroup .*\bmemory\b",
        "memory.oom_control",
    ),
    (r"(?m)^0::(.*)", r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - cgroup2 ", "memory.events"),
)


class OomCounter:
    """Counts from its creation. It stays at 0 in a cgroup that other work shares, such as a login's."""

    def __init__(self) -> None:
        self._path = None
        if "SLURM_JOB_ID" in os.environ:  # Muster's own: it drops that of a job that it was started from
            step = os.environ.get("SLURM_STEP_ID", "batch")
            self._path = counter_path(_read("/proc/self/cgroup"), _read("/proc/self/mountinfo"), step)
        self._before = self._total()

    def kills(self) -> int:
        return max(self._total() - self._before, 0)

    def _total(self) -> int:
        found = re.search(r"(?m)^oom_kill (\d+)", _read(self._path)) if self._path else None
        return int(found[1]) if found else 0


def counter_path(cgroups: str, mountinfo: str, step: str) -> str | None:
    """The file with the count, if these texts from /proc put the process in that step of a Slurm job."""
    for membership, mount, name in _VERSIONS:
        for cgroup in re.findall(membership, cgroups):
            for root, point in reversed(re.findall(mount, mountinfo)):
                folder = point + cgroup.removeprefix(root.rstrip("/"))
                # With cgroup v2, a task's folder has the file only if Slurm gave it the controller.
                while f"/step_{step}/" in f"{folder}/":
                    if os.path.exists(f"{folder}/{name}"):
                        return f"{folder}/{name}"
                    folder = os.path.dirname(folder)
    return None


def _read(path: str) -> str:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
