"""Runs' files on this machine: in place where they can be read, and copied where they cannot."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster.api import home
from muster.api.watch import Seen, Watch
from muster.backends import connection
from muster.record import codec
from muster.record.errors import MusterError, Unreachable
from muster.record.layout import RunFolder, SubmissionFolder
from muster.record.local import LocalRun
from muster.record.plan import Plan
from muster.record.store import Store
from muster.record.submission import Cluster
from muster.runtime import transfer
from muster.runtime.agent import Agent
from muster.runtime.venue import conductors_output


def fetch(names: Sequence[str], *, output: bool = True) -> list[LocalRun]:
    """Without `output`, a remote run's output is left where it is."""
    fetched = []
    selections = home.select(names)
    watch = Watch(selections)
    runs = iter(watch.look())
    for selection in selections:
        submission = selection.submission
        in_sight = os.path.exists(SubmissionFolder(submission.folder).plans)
        agent = watch.here if in_sight else watch.agent(submission)
        for plain, run in zip(agent.plans(submission.folder, selection.indices), runs, strict=False):
            fetched.append(_localise(watch, run, codec.decode(Plan, plain), in_sight, output))
    return fetched


def push_uploads(run: LocalRun) -> None:
    """Tell a remote run's own records how its uploads went."""
    if str(run.dir) != run.record.dir:
        submission = home.select([run.record.id])[0].submission
        statuses = Path(RunFolder(str(run.dir)).uploads).read_bytes()
        connection.agent(submission.head, submission.cluster).write(
            RunFolder(run.record.dir).uploads, statuses
        )


def of_slurm_job(job_id: str, on: str | None) -> list[str]:
    """The ids of Muster's own runs that are this job on that cluster."""
    cluster = _slurm_cluster(on)
    there = [each for each in home.submissions() if each.head == (cluster and cluster.login)]
    return [each.submission.run_id(index) for each in home.by_job_id(there, job_id) for index in each.indices]


def slurm_job(job_id: str, on: str | None) -> dict[str, Any]:
    """Any Slurm job's state, exit_code and nodes, and its logs as files on this machine."""
    cluster = _slurm_cluster(on)
    if not cluster or not cluster.login:
        return Agent().slurm_job(job_id)
    agent = connection.agent(cluster.login, cluster)
    job = agent.slurm_job(job_id)
    folder = Path(home.root().path, "fetched", f"slurm-{job_id}")
    copies = [folder / os.path.basename(log) for log in job["logs"]]
    for log, copy in zip(job["logs"], copies, strict=True):
        _download(agent, log, copy)
    return {**job, "logs": list(map(str, copies))}


def _slurm_cluster(on: str | None) -> Cluster | None:
    from muster import spec

    cluster = None
    with contextlib.suppress(*([] if on else [MusterError])):
        cluster = spec.choose_cluster(on, None, os.environ).cluster
    if on and cluster and cluster.backend != "slurm":
        raise MusterError(f"--job needs a Slurm cluster, and {on} is none")
    return cluster


def _localise(watch: Watch, run: Seen, plan: Plan, in_sight: bool, with_output: bool) -> LocalRun:
    submission = run.submission
    store = Store(submission.folder, submission)
    folder, output = Path(run.record.dir), Path(conductors_output(store, run.index, plan))
    own_output = Path(store.run(run.index).output)
    if in_sight and not output.exists() and own_output.exists():
        output = own_output  # the folder has been moved
    if not submission.head or not run.record.attempts:
        return LocalRun(run.record, plan, folder, output)
    agent = watch.agent(submission)
    copy = Path(home.folder_of(submission).path, "copy", str(run.index))
    if not in_sight:
        _mirror(agent, str(folder), copy, ["output", "launch-*", "plans.*", "copy"])
        folder = copy
    if not (in_sight and output.exists()):
        if with_output:
            wants_all = any(upload.checkpoints for upload in plan.uploads)
            with contextlib.suppress(*([Unreachable] if in_sight else [])):
                _mirror(
                    agent,
                    str(output),
                    copy / "output",
                    [] if wants_all else transfer.without_checkpoints(plan),
                )
        output = copy / "output"
    return LocalRun(run.record, plan, folder, output)


def _mirror(agent: Agent, source: str, target: Path, leave_out: list[str]) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name, size, modified in agent.listing(source, leave_out):
        copy = target / name
        unchanged = (
            copy.exists() and copy.stat().st_size == size and abs(copy.stat().st_mtime - modified) < 1e-3
        )
        if transfer.is_inside(name) and not unchanged:
            _download(agent, f"{source}/{name}", copy, size)
            os.utime(copy, (modified, modified))


def _download(agent: Agent, source: str, target: Path, size: int | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        while (size is None or file.tell() < size) and (data := agent.read(source, file.tell())):
            file.write(data)
