"""The real conductor at 1,024 nodes x 8 ranks, with stand-ins for Slurm's commands and for the keepers."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support import wait_until
from support.cluster import Cluster

from benchmarks import crowd
from benchmarks.timing import Row

# It runs the batch script under strace, which sees the conductor's own calls and not its children's.
SBATCH = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_JOB_ID=1 SLURM_JOB_NODELIST='n[0001-1024]'
TIMEFORMAT='%U %S'
(time strace -o trace -e trace=%file,%network sh "$@") >/dev/null 2>cpu &
echo 1
"""


def conductor(slurm: Cluster) -> Iterator[Row]:
    note = f"echo ${{0##*/}} >> {slurm.path}/calls"
    slurm.write("bin/sbatch", SBATCH, executable=True)
    slurm.write("bin/srun", f"#!/bin/sh\n{note}\nexec {sys.executable} {crowd.__file__}\n", executable=True)
    slurm.write("bin/squeue", f"#!/bin/sh\n{note}\necho '1:00:00|'\n", executable=True)
    slurm.write("calls", "")
    env = {"PATH": f"{slurm.path}/bin:/usr/bin:/bin", "CROWD_COUNTS": slurm.path / "counts"}
    shape = ("--nodes", "1024", "--per", "rank", "--procs-per-node", "8", "--time", "1h")
    name = slurm.muster("submit", "--on", "slurm", *shape, "--", "true", env=env).stdout.strip()
    cpu = sum(map(float, wait_until((slurm.path / "cpu").read_text, 300).split()[-2:]))
    folder = slurm.home / "runs" / name
    assert json.loads((folder / "state.json").read_text())["state"] == "succeeded"

    trace = (slurm.path / "trace").read_text().splitlines()
    in_folder = Counter("polls" if "/stop-" in line else "other" for line in trace if str(folder) in line)
    sockets = sum(line.startswith("socket(") for line in trace)
    counts = json.loads(Path(env["CROWD_COUNTS"]).read_text())
    calls = ", ".join(
        f"{count} {call}" for call, count in Counter((slurm.path / "calls").read_text().split()).items()
    )
    work = f"Conductor of 1,024 x 8 ranks, {crowd.SECONDS} s"
    yield Row(f"{work}: calls to Slurm", calls)
    yield Row(f"{work}: sockets", str(sockets))
    polls = in_folder["polls"] / crowd.SECONDS
    yield Row(
        f"{work}: file operations in the run's folder",
        f"{in_folder['other']}, and {polls:.1f} polls a second",
    )
    sent = f"{counts['orders']} broadcasts of {counts['order_bytes'] / 1000:.0f} kB in all"
    yield Row(f"{work}: messages", f"{sent}; {counts['news']:,} heard; a beat every {counts['beat']:.0f} s")
    yield Row(f"{work}: CPU, with the stand-in's and strace's", f"{cpu:.1f} s")
