"""A plan as options of sbatch and srun. Pure, so that a dry run shows the very request."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Union

from muster.record.plan import Plan
from muster.runtime import programs

Options = Mapping[str, Union[str, bool]]

_GPU_REQUESTS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_WHERE_TO_QUEUE = ("account", "partition", "qos", "reservation", "wckey")


def keepers_per_host(plan: Plan) -> int:
    """Ranks are real srun tasks, so that PMI and SLURM_PROCID work, unless they share hosts with services."""
    return plan.run.procs_per_node if plan.run and plan.run.per == "rank" and not plan.services else 1


def needs_step(plan: Plan) -> bool:
    """`per: job` runs in the batch step, where it can call srun as any script would."""
    return bool(plan.services or not plan.run or plan.run.per != "job" or plan.preflight)


def for_sbatch(plan: Plan, submission_id: str) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {
        "job-name": plan.name if plan.script else submission_id,
        "nodes": str(plan.nodes),
        "ntasks-per-node": False if plan.script or "ntasks" in plan.slurm else str(keepers_per_host(plan)),
        "cpus-per-task": _cpus_per_keeper(plan),
        "mem": plan.mem or False,
        "time": str(math.ceil(plan.time / 60)) if plan.time else False,
        **plan.slurm,
        "requeue": False,
        "no-requeue": True,  # a requeue would return to the same hosts, whatever the cause
        "export": "ALL",
    }
    gres = str(options.get("gres") or "")
    if plan.gpus_per_node and "gpu" not in gres and not any(options.get(name) for name in _GPU_REQUESTS):
        options["gres"] = ",".join(filter(None, [gres, f"gpu:{plan.gpus_per_node}"]))
    return {name: value for name, value in options.items() if value is not False}


def for_tending(request: Options, submission_id: str) -> dict[str, str | bool]:
    """A job of one CPU, queued where the sweep's own are."""
    minutes = str(request.get("time", ""))
    return {
        **{name: request[name] for name in _WHERE_TO_QUEUE if name in request},
        "job-name": f"{submission_id}-tend",
        "time": minutes if minutes.isdigit() and int(minutes) < 60 else "60",
        "no-requeue": True,
        "export": "ALL",
    }


def for_srun(plan: Plan, nodes: int) -> dict[str, str | bool]:
    slots = keepers_per_host(plan)
    return {
        "nodes": str(nodes),
        "ntasks": str(nodes * slots),
        "ntasks-per-node": str(slots),
        "cpus-per-task": _cpus_per_keeper(plan),  # some versions of srun do not inherit it
        "overlap": bool(plan.services or (plan.run and plan.run.per == "job")),
        "export": "ALL",
        **plan.srun,
        # Orders and news travel on srun's streams, and the conductor stops the peers itself.
        "input": "all",
        "unbuffered": False,
        "kill-on-bad-exit": "0",
    }


def for_pyxis(plan: Plan, hosts: list[str]) -> dict[str, str | bool]:
    """A step beside the keepers' own, with a task on each of `hosts`."""
    nodes = list(dict.fromkeys(hosts))
    return {
        "cpus-per-task": str(plan.cpus_per_task or ""),
        **plan.srun,
        "nodelist": ",".join(nodes),
        "nodes": str(len(nodes)),
        "ntasks": str(len(hosts)),
        "ntasks-per-node": str(len(hosts) // len(nodes)),
        "overlap": True,
        "unbuffered": False,
    }


def words(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]


def with_dependency(options: Options, *conditions: str) -> dict[str, str | bool]:
    return {
        **options,
        "dependency": ",".join(filter(None, [str(options.get("dependency") or ""), *conditions])),
    }


def batch_script(runtime: str, python: str) -> str:
    """Its arguments say which of the runtime's programs takes the shell's place."""
    interpreter, *start, _ = programs.command("", home=runtime, python=python)
    return (
        "#!/bin/sh\n"
        f"python={shlex.quote(interpreter)}\n"
        "# The node may lack the submitter's Python, or be of another architecture.\n"
        '"$python" -ISc "" 2>/dev/null || python=python3\n'
        f'exec "$python" {shlex.join(start)} "$@"\n'
    )


def _cpus_per_keeper(plan: Plan) -> str | bool:
    if not plan.cpus_per_task:
        return False
    tasks: Counter[int] = Counter()
    for group in plan.groups:
        for replica in group.replicas:
            for node in replica.nodes[:1] if group.per == "job" else replica.nodes:
                tasks[node] += group.procs_per_node if group.per == "rank" else 1
    return str(plan.cpus_per_task * max(tasks.values()) // keepers_per_host(plan))
