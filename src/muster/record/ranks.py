"""Which ranks a node has. Slurm deals them out `stride` at a time: all (block), or one (cyclic)."""

from __future__ import annotations


def rank_of(node: int, local_rank: int, nodes: int, per_node: int, stride: int | None = None) -> int:
    stride = stride or per_node
    dealt = local_rank - local_rank % stride  # to each node, in earlier rounds
    return dealt * nodes + node * min(stride, per_node - dealt) + local_rank % stride


def node_of(rank: int, nodes: int, per_node: int, stride: int | None = None) -> int:
    stride = stride or per_node
    dealt = rank // (stride * nodes) * stride
    return (rank - dealt * nodes) // max(min(stride, per_node - dealt), 1)


def place(ranks: list[int]) -> tuple[int, int]:
    """The position of the node that has these ranks, and the stride."""
    stride = next((at for at, rank in enumerate(ranks) if rank != ranks[0] + at), len(ranks))
    return ranks[0] // stride, stride
