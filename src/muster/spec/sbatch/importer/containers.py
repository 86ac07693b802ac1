"""Pyxis options, `apptainer exec` and `docker run`, as a job file's `container`."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from muster.spec.sbatch.importer import words
from muster.spec.sbatch.importer.launch import Launch, Uncertain
from muster.spec.sbatch.importer.variables import Variables
from muster.spec.sbatch.importer.words import Word

# Each option's role. A `flag` or an `option` is passed on to the runtime, unless it is Muster's `own` to set.
_APPTAINER = {
    **dict.fromkeys(("-B", "--bind"), "mounts"),
    **dict.fromkeys(("--pwd", "--cwd"), "workdir"),
    **dict.fromkeys(("--nv", "--rocm", "-e", "--cleanenv"), "own flag"),
    **dict.fromkeys(("--no-home", "--writable-tmpfs", "--fakeroot", "--contain", "--userns"), "flag"),
    **dict.fromkeys(("--overlay", "--home", "--mount", "--env-file"), "option"),
    "--env": "env",
}
_DOCKER = {
    **dict.fromkeys(("-v", "--volume"), "mounts"),
    **dict.fromkeys(("-w", "--workdir"), "workdir"),
    **dict.fromkeys(("-e", "--env"), "env"),
    **dict.fromkeys(("--rm", "--init", "-i", "-t", "-it"), "own flag"),
    **dict.fromkeys(("--gpus", "--network", "--net", "--ipc", "--name", "--shm-size"), "own option"),
    **dict.fromkeys(("--device", "--ulimit", "--cap-add", "--security-opt", "--group-add"), "option"),
    **dict.fromkeys(("--user", "-u", "--mount", "--env-file"), "option"),
    "--privileged": "flag",
}
_PROGRAMS = {
    ("apptainer", "exec"): _APPTAINER,
    ("singularity", "exec"): _APPTAINER,
    ("docker", "run"): _DOCKER,
    ("podman", "run"): _DOCKER,
}
_PYXIS = {"container-mounts": "mounts", "container-workdir": "workdir", "container-env": "env"}
_HERE = ("$PWD", "${PWD}", "$(pwd)", "`pwd`", "$SLURM_SUBMIT_DIR", "${SLURM_SUBMIT_DIR}")


@dataclass
class Container:
    runtime: str
    image: str = ""
    mounts: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    pass_env: list[str] = field(default_factory=list)

    def key(self) -> dict[str, Any]:
        key = {"image": self.image, "runtime": self.runtime, "mounts": self.mounts, "options": self.options}
        return {name: value for name, value in key.items() if value}

    def take(self, role: str, flag: str, value: Word, variables: Variables) -> None:
        if role.startswith("own"):
            return
        text = _template(value, variables)
        items = [text] if self.runtime in ("docker", "podman") else re.split(r",(?![^{]*\}\})", text)
        if role == "mounts":
            self.mounts += (item if ":" in item else f"{item}:{item}" for item in items if item)
        elif role == "workdir":
            self.workdir = words.write(value)
        elif role == "env":
            self.env |= dict(item.split("=", 1) for item in items if "=" in item)
            self.pass_env += (item for item in items if "=" not in item)
        else:
            self.options += [flag] if not value else [f"{flag}={text}"] if flag[1] == "-" else [flag, text]


def from_pyxis(launch: Launch, variables: Variables) -> Container:
    if "container-image" not in launch.pyxis:
        raise Uncertain("srun's container has no --container-image")
    container = Container("pyxis", _template(launch.pyxis["container-image"], variables))
    for name, value in launch.pyxis.items():
        if name != "container-image":
            container.take(_PYXIS.get(name, "option"), f"--{name}", value, variables)
    return container


def from_command(launch: Launch, variables: Variables) -> tuple[Container, list[Word]] | None:
    """The container that the command starts, and the command that runs in it."""
    command, texts = launch.command, [variables.text(word) for word in launch.command]
    runtime = os.path.basename(texts[0])
    roles = _PROGRAMS.get((runtime, "".join(texts[1:2])))
    if roles is None:
        return None
    container, at = Container(runtime), 2
    while at + 1 < len(command) and texts[at].startswith("-"):
        flag, equals, _ = texts[at].partition("=")
        if flag not in roles:
            raise Uncertain(f"{runtime}'s {flag} has no job key")
        takes_next = not equals and not roles[flag].endswith("flag")
        value = command[at + 1] if takes_next else words.after(command[at], flag + equals)
        container.take(roles[flag], flag, value, variables)
        at += 1 + takes_next
    if at + 1 >= len(command) or texts[at + 1].startswith("-"):
        raise Uncertain("the image's own entry point is run")
    container.image = _template(command[at], variables)
    return container, command[at + 1 :]


def _template(word: Word, variables: Variables) -> str:
    """The word as a job key's value, with what it takes from the submitter as expressions."""
    text = ""
    for piece in word:
        name = re.fullmatch(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(?::?-\"?([^$`\"'}]*)\"?)?\}", piece.text)
        variable = (name[1] or name[2]) if name else ""
        if not piece.expands:
            text += piece.text
        elif (constant := variables.constant((piece,))) is not None:
            text += constant
        elif piece.text in _HERE:
            text += "${{ env.PWD }}"
        elif value := variables.value(piece.variable or ""):
            text += _template(value, variables)
        elif (default := variables.default(piece.variable or "")) is not None:
            text += f"${{{{ env.get({json.dumps(variable)}, {json.dumps(default)}) }}}}"
        elif not name or variables.is_changed(variable) or variable.startswith("SLURM"):
            raise Uncertain(f"the container depends on {piece.text}")
        elif name[3] is None:
            text += f"${{{{ env.{variable} }}}}"
        else:
            text += f"${{{{ env.get({json.dumps(variable)}, {json.dumps(name[3])}) }}}}"
    return text
