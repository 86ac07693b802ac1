"""A script's one launch command, less the srun and launcher boilerplate that Muster makes needless."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field

from tree_sitter import Node

from muster.spec.sbatch import resources
from muster.spec.sbatch.directives import Directives
from muster.spec.sbatch.importer import words
from muster.spec.sbatch.importer.syntax import Source, Statement, name_of, text_of
from muster.spec.sbatch.importer.variables import Variables
from muster.spec.sbatch.importer.words import Piece, Word
from muster.spec.sbatch.options import SRUN, BadOption, Option

# Muster labels output, keeps the logs and stops a failed task's peers by itself.
_NEEDLESS = ("kill-on-bad-exit", "label", "unbuffered", "wait", "jobid", "output", "error", "open-mode")
_SHAPE = ("nodes", "ntasks", "ntasks-per-node")
_UNSUPPORTED = (
    "multi-prog",
    "het-group",
    "nodelist",
    "relative",
    "exclude",
    "chdir",
    "input",
    "pty",
    "export",
)
_RENDEZVOUS = (
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    "standalone",
    "rdzv-endpoint",
    "rdzv-backend",
    "rdzv-id",
)
_TORCHRUN_FLAGS = ("standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_PORT_OPTION = re.compile(r"--(?:master|main_process)[-_]port(?:=|$)")


class Uncertain(Exception):
    """Why the launch has to stay as shell."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass
class Launch:
    command: list[Word]
    prefix: list[str] = field(default_factory=list)  # assignments, and `time`
    tasks_per_node: int = 1
    procs_per_node: int = 1
    srun: dict[str, str | bool] = field(default_factory=dict)
    pyxis: dict[str, Word] = field(default_factory=dict)  # its --container-* options
    inlined: set[str] = field(default_factory=set)  # variables that are now written out
    dropped: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join([*self.prefix, words.write_command(self.command)])


def read(statement: Statement, variables: Variables) -> Launch | None:
    """The statement's command with its variables written out, if it is a plain one."""
    launch = Launch([])
    node = statement.node
    while node.type != "command":
        first, rest = node.children[:1], text_of(node)[len(text_of(node.child(0))) :].strip()
        is_wrapping = re.fullmatch(r"2>&1|\|&? *tee( +[^\s|;&<>]+)+|\|\| *exit( +(\$\?|[1-9]\d*))?", rest)
        if not first or not is_wrapping:
            return None
        if rest != "2>&1":
            launch.dropped.append(f"`{rest}`")
        node = first[0]
    if statement.background or any(part.type.endswith("redirect") for part in node.children):
        return None
    launch.prefix = [text_of(part) for part in node.children if part.type == "variable_assignment"]
    launch.command = _inlined(node, variables, launch)
    if _program(launch, variables) in ("time", "exec") and launch.command[1:]:
        launch.prefix[:0] = ["time"] if words.flat(launch.command.pop(0)) == "time" else []
    return launch if launch.command else None


def starts_step(launch: Launch, variables: Variables) -> bool:
    return _program(launch, variables) == "srun"


