"""Times whole commands, by turns. It runs on the lab's login host, so that entering the lab is not timed."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time


def once(command: str) -> tuple[float, float]:
    """Seconds, and the peak megabytes of its largest process."""
    began = time.perf_counter()
    process = subprocess.Popen(["bash", "-ec", command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert process.stderr
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} exited {process.returncode}: {said[-2000:]!r}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    request = json.load(sys.stdin)
    samples: list[list[tuple[float, float]]] = [[] for _ in request["commands"]]
    for _ in range(request["repeats"] + 1):
        for command, taken in zip(request["commands"], samples, strict=True):
            taken.append(once(command))
            once(request["between"])
    # The first round warms the caches.
    json.dump(
        [[statistics.median(column) for column in zip(*taken[1:], strict=True)] for taken in samples],
        sys.stdout,
    )


if __name__ == "__main__":
    main()
