"""Whether a statement can run in every task, as `setup` does, rather than once, as the script ran it."""

from __future__ import annotations

import re

from tree_sitter import Node

from muster.spec.sbatch.importer.syntax import Source, Statement, find, name_of, text_of, uses, within


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SHELL = _names("set shopt ulimit umask : true test [ exit return shift")
_ACTIVATES = _names("module ml source . workon cd pushd popd deactivate")
_PRINTS = _names("echo printf date hostname nvidia-smi rocm-smi env printenv ls free df lscpu uname sleep")
_PURE = _names(
    """pwd dirname basename realpath readlink which command cat head tail sed awk grep cut tr wc sort uniq
    expr seq paste bc nproc whoami id echo printf"""
)
_SUBCOMMANDS = re.compile(
    r"(conda|mamba|micromamba|spack|pyenv) +(env +)?((de)?activate|load|shell|info|list|init -)"
    r"|eval +\"?\$\(\S*(conda|mamba|spack|pyenv)\b"
    r"|scontrol show|git (rev-parse|describe|log)|\S+ (--version|-V)$"
)
_VARIES = _names("RANDOM SRANDOM SECONDS EPOCHSECONDS HOSTNAME SLURMD_NODENAME BASHPID $ !")


def only_prints(statement: Statement) -> bool:
    node = statement.node
    is_print = node.type == "command" and name_of(node) in _PRINTS - {"sleep", "env"}
    return is_print and all(_is_quiet(command) for command in find(node, "command"))


def prepares(statement: Statement) -> bool:
    """Whether it belongs in `setup`: it shapes the shell's environment."""
    if statement.node.type == "command":
        return name_of(statement.node) in _ACTIVATES | _SHELL - {"exit"} or bool(
            _SUBCOMMANDS.match(statement.text)
        )
    return "srun" not in statement.text and statement.node.type.startswith(("variable_", "decl", "unset"))


def needs_host(statement: Statement) -> bool:
    """Whether it would mean something else inside a container."""
    return any(
        name_of(command) not in _SHELL | {"echo", "printf", "date", "expr", "pwd"}
        and not re.fullmatch(r"mkdir -p( +[\w.][\w./-]*)+", text_of(command))
        for command in find(statement.node, "command")
    )


def is_repeatable(statement: Statement, source: Source) -> bool:
    functions = {
        text_of(node.child_by_field_name("name")) for node in find(source.root, "function_definition")
    }
    writes = any(
        re.match(r"\d*&?>(?!&\d| */dev/null)", text_of(node))
        for node in find(statement.node, "file_redirect")
    )
    commands = find(statement.node, "command")
    return (
        not statement.background
        and not writes
        and all(_is_quiet(command) or name_of(command) in functions for command in commands)
        and is_alike_everywhere(statement.node)
    )


def is_alike_everywhere(node: Node) -> bool:
    """Whether each task would compute the values that the batch shell computed once."""

    def is_printed(part: Node) -> bool:
        command = within(part, "command", "variable_assignment")
        return command is not None and command.type == "command" and name_of(command) in ("echo", "printf")

    varying = [use for name, use in uses(node) if name in _VARIES]
    for substitution in find(node, "command_substitution"):
        commands = find(substitution, "command")
        if not all(name_of(c) in _PURE or _SUBCOMMANDS.match(text_of(c)) for c in commands):
            varying.append(substitution)
    return all(map(is_printed, varying))


def _is_quiet(command: Node) -> bool:
    text = text_of(command)
    if re.match(r"sed .*-i|env .*\S", text):
        return False
    known = name_of(command) in _SHELL | _ACTIVATES | _PRINTS | _PURE
    return known or text.startswith("mkdir -p") or bool(_SUBCOMMANDS.match(re.sub(r"^\S*/", "", text)))
