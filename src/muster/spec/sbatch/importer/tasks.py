"""The tidy form: a script with one launch becomes `setup` and `run` for each task."""

from __future__ import annotations

import re

from muster.spec.sbatch import resources
from muster.spec.sbatch.directives import Directives
from muster.spec.sbatch.importer import containers, effects, launch
from muster.spec.sbatch.importer.draft import Draft
from muster.spec.sbatch.importer.launch import Launch, Uncertain
from muster.spec.sbatch.importer.syntax import Statement, find, mentions, name_of, text_of, uses

# Lines that copy one of Slurm's variables to the name under which Muster gives it anyway.
_COPIES = {
    "any": r"NNODES=SLURM_(NNODES|JOB_NUM_NODES)|NODE_RANK=SLURM_NODEID"
    r"|SRUN_CPUS_PER_TASK=SLURM_CPUS_PER_TASK",
    "node": r"NODE_RANK=SLURM_PROCID",
    "rank": r"RANK=SLURM_PROCID|LOCAL_RANK=SLURM_LOCALID|WORLD_SIZE=SLURM_(NTASKS|NPROCS)",
}


def translate(draft: Draft, directives: Directives) -> Statement:
    """Rewrite the draft, and return the statement at which `run` starts. Raises `Uncertain`."""
    statement, command = _only_launch(draft, directives)
    variables, nodes = draft.variables, resources.nodes(directives) or 1
    if launch.starts_step(command, variables):
        launch.remove_srun(command, variables, directives)
    container = _container(draft, statement, command)
    launch.remove_shell(command, variables)
    launch.remove_rendezvous(command, variables, nodes, resources.gpus_per_node(directives))
    launch.use_portable_names(command, variables)
    per = "rank" if command.tasks_per_node > 1 else "node"

    original, statement = statement, draft.rewrite(statement, command.text)
    _drop_boilerplate(draft, original, statement, command, per)
    _check_the_rest(draft, statement, several=nodes * command.tasks_per_node > 1, command=command)
    if command.dropped:
        draft.note(statement, f"dropped {', '.join(command.dropped)}: Muster does that work")
    if container:
        _enter(draft, statement, container)

    draft.job["srun"] = command.srun
    if per == "rank":
        draft.job["per"] = per
    if command.procs_per_node != draft.job.get("gpus_per_node", 1):
        draft.job["procs_per_node"] = command.procs_per_node
    for name in ("ntasks", "ntasks-per-node"):
        draft.job["slurm"].pop(name, None)
    return statement


def _only_launch(draft: Draft, directives: Directives) -> tuple[Statement, Launch]:
    commands = [(s, command) for s in draft.kept if (command := launch.read(s, draft.variables))]
    steps = [(s, command) for s, command in commands if launch.starts_step(command, draft.variables)]
    if len(steps) > 1:
        raise Uncertain(f"there are {len(steps)} srun steps", steps[1][0].line)
    if steps:
        return steps[0]
    for statement in draft.kept:
        if _calls_srun(statement):
            raise Uncertain(
                "this srun is redirected, in the background or part of a larger command", statement.line
            )
    alone = resources.nodes(directives) == 1 and resources.tasks_per_node(directives) == 1
    launchers = [
        (statement, command)
        for statement, command in commands
        if launch.torchrun_options_at(command, draft.variables)
        or re.match(r"(apptainer|singularity) exec|(docker|podman) run", command.text)
    ]
    if not alone or len(launchers) != 1:
        raise Uncertain("there is no srun step")
    return launchers[0]


def _container(draft: Draft, statement: Statement, command: Launch) -> containers.Container | None:
    """Take the container out of the command. One that a command starts can also stay as it is."""
    aliases = {
        "MASTER_ADDR",
        *filter(draft.variables.names_first_host, re.findall(r"\w+", draft.source.text)),
    }
    others = [
        s
        for s in draft.kept
        if s is not statement and not _only_sets(s, aliases) and "scontrol" not in s.text
    ]
    try:
        found = (
            (containers.from_pyxis(command, draft.variables), command.command)
            if command.pyxis
            else containers.from_command(command, draft.variables)
        )
        on_host = next((s for s in others if effects.needs_host(s)), None)
        if found and on_host:
            raise Uncertain(f"line {on_host.line} has to run outside the container")
    except Uncertain as reason:
        if command.pyxis:
            raise
        draft.note(statement, f"the container command is kept in `run`, because {reason}")
        return None
    if found:
        container, command.command = found
        return container
    return None


