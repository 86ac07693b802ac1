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
from muster.record import codec, copies, files, outputs
from muster.record.errors import MusterError, Unreachable
from muster.record.layout import RunFolder, SubmissionFolder
from muster.record.local import LocalRun
from muster.record.outputs import CHECKPOINTS, Listing
from muster.record.plan import Checkpoints, Plan
from muster.record.stamps import Stamp, stamp
from muster.record.store import Store
from muster.record.submission import Cluster
from muster.runtime import run_files, transfer
from muster.runtime.agent import Agent
from muster.runtime.venue import conductors_output


def fetch(
    names: Sequence[str], *, output: bool = True, checkpoints: bool = False, work: bool = False
) -> list[LocalRun]:
    """Without `output`, a remote run's output is left where it is.

    `checkpoints` brings those that an upload wants, and `work` what a run wrote in its working copy.
    """
    fetched = []
    selections = home.select(names)
    watch = Watch(selections)
    runs = iter(watch.look())
    for selection in selections:
        submission = selection.submission
        in_sight = os.path.exists(SubmissionFolder(submission.folder).plans)
        agent = watch.here if in_sight else watch.agent(submission)
        for plain, run in zip(agent.plans(submission.folder, selection.indices), runs, strict=False):
            local = _in_place(run, codec.decode(Plan, plain), in_sight)
            if work and in_sight and local.plan.code:
                local.work = Path(RunFolder(run.record.dir).working_copy)
                local.work_files = codec.decode(Listing, run_files.listing("work", run.record.dir, "", None))
            if submission.head and run.record.attempts:
                mirror = _Mirror(watch.agent(submission), run, local)
                if not in_sight:
                    mirror.records(work=work)
                if not (in_sight and local.output.exists()):
                    mirror.output(wanted=output, checkpoints=checkpoints, may_fail=in_sight)
            fetched.append(local)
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
    cluster, sent_to = _slurm_cluster(on)
    there = [each for each in home.submissions() if each.head == (cluster and cluster.login)]
    found: list[str] = []
    for each in home.by_job_id(there, job_id):
        submission = each.submission
        launch = connection.agent(submission.head, submission.cluster).launch_record(submission.folder)
        found += map(submission.run_id, each.indices if launch["slurm_cluster"] == sent_to else ())
    return found


def slurm_job(job_id: str, on: str | None) -> dict[str, Any]:
    """Any Slurm job's state, exit_code and nodes, and its logs as files on this machine."""
    cluster, sent_to = _slurm_cluster(on)
    if not cluster or not cluster.login:
        return Agent().slurm_job(job_id, sent_to)
    agent = connection.agent(cluster.login, cluster)
    job = agent.slurm_job(job_id, sent_to)
    folder = Path(home.root().path, "fetched", f"slurm-{job_id}")
    copies = [folder / os.path.basename(log) for log in job["logs"]]
    for log, copy in zip(job["logs"], copies, strict=True):
        _download(agent, log, copy, files.PRIVATE_MODE)
    return {**job, "logs": list(map(str, copies))}


def _slurm_cluster(on: str | None) -> tuple[Cluster | None, str | None]:
    """With what its jobs give Slurm as --clusters."""
    from muster import spec

    site = None
    with contextlib.suppress(*([] if on else [MusterError])):
        site = spec.choose_cluster(on, None, os.environ)
    if on and site and site.cluster.backend != "slurm":
        raise MusterError(f"--job needs a Slurm cluster, and {on} is none")
    named = site and site.defaults and site.defaults.get("slurm", "clusters")
    return site.cluster if site else None, str(named.value) if named else os.environ.get("SLURM_CLUSTERS")


def _in_place(run: Seen, plan: Plan, in_sight: bool) -> LocalRun:
    store = Store(run.submission.folder, run.submission)
    output, own_output = Path(conductors_output(store, run.index, plan)), Path(store.run(run.index).output)
    if in_sight and not output.exists() and own_output.exists():
        output = own_output  # the folder has been moved
    return LocalRun(run.record, plan, Path(run.record.dir), output)


class _Mirror:
    """Brings parts of a remote run to this machine, and points its LocalRun at them."""

    def __init__(self, agent: Agent, run: Seen, local: LocalRun) -> None:
        self._agent, self._local = agent, local
        self._remote, self._remote_output = RunFolder(run.record.dir), str(local.output)
        self._copy = RunFolder(os.path.join(home.folder_of(run.submission).path, "copy", str(run.index)))

    def records(self, *, work: bool) -> None:
        local = self._local
        local.dir = Path(self._copy.path)
        self._bring("records", self._remote.path, local.dir)
        if work and local.plan.code:
            local.work = Path(self._copy.working_copy)
            local.work_files = self._bring("work", self._remote.working_copy, local.work)

    def output(self, *, wanted: bool, checkpoints: bool, may_fail: bool) -> None:
        local, plan = self._local, self._local.plan
        local.output = Path(self._copy.output)
        if not wanted:
            return
        left = (
            None if checkpoints and any(upload.checkpoints for upload in plan.uploads) else plan.checkpoints
        )
        try:
            listing = self._bring("output", self._remote_output, local.output, left)
        except Unreachable as error:
            if not may_fail:
                raise
            local.unfetched = f"{plan.id}: its output cannot be fetched: {error}"
            return
        local.left_out = listing.left_out
        names = {file.name for file in listing.files}
        skip = {str(local.output / name): why for name, why in listing.left_out.items() if why == CHECKPOINTS}
        for file in outputs.listing(str(local.output), skip=skip).files:
            if file.name not in names:  # it has been removed since the last fetch
                transfer.remove(str(local.output), file.name)

    def _bring(self, part: str, source: str, target: Path, checkpoints: Checkpoints | None = None) -> Listing:
        plain = checkpoints and codec.encode(checkpoints)
        listing = codec.decode(
            Listing, self._agent.run_files(part, self._remote.path, self._remote_output, plain)
        )
        listing.files = [file for file in listing.files if transfer.is_inside(file.name)]
        for file in listing.files:
            file.mode = copies.without_group(file.mode)
        copies.make_folders(target, {file.name: file.mode for file in listing.files})
        for file in listing.files:
            copy = target / file.name
            is_current = Stamp(file.name, file.size, file.mtime).matches(stamp(target, file.name))
            if not is_current or copy.stat().st_mode & 0o077 & ~file.mode:
                _download(self._agent, f"{source}/{file.name}", copy, file.mode | 0o600, file.size)
                os.utime(copy, (file.mtime, file.mtime))
        return listing


def _download(agent: Agent, source: str, target: Path, mode: int, size: int | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with copies.replacing(target, mode) as file:
        while (size is None or file.tell() < size) and (data := agent.read(source, file.tell())):
            file.write(data)
