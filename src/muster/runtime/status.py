"""Where runs stand: their records, checked against what is still alive. Absence never means success."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from muster.record import files
from muster.record import store as records
from muster.record.errors import MusterError
from muster.record.outcome import RunRecord, Verdict
from muster.record.progress import Launch, Predecessor, Progress
from muster.record.states import FINAL_STATES
from muster.record.store import Store
from muster.runtime import inquest
from muster.runtime.halt import verdict_for
from muster.runtime.keeper import processes

if TYPE_CHECKING:
    from muster.runtime.slurm.standing import Scheduler, Submitted


@dataclass
class Standing:
    """One run, as the reader works on it."""

    store: Store
    index: int
    record: RunRecord
    launch_number: int
    progress: Progress | None  # of that launch
    launch: Launch | None = None  # read only for runs that may still be live
    submitted: Submitted | None = None
    claimed: bool = False  # before anything was asked about processes or jobs


class Reader:
    """It keeps what it may between readings, for `wait` and `--watch`."""

    def __init__(self) -> None:
        self._scheduler: Scheduler | None = None

    def read(self, wanted: Iterable[tuple[Store, Iterable[int] | None]]) -> list[Standing]:
        standings = [standing for store, indices in wanted for standing in _from_records(store, indices)]
        # Another user's jobs and processes may be hidden from this one, so their records are all there is.
        unsettled = [
            standing
            for standing in standings
            if standing.launch and standing.launch.submitter.get("user", os.getuid()) == os.getuid()
        ]
        on_slurm = [standing for standing in unsettled if standing.submitted]
        gone = [standing for standing in unsettled if not standing.submitted and not _process_lives(standing)]
        if on_slurm:
            scheduler = self._ask_slurm()
            ended = [standing for standing in on_slurm if not _job_lives(standing, scheduler)]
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
        from muster.runtime.slurm.standing import Scheduler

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
            _describe(record, progress, store, index)  # it moved on while the question was out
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
        _conclude(record, verdict)

    def _infer(self, standing: Standing) -> Verdict:
        store, index, progress, job_id = (
            standing.store,
            standing.index,
            standing.progress,
            standing.record.job_id,
        )
        attempts = store.run(index).attempts()
        scheduled = state = None
        if standing.submitted and job_id and self._scheduler:
            from muster.runtime.links import tail
            from muster.runtime.slurm.batches import output_path
            from muster.runtime.slurm.venue import scheduled_verdict

            state = self._scheduler.final_state(job_id, [store.submission.id, standing.record.name])
            log = tail(output_path(store, job_id))
            scheduled = scheduled_verdict(state, log)
            if scheduled and scheduled.cause == "node_failure" and progress and progress.hosts:
                scheduled.host = scheduled.host or progress.hosts[0]
            if not scheduled and not progress and state == "FAILED" and log.strip() and not attempts:
                scheduled = verdict_for("environment", log.strip().splitlines()[-1])
        claimed = os.path.exists(store.run(index).claim(standing.launch_number, 0))
        damaged = (
            not progress and claimed and os.path.exists(store.run(index).state) and not store.progress(index)
        )
        if attempts and (damaged or (progress and progress.state == "running")):
            standing.record.attempts = attempts[-1]
            return inquest.infer(store, index, standing.launch_number, attempts[-1], scheduled)
        if request := store.stop_request(index, standing.launch_number):
            return _requested(request)
        if scheduled:
            scheduled.inferred = True
            return scheduled
        if progress and progress.verdict:
            return progress.verdict
        if job_id:
            return inquest.lost(f"Slurm's job {job_id} is gone ({state or 'no record'}), and left no record")
        return inquest.lost("it never started: its submission or its dispatcher was interrupted")


def _from_records(store: Store, indices: Iterable[int] | None) -> Iterable[Standing]:
    submission = store.submission
    launches = _Launches(store)
    for index in range(len(submission.points)) if indices is None else indices:
        record, progress = store.blank_record(index), store.progress(index)
        number = progress.launch if progress else 1
        if not (progress and progress.state == "succeeded"):  # which is never launched again
            number = launches.newest_with(index, number)
        if progress and progress.launch < number:
            record.attempts, progress = progress.attempt, None
        standing = Standing(store, index, record, number, progress)
        if progress:
            _describe(record, progress, store, index)
        if not record.done:
            _look_closer(standing, launches)
        yield standing


def _look_closer(standing: Standing, launches: _Launches) -> None:
    store, index, record, number = standing.store, standing.index, standing.record, standing.launch_number
    run = store.run(index)
    if record.state not in FINAL_STATES and os.path.isdir(run.path):
        if inferred := records.load(Verdict, run.inferred(number)):
            record.reason = None
            return _conclude(record, inferred)
        # The request is read first: a conductor that claims the run later finds it, and starts nothing.
        request = store.stop_request(index, number)
        standing.claimed = os.path.exists(run.claim(number, 0))
        if request and not standing.claimed:
            record.reason = request["reason"]
            return _conclude(record, _requested(request))
    standing.launch = launches.get(number)
    if not standing.launch:
        if record.state not in FINAL_STATES:
            record.state, record.reason = "unknown", f"{store.folder.launch(number)} is missing or damaged"
            if time.time() - store.submission.created > 5 and not (
                standing.progress and _is_alive(standing.progress)
            ):
                _conclude(record, inquest.lost(record.reason))
        return None
    if store.submission.cluster.backend == "slurm" and not standing.launch.allocation:
        standing.submitted = launches.submitted(standing.launch)
    return None


def _is_alive(progress: Progress) -> bool:
    return processes.is_alive(progress.conductor) is not False


class _Launches:
    """A submission's launches, each read once at most."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._launches: dict[int, Launch | None] = {}
        self._members: dict[int, set[int]] = {}
        self._submitted: dict[int, Submitted] = {}

    @functools.cached_property
    def count(self) -> int:
        return self.store.launch_count(1)

    def get(self, number: int) -> Launch | None:
        if number not in self._launches:
            launch = self._launches[number] = records.load(Launch, self.store.folder.launch(number))
            self._members[number] = set(launch.indices if launch else ())
        return self._launches[number]

    def newest_with(self, index: int, at_least: int) -> int:
        later = range(self.count, at_least, -1)
        return next(
            (number for number in later if self.get(number) and index in self._members[number]), at_least
        )

    def submitted(self, launch: Launch) -> Submitted:
        from muster.runtime.slurm.standing import Submitted

        if launch.number not in self._submitted:
            self._submitted[launch.number] = Submitted(self.store, launch)
        return self._submitted[launch.number]


