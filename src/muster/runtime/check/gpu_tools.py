"""Ask nvidia-smi, amd-smi or rocm-smi about this host's GPUs."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

TOOL_SECONDS = 40.0  # without persistence mode, nvidia-smi takes seconds for each GPU
_MIB = 1 << 20


class ToolFailed(Exception):
    """The tool ran, and reported trouble."""


@dataclass
class Process:
    pid: int
    name: str
    memory: int  # bytes


@dataclass
class Gpu:
    """None stands for what the tool would not say."""

    index: int
    uuid: str = ""
    name: str = "GPU"
    driver: str | None = None
    memory: int | None = None
    ecc_errors: int | None = None  # uncorrectable, since the driver was loaded
    processes: list[Process] | None = None


@dataclass
class Inventory:
    gpus: list[Gpu]
    unplaced: list[Process] = field(default_factory=list)  # on some GPU; rocm-smi does not say which


def tools() -> Iterator[Callable[[], Inventory]]:
    """A reader for each tool that is installed."""
    path = os.pathsep.join([*os.get_exec_path(), "/opt/rocm/bin"])
    for name, read in (("nvidia-smi", _nvidia), ("amd-smi", _amd), ("rocm-smi", _rocm)):
        if tool := shutil.which(name, path=path):
            yield functools.partial(read, tool)


def _nvidia(tool: str) -> Inventory:
    def query(option: str, columns: int) -> list[list[str]]:
        text = _ask(tool, option, "--format=csv,noheader,nounits")
        if lost := re.search(r".*(Unable to determine the device handle|GPU is lost|requires reset).*", text):
            raise ToolFailed(f"nvidia-smi: {lost[0]}")
        lines = (line for line in text.splitlines() if "," in line)
        return [[cell.strip() for cell in line.split(",", columns - 1)] for line in lines]

    fields = "index,uuid,driver_version,memory.total,ecc.errors.uncorrected.volatile.total,name"
    gpus = [
        Gpu(int(index), uuid, name, driver, _number(memory, _MIB), _number(errors))
        for index, uuid, driver, memory, errors, name in query(f"--query-gpu={fields}", 6)
    ]
    with _optional():
        rows = query("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", 4)
        for gpu in gpus:
            gpu.processes = [
                Process(int(pid), name, _number(memory, _MIB) or 0)
                for uuid, pid, memory, name in rows
                if uuid == gpu.uuid
            ]
    return Inventory(gpus)


def _amd(tool: str) -> Inventory:
    def query(*args: str) -> list[Any]:
        reply = json.loads(_ask(tool, *args, "--json"))
        return list(reply["gpu_data"] if isinstance(reply, dict) else reply)  # ROCm 7 wraps the list

    gpus = {
        row["gpu"]: Gpu(row["gpu"], name=row["asic"]["market_name"], driver=row["driver"].get("version"))
        for row in query("static", "--asic", "--driver")
    }
    with _optional():
        for row in query("metric", "--mem-usage"):
            gpus[row["gpu"]].memory = _number(row["mem_usage"]["total_vram"]["value"], _MIB)
    with _optional():  # a virtual machine's amd-smi has no --ecc
        for row in query("metric", "--ecc"):
            gpus[row["gpu"]].ecc_errors = _number(row["ecc"]["total_uncorrectable_count"])
    with _optional():
        for row in query("process"):
            found = [entry["process_info"] for entry in row["process_list"]]
            processes = [
                Process(info["pid"], info["name"], _number(info["memory_usage"]["vram_mem"]["value"]) or 0)
                for info in found
                if isinstance(info, dict)  # else "No running processes detected"
            ]
            gpus[row["gpu"]].processes = [process for process in processes if process.memory]
    return Inventory(list(gpus.values()))


def _rocm(tool: str) -> Inventory:
    reply = json.loads(_ask(tool, "--showid", "--showdriverversion", "--showpids", "--json"))
    system = reply.pop("system", {})
    gpus = {
        int(card[4:]): Gpu(
            int(card[4:]),
            name=row.get("Device Name", "GPU"),
            driver=system.get("Driver version"),
            processes=[],
        )
        for card, row in reply.items()
    }
    with _optional():  # --json leaves this table out
        sections = re.split(r"GPU\[(\d+)\]:\s+RAS INFO", _ask(tool, "--showrasinfo", "all"))[1:]
        for index, table in zip(sections[::2], sections[1::2]):
            counts = re.findall(r"ENABLED +\d+ +(\d+)", table)
            gpus[int(index)].ecc_errors = sum(map(int, counts)) if counts else None
    rows = {int(key[3:]): value.split(", ") for key, value in system.items() if key.startswith("PID")}
    processes = [Process(pid, row[0], _number(row[-3]) or 0) for pid, row in rows.items()]
    return Inventory(list(gpus.values()), [process for process in processes if process.memory])


def _ask(tool: str, *args: str) -> str:
    name = os.path.basename(tool)
    try:
        done = subprocess.run(
            [tool, *args], stdin=subprocess.DEVNULL, capture_output=True, timeout=TOOL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ToolFailed(f"{name} did not answer in {TOOL_SECONDS:g}s") from None
    if done.returncode:
        lines = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
        reason = next((line for line in lines if not line[:1].isdigit()), "")
        raise ToolFailed(f"{name} exited {done.returncode}: {reason[:200]}")
    return done.stdout.decode(errors="replace")


def _optional() -> contextlib.suppress:
    """A question that this version of the tool cannot answer leaves None behind: a skipped check."""
    return contextlib.suppress(ToolFailed, ValueError, LookupError, TypeError)


def _number(value: object, unit: int = 1) -> int | None:
    return int(str(value)) * unit if str(value).isdecimal() else None
