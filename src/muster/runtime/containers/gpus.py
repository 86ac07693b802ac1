"""The host's devices, and which of them a task's container gets."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

SELECTORS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass
class Hardware:
    vendor: str | None = None  # nvidia or amd
    # From a GPU's index, as this process sees it, to NVIDIA's UUID or AMD's render node. Slurm's cgroup
    # renumbers GPUs and a daemon lives outside it, so an index would name another job's GPU there.
    devices: dict[str, str] = field(default_factory=dict)
    infiniband: bool = False

    def named(self, gpus: Iterable[str]) -> list[str]:
        return [self.devices.get(str(gpu), str(gpu)) for gpu in gpus]


def survey() -> Hardware:
    infiniband = os.path.isdir("/dev/infiniband")
    nvidia = _nvidia_uuids()
    if nvidia or os.path.exists("/dev/nvidiactl"):
        return Hardware("nvidia", nvidia, infiniband)
    if os.path.exists("/dev/kfd"):
        return Hardware("amd", _amd_render_nodes(), infiniband)
    return Hardware(None, {}, infiniband)


def selected(env: Mapping[str, str], gpus: list[str] | None) -> dict[str, str]:
    """`env` for a container that numbers GPUs as the host does."""
    if gpus is None or any(name in env for name in SELECTORS):
        return dict(env)
    return {**env, "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}


def renumbered(env: Mapping[str, str], gpus: list[str]) -> dict[str, str]:
    """`env` for a container that holds only `gpus`, and so counts them from 0."""
    inside = {str(gpu): str(position) for position, gpu in enumerate(gpus)}
    env = selected(env, gpus)
    for name in env.keys() & SELECTORS:
        env[name] = ",".join(inside.get(gpu, gpu) for gpu in env[name].split(","))
    return env


def _nvidia_uuids() -> dict[str, str]:
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(re.findall(r"^(\d+), (GPU-\S+)$", listing.stdout, re.MULTILINE))


def _amd_render_nodes() -> dict[str, str]:
    """ROCm counts the GPUs of the kernel's topology that it is allowed to open."""
    paths = glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties")
    nodes = []
    for path in sorted(paths, key=lambda path: int(path.split("/")[-2])):
        try:
            with open(path) as file:
                minor = re.search(r"^drm_render_minor ([1-9]\d*)$", file.read(), re.MULTILINE)
            if minor:  # a CPU's is 0
                node = f"/dev/dri/renderD{minor[1]}"
                os.close(os.open(node, os.O_RDWR))
                nodes.append(node)
        except OSError:
            continue
    return {str(index): node for index, node in enumerate(nodes)}
