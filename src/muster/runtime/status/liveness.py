"""Whether anything is left that could carry a run on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.record import files
from muster.record.states import FINAL_STATES
from muster.runtime.halt import verdict_for
from muster.runtime.keeper import processes
from muster.runtime.status.standing import Standing, conclude

if TYPE_CHECKING:
    from muster.runtime.status.scheduler import Scheduler


def process_lives(standing: Standing) -> bool:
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


def job_lives(standing: Standing, scheduler: Scheduler) -> bool:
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
            # While the run holds its allocation, what is pending is only its standby.
            own = scheduler.jobs.get(current or "")
            backs_off = own and own.state == "RUNNING"
            waits = f"Slurm: {job.reason}" if job.reason != "None" and not backs_off else None
            record.reason = "; ".join(filter(None, [record.reason, waits])) or None
        return True
    if current or progress:
        return False
    batch = submitted.batch_of.get(standing.index)
    if batch and batch.refusal:
        conclude(record, verdict_for("user_error", batch.refusal))
        return True
    record.reason = "waits for room under the site's limit on submitted jobs"
    return submitted.is_feeding(scheduler)
