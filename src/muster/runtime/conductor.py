"""The conductor: it takes one turn at a run, makes attempts, and records the outcome.

    conduct FOLDER LAUNCH TURN RUN [PLACE]

RUN is an index, or `batch-N` in a Slurm array. PLACE is the dispatcher's choice of hosts and GPUs. A run
needs another turn when its conductor dies, or when a retry needs other hosts or a new allocation.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from muster.record import files
from muster.record import store as records
from muster.record.errors import MusterError
from muster.record.outcome import Verdict
from muster.record.plan import Retry
from muster.record.progress import Launch, Progress
from muster.record.states import FINAL_STATES, HOST_FAULTS
from muster.record.store import Store
from muster.runtime import finish, wire, working_copy
from muster.runtime.attempt import Attempt, verdict_for_error
from muster.runtime.crew import TICK, Crew
from muster.runtime.halt import verdict_for
from muster.runtime.keeper import processes
from muster.runtime.venue import Venue

MAX_BACKOFF = 600.0
_FULL_DISK_PATIENCE = 600.0  # how long a verdict waits for room
_FENCE = 5.0  # two of a keeper's beats, and the grace that it gives
_ENDS_THE_ALLOCATION = ("time_limit", "preempted", "node_failure")


def should_retry(retry: Retry, retries: int, verdict: Verdict) -> bool:
    return verdict.state in ("failed", "lost") and verdict.cause in retry.causes and retries < retry.max


def backoff(retry: Retry, retries: int, verdict: Verdict) -> float:
    """Nothing went wrong before a time limit or a preemption, so there is nothing to wait out."""
    if verdict.cause in ("time_limit", "preempted"):
        return 0.0
    return min(retry.backoff * 2.0 ** min(retries, 20), MAX_BACKOFF)


class Conductor:
    def __init__(self, store: Store, launch: Launch, index: int, turn: int, venue: Venue) -> None:
        self.store, self.launch, self.index, self.venue = store, launch, index, venue
        self.folder = store.run(index)
        self.plan = working_copy.relocated(
            store.plan(index), store.submission, venue.on_hosts(self.folder.path)
        )
        self.signals = wire.Signals(
            signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT
        )
        self.terminated = False
        self.progress = Progress(launch.number, turn, "queued", processes.identity())

    def conduct(self) -> int:
        """The exit status, which tells Slurm the truth too."""
        if not _insist(self._claim) or self._is_superseded():
            print(f"muster: {self.plan.id} is already in other hands", flush=True)
            return 1
        earlier = self.store.progress(self.index) or self._salvage()
        verdict = self._take_over(earlier) if earlier and earlier.launch == self.launch.number else None
        self.progress.attempt = max(self.folder.attempts(), default=0)
        verdict = verdict or self._carry_on()
        if verdict:
            self._conclude(verdict)
        self.venue.leave(self.progress)
        return exit_status(self.progress.verdict) if verdict else 1

    def _claim(self) -> bool:
        """Readers go by the first turn's claim, so a later turn makes that too if its conductor never did."""
        launch, turn = self.launch.number, self.progress.turn
        claim = {"conductor": self.progress.conductor, "job_id": self.venue.job_id}
        self.store.make_run(self.index)
        if turn and not os.path.exists(first := self.folder.claim(launch, 0)):
            files.write_json(first, claim, exclusive=True)
        if self.store.is_forestalled(self.index, launch):
            return False
        return files.write_json(self.folder.claim(launch, turn), claim, exclusive=True)

    def _is_superseded(self) -> bool:
        """Whether a `rerun` has taken the run, because this job seemed never to have reached the queue."""
        numbers = range(self.launch.number + 1, self.store.launch_count(self.launch.number) + 1)
        later = (records.load(Launch, self.store.folder.launch(number)) for number in numbers)
        return any(self.index in launch.indices for launch in later if launch)

    def _salvage(self) -> Progress | None:
        """In place of a damaged state.json, which must not pass for a run that has yet to start."""
        attempts, own = self.folder.attempts(), self.progress
        if not (own.turn and attempts):
            return None
        started = os.path.getmtime(self.folder.attempt(attempts[0]).path)
        return dataclasses.replace(
            own,
            state="running",
            attempt=attempts[-1],
            retries=len(attempts) - 1,
            hosts=self.venue.hosts,
            started=started,
        )

    def _take_over(self, earlier: Progress) -> Verdict | None:
        """Go on from the last turn's record. A verdict says that there is nothing more to try."""
        own = self.progress
        self.progress = dataclasses.replace(earlier, turn=own.turn, conductor=own.conductor, next_job_id=None)
        if earlier.state in FINAL_STATES:
            return earlier.verdict
        if earlier.state != "running":
            return None
        from muster.runtime.inquest import infer

        attempt = self.folder.attempt(earlier.attempt)
        if earlier.token:
            self.venue.clear(attempt, earlier.token, earlier.hosts)
        scheduled = self.venue.explain(attempt, earlier.job_id) if earlier.job_id else None
        if scheduled and scheduled.cause == "node_failure" and not scheduled.host:
            scheduled.host = earlier.hosts[0]  # any other host's death leaves the conductor time to record it
        verdict = infer(self.store, self.index, earlier.launch, earlier.attempt, scheduled)
        at_fault = [verdict.host] if verdict.host and verdict.cause in HOST_FAULTS else []
        return None if self._end_attempt(verdict, at_fault) else verdict

    def _carry_on(self) -> Verdict | None:
        """Make attempts until there is a final verdict, or until the run must go on elsewhere."""
        progress = self.progress
        if verdict := self._requested_stop():
            return verdict
        if self.launch.after and not progress.retries:
            from muster.runtime.status import predecessors

            waiting, blocker = predecessors(self.launch.after)
            if blocker:
                return self._skip(blocker)
            if waiting:
                progress.reason = f"waits for {waiting[0].id}"
                return self._hand_over(at_once=False)
        while not set(progress.excluded).intersection(self.venue.hosts):
            if verdict := self._wait_out_backoff():
                return verdict
            verdict, at_fault = self._attempt()
            if not self._end_attempt(verdict, at_fault):
                return verdict
            if self.venue.job_id and (self.terminated or verdict.cause in _ENDS_THE_ALLOCATION):
                return self._hand_over(at_once=not at_fault)
            self._save()
        return self._hand_over(at_once=False)

    def _attempt(self) -> tuple[Verdict, list[str]]:
        progress, venue = self.progress, self.venue
        if progress.retries < self.plan.retry.max:
            venue.stand_by(progress)
        progress.attempt += 1
        crew = self._crew()
        now = time.time()
        try:
            files.make_folder(crew.folder.path)
            self._publish(
                state="running",
                reason=None,
                token=crew.token,
                hosts=venue.hosts,
                job_id=venue.job_id,
                started=progress.started or now,
                attempt_started=now,
                gpus=len(venue.hosts) * (self.plan.gpus_per_node or 0),
            )
            working_copy.prepare(self.store, self.index)
        except OSError as error:
            return verdict_for_error(error), []
        attempt = Attempt(crew, self.store.submission, self._is_cancelled, self._publish)
        verdict = attempt.run()
        self.terminated = crew.terminated
        return verdict, attempt.at_fault

    def _end_attempt(self, verdict: Verdict, at_fault: list[str]) -> bool:
        """Record it, and say whether another is to follow."""
        progress, retry, now = self.progress, self.plan.retry, time.time()
        _insist(lambda: records.save(verdict, self.folder.attempt(progress.attempt).verdict))
        progress.verdict, progress.services = verdict, {}
        progress.elapsed += max(now - (progress.attempt_started or now), 0)
        progress.attempt_started = None
        if self.venue.can_change_hosts:
            progress.excluded = list(dict.fromkeys([*progress.excluded, *at_fault]))
        if not should_retry(retry, progress.retries, verdict):
            return False
        # A host that is only cut off stops its own tasks, a moment after it has been given up.
        fence = min(self.venue.lease / 2 + 1, _FENCE) if self.venue.lease and at_fault else 0
        progress.not_before = now + max(backoff(retry, progress.retries, verdict), fence)
        progress.retries += 1
        progress.state, progress.reason = "queued", f"retry {progress.retries} after {verdict.cause}"
        return True

    def _wait_out_backoff(self) -> Verdict | None:
        # Bounded, because another host's clock may have set it.
        deadline = time.monotonic() + min(self.progress.not_before - time.time(), MAX_BACKOFF)
        while not (verdict := self._requested_stop()) and time.monotonic() < deadline:
            time.sleep(min(TICK, max(deadline - time.monotonic(), 0)))
        return verdict

    def _hand_over(self, at_once: bool) -> Verdict | None:
        progress = self.progress
        progress.state = "queued"
        refusal = self.venue.hand_over(progress, at_once)
        if not refusal:
            self._save()
            return None
        progress.reason = f"not retried: {refusal}"
        return progress.verdict or verdict_for("environment", refusal)

    def _conclude(self, verdict: Verdict) -> None:
        progress, plan = self.progress, self.plan
        resumed = progress.state in FINAL_STATES
        if resumed and not progress.finishing:
            return
        # The outcome is on record before anything else is tried.
        has_run = progress.started is not None
        uploads = finish.due_uploads(plan, verdict.state) if has_run else []
        if not resumed:
            if progress.reason and progress.reason.startswith(("retry", "waits")):
                progress.reason = None
            progress.state, progress.verdict, progress.ended = verdict.state, verdict, time.time()
            progress.finishing = has_run and bool(plan.hooks or uploads or plan.code)
            progress.has_uploads = bool(uploads)
            if progress.finishing:  # readers wait for the job that does it, which may be the standby
                progress.job_id = self.venue.job_id
            if uploads:
                _insist(lambda: files.write_json(self.folder.uploads, {"uploads": uploads}))
            if verdict.cause == "gpu_oom" and self.store.submission.memory_grows_with:
                self._skip_larger_points()
        self._save()
        self.venue.stand_down(progress)
        if not progress.finishing:
            return
        if not resumed:  # a hook runs once at most
            healthy = [node for node, host in enumerate(self.venue.hosts) if host not in progress.excluded]
            with contextlib.suppress(OSError):
                progress.hooks = finish.run_hooks(self._crew(), verdict, next(iter(healthy), 0))
        if uploads:
            # The Hub limits commits, so a sweep's go together once its first turns are over.
            later = ["hf"] if self.store.submission.sweep and not progress.turn else []
            finish.upload(self.launch.uploader, [(plan, self.folder, self.venue.output(plan))], later)
        if plan.code:
            with contextlib.suppress(OSError):  # `clean` does what is left
                self.venue.remove_working_copies(plan)
                working_copy.WorkingCopy(self.folder).trim()
        progress.finishing = False
        self._save()

    def _skip_larger_points(self) -> None:
        from muster.runtime.control import skip
        from muster.runtime.pruning import ruled_out

        reason = f"{self.plan.id} ran out of GPU memory with smaller values"
        with contextlib.suppress(OSError, MusterError):
            skip(self.store, self.launch, ruled_out(self.store.submission, self.index), reason)

    def _requested_stop(self) -> Verdict | None:
        request = self.store.stop_request(self.index, self.progress.launch)
        if request and request["state"] == "cancelled":
            return verdict_for("cancelled", "cancelled on request")
        return self._skip(request["reason"]) if request and not self.progress.started else None

    def _skip(self, reason: str) -> Verdict:
        self.progress.reason = reason
        return Verdict("skipped", evidence=reason)

    def _is_cancelled(self) -> bool:
        request = self.store.stop_request(self.index, self.progress.launch)
        return bool(request and request["state"] == "cancelled")

    def _crew(self) -> Crew:
        number = self.progress.attempt
        return Crew(self.plan, self.venue, self.folder.attempt(number), number, self.signals)

    def _publish(self, **fields: Any) -> None:
        vars(self.progress).update(fields)
        records.save(self.progress, self.folder.state)

    def _save(self) -> None:
        _insist(self._publish)


