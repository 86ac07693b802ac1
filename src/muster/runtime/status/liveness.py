"""Whether anything is left that could carry a run on."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from muster.record import files
from muster.record.states import FINAL_STATES
from muster.runtime.keeper import processes
from muster.runtime.status.standing import UNBEGUN, Standing

if TYPE_CHECKING:
    from muster.runtime.status.scheduler import Scheduler

_NEVER_LAUNCHED = ("NODE_FAIL", "BOOT_FAIL", "LAUNCH_FAILED")
_MOST_TRIES = 10  # jobs of one run that end before their conductors start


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
    if not standing.progress or processes.is_alive(standing.progress.conductor) is False:
        owners.append(_newest_claim(standing)[1].get("conductor"))
    for owner in filter(None, owners):
        alive = processes.is_alive(owner)
        if alive is None:
            here = owner["host"] == os.uname().nodename
            place = f"in another container or session on {owner['host']}" if here else f"on {owner['host']}"
            standing.mark_foreign(f"it was started {place}; ask there")
        if alive is not False:
            return True
    return False


def job_lives(standing: Standing, scheduler: Scheduler) -> bool:
    record, progress, submitted = standing.record, standing.progress, standing.submitted
    assert submitted
    newest = submitted.job_id(standing.index, scheduler)
    current = (progress.job_id if progress else None) or newest
    following = _successor(standing, newest)
    # Between turns the old job may still be leaving.
    order = (following, current) if progress and progress.state == "queued" else (current, following)
    job = next(filter(None, (submitted.live(job_id, scheduler) for job_id in order)), None)
    if not job and standing.claimed:  # by a job whose id nobody lived to record
        job = submitted.live(_newest_claim(standing)[1].get("job_id"), scheduler)
    record.job_id = job.id if job else current
    if scheduler.error:
        if record.state not in FINAL_STATES:
            record.state, record.reason = "unknown", scheduler.error
        return True
    if job and job.state == "PENDING" and record.state not in FINAL_STATES:
        record.state = "queued"
        # While the run holds its allocation, what is pending is only its standby.
        own = scheduler.jobs.get(current or "")
        backs_off = own and own.state == "RUNNING"
        waits = f"Slurm: {job.reason}" if job.reason != "None" and not backs_off else None
        record.reason = "; ".join(filter(None, [record.reason, waits])) or None
    return bool(job)


def awaits_job(standing: Standing, scheduler: Scheduler) -> bool:
    """For a run that has no live job: whether it is to be given one."""
    record, submitted = standing.record, standing.submitted
    assert submitted
    batch = submitted.batch_of.get(standing.index)
    if batch and batch.refusal:
        return False
    if batch and not batch.job_id and submitted.is_at_work(batch, scheduler):
        return True
    if not (standing.progress or (batch and batch.job_id)):
        standing.owed = submitted.is_feeding(scheduler) and not (batch and "job_id" not in batch.submitter)
        standing.next_turn = batch.turn if batch else 0
        reason = "waits for room under the site's limit on submitted jobs"
    else:
        standing.owed = _has_more_to_do(standing, scheduler) and submitted.takes_over(scheduler)
        turns = (_newest_claim(standing)[0], batch.turn if batch and batch.job_id else 0)
        standing.next_turn = max(turns) + 1
        reason = "its Slurm job has ended, and another is to take its place"
    if standing.owed and record.state not in FINAL_STATES:
        record.state, record.reason = "queued", (record.state == "queued" and record.reason) or reason
    return standing.owed


def _has_more_to_do(standing: Standing, scheduler: Scheduler) -> bool:
    store, progress, submitted = standing.store, standing.progress, standing.submitted
    assert submitted
    request = store.stop_request(standing.index, standing.launch_number)
    if request and (request["state"] == "cancelled" or not progress) and not standing.has_hooks():
        return False
    if files.exists(store.run(standing.index).hook_stop_request(standing.launch_number, UNBEGUN)):
        return False
    batch = submitted.batch_of.get(standing.index)
    if submitted.tries[standing.index] > _MOST_TRIES + (progress.turn if progress else 0):
        return False
    successor = _successor(standing, batch.job_ids().get(standing.index) if batch else None)
    if successor or not progress:
        job = scheduler.ended(successor or "", [store.submission.id, standing.record.name])
        return bool(job and (job.state.startswith(_NEVER_LAUNCHED) or scheduler.failed_prolog(job)))
    if progress.state in FINAL_STATES:
        return bool(progress.hooks_due)
    plan = store.plan(standing.index)
    return progress.state == "queued" or progress.retries < plan.retry.max or bool(plan.hooks)


def _successor(standing: Standing, newest: str | None) -> str | None:
    """The job that was to take the next turn. `newest` is the one in the run's newest batch."""
    assert standing.submitted
    progress, batch = standing.progress, standing.submitted.batch_of.get(standing.index)
    return newest if not progress or (batch and batch.turn > progress.turn) else progress.next_job_id


def _newest_claim(standing: Standing) -> tuple[int, dict[str, Any]]:
    run = standing.store.run(standing.index)
    turns = run.claims(standing.launch_number) if standing.claimed or standing.progress else []
    if not turns:
        return 0, {}
    return turns[-1], files.read_json(run.claim(standing.launch_number, turns[-1])) or {}