def remove_srun(launch: Launch, variables: Variables, directives: Directives) -> None:
    args = launch.command[1:]
    texts = [variables.text(word) for word in args]
    try:
        options, end = SRUN.read(texts)
    except BadOption as error:
        raise Uncertain(f"srun's options cannot be read ({error})") from None
    if end == len(args) or ":" in texts[end:] or re.fullmatch(r"\$(\w+|\{.*\}|\(.*\)|@)", texts[end]):
        raise Uncertain("the command that srun runs is not certain")
    launch.command = args[end:]
    shape = {}
    for option in options:
        value = _value_of(option, args, texts)
        constant = True if option.value is True else variables.constant(value)
        if option.name in _NEEDLESS or (option.name, constant) == ("export", "ALL"):
            launch.dropped.append(f"--{option.name}")
        elif "container-" in option.name:
            launch.pyxis[option.name] = value
        elif constant is None:
            raise Uncertain(f"srun's --{option.name} depends on a variable")
        elif option.name == "export" and re.fullmatch(r"ALL(,\w+=[^,]*)+", str(constant)):
            pairs = (item.split("=", 1) for item in str(constant).split(",")[1:])
            launch.prefix += (f"{name}={shlex.quote(text)}" for name, text in pairs)
        elif option.name in _SHAPE:
            shape[option.name] = resources.count(constant)
        elif option.name in _UNSUPPORTED:
            raise Uncertain(f"srun's --{option.name} has no job key")
        elif (option.name, constant) != ("cpus-per-task", resources.text_of(directives, "cpus-per-task")):
            launch.srun[option.name] = constant

    nodes, tasks = resources.nodes(directives), resources.tasks_per_node(directives)
    if nodes is None or tasks is None:
        raise Uncertain("the directives leave the number of tasks on each node to Slurm")
    if shape and shape.get("nodes", nodes) != nodes:
        raise Uncertain("the step uses only some of the job's nodes")
    asked = shape.get("ntasks-per-node") or (shape.get("ntasks") or tasks * nodes) / nodes
    if not {"ntasks", "ntasks-per-node", "cpus-per-task"} & set(directives) and asked == int(asked):
        tasks = int(asked)
    if asked != tasks or shape.get("ntasks", tasks * nodes) != tasks * nodes:
        raise Uncertain("the step's tasks are not those that the directives ask for")
    launch.tasks_per_node = launch.procs_per_node = tasks


def remove_shell(launch: Launch, variables: Variables) -> None:
    """`bash -c "$CMD"` only put off the expansion of some variables until the task ran, as `run` does."""
    texts = [words.flat(word) for word in launch.command]
    if len(texts) != 3 or os.path.basename(texts[0]) not in ("bash", "sh") or texts[1] != "-c":
        return
    inlined: set[str] = set()
    script, *more = variables.inline(launch.command[2], inlined, quoted_too=True) or [()]
    text, expansions = words.flat(script), [piece for piece in script if piece.expands]
    # A value that is pasted in now would have been read as shell, quotes and all.
    pasted = any(_may_hold_shell(piece, variables) for piece in expansions)
    inner = Source(text)
    if more or pasted or inner.root.has_error or len(inner.statements) != 1:
        return
    node = inner.statements[0].node
    if node.type != "command" or inner.statements[0].background or name_of(node) in ("exit", "exec"):
        return
    command = words.of_command(node)
    hidden = "".join(piece.text for word in command for piece in word if not piece.expands)
    if any(part.type.endswith("redirect") for part in node.children) or (expansions and "$" in hidden):
        return
    launch.prefix += [text_of(part) for part in node.children if part.type == "variable_assignment"]
    launch.command = command
    launch.inlined |= inlined


def remove_rendezvous(launch: Launch, variables: Variables, nodes: int, gpus: int | None) -> None:
    """Take out the options that Muster gives torchrun through PET_* variables."""
    start = torchrun_options_at(launch, variables)
    options = _torchrun_options(launch.command, start, variables) if start else None
    if start and options and launch.tasks_per_node == 1 and _spans_the_job(options, variables, nodes):
        unwanted = [name for name in options if name in _RENDEZVOUS]
        if variables.constant(options.get("max-restarts", (0, 0, ()))[2]) == "0":
            unwanted.append("max-restarts")
        procs = variables.constant(options["nproc-per-node"][2]) if "nproc-per-node" in options else "1"
        if count := gpus if procs in ("gpu", "auto") else resources.count(procs):
            launch.procs_per_node = count
            unwanted += ["nproc-per-node"] if "nproc-per-node" in options else []
        gone = {at for name in unwanted for at in range(*options[name][:2])}
        launch.command = [word for at, word in enumerate(launch.command) if at not in gone]
        launch.dropped += [f"--{name}" for name in unwanted]
    elif nodes > 1 and launch.tasks_per_node == 1:
        text = " ".join(map(variables.text, launch.command))
        if re.search(r"torchrun|torch\.distributed", text) and re.search(
            r"--standalone|^(?!.*(nnodes|\$))", text
        ):
            raise Uncertain("each node runs a torchrun of its own, and Muster would join them")
    _free_ports(launch)


