"""Time an all-reduce over all hosts, then between each host and its two neighbours.

A script for the host's own Python with PyTorch. Muster never imports it.
"""

from __future__ import annotations

import datetime
import json
import os
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

PATIENCE = datetime.timedelta(seconds=90)


class SignedStore(dist.Store):  # type: ignore[misc]
    """Where the ranks meet. PyTorch's own store would let anyone read NCCL's key, or pose as a rank."""

    def __init__(self) -> None:
        from muster.runtime.check.mesh import Mesh

        super().__init__()
        self._mesh = Mesh.of_this_task()

    def set(self, key: str, value: bytes | str) -> None:
        self._mesh.note(key, put=os.fsencode(value).decode("latin-1"))

    def get(self, key: str) -> bytes:
        text = self._mesh.note(key, PATIENCE.total_seconds())
        if text is None:
            raise TimeoutError("a rank did not join")
        return text.encode("latin-1")

    def add(self, key: str, amount: int) -> int:
        return int(self._mesh.note(key, add=amount) or 0)

    def check(self, keys: list[str]) -> bool:
        return all(self._mesh.note(key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def clone(self) -> SignedStore:
        return self


def bus_bandwidth(group: Any, on_gpu: bool) -> float:
    """Bytes a second through each rank's link, which is comparable between groups of any size."""
    size = dist.get_world_size(group)
    data = torch.empty((64 if on_gpu else 2) << 20, device="cuda" if on_gpu else "cpu")
    times: list[float] = []
    for _ in range(6):
        data.fill_(1)
        dist.barrier(group)
        start = time.perf_counter()
        dist.all_reduce(data, group=group)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    if not bool((data == size).all()):
        raise ArithmeticError("the sum is wrong")
    return float(data.numel() * data.element_size() * 2 * (size - 1) / size / statistics.median(times[1:]))


def main(backend: str) -> None:
    each, on_gpu = int(os.environ["LOCAL_WORLD_SIZE"]), backend == "nccl"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, local_rank = divmod(rank, each)
    if on_gpu:
        torch.cuda.set_device(local_rank)
    store = SignedStore()  # PyTorch does not keep it alive
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    hosts = size // each
    speeds = {"all": bus_bandwidth(None, on_gpu)}
    # Even pairs first, then odd ones, so that disjoint pairs measure at the same time.
    pairs = [(first, (first + 1) % hosts) for start in (0, 1) for first in range(start, hosts, 2)]
    groups = {
        pair: dist.new_group([member * each + offset for member in pair for offset in range(each)])
        for pair in pairs
        if hosts > 2
    }
    for pair, group in groups.items():
        if host in pair:
            speeds[str(sum(pair) - host)] = bus_bandwidth(group, on_gpu)
    dist.barrier()
    dist.destroy_process_group()
    if local_rank == 0:
        print("\nspeeds", json.dumps(speeds))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[2])  # Muster's runtime, only now that PyTorch has all of its own
    main(sys.argv[1])
