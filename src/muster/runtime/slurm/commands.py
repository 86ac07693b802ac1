"""Slurm's commands, and what their answers mean."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from muster.record.errors import MusterError, Unreachable
from muster.runtime.environment import without_stale

# A requeue is off for Muster's jobs, so these are for good. Any state not listed counts as live.
ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED", "REVOKED"),
}

# These would filter a query without a word, or change what sbatch does with Muster's script.
_MEDDLING = ("SQUEUE_", "SACCT_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_EXPORT")
_NO_ANSWER = re.compile(
    r"timed out|Unable to contact|Zero Bytes|Connection re|Communication|standby mode", re.I
)
_QUEUE_FULL = re.compile(r"MaxSubmit|temporarily un", re.I)
_TIMEOUT = 180.0


class QueueFull(MusterError):
    """A limit on the number of submitted jobs is reached."""


@dataclass
class Job:
    id: str
    state: str
    reason: str = ""
    script: str = ""
    name: str = ""

    @property
    def ended(self) -> bool:
        return self.state.split()[0].rstrip("+") in ENDED


def call(*argv: str, environ: Mapping[str, str] | None = None) -> str:
    """The command's output. `Unreachable` leaves open whether it took effect."""
    base = without_stale(os.environ if environ is None else environ)
    env = {name: value for name, value in base.items() if not name.startswith(_MEDDLING)}
    try:
        reply = subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            start_new_session=True,  # Ctrl-C must not cut sbatch off between asking and hearing the id
        )
    except FileNotFoundError:
        hint = "from a machine without Slurm, use --on slurm:LOGIN_HOST"
        raise MusterError(f"{argv[0]} is not on the PATH of {os.uname().nodename}; {hint}") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{argv[0]} gave no answer in {_TIMEOUT:.0f} s") from None
    if not reply.returncode:
        return os.fsdecode(reply.stdout)
    lines = reply.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {reply.returncode}"]
    said = "; ".join(dict.fromkeys(re.sub(rf"^{argv[0]}: (error: )?", "", line) for line in lines[-4:]))
    uncertain = _NO_ANSWER.search(said) or reply.returncode < 0
    kind = Unreachable if uncertain else QueueFull if _QUEUE_FULL.search(said) else MusterError
    raise kind(f"{argv[0]}: {said}")


def sbatch(
    options: Iterable[str], script: str, *args: object, environ: Mapping[str, str] | None = None
) -> str:
    reply = call("sbatch", "--parsable", *options, script, *map(str, args), environ=environ)
    if found := re.search(r"^(\d+)(?:;\S+)?$", reply, re.MULTILINE):  # a site's wrapper may chat here too
        return found[1]
    raise Unreachable(f"sbatch printed no job id: {reply.strip()[:200]!r}")


def queue() -> dict[str, Job]:
    """All of this user's jobs that the controller still remembers, with arrays expanded."""
    listing = call("squeue", "-h", "-a", "-r", "-t", "all", "-u", str(os.getuid()), "-o", "%i|%T|%r|%o")
    rows = (line.split("|", 3) for line in listing.split("\n"))
    return {row[0]: Job(*row) for row in rows if len(row) == 4 and row[1]}


def accounting(job_ids: Iterable[str]) -> dict[str, Job]:
    """What accounting remembers. Many sites have none, so no answer is an empty one."""
    arrays = sorted({job_id.partition("_")[0] for job_id in job_ids})
    try:
        listing = call("sacct", "-nPX", "-j", ",".join(arrays), "-o", "JobID,State,JobName")
    except MusterError:
        return {}
    rows = (line.split("|", 2) for line in listing.split("\n"))
    return {row[0]: Job(row[0], row[1], name=row[2]) for row in rows if len(row) == 3 and row[1]}


def job_fields(job_id: str, *fields: str) -> list[str] | None:
    """Some of squeue's fields for one job; None when there is no answer."""
    spec = ",".join(f"{field}:0|" for field in fields)
    try:
        lines = call("squeue", "-h", "-a", "-t", "all", "-j", job_id, "-O", spec).splitlines()
    except MusterError:
        return None
    return lines[0].split("|")[: len(fields)] if lines else None


def cancel(job_ids: Iterable[str], *options: str) -> None:
    """Jobs that have ended meanwhile are no error."""
    from muster.record.hostlist import ranges

    arrays: dict[str, list[int]] = {}
    for job_id in job_ids:
        array, _, element = job_id.partition("_")
        arrays.setdefault(array, []).extend([int(element)] if element else [])
    names = [f"{array}_[{ranges(sorted(some))}]" if some else array for array, some in arrays.items()]
    try:
        if names:
            call("scancel", "--quiet", *options, *names)
    except Unreachable:
        raise
    except MusterError:
        pass


def max_array_size() -> int:
    config = call("scontrol", "show", "config")
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.MULTILINE)
    return min(map(int, limits), default=1000)


def parse_time(text: str) -> float | None:
    """squeue's `[D-][H:]M:S`; None for UNLIMITED and the like."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())
    return sum(int(n or 0) * unit for n, unit in zip(found.groups(), (86400, 3600, 60, 1))) if found else None
