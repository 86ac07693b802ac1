"""An sbatch script in, a job file and remarks out."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from dataclasses import dataclass

from muster.spec.sbatch import directives as sbatch
from muster.spec.sbatch import resources
from muster.spec.sbatch.directives import Directives
from muster.spec.sbatch.importer import credentials, effects, faults, keys, tasks
from muster.spec.sbatch.importer.draft import Draft
from muster.spec.sbatch.importer.launch import Uncertain
from muster.spec.sbatch.importer.render import render
from muster.spec.sbatch.importer.syntax import Remark, Source, Statement, find, line_of
from muster.spec.sbatch.importer.variables import Variables

_PLAIN = ("command", "redirected_statement", "pipeline")
# Shell that expects to outlive a failure, which `bash -e` would not let it do.
_MAY_FAIL = re.compile(r"\$\?|PIPESTATUS|^\s*(\(\(|let |grep |diff |kill |pkill |wait )", re.MULTILINE)


@dataclass
class Translation:
    job_file: str
    faults: list[Remark]  # what is wrong with the script
    notes: list[Remark]  # what was dropped, changed or kept as shell


def translate(text: str, path: str) -> Translation:
    text, written_out = credentials.redact(text)
    source, directives = Source(text), sbatch.parse(text, path)
    job, notes = keys.translate(directives, path)
    draft = Draft(
        source, Variables(source, keys.given_by_slurm(directives)), job, source.statements[:], notes
    )
    draft.comments[""] = source.header
    if source.is_bash and not source.root.has_error:
        draft.lift_environment(os.path.dirname(path))
        draft = _with_commands(draft, directives)
    else:
        _keep_whole(draft)
    _add_variables(draft)
    found = sorted({*written_out, *faults.find_all(source, directives)})
    return Translation(render(draft.job, draft.comments), found, sorted(set(draft.notes)))


def _with_commands(draft: Draft, directives: Directives) -> Draft:
    tidy = draft.fork()
    try:
        launch = tasks.translate(tidy, directives)
    except Uncertain as reason:
        start = next((at for at, s in enumerate(draft.kept) if not effects.prepares(s)), len(draft.kept))
        draft.job["per"] = "job"
        if draft.kept[start:]:
            message = (
                f"kept as shell from line {draft.kept[start].line} on, with `per: job`, because {reason}"
            )
            draft.notes.append(Remark(reason.line or draft.kept[start].line, message))
    else:
        draft, start = tidy, tidy.kept.index(launch)
        for at, other in enumerate(draft.kept):
            if other is not launch and not effects.prepares(other):
                draft.note(
                    other, f"kept as shell in `{'setup' if at < start else 'run'}`, which every task runs"
                )
    for inner in faults.embedded_scripts(draft.source):
        first = len(inner.text) - len(inner.text.lstrip("\n")) + 1
        draft.notes.append(Remark(first, "this is an sbatch script of its own; save it and import that"))

    setup, run = _shell_options(draft) + _shell(draft.kept[:start]), _shell(draft.kept[start:])
    if not any(draft.source.is_set("e", "errexit", statement.node) for statement in draft.source.statements):
        if any(_MAY_FAIL.search(statement.text) for statement in draft.kept):
            setup, run = ["set +e", *setup, *[":"] * bool(setup)], _remembering_failure(draft, start)
        elif any(not effects.prepares(s) and not effects.only_prints(s) for s in draft.kept[:-1]):
            draft.note(
                draft.kept[0], "unlike the script, `setup` and `run` stop at the first command that fails"
            )
    draft.job["setup"] = "\n".join(setup)
    draft.job["run"] = "\n".join((run or ["true"]) + draft.source.last_comments)
    return draft


def _shell_options(draft: Draft) -> list[str]:
    """What the shebang asked of bash."""
    words = draft.source.shebang
    letters = {letter for word in words if re.fullmatch(r"-\w+", word) for letter in word}
    if "l" in letters or "--login" in words:
        draft.notes.append(Remark(1, "tasks read no login profile; source what you need in `setup`"))
    return [f"set -{letter}" for letter in "ux" if letter in letters]


def _remembering_failure(draft: Draft, start: int) -> list[str]:
    """`run` for a shell that goes on after failures, so that a step's failure still counts at the end."""
    kept, lines = draft.kept[start:], {line_of(step) for step in faults.steps(draft.source)}
    plain = [s for s in kept if s.line in lines and s.node.type in _PLAIN and not s.background]
    # A step inside an `if` or a loop may make an earlier one good.
    recovery = max(lines - {statement.line for statement in plain}, default=0)
    steps = [
        step
        for step, following in itertools.pairwise(kept)
        if step in plain and step.line > recovery and "PIPESTATUS" not in following.text
    ]
    if not steps or re.match(r"exit +[^0]", kept[-1].text):
        return _shell(kept)
    draft.note(kept[-1], "added `note_status` and an `exit`, so that the job fails when a step does")
    run = ["note_status() { local status=$?; ((status == 0)) || step_status=$status; return $status; }"]
    for statement in kept[: -1 if re.fullmatch(r"exit( +0)?", kept[-1].text) else None]:
        run += _shell([statement]) + ["note_status"] * (statement in steps)
    return [*run, 'exit "${step_status-$?}"']


def _keep_whole(draft: Draft) -> None:
    source = draft.source
    body = "\n".join(line for line in source.text.rstrip().split("\n") if not sbatch.is_directive(line))
    if source.is_bash:
        broken = next(find(source.root, "ERROR"), None)
        draft.notes.append(
            Remark(line_of(broken) if broken else 1, "cannot parse this; all is kept as shell")
        )
        draft.job["run"] = body.partition("\n")[2].strip("\n") if source.shebang else body
    else:
        draft.notes.append(Remark(1, "this is not a bash script; all is kept as it is"))
        end = "END" + "_" * len(max(re.findall(r"END_*", body), key=len, default="")) + "_OF_SCRIPT"
        draft.job["run"] = f"{shlex.join(source.shebang)} /dev/fd/3 \"$@\" 3<<'{end}'\n{body}\n{end}"
    draft.job["per"] = "job"


def _add_variables(draft: Draft) -> None:
    job = draft.job
    if "sweep" in job:
        array = resources.Array(job["sweep"]["grid"]["task"], None)
        job["env"]["SLURM_ARRAY_TASK_ID"] = "${{ task }}"
        job["env"] |= {name: value for name, value in array.variables().items() if name in draft.source.text}
    if "SLURM_SUBMIT_DIR" in job.get("setup", "") + job["run"]:
        job["setup"] = f"export SLURM_SUBMIT_DIR=$PWD\n{job.get('setup', '')}".rstrip()
    passed = [name for name in job["env"] if credentials.is_secret(name) and name in job["env"][name]]
    job["env"] = {name: value for name, value in job["env"].items() if name not in passed}
    passed += filter(credentials.is_secret, job.get("pass_env", []))
    needed = credentials.needed(draft.source)
    job["secrets"] = needed + [name for name in dict.fromkeys(passed) if not {name, f"{name}?"} & set(needed)]
    job["pass_env"] = [name for name in job.get("pass_env", []) if name not in passed]


def _shell(statements: list[Statement]) -> list[str]:
    return [line for statement in statements for line in (*statement.comments, statement.text)]