def _enter(draft: Draft, statement: Statement, container: containers.Container) -> None:
    used = dict.fromkeys(name for kept in draft.kept for name, _ in uses(kept.node))
    if any("scontrol" in kept.text for kept in draft.kept):
        raise Uncertain("scontrol has to run outside the container")
    if container.runtime != "pyxis" and (slurms := [name for name in used if name.startswith("SLURM")]):
        raise Uncertain(f"${slurms[0]} is not set inside the container", statement.line)
    own = re.compile(r"[\d\W]+|MASTER_\w+|NNODES|\w*RANK|WORLD_SIZE|SLURM\w+|PWD|(LD_LIBRARY_)?PATH")
    taken = [name for name in used if not own.fullmatch(name) and draft.variables.value(name) is None]
    draft.job["container"] = container.key()
    draft.job["env"] |= {
        name: value for name, value in container.env.items() if value != f"${{{{ env.{name} }}}}"
    }
    passed = [*container.pass_env, *(name for name in container.env if name not in draft.job["env"]), *taken]
    passed = [name for name in passed if name not in draft.job["env"] and not own.fullmatch(name)]
    draft.job["pass_env"] = list(dict.fromkeys([*draft.job.get("pass_env", []), *passed]))
    if container.workdir:
        statement.text = f"cd {container.workdir}\n{statement.text}"
    draft.note(
        statement, "in a container, tasks get only `env`, `pass_env` and `secrets` of your environment"
    )


def _drop_boilerplate(
    draft: Draft, original: Statement, statement: Statement, command: Launch, per: str
) -> None:
    variables = draft.variables
    copies = re.compile(f"{_COPIES['any']}|{_COPIES[per]}")
    for other in [kept for kept in draft.kept if kept is not statement]:
        names = [name_of(node) for node in other.assignments]
        plain = re.sub(r"""^export +|["${}]""", "", other.text)
        if copies.fullmatch(plain) and variables.value(names[0]):
            draft.drop(other, "Muster sets it")
        elif len(names) == 1 and variables.names_first_host(names[0]):
            draft.rewrite(other, f"{'export ' * other.exports}{names[0]}=$MASTER_ADDR")
        elif effects.only_prints(other) and any(name in command.inlined for name, _ in uses(other.node)):
            draft.drop(other, "it printed the old command line")

    # What only the old launch needed, from the last definition back to the first.
    wanted = {name for name, _ in uses(original.node)} | {"MASTER_ADDR"}
    for old in reversed(draft.source.statements):
        if any(name_of(node) in wanted for node in old.assignments):
            wanted |= {name for name, _ in uses(old.node)}
    for other in reversed(draft.kept[:]):
        if len(other.assignments) != 1 or other is statement:
            continue
        name = name_of(other.assignments[0])
        is_read = name in variables.exported and name not in command.inlined
        is_used = any(mentions(kept.text, name) for kept in draft.kept if kept is not other)
        if (
            name in wanted
            and not is_read
            and not is_used
            and (variables.value(name) or variables.default(name))
        ):
            draft.drop(other, "it only served the launch command")
        elif len(other.assignments) == 1 and other.text == f"{name}=$MASTER_ADDR":
            draft.note(other, f"{name} is now $MASTER_ADDR")
    statement.comments, draft.comments["run"] = [], statement.comments


def _check_the_rest(draft: Draft, statement: Statement, several: bool, command: Launch) -> None:
    others = [other for other in draft.kept if other is not statement]
    for other in others:
        if _calls_srun(other):
            raise Uncertain("there is another srun step", other.line)
        if any(re.match("SRUN_|SLURM_", name_of(node)) for node in other.assignments):
            raise Uncertain("a variable steers srun", other.line)
    if any(re.match("SRUN_|SLURM_", prefix) for prefix in command.prefix):
        raise Uncertain("a variable steers srun", statement.line)
    if others and others[-1].line > statement.line and re.fullmatch(r"exit( +0)?", others[-1].text):
        draft.drop(others.pop(), "the launch command gives the exit status")
    if not several:
        return
    for other in others:
        if not effects.is_repeatable(other, draft.source):
            raise Uncertain("this command has to run once, not in every task", other.line)
    original = next(old for old in draft.source.statements if old.line == statement.line)
    if not effects.is_alike_everywhere(original.node):
        raise Uncertain("the launch command holds a value that would differ between tasks", statement.line)


def _calls_srun(statement: Statement) -> bool:
    parts = find(statement.node, "word", "string_content", "raw_string", "heredoc_body")
    return not effects.only_prints(statement) and any(re.search(r"\bsrun\b", text_of(part)) for part in parts)


def _only_sets(statement: Statement, names: set[str]) -> bool:
    return bool(statement.assignments) and all(name_of(node) in names for node in statement.assignments)
