"""Records checked against what is alive, with a verdict inferred for a run that nothing carries on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from muster.record import files
from muster.record import store as records
from muster.record.errors import MusterError
from muster.record.outcome import RunRecord, Verdict
from muster.record.progress import Predecessor
from muster.record.states import FINAL_STATES
from muster.record.store import Store
from muster.runtime import inquest
from muster.runtime.halt import verdict_for
from muster.runtime.keeper import processes
from muster.runtime.status.liveness import job_lives, process_lives
from muster.runtime.status.standing import Standing, conclude, describe, from_records, requested

if TYPE_CHECKING:
    from muster.runtime.status.scheduler import Scheduler


class Reader:
    """It keeps what it may between readings, for `wait` and `--watch`."""

    def __init__(self) -> None:
        self._scheduler: Scheduler | None = None

    def read(self, wanted: Iterable[tuple[Store, Iterable[int] | None]]) -> list[Standing]:
        standings = [standing for store, indices in wanted for standing in from_records(store, indices)]
        # Another user's jobs and processes may be hidden from this one, so their records are all there is.
        unsettled = [
            standing
            for standing in standings
            if standing.launch and standing.launch.submitter.get("user", os.getuid()) == os.getuid()
        ]
        on_slurm = [standing for standing in unsettled if standing.submitted]
        gone = [standing for standing in unsettled if not standing.submitted and not process_lives(standing)]
        if on_slurm:
            scheduler = self._ask_slurm()
            ended = [standing for standing in on_slurm if not job_lives(standing, scheduler)]
            scheduler.recall(standing.record.job_id for standing in ended if standing.record.job_id)
            gone += ended
        for standing in gone:
            self._settle(standing)
        return standings

    def is_tending(self, store: Store) -> bool:
        number = store.launch_count(1)
        started = files.read_json(store.folder.launch_file(number, "started.json")) or {}
        if started.get("dispatcher"):
            return bool(processes.is_alive(started["dispatcher"]))
        tending = files.read_json(store.folder.launch_file(number, "tend.json"))
        return bool(tending and self._ask_slurm().live(tending["job_id"]))

    def _ask_slurm(self) -> Scheduler:
        from muster.runtime.status.scheduler import Scheduler

        self._scheduler = self._scheduler or Scheduler()
        self._scheduler.begin()
        return self._scheduler

    def _settle(self, standing: Standing) -> None:
        """Nothing is left that could carry the run on."""
        store, index, record, launch = standing.store, standing.index, standing.record, standing.launch_number
        run = store.run(index)
        with contextlib.suppress(OSError):
            os.listdir(run.path)  # makes NFS look again
        progress = store.progress(index)
        if progress and progress.launch >= launch and progress != standing.progress:
            describe(record, progress, store, index)  # it moved on while the question was out
            return
        if record.state in FINAL_STATES:
            record.finishing, record.reason = False, "its conductor ended before its hooks and uploads did"
            return
        # A slow sbatch or dispatcher may yet start it, and a run that is said to be over must stay so.
        forestalled = False
        if not (record.job_id or standing.progress or standing.claimed):
            with contextlib.suppress(OSError, MusterError):
                if not (forestalled := store.forestall(index, launch)):
                    return
        verdict = self._infer(standing)
        with contextlib.suppress(OSError, MusterError):
            if record.job_id or standing.progress or forestalled:  # the scheduler will forget
                records.save(verdict, store.make_run(index).inferred(launch))
        record.reason = None
        conclude(record, verdict)

    def _slurms_account(self, standing: Standing) -> tuple[str | None, Verdict | None]:
        """The job's last state, and the verdict that follows from that and from Slurm's log."""
        store, progress, job_id = standing.store, standing.progress, standing.record.job_id
        if not (standing.submitted and job_id and self._scheduler):
            return None, None
        from muster.runtime.links import tail
        from muster.runtime.slurm.batches import output_path
        from muster.runtime.slurm.venue import scheduled_verdict

        state = self._scheduler.final_state(job_id, [store.submission.id, standing.record.name])
        log = tail(output_path(store, job_id)).strip()
        verdict = scheduled_verdict(state, log)
        if verdict and verdict.cause == "node_failure" and progress and progress.hosts:
            verdict.host = verdict.host or progress.hosts[0]
        if not verdict and state == "FAILED" and not store.run(standing.index).attempts():
            if log:  # the conductor could not start
                verdict = verdict_for("environment", log.splitlines()[-1])
            elif not os.path.exists(output_path(store, job_id)):
                verdict = verdict_for("environment", f"the job could not write to {store.folder.path}")
                verdict.advice = "Put $MUSTER_HOME, or the cluster's `root`, where the nodes can see it."
        return state, verdict

    def _infer(self, standing: Standing) -> Verdict:
        store, index, progress = standing.store, standing.index, standing.progress
        job_id, attempts = standing.record.job_id, store.run(index).attempts()
        state, scheduled = self._slurms_account(standing)
        claimed = os.path.exists(store.run(index).claim(standing.launch_number, 0))
        damaged = (
            not progress and claimed and os.path.exists(store.run(index).state) and not store.progress(index)
        )
        if attempts and (damaged or (progress and progress.state == "running")):
            standing.record.attempts = attempts[-1]
            return inquest.infer(store, index, standing.launch_number, attempts[-1], scheduled)
        if request := store.stop_request(index, standing.launch_number):
            return requested(request)
        if scheduled:
            scheduled.inferred = True
            return scheduled
        if progress and progress.verdict:
            return progress.verdict
        if job_id:
            return inquest.lost(f"Slurm's job {job_id} is gone ({state or 'no record'}), and left no record")
        return inquest.lost("it never started: its submission or its dispatcher was interrupted")


def predecessors(after: list[Predecessor]) -> tuple[list[RunRecord], str | None]:
    """Those of `after` that are still to end, and why the wait is in vain if it is."""
    indices: dict[str, list[int]] = {}
    for predecessor in after:
        indices.setdefault(predecessor.folder, []).append(predecessor.index)
    try:
        found = [s.record for s in Reader().read((Store(folder), some) for folder, some in indices.items())]
    except MusterError as error:
        return [], f"it waits for a run whose record is gone: {error}"
    for record in found:
        if record.state in FINAL_STATES and record.state != "succeeded":
            return [], f"it waits for {record.id}, which ended as {record.state}"
    return [record for record in found if not record.done], None
