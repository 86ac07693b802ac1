"""Are this host's GPUs there, sound and free?"""

from __future__ import annotations

import os
import re

from muster.record import hostlist
from muster.runtime.check import gpu_tools
from muster.runtime.check.findings import Finding, Report
from muster.runtime.check.gpu_tools import Gpu, Inventory, Process, ToolFailed

_NO_DEVICE = re.compile(r"communicate with the NVIDIA driver|No devices were found|river not (init|load)")


def examine(report: Report, wanted: int) -> list[Finding]:
    troubles = []
    for read in gpu_tools.tools():
        try:
            inventory = read()
        except ToolFailed as error:
            if wanted or not _NO_DEVICE.search(str(error)):
                troubles.append(Finding("gpus", "fail", str(error), "gpu_fault"))
            else:
                troubles.append(Finding("gpus", "skipped", str(error)))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            troubles.append(Finding("gpus", "skipped", f"the GPU tool's reply was not understood: {error}"))
        else:
            report.gpus = len(inventory.gpus)
            report.driver = next((gpu.driver for gpu in inventory.gpus if gpu.driver != "N/A"), None)
            return judge(inventory, wanted, _visible())
    first = troubles[0] if troubles else Finding("gpus", "skipped", "no nvidia-smi, amd-smi or rocm-smi")
    return [
        first,
        *(Finding(check, "skipped", "no GPU was read") for check in ("gpu_processes", "ecc", "driver")),
    ]


def _visible() -> list[str] | None:
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if os.environ.get(name):
            return os.environ[name].split(",")
    return None


def judge(inventory: Inventory, wanted: int, visible: list[str] | None) -> list[Finding]:
    gpus = inventory.gpus
    if visible and any(name.startswith("MIG-") for name in visible):
        return [
            Finding(check, "skipped", "MIG devices are not checked")
            for check in ("gpus", "gpu_processes", "ecc")
        ]
    # Where a cgroup already hides the other GPUs, the tool numbers the rest from 0.
    if visible and len(gpus) > len(visible):
        uuids = tuple(name for name in visible if name.startswith("GPU-"))
        gpus = [gpu for gpu in gpus if str(gpu.index) in visible or gpu.uuid.startswith(uuids)]
    if len(gpus) < wanted:
        count = Finding("gpus", "fail", f"{len(gpus)} GPUs found, {wanted} expected", "gpu_fault")
    elif not gpus:
        count = Finding("gpus", "skipped", "no GPU is visible")
    else:
        count = Finding("gpus", "pass", f"{len(gpus)} x {'/'.join(sorted({gpu.name for gpu in gpus}))}")
    return [count, _occupants(gpus, inventory.unplaced, wanted), _ecc(gpus)]


def _occupants(gpus: list[Gpu], unplaced: list[Process], wanted: int) -> Finding:
    def names(processes: list[Process]) -> str:
        shown = {
            process.pid: f"{os.path.basename(process.name)} (pid {process.pid})" for process in processes
        }
        return ", ".join(list(shown.values())[:4]) + (" and more" if len(shown) > 4 else "")

    if busy := [gpu for gpu in gpus if gpu.processes]:
        held = {gpu.index: sum(process.memory for process in gpu.processes or []) for gpu in busy}
        message = f"GPU {hostlist.ranges(held)} in use, up to {max(held.values()) >> 20} MiB: " + names(
            [process for gpu in busy for process in gpu.processes or []]
        )
        if wanted and any(gpu.memory and held[gpu.index] > gpu.memory / 2 for gpu in busy):
            return Finding("gpu_processes", "fail", message, "gpu_fault")
        return Finding("gpu_processes", "warn", message)
    if unplaced:
        return Finding("gpu_processes", "warn", f"some GPU is in use: {names(unplaced)}")
    if not gpus or any(gpu.processes is None for gpu in gpus):
        return Finding("gpu_processes", "skipped", "the GPUs' processes could not be listed")
    return Finding("gpu_processes", "pass", "no other process uses the GPUs")


def _ecc(gpus: list[Gpu]) -> Finding:
    if faulty := [f"GPU {gpu.index} has {gpu.ecc_errors}" for gpu in gpus if gpu.ecc_errors]:
        return Finding("ecc", "fail", f"uncorrectable ECC errors: {', '.join(faulty)}", "gpu_fault")
    if not gpus or any(gpu.ecc_errors is None for gpu in gpus):
        return Finding("ecc", "skipped", "ECC is off, or its counters cannot be read")
    return Finding("ecc", "pass", "no uncorrectable errors")
