"""Where a launch's runs stand with Slurm, from one question for all of them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from muster.record import files
from muster.record.errors import MusterError
from muster.record.progress import Launch
from muster.record.store import Store
from muster.runtime.keeper import processes
from muster.runtime.slurm import batches, commands, feeder

_LONGEST_PAUSE = 30.0
_LONGEST_SUBMISSION = 600.0  # by a process on another login node, which this one cannot see


class Scheduler:
    """squeue's newest answer. That a job lives is trusted for longer the longer it is watched."""

    def __init__(self) -> None:
        self.jobs: dict[str, commands.Job] = {}
        self.error: str | None = None
        self.fresh = False  # whether it was asked after the caller read its records
        self._history: dict[str, commands.Job | None] = {}
        self._asked = self._since = 0.0

    def begin(self) -> None:
        """The caller has read its records."""
        self.fresh = False
        now = time.monotonic()
        self._since = self._since or now
        if not self._asked or now - self._asked > min(1 + (now - self._since) / 10, _LONGEST_PAUSE):
            self._ask()

    def live(self, job_id: str | None) -> commands.Job | None:
        """An old answer may be older than the job, so an absence is always confirmed."""
        if not job_id:
            return None
        if job_id not in self.jobs:
            self.refresh()
        job = self.jobs.get(job_id)
        return job if job and not job.ended else None

    def refresh(self) -> None:
        if not self.fresh and not self.error:
            self._ask()

    def recall(self, job_ids: Iterable[str]) -> None:
        """Ask accounting, once for all of them, about the jobs that the controller has forgotten."""
        if forgotten := [
            job_id for job_id in job_ids if job_id not in self.jobs and job_id not in self._history
        ]:
            self._history.update({**dict.fromkeys(forgotten), **commands.accounting(forgotten)})

    def final_state(self, job_id: str, names: Iterable[str]) -> str | None:
        job = self.jobs.get(job_id) or self._history.get(job_id)
        # Ids wrap around, so accounting's record counts only under the run's own name.
        return job.state if job and (job_id in self.jobs or job.name.startswith(tuple(names))) else None

    def _ask(self) -> None:
        try:
            self.jobs, self.error = commands.queue(), None
        except MusterError as error:
            self.error = str(error)
        self.fresh, self._asked = True, time.monotonic()


class Submitted:
    """What has become of a launch's sbatch calls."""

    def __init__(self, store: Store, launch: Launch) -> None:
        self.store, self.launch = store, launch
        self._submitting = self._is_submitting()  # first, so that what it has submitted is not missed
        self.batches = batches.load_all(store, launch.number)
        self.batch_of = {index: batch for batch in self.batches for index in batch.indices}
        self.job_ids = {index: job for batch in self.batches for index, job in batch.job_ids().items()}
        self._feeding: bool | None = None

    def job_id(self, index: int, scheduler: Scheduler) -> str | None:
        batch = self.batch_of.get(index)
        if batch and not batch.job_id and not batch.refusal:
            scheduler.refresh()
            script = batches.script_path(self.store, self.launch.number, batch.number)
            batch.job_id = feeder.find_job(scheduler.jobs, script)
            # The call that was read of may have been refused since, and a smaller one made in its place.
            self.job_ids.update({run: job for run, job in batch.job_ids().items() if job in scheduler.jobs})
        return self.job_ids.get(index)

    def is_feeding(self, scheduler: Scheduler) -> bool:
        """Whether anything is left that would submit the rest."""
        if self._feeding is None:
            tending = files.read_json(feeder.tending_path(self.store, self.launch.number)) or {}
            own = f"{self.store.folder.launch_file(self.launch.number, '')}"
            self._feeding = self._submitting
            for _ in range(0 if self._feeding else 2):
                self._feeding = any(
                    not job.ended and (job.script.startswith(own) or job.id == tending.get("job_id"))
                    for job in scheduler.jobs.values()
                )
                if not self._feeding:
                    scheduler.refresh()
        return self._feeding

    def _is_submitting(self) -> bool:
        if os.path.exists(self.store.folder.launch_file(self.launch.number, "started.json")):
            return False
        alive = processes.is_alive(self.launch.submitter)
        return time.time() - self.launch.created < _LONGEST_SUBMISSION if alive is None else alive
