"""An sbatch script as a job: its directives become job keys, and its text runs as it is."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from muster.record.plan import LAUNCH_VARIABLES, MAIN, Group, Plan, Replica, Retry, Script
from muster.spec.document import Node, from_python
from muster.spec.problems import Place
from muster.spec.sbatch import directives as sbatch
from muster.spec.sbatch import resources
from muster.spec.sbatch.directives import Directives
from muster.spec.sbatch.resources import text_of
from muster.spec.slurm_options import OWNED_BY_SBATCH

_SHELL_SHEBANG = re.compile(r"#! *\S*/(env +(-S +)?)?(ba|da|k|z|t?c)?sh\b")
_AS_KEYS = {
    "job-name": "name",
    "time": "time",
    "chdir": "workdir",
    "mem": "mem",
    "cpus-per-task": "cpus_per_task",
}
_BY_THE_WRAPPER = ("output", "error", "input", "open-mode", "array", "export")
_FOR_SBATCH_ITSELF = ("wait", "parsable", "quiet", "verbose")
_REFUSED = ("wrap", "test-only", "help", "usage", "version")
_GPU_REQUESTS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_OF_JOB_FILES = ("run", "setup", "per", "procs_per_node", "srun", "container", "services", "preflight")
_MAX_REQUEUES = 100
_INDEX = "task"  # the param that holds an array's index


@dataclass(frozen=True)
class ScriptJob:
    document: Node  # what flags and a cluster's defaults are laid over and under
    directives: Directives
    script: Script

    def check(self, document: Node) -> None:
        """Refuse the keys, from --set or a flag, that only a job file can honour."""
        for key in _OF_JOB_FILES:
            if node := document.get(key):
                raise node.place(key).error(
                    "an sbatch script runs unchanged; `muster import` makes a job file that takes this key"
                )
        grid = document.get("sweep", "grid", _INDEX)
        sweep = document.get("sweep")
        if "array" in self.directives and sweep and grid:
            others = {"zip", "points"} & set(sweep.value) or len(sweep.value["grid"].value) > 1
            if others:
                raise document.place_of("sweep").error("a script with --array cannot be swept further")

    def complete(self, plan: Plan, keys: Mapping[str, Any], arguments: Sequence[str]) -> None:
        """Make the script the plan's `run`, and give Slurm the directives that no job key stands for."""
        env = {name: value for name, value in keys.get("env", {}).items() if value is not None}
        plan.run = Group(MAIN, ["script"], [Replica([0])], "job", env=env, builtin=True)
        plan.preflight = False  # a cluster's default; Muster has no keeper on a script's other hosts
        plan.script = dataclasses.replace(self.script, args=list(arguments))
        if "array" in self.directives:
            plan.array_index = int(plan.params[_INDEX])

        requeues = "requeue" in self.directives or re.search(r"(?m)^[^#]*scontrol requeue", self.script.text)
        if requeues and "no-requeue" not in self.directives and "retry" not in keys:
            plan.retry = Retry(_MAX_REQUEUES, ["preempted", "node_failure"])

        options = {name: d.value for name, d in self.directives.items() if _is_owned(name)}
        if "nodes" in keys:
            options.pop("nodes", None)
        else:
            options.setdefault("nodes", False)  # Slurm works it out from the tasks
        plan.slurm = options | plan.slurm
        if keys.get("gpus_per_node") != resources.gpus_per_node(self.directives):
            plan.slurm = {name: value for name, value in plan.slurm.items() if name not in _GPU_REQUESTS}


def assign_wrappers(plans: Sequence[Plan], folder: str) -> None:
    """Tell each wrapper where its plan is. The text may hold a credential, which `ps` must not show."""
    for index, plan in enumerate(plans):
        if plan.run:
            plan.run.command += [folder, str(index)]


def is_script(text: str) -> bool:
    if _SHELL_SHEBANG.match(text):
        return True
    header = text.split("\n")[: sbatch.header_length(text)]
    is_job_file = not text.startswith("#!") and re.search(r"(?m)^(run|services):", text)
    return any(map(sbatch.is_directive, header)) and not is_job_file


def job_data(path: str, text: str, environ: Mapping[str, str]) -> ScriptJob:
    directives = sbatch.under_environment(sbatch.parse(text, path), environ)

    def place(name: str) -> Place:
        line = directives[name].line if name in directives else None
        return Place(path, line) if line != 0 else Place(sbatch.variable_for(name))

    def node(value: Any, name: str) -> Node:
        return from_python(value, place(name), literal=True)

    if "\0" in text:
        raise Place(path, text.count("\n", 0, text.index("\0")) + 1).error("a script cannot hold a NUL")
    for name in _REFUSED:
        if name in directives:
            raise place(name).error(f"--{name} cannot be a directive here; {OWNED_BY_SBATCH[name]}")

    for name in ("nodes", "ntasks", "ntasks-per-node"):
        if name in directives and not re.fullmatch(r"[0-9][0-9,:kKmM-]*", text_of(directives, name)):
            raise place(name).error(f"--{name} takes a number, not {text_of(directives, name)!r}")

    keys = {key: node(directives[name].value, name) for name, key in _AS_KEYS.items() if name in directives}
    keys["nodes"] = node(resources.nodes(directives), "nodes")
    # None stands in the way of a cluster's default that would contradict a directive.
    if any(name in directives for name in _GPU_REQUESTS):
        keys["gpus_per_node"] = node(resources.gpus_per_node(directives), "gres")
    if "mem-per-cpu" in directives or "mem-per-gpu" in directives:
        keys.setdefault("mem", node(None, "mem"))
    handled = (*_AS_KEYS, *_BY_THE_WRAPPER, *_FOR_SBATCH_ITSELF, *OWNED_BY_SBATCH)
    keys["slurm"] = Node({n: node(d.value, n) for n, d in directives.items() if n not in handled}, path)

    exports = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", text_of(directives, "export"))
    pairs = (item.split("=", 1) for item in exports if "=" in item)
    keys["env"] = node({name: value.strip("'\"") for name, value in pairs}, "export")
    names = [item.partition("=")[0] for item in exports]
    inherits_all = not names or "ALL" in map(str.upper, names)

    variables = {"SLURM_SUBMIT_DIR": os.getcwd()}
    if "SLURM_JOB_ID" not in environ and "RANK" not in environ:  # else they are some other job's
        variables |= {name: environ[name] for name in LAUNCH_VARIABLES if name in environ}
    if "array" in directives:
        array = resources.array(text_of(directives, "array"), place("array").say(""))
        keys["sweep"] = node({"grid": {_INDEX: array.indices}, "max_running": array.max_running}, "array")
        variables |= array.variables()
    default_output = "slurm-%A_%a.out" if "array" in directives else "slurm-%j.out"
    script = Script(
        name=os.path.basename(path),
        text=text,
        output=text_of(directives, "output") or default_output,
        error=text_of(directives, "error") or None,
        input=text_of(directives, "input") or None,
        append=text_of(directives, "open-mode").lower().startswith("a"),
        exported=None if inherits_all else [name for name in names if name.upper() not in ("NONE", "NIL")],
        variables=variables,
    )
    return ScriptJob(Node(keys, path), directives, script)


def _is_owned(name: str) -> bool:
    """Whether a job file could not put this directive under `slurm`, though sbatch must still get it."""
    return name in OWNED_BY_SBATCH and name not in (*_AS_KEYS, *_BY_THE_WRAPPER, *_FOR_SBATCH_ITSELF)