def _insist(write: Callable[[], object]) -> object:
    """A disk that the job has filled often has room again once the job has stopped."""
    deadline = time.monotonic() + _FULL_DISK_PATIENCE
    while True:
        try:
            return write()
        except FileNotFoundError:
            return None  # the run's folder has been removed, and nobody is left to tell
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def exit_status(verdict: Verdict | None) -> int:
    if verdict and verdict.state == "succeeded":
        return 0
    return (verdict and verdict.exit_code) or 1


def _venue(store: Store, launch: Launch, index: int, place: dict[str, Any] | None) -> Venue:
    backend = store.submission.cluster.backend
    if backend == "slurm":
        from muster.runtime.slurm.venue import AllocationVenue, JobVenue

        return AllocationVenue(launch, place["hosts"]) if place else JobVenue(store, launch, index)
    assert place
    if backend == "ssh":
        from muster.runtime.ssh.venue import SshVenue

        return SshVenue(store, launch, index, place)
    return Venue(place["hosts"], place["gpus"])


def main(args: list[str]) -> int:
    store = Store(args[0])
    launch = store.launch(int(args[1]))
    if args[3].isdigit():
        index = int(args[3])
    else:
        from muster.runtime.slurm.batches import index_of_this_job

        index = index_of_this_job(store, launch.number, args[3])
    place = json.loads(args[4]) if args[4:] else None
    return Conductor(store, launch, index, int(args[2]), _venue(store, launch, index, place)).conduct()
