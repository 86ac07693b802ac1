"""An all-reduce for hosts without GPUs. gloo would do, but it takes a connection from anyone."""

from __future__ import annotations

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

FLOAT_BYTES = 4


class Ring:
    """In a ring of two, `left` and `right` may be the same connection."""

    def __init__(self, rank: int, size: int, left: socket.socket, right: socket.socket) -> None:
        self.rank, self.size, self.left, self.right = rank, size, left, right
        self._sender = ThreadPoolExecutor(1)  # if all sent before they read, all would wait

    def all_reduce(self, data: memoryview, add: Callable[[memoryview, memoryview], object]) -> None:
        """Each part goes round once to be summed, and once more to be shared. `add` adds to its first."""
        floats = len(data) // FLOAT_BYTES
        cuts = [floats * part // self.size * FLOAT_BYTES for part in range(self.size + 1)]
        parts = [data[start:end] for start, end in zip(cuts, cuts[1:])]
        spare = memoryview(bytearray(max(map(len, parts))))
        for step in range(2 * (self.size - 1)):
            sending = self._sender.submit(self.right.sendall, parts[(self.rank - step) % self.size])
            part = parts[(self.rank - step - 1) % self.size]
            if step < self.size - 1:
                add(part, self._fill(spare[: len(part)]))
            else:
                self._fill(part)
            sending.result()

    def _fill(self, buffer: memoryview) -> memoryview:
        rest = buffer
        while rest:
            if not (count := self.left.recv_into(rest)):
                raise ConnectionError("a neighbour hung up")
            rest = rest[count:]
        return buffer