def use_portable_names(launch: Launch, variables: Variables) -> None:
    """Slurm's variables become Muster's, which tasks also have on other clusters and in containers."""
    names = {"SLURM_NNODES": "NNODES", "SLURM_JOB_NUM_NODES": "NNODES", "SLURM_NODEID": "NODE_RANK"}
    if launch.tasks_per_node > 1:
        names |= {"SLURM_PROCID": "RANK", "SLURM_LOCALID": "LOCAL_RANK", "SLURM_NTASKS": "WORLD_SIZE"}
    else:
        names["SLURM_PROCID"] = "NODE_RANK"

    def renamed(piece: Piece) -> Piece:
        name = names.get(piece.variable or "")
        return piece._replace(text=f"${name}") if name and not variables.is_changed(name) else piece

    launch.command = [tuple(map(renamed, word)) for word in launch.command]


def torchrun_options_at(launch: Launch, variables: Variables) -> int | None:
    texts = [os.path.basename(variables.text(word)) for word in launch.command[:4]]
    for at, text in enumerate(texts):
        is_module = text in ("torch.distributed.run", "torch.distributed.launch") and texts[at - 1] == "-m"
        if is_module or (text == "torchrun" and texts[:at] in ([], ["uv", "run"])):
            return at + 1
    return None


def _torchrun_options(
    command: list[Word], at: int, variables: Variables
) -> dict[str, tuple[int, int, Word]] | None:
    """Each option's first word, the word after its last, and its value; None if a variable may hold more."""
    options = {}
    while at < len(command) and (text := words.flat(command[at])).startswith("-"):
        flag, equals, _ = text.partition("=")
        name = flag.lstrip("-").replace("_", "-")
        width = 1 if equals or name in _TORCHRUN_FLAGS else 2
        if at + width > len(command):
            return None
        options[name] = (
            at,
            at + width,
            command[at + 1] if width == 2 else words.after(command[at], f"{flag}="),
        )
        at += width
    program = variables.text(command[at]) if at < len(command) else "$"
    return None if re.fullmatch(r"\$(\w*|\{.*\})", program) and "nnodes" not in options else options


def _spans_the_job(options: dict[str, tuple[int, int, Word]], variables: Variables, nodes: int) -> bool:
    values = {name: variables.text(value) for name, (_, _, value) in options.items()}
    if values.get("nnodes", "1") not in (str(nodes), f"{nodes}:{nodes}"):
        return False
    if values.get("rdzv-backend", "static") not in ("c10d", "static") or "rdzv-conf" in values:
        return False
    # An address that the script worked out for itself may be that of a faster network.
    for name in {"master-addr", "rdzv-endpoint"} & set(options):
        host = options[name][2][:1]
        rest = words.flat(options[name][2][1:])
        usual = variables.is_first_host(host) or values[name].startswith(("localhost", "127.0.0.1"))
        if nodes > 1 and not (usual and rest[:1] in ("", ":")):
            return False
    return True


def _free_ports(launch: Launch) -> None:
    port = Piece("$MASTER_PORT", quoted=False, expands=True)
    for at, word in enumerate(launch.command):
        option = _PORT_OPTION.match(words.flat(word))
        if option and words.flat(word)[option.end() :].isdigit():
            launch.command[at] = (Piece(option[0]), port)
        elif (
            option
            and option[0][-1] != "="
            and "".join(map(words.flat, launch.command[at + 1 : at + 2])).isdigit()
        ):
            launch.command[at + 1] = (port,)


def _may_hold_shell(piece: Piece, variables: Variables) -> bool:
    name = piece.variable
    if name is None:
        return bool(re.match(r"\$\{?[@*]|\$\{\w+\[", piece.text))
    value = variables.value(name)
    if value is None:
        return variables.is_changed(name) or name.isdigit()
    return any(not part.expands and re.search(r"[^\w@%+=:,./-]", part.text) for part in value)


def _inlined(command: Node, variables: Variables, launch: Launch) -> list[Word]:
    return [part for word in words.of_command(command) for part in variables.inline(word, launch.inlined)]


def _program(launch: Launch, variables: Variables) -> str:
    return os.path.basename(variables.text(launch.command[0])) if launch.command else ""


def _value_of(option: Option, args: list[Word], texts: list[str]) -> Word:
    if option.value is True:
        return ()
    if option.width == 2:
        return args[option.position + 1]
    return words.after(args[option.position], texts[option.position].removesuffix(str(option.value)))
