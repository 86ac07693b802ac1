"""Directives as job keys."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from muster.spec.sbatch import resources
from muster.spec.sbatch.directives import Directives
from muster.spec.sbatch.importer.syntax import Remark
from muster.spec.sbatch.resources import count, text_of

_LOGS = "Muster keeps each task's log; see `muster logs`"
_NEEDLESS = {
    "output": _LOGS,
    "error": _LOGS,
    "open-mode": _LOGS,
    "input": "tasks have no standard input; redirect it in `run`",
    "requeue": "Muster never requeues; set `retry`",
    "no-requeue": "Muster never requeues",
    "export-file": "use `env`",
    "wait": "`muster run` waits",
    **dict.fromkeys(
        ("parsable", "quiet", "verbose", "test-only", "ignore-pbs", "help", "usage", "version", "wrap"),
        "it steers sbatch, not the job",
    ),
}


def translate(directives: Directives, source: str) -> tuple[dict[str, Any], list[Remark]]:
    """Every directive becomes a key of its own, an entry of `slurm`, or a remark."""
    job: dict[str, Any] = {"env": {}}
    slurm = {name: directive.value for name, directive in directives.items()}
    remarks = []
    for name, reason in _NEEDLESS.items():
        if slurm.pop(name, None) is not None:
            remarks.append(Remark(directives[name].line, f"dropped --{name}: {reason}"))

    for name, key in (("job-name", "name"), ("chdir", "workdir"), ("time", "time"), ("mem", "mem")):
        if name in slurm and (
            key in ("name", "workdir") or re.match(r"\d|(?i:unlimited|infinite)", str(slurm[name]))
        ):
            job[key] = slurm.pop(name)
    if (nodes := resources.nodes(directives)) and (nodes > 1 or "nodes" in slurm):
        job["nodes"] = nodes
        slurm.pop("nodes", None)
    if cpus := count(slurm.get("cpus-per-task")):
        job["cpus_per_task"] = cpus
        del slurm["cpus-per-task"]
    if gpus := resources.gpus_per_node(directives):
        job["gpus_per_node"] = gpus
        for name in ("gres", "gpus-per-node", "gpus", "gpus-per-task"):
            # A type of GPU, another resource or a binding to tasks says more than the count does.
            binds = name == "gpus-per-task" and resources.tasks_per_node(directives) != 1
            if re.fullmatch(r"gpu|(gpu:)?\d+", str(slurm.get(name))) and not binds:
                del slurm[name]
    if "array" in slurm and "$" not in str(slurm["array"]):
        array = resources.array(str(slurm.pop("array")), f"{source}:{directives['array'].line}")
        job["sweep"] = {"grid": {"task": array.indices}}
        job["sweep"] |= {"max_running": array.max_running} if array.max_running else {}
    if slurm.pop("export", None) is not None:
        items = text_of(directives, "export").split(",")
        job["env"] = dict(item.split("=", 1) for item in items if "=" in item)
        job["pass_env"] = [
            item for item in items if "=" not in item and item.upper() not in ("ALL", "NONE", "NIL")
        ]
        if "ALL" not in map(str.upper, items):
            remarks.append(
                Remark(directives["export"].line, "--export: tasks inherit all of your environment")
            )
    if signal := re.fullmatch(r"(?:[RB]+:)?(\w+)(?:@(\d+))?", str(slurm.pop("signal", ""))):
        job["stop"] = {"signal": signal[1].upper().removeprefix("SIG"), "grace": f"{signal[2] or 60}s"}
        remarks.append(Remark(directives["signal"].line, "`stop` also sends this signal on a cancel"))
    remarks += _settle_shape(job, slurm, directives)
    job["slurm"] = slurm
    return job, remarks


def _settle_shape(
    job: dict[str, Any], slurm: dict[str, str | bool], directives: Directives
) -> Iterator[Remark]:
    """A job file has a fixed number of nodes."""
    if typed := re.fullmatch(r"[\w.-]+:\d+", str(slurm.get("gpus-per-node"))):
        del slurm["gpus-per-node"]
        slurm["gres"] = ",".join(filter(None, (str(slurm.get("gres", "")), f"gpu:{typed[0]}")))
    if "nodes" in slurm and (least := count(str(slurm["nodes"]).partition("-")[0])):
        job["nodes"] = least
    for name in ("nodes", "gpus-per-node", "time"):
        if (value := slurm.pop(name, None)) is not None:
            yield Remark(
                directives[name].line, f"--{name}={value} has no exact job key; check the job's size"
            )
    if "ntasks" in slurm and not resources.nodes(directives) and "nodes" not in job:
        yield Remark(directives["ntasks"].line, "these tasks get one node; set `nodes` if they need more")


def given_by_slurm(directives: Directives) -> dict[str, str]:
    """The batch shell's variables whose values follow from the directives."""
    nodes, per_node = resources.nodes(directives), resources.tasks_per_node(directives)
    gpus = resources.gpus_per_node(directives)
    values = {
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NTASKS": nodes and per_node and nodes * per_node,
        "SLURM_NPROCS": nodes and per_node and nodes * per_node,
        "SLURM_NTASKS_PER_NODE": per_node,
        "SLURM_CPUS_PER_TASK": count(text_of(directives, "cpus-per-task")),
        "SLURM_GPUS_ON_NODE": gpus,
        "SLURM_GPUS_PER_NODE": gpus,
    }
    return {name: str(value) for name, value in values.items() if value}
