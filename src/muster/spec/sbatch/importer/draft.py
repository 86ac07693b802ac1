"""A job file in the making: keys so far, and the statements that are still shell."""

from __future__ import annotations

import copy
import os
import re
from dataclasses import dataclass, field
from typing import Any

from tree_sitter import Node

from muster.record.errors import MusterError
from muster.spec.document import read_text
from muster.spec.sbatch.importer.credentials import is_secret
from muster.spec.sbatch.importer.syntax import Remark, Source, Statement, find, name_of, text_of
from muster.spec.sbatch.importer.variables import Variables

# Muster sets these for each task, and `env` would hide that.
_TASK_VARIABLES = re.compile(
    r"MASTER_(ADDR|PORT)|NNODES|NPROC_PER_NODE|(NODE_|LOCAL_)?RANK|(LOCAL_)?WORLD_SIZE|(MUSTER|PET|SLURM|SRUN)_.*"
)
# Modules and environments set these, so an export after one must stay after it.
_OFTEN_SET = re.compile(
    r"(LD_LIBRARY_|LIBRARY_|PYTHON|C|MAN)?PATH|(CUDA|ROCM|MPI|JAVA)_(HOME|PATH)|CC|CXX|FC"
)
_DEFAULT_OPTIONS = re.compile(r"set( +(-e|-e?o +(pipefail|errexit)))+")


@dataclass
class Draft:
    source: Source
    variables: Variables
    job: dict[str, Any]
    kept: list[Statement]
    notes: list[Remark] = field(default_factory=list)
    comments: dict[str, list[str]] = field(default_factory=dict)  # by dotted key

    def fork(self) -> Draft:
        job, comments = copy.deepcopy((self.job, self.comments))
        return Draft(self.source, self.variables, job, self.kept[:], self.notes[:], comments)

    def note(self, statement: Statement, message: str) -> None:
        self.notes.append(Remark(statement.line, message))

    def drop(self, statement: Statement, reason: str) -> None:
        self.kept.remove(statement)
        what = ", ".join(map(name_of, statement.assignments)) or f"`{statement.text.split()[0]}`"
        self.note(statement, f"dropped {what}: {reason}")

    def rewrite(self, statement: Statement, text: str) -> Statement:
        [changed] = Source("\n" * (statement.line - 1) + text).statements
        changed.comments = statement.comments
        self.kept[self.kept.index(statement)] = changed
        return changed

    def lift_environment(self, folder: str) -> None:
        """Move constant exports to `env`, and drop what every Muster task has anyway."""
        lifted: set[str] = set()
        for statement in self.kept[:]:
            names = [name_of(node) for node in statement.assignments]
            if _DEFAULT_OPTIONS.fullmatch(statement.text) and "set +" not in self.source.text:
                self.drop(statement, "`setup` and `run` stop at the first failure anyway")
            elif re.fullmatch(r"""cd +"?\$\{?SLURM_SUBMIT_DIR\}?"?""", statement.text) and self._is_at_home(
                statement
            ):
                self.drop(statement, "the job starts in its `workdir`")
            elif names == ["MASTER_PORT"]:
                self.drop(statement, "Muster chooses a free port")
            elif names == ["MASTER_ADDR"] and self.variables.names_first_host("MASTER_ADDR"):
                self.drop(statement, "Muster sets it")
            elif names or statement.exports:
                lifted |= {name_of(node) for node in statement.assignments if self._lift(node, folder)}
                self._remove(statement, lifted)

    def _lift(self, node: Node, folder: str) -> bool:
        name = name_of(node)
        if is_secret(name) and re.fullmatch(
            rf"""{name}=["']*\$\{{?{name}(:?[-=?](\$\{{{name}\}})?)?\}}?["']*""", text_of(node)
        ):
            return True  # `secrets` brings it
        word = self.variables.value(name)
        value = self.variables.constant(word, given=False) if word else None
        if value is None or name not in self.variables.exported or "${{" in value:
            return False
        if _TASK_VARIABLES.fullmatch(name) or self._matters_earlier(name, node, folder):
            return False
        self.job["env"][name] = value
        return True

    def _remove(self, statement: Statement, lifted: set[str]) -> None:
        parts = (
            statement.node.named_children
            if statement.node.type != "variable_assignment"
            else [statement.node]
        )
        names = [name_of(part) or text_of(part) for part in parts]
        left = [text_of(part) for part, name in zip(parts, names, strict=True) if name not in lifted]
        if names and not left:
            self.kept.remove(statement)
            self.comments.setdefault(f"env.{names[0]}", statement.comments)
        elif len(left) < len(parts):
            self.rewrite(statement, " ".join(["export"] * statement.exports + left))

    def _matters_earlier(self, name: str, node: Node, folder: str) -> bool:
        """`env` comes before all of the shell. Would something above this line see the difference?"""
        for statement in self.source.statements:
            if statement.node.end_byte > node.start_byte:
                break
            if re.search(rf"\$\{{?{name}\b", statement.text):
                return True
            for command in find(statement.node, "command"):
                program, *args = text_of(command).split()
                if program in ("module", "ml", "conda", "source", ".") and _OFTEN_SET.fullmatch(name):
                    return True
                if (
                    program in ("source", ".")
                    and args
                    and _file_mentions(os.path.join(folder, args[0]), name)
                ):
                    return True
                if program == "srun" or re.match(r"python|torchrun|mpirun|bash|\./", program):
                    return not re.search(r"--version|hostname", text_of(command))
        return False

    def _is_at_home(self, statement: Statement) -> bool:
        above = self.source.text.encode()[: statement.node.start_byte]
        return "workdir" not in self.job and not re.search(rb"(?m)^[^#]*\b(cd|pushd) ", above)


def _file_mentions(path: str, name: str) -> bool:
    try:
        return os.path.isfile(path) and re.search(rf"\b{name}\b", read_text(path)) is not None
    except MusterError:
        return False