def _process_lives(standing: Standing) -> bool:
    """For runs under a dispatcher, which also replaces a conductor that dies."""
    assert standing.launch
    path = standing.store.folder.launch_file(standing.launch_number, "started.json")
    started = files.read_json(path)
    if not started and processes.is_alive(standing.launch.submitter) is False:
        started = files.read_json(path)  # it may have handed over just now
    owners = [started["dispatcher"] if started else standing.launch.submitter]
    if standing.progress:
        owners.insert(0, standing.progress.conductor)
    elif claim := files.read_json(standing.store.run(standing.index).claim(standing.launch_number, 0)):
        owners.insert(0, claim["conductor"])
    for owner in filter(None, owners):
        alive = processes.is_alive(owner)
        if alive is None and standing.record.state not in FINAL_STATES:
            standing.record.state = "unknown"
            standing.record.reason = f"it is conducted from {owner['host']}; ask there"
        if alive is not False:
            return True
    return False


def _job_lives(standing: Standing, scheduler: Scheduler) -> bool:
    record, progress, submitted = standing.record, standing.progress, standing.submitted
    assert submitted
    first = submitted.job_id(standing.index, scheduler)
    current = (progress.job_id if progress else None) or first
    following = progress.next_job_id if progress and record.state not in FINAL_STATES else None
    between = progress and progress.state == "queued"
    job = (between and scheduler.live(following)) or scheduler.live(current) or scheduler.live(following)
    record.job_id = job.id if job else current
    if scheduler.error:
        if record.state not in FINAL_STATES:
            record.state, record.reason = "unknown", scheduler.error
        return True
    if job:
        if job.state == "PENDING":
            record.state = "queued"
            waits = f"Slurm: {job.reason}" if job.reason != "None" else None
            record.reason = "; ".join(filter(None, [record.reason, waits])) or None
        return True
    if current or progress:
        return False
    batch = submitted.batch_of.get(standing.index)
    if batch and batch.refusal:
        _conclude(record, verdict_for("user_error", batch.refusal))
        return True
    record.reason = "waits for room under the site's limit on submitted jobs"
    return submitted.is_feeding(scheduler)


def _describe(record: RunRecord, progress: Progress, store: Store, index: int) -> None:
    record.state, record.reason, record.attempts = progress.state, progress.reason, progress.attempt
    record.hosts, record.job_id, record.services = progress.hosts, progress.job_id, progress.services
    record.started, record.ended, record.finishing = progress.started, progress.ended, progress.finishing
    record.gpus, record.gpu_name, record.hooks = progress.gpus, progress.gpu_name, progress.hooks
    if progress.started:
        running = max(time.time() - progress.attempt_started, 0) if progress.attempt_started else 0
        record.elapsed = progress.elapsed + running
    if progress.verdict and progress.state in FINAL_STATES:
        _conclude(record, progress.verdict)
    if progress.has_uploads:
        record.uploads = (files.read_json(store.run(index).uploads) or {}).get("uploads", [])


def _conclude(record: RunRecord, verdict: Verdict) -> None:
    vars(record).update(vars(verdict))
    record.services = {}
    if record.started and not record.ended:
        record.elapsed = None  # nobody saw it end


def _requested(request: dict[str, str]) -> Verdict:
    if request["state"] == "cancelled":
        return verdict_for("cancelled", request["reason"])
    return Verdict("skipped", evidence=request["reason"])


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
