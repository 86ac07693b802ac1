"""Measurements, and the rows that report them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from support.cluster import Cluster

DRAIN = 'scancel --me; while [ -n "$(squeue -h)" ]; do sleep 0.2; done'


class Timing(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


@dataclass
class Row:
    work: str
    muster: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {None: "", True: "yes", False: "**no**"}[self.met]
        return f"| {' | '.join([self.work, self.muster, self.peer, self.ratio, self.target, verdict])} |"


def race(cluster: Cluster, *commands: str, repeats: int = 5, between: str = "true") -> list[Timing]:
    request = json.dumps({"commands": commands, "repeats": repeats, "between": between})
    reply = cluster.run("python", Path(__file__).with_name("stopwatch.py"), input=request, timeout=1800)
    return [Timing(*pair) for pair in json.loads(reply.stdout)]


def against(work: str, ours: Timing, peer: str, theirs: Timing, target: float | None = None) -> Row:
    ratio = ours.seconds / theirs.seconds
    row = Row(work, f"{ours.seconds:.2f} s", f"{peer}, {theirs.seconds:.2f} s", f"{ratio:.2f}x")
    if target:
        row.target, row.met = f"{target:g}x", ratio <= target
    return row


def growth(work: str, small: Timing, large: Timing) -> Row:
    """`large` is ten times the work."""
    time, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
    ratio = f"{time:.1f}x the time, {memory:.1f}x the memory"
    return Row(work, str(large), f"a tenth of it, {small}", ratio, "10x", max(time, memory) <= 10)
