"""The hosts and GPUs that a dispatcher shares out among runs. Pure."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from muster.record.plan import Plan


@dataclass(frozen=True)
class Need:
    nodes: int
    gpus_per_node: int
    cpus: int  # in all

    @classmethod
    def of(cls, plan: Plan) -> Need:
        processes = sum(len(r.nodes) * group.procs_per_node for group in plan.groups for r in group.replicas)
        return cls(
            plan.nodes, plan.gpus_per_node or 0, max(processes, plan.nodes * (plan.cpus_per_task or 1))
        )


@dataclass
class Place:
    hosts: list[str]
    gpus: list[list[str]] | None  # for each host; None takes the hosts whole


class Pool:
    """Several hosts, each of which takes one node of a run at most."""

    def __init__(self, gpus: dict[str, list[str]]) -> None:
        """A host whose GPUs are not known has an empty list, and is given out whole."""
        self._all = gpus
        self._free = {host: list(ids) for host, ids in gpus.items()}
        self._whole: set[str] = set()

    def could_hold(self, need: Need, excluded: Collection[str] = ()) -> bool:
        return Pool(self._all).take(need, excluded) is not None

    def take(self, need: Need, excluded: Collection[str] = ()) -> Place | None:
        hosts = [host for host in self._all if host not in excluded and self._has_room(host, need)][
            : need.nodes
        ]
        if len(hosts) < need.nodes:
            return None
        if not need.gpus_per_node:
            self._whole.update(hosts)
            return Place(hosts, None)
        self._whole.update(host for host in hosts if not self._all[host])
        return Place(hosts, [self._take_gpus(host, need.gpus_per_node) for host in hosts])

    def give_back(self, place: Place, need: Need) -> None:
        self._whole.difference_update(place.hosts)
        for host, taken in zip(place.hosts, place.gpus or []):
            self._free[host] = [gpu for gpu in self._all[host] if gpu in taken or gpu in self._free[host]]

    def _has_room(self, host: str, need: Need) -> bool:
        wanted = need.gpus_per_node if need.gpus_per_node and self._all[host] else len(self._all[host])
        return host not in self._whole and len(self._free[host]) >= wanted

    def _take_gpus(self, host: str, count: int) -> list[str]:
        taken, self._free[host] = self._free[host][:count], self._free[host][count:]
        return taken or [str(position) for position in range(count)]


class Machine(Pool):
    """This machine, which plays all of a run's nodes."""

    def __init__(self, host: str, gpus: list[str], cpus: float) -> None:
        super().__init__({host: gpus})
        self._host, self._cpus, self._busy = host, cpus, 0

    def could_hold(self, need: Need, excluded: Collection[str] = ()) -> bool:
        return need.nodes * need.gpus_per_node <= len(self._all[self._host])

    def take(self, need: Need, excluded: Collection[str] = ()) -> Place | None:
        hosts = [self._host] * need.nodes
        if need.gpus_per_node:
            if len(self._free[self._host]) < need.nodes * need.gpus_per_node:
                return None
            return Place(hosts, [self._take_gpus(host, need.gpus_per_node) for host in hosts])
        if self._busy and self._busy + need.cpus > self._cpus:
            return None
        self._busy += need.cpus
        return Place(hosts, None)

    def give_back(self, place: Place, need: Need) -> None:
        super().give_back(place, need)
        self._busy -= 0 if place.gpus else need.cpus
